//! Random graphs with random meshes and shardings, on the host as several devices and on several GPUs.

use std::collections::BTreeMap;

use rexla_dev::{Case, Cluster, Placement, clusters, fuzz};
use rexla_shard::Call;

const GRAPHS: u64 = 300;
const CONTROL_GRAPHS: u64 = 100;
const MAX_FAILURES: usize = 3;

#[test]
fn random_sharded_graphs_agree_with_the_evaluator() {
    agree(fuzz::generate, GRAPHS);
}

#[test]
fn random_sharded_loops_and_branches_agree_with_the_evaluator() {
    agree(fuzz::generate_control, CONTROL_GRAPHS);
    agree(fuzz::generate_looped, CONTROL_GRAPHS);
}

fn agree(generate: fuzz::Generate, default_graphs: u64) {
    let check = |seed, present: &[_]| present.iter().find_map(|it| check(generate, seed, it));
    crate::assert_none(crate::fuzz::search(default_graphs, clusters, check).take(MAX_FAILURES));
}

fn check(generate: fuzz::Generate, seed: u64, cluster: &Cluster) -> Option<String> {
    let (case, expected) = generate(seed);
    let place = |case: &Case| Placement::random(seed, &case.module, cluster.clients.len());
    let message = cluster.check(&case, &place(&case), &expected).err()?;
    let fault = |case: &Case| cluster.check(case, &place(case), &case.expected().ok()?).err();
    let (case, message) = fuzz::shrink(case, message, fault);
    Some(format!("seed {seed} on {}: {message}\n{:?}\n{case:.16}", cluster.name, place(&case)))
}

#[test]
fn random_placements_reach_each_collective() {
    let mut counts = BTreeMap::new();
    for seed in 0..GRAPHS {
        let module = fuzz::generate(seed).0.module;
        for call in Placement::random(seed, &module, 4).partition(&module).unwrap().calls {
            if let Call::Collective(collective, _) = call {
                *counts.entry(format!("{collective:?}")).or_insert(0) += 1;
            }
        }
    }
    println!("{counts:?}");
    assert!(counts.len() == 4 && counts.values().all(|&count| count >= 10), "{counts:?}");
}
