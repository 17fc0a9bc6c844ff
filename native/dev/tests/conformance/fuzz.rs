//! Random graphs on every device and target.

use std::collections::{BTreeSet, HashSet};

use rexla_dev::evaluate::Element;
use rexla_dev::fuzz::setting;
use rexla_dev::{Case, fuzz, subjects};
use rexla_ir::kernel::{Skeleton, Store};
use rexla_ir::plan::{CompiledLoop, Step};
use rexla_ir::region::{Place, Terminator};
use rexla_ir::{BinaryOp, CompareOp, DType, Op, Plan, ReduceOp, UnaryOp};
use rexla_runtime::Target;

const DEFAULT_GRAPHS: u64 = 300;
const CONTROL_GRAPHS: u64 = 100;
const MAX_FAILURES: usize = 5;
/// A client keeps what it has compiled, which only slows a long search.
const GRAPHS_PER_CLIENT: usize = 50;

#[test]
fn random_graphs_agree_with_the_evaluator() {
    agree(fuzz::generate, DEFAULT_GRAPHS);
}

#[test]
fn random_loops_and_branches_agree_with_the_evaluator() {
    agree(fuzz::generate_control, CONTROL_GRAPHS);
}

#[test]
fn random_graphs_inside_a_loop_agree_with_the_evaluator() {
    agree(fuzz::generate_looped, CONTROL_GRAPHS);
}

#[test]
fn random_loops_reach_each_kind_of_place_statement_and_suspension() {
    let mut counts = [0; 5];
    for (generate, seed) in (0..CONTROL_GRAPHS)
        .flat_map(|seed| [fuzz::generate_control, fuzz::generate_looped].map(|it| (it, seed)))
    {
        let plan = rexla_compile::compile(&generate(seed).0.module, &Target::CPU).unwrap();
        for CompiledLoop { region, .. } in &plan.loops {
            let has = |test: fn(&Place) -> bool| region.places.iter().any(test);
            let returns = region.blocks.iter().filter(|it| it.terminator == Terminator::Return);
            let reached = [
                has(|place| matches!(place, Place::Indirect { .. })),
                has(|place| matches!(place, Place::Registers { elements: 2.., .. })),
                region.callees().next().is_some(),
                region.is_bounded,
                returns.count() > 2,
            ];
            counts
                .iter_mut()
                .zip(reached)
                .for_each(|(count, reached)| *count += u32::from(reached));
        }
    }
    println!("traded places, arrays of registers, calls, bounded, nested suspensions: {counts:?}");
    assert!(counts.iter().all(|&count| count >= 5), "{counts:?}");
}

/// The failures among the seeds that the environment asks for. `open` gives what they are checked on.
pub(crate) fn search<T, F>(
    default_graphs: u64,
    open: impl Fn() -> Vec<T>,
    check: impl Fn(u64, &[T]) -> Option<F>,
) -> impl Iterator<Item = F> {
    let first = setting("REXLA_FUZZ_SEED", 0);
    let count = setting("REXLA_FUZZ_GRAPHS", default_graphs);
    let mut present = Vec::new();
    (0..count).enumerate().filter_map(move |(done, n)| {
        if done % GRAPHS_PER_CLIENT == 0 {
            present = open();
        }
        check(first.wrapping_add(n), &present)
    })
}

fn agree(generate: fuzz::Generate, default_graphs: u64) {
    let check = |seed, present: &[_]| fuzz::check(generate, seed, present);
    let failures = search(default_graphs, subjects, check).take(MAX_FAILURES);
    let report = |failure: fuzz::Failure| {
        let path = std::env::temp_dir().join(format!("rexla-fuzz-{}.graph", failure.seed));
        let saved = std::fs::write(&path, failure.case.to_string());
        format!("{failure}{}", saved.map_or(String::new(), |()| format!("(in {})", path.display())))
    };
    crate::assert_none(failures.map(report));
}

#[test]
fn random_graphs_cover_every_op_and_are_mostly_exact() {
    const GRAPHS: u64 = 600;
    let mut seen = BTreeSet::new();
    let (mut exact, mut unknown) = (0.0, 0.0);
    for (case, expected) in (0..GRAPHS).map(fuzz::generate) {
        for (_, node) in case.module.graphs().iter().flat_map(|graph| graph.nodes()) {
            let rank = format!("rank{}", node.ty.rank());
            seen.extend([node.op.name().to_owned(), node.ty.dtype.to_string(), rank]);
        }
        // A NaN is exact too, but says little about what came before it.
        exact += expected.share(|x| x.exact().is_some_and(|x| !rexla_dev::scalar::is_nan(x)));
        unknown += expected.share(|x| *x == Element::Unknown);
    }
    let others = "const iota select convert bitcast reshape transpose broadcast slice reverse pad \
        concatenate window dynamic_slice update_slice gather dot conv while cond host_call result \
        take_along_axis indexed_add indexed_put window_scatter_min window_scatter_max \
        parts from_parts rank_keys scan scatter_rows fft triangular_solve \
        rank0 rank1 rank2 rank3 rank4 rank5 rank6";
    let missing: Vec<_> = (others.split_whitespace())
        .chain(UnaryOp::ALL.iter().map(|op| op.name()))
        .chain(BinaryOp::ALL.iter().map(|op| op.name()))
        .chain(CompareOp::ALL.iter().map(|op| op.name()))
        .chain(ReduceOp::ALL.iter().map(|op| op.name()))
        .chain(DType::ALL.iter().map(|dtype| dtype.name()))
        .filter(|name| !seen.contains(*name))
        .collect();
    assert!(missing.is_empty(), "never generated: {missing:?}");
    let (exact, unknown) = (exact / GRAPHS as f64, unknown / GRAPHS as f64);
    println!("{exact:.3} of the elements are exact numbers, and {unknown:.3} are unchecked");
    assert!(exact > 0.85 && unknown < 0.02);
}

