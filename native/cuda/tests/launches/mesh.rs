//! Collectives between cards: what they copy, that the host does not wait, and how they fail.

use std::sync::Arc;

use rexla_cuda::{CudaDevice, Driver};
use rexla_dev::data::Values;
use rexla_dev::{Case, Cluster, Placement};
use rexla_runtime::Client;
use rexla_shard::{Mesh, Sharding};

use crate::child::{count, set, spawn, split};

/// Two steps of gradient descent, each on a batch that is cut by rows.
const STEPS: &str = "graph main(%x: s32[12,24], %w: s32[24,50]) {
    %y = dot %x, %w left=[1] right=[0]
    %gradient = dot %x, %y left=[0] right=[0]
    %next = subtract %w, %gradient
    %z = dot %x, %next left=[1] right=[0]
    %again = dot %x, %z left=[0] right=[0]
    %last = subtract %next, %again
    return %last
}";
const GRADIENT_BYTES: u64 = 2 * 24 * 50 * 4;

/// Runs `test` in a process of its own for each number of cards, with and without links between them.
fn on_cards(cards: &[&str], test: impl FnOnce(Cluster, Case, Placement)) {
    let child = |_: &str| {
        let driver = Driver::load().unwrap();
        let open = |at| Client::new(Arc::new(CudaDevice::open(&driver, at).unwrap()));
        let cluster = Cluster {
            name: "cuda".into(),
            clients: (0..driver.device_count()).map(open).collect(),
        };
        let mesh = Mesh::new(&[cluster.clients.len() as i64]).unwrap();
        let inputs = vec![Sharding(vec![vec![0].into(), vec![].into()]), Sharding::replicated(2)];
        let case = Case::parse(STEPS, Values::Small).unwrap();
        test(cluster, case, Placement { mesh, inputs, outputs: vec![None] });
    };
    split(child, || {
        for (cards, linked) in cards.iter().flat_map(|cards| [(cards, "0"), (cards, "1")]) {
            let pooled = ("REXLA_CUDA_EXACT_ALLOCATIONS", "0");
            spawn("", &[("REXLA_SIM_DEVICES", cards), ("REXLA_SIM_PEERS", linked), pooled]);
        }
    });
}

#[test]
fn each_card_receives_under_twice_its_gradients() {
    on_cards(&["2", "3", "4"], |cluster, case, placement| {
        let (cards, expected) = (cluster.clients.len() as u64, case.expected().unwrap());
        // The later runs replay graphs.
        for run in 1..=4 {
            cluster.check(&case, &placement, &expected).unwrap();
            assert_eq!(count("peer_bytes"), run * 2 * (cards - 1) * GRADIENT_BYTES);
        }
        let is_linked = std::env::var("REXLA_SIM_PEERS").unwrap() == "1";
        assert_eq!(count("peer_copies_through_host") == 0, is_linked);
    });
}

#[test]
fn the_host_waits_for_no_collective() {
    on_cards(&["4"], |cluster, case, placement| {
        let polls = |placement: &Placement| {
            cluster.run(&case, placement).unwrap();
            let before = count("calls.cuEventQuery");
            cluster.run(&case, placement).unwrap();
            count("calls.cuEventQuery") - before
        };
        let whole = vec![Sharding::replicated(2); 2];
        let with_none =
            polls(&Placement { inputs: whole, mesh: placement.mesh.clone(), outputs: vec![None] });
        assert_eq!(polls(&placement), with_none);
    });
}

#[test]
fn a_call_that_fails_on_one_card_ends_the_run_on_all_and_frees_them() {
    on_cards(&["3"], |cluster, case, placement| {
        let expected = case.expected().unwrap();
        let in_use = || cluster.clients.iter().map(|it| it.memory_statistics().in_use).sum::<u64>();
        for _ in 0..3 {
            cluster.check(&case, &placement, &expected).unwrap();
        }
        let before = in_use();
        for entry in ["cuMemcpyPeerAsync", "cuMemcpyDtoDAsync", "cuStreamWaitEvent"] {
            let fails = |&call: &u32| {
                set("REXLA_SIM_FAIL", &format!("{entry}:{call}:1"));
                let outcome = cluster.run(&case, &placement);
                set("REXLA_SIM_FAIL", "");
                assert_eq!(in_use(), before, "{entry} {call}");
                cluster.check(&case, &placement, &expected).unwrap();
                outcome.is_err_and(|error| error.to_string().contains(entry))
            };
            let failures = (1..).take_while(fails).count();
            assert!(failures >= 12, "{entry} failed {failures} times");
        }
    });
}