/// The compiler unrolls short loops and short concatenations, and both sides of that need cases.
#[test]
fn random_graphs_reach_each_kind_of_loop_and_unrolled_kernels() {
    let mut counts = [0; 3];
    for seed in 0..DEFAULT_GRAPHS {
        let plan = rexla_compile::compile(&fuzz::generate(seed).0.module, &Target::CPU).unwrap();
        let is_unrolled =
            |stores: &[Store]| stores.iter().skip(1).any(|s| s.buffer == stores[0].buffer);
        let reached = [
            plan.steps().any(|step| matches!(step, Step::Repeat { .. })),
            plan.steps().any(|step| matches!(step, Step::While { .. })),
            plan.kernels.iter().any(|fused| is_unrolled(&fused.kernel.stores)),
        ];
        counts.iter_mut().zip(reached).for_each(|(count, reached)| *count += u32::from(reached));
    }
    println!("counted loops, other loops, unrolled kernels: {counts:?}");
    assert!(counts.iter().all(|&count| count >= 5), "{counts:?}");
}

#[test]
fn random_loops_and_branches_reach_selects_shared_reads_and_state_on_the_host() {
    let mut counts = [0; 4];
    for seed in 0..CONTROL_GRAPHS {
        let module = fuzz::generate_control(seed).0.module;
        let [plan, branching] = [Target::GPU, Target { select_work: 0, ..Target::GPU }]
            .map(|target| rexla_compile::compile(&module, &target).unwrap());
        let flags = |plan: &Plan| -> Vec<_> {
            let flag = |step: &Step| match *step {
                Step::Cond { flag, .. } => Some(flag),
                _ => None,
            };
            plan.steps().filter_map(flag).collect()
        };
        let reads =
            |block: usize| plan.blocks[block].iter().any(|it| matches!(it, Step::Read { .. }));
        let computes = |step: &Step| matches!(step, Step::Compute { .. });
        let carries = |body: usize| plan.blocks[body].last().is_some_and(computes);
        let reached = [
            flags(&plan).len() < flags(&branching).len(),
            flags(&plan).iter().collect::<HashSet<_>>().len() < flags(&plan).len(),
            plan.steps().any(|it| matches!(*it, Step::While { test, .. } if !reads(test))),
            plan.steps().any(|it| matches!(*it, Step::Repeat { body, .. } if carries(body))),
        ];
        counts.iter_mut().zip(reached).for_each(|(count, reached)| *count += u32::from(reached));
    }
    println!("selects, shared flags, loops on the host, branches on counters: {counts:?}");
    assert!(counts.iter().all(|&count| count >= 2), "{counts:?}");
}

#[test]
fn random_graphs_reach_attention_bundles_and_maps_of_several_results() {
    let mut counts = [0; 3];
    for seed in 0..DEFAULT_GRAPHS {
        let plan = rexla_compile::compile(&fuzz::generate(seed).0.module, &Target::GPU).unwrap();
        for kernel in plan.kernels.iter().map(|fused| &fused.kernel) {
            let results = kernel.buffers.iter().filter(|buffer| buffer.written).count();
            match kernel.skeleton {
                Skeleton::Attention => counts[0] += 1,
                Skeleton::Bundle => counts[1] += 1,
                _ => counts[2] += u32::from(results > 1),
            }
        }
    }
    assert!(counts.iter().all(|&count| count >= 5), "{counts:?}");
}

#[test]
fn a_failure_shrinks_to_the_op_at_fault() {
    let has_gather = |case: &Case| {
        let gathers = case.module.entry().nodes().any(|(_, node)| matches!(node.op, Op::Gather(_)));
        gathers.then(String::new)
    };
    let large = |case: &Case| case.module.entry().node_count() > 40 && has_gather(case).is_some();
    for case in (0..).map(|seed| fuzz::generate(seed).0).filter(large).take(3) {
        let (small, _) = fuzz::shrink(case, String::new(), has_gather);
        let ops: Vec<_> = small.module.entry().nodes().map(|(_, node)| node.op.name()).collect();
        assert!(ops.len() <= 4 && ops.contains(&"gather"), "{small:.4}");
    }
}
