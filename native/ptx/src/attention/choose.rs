//! Whether attention runs on the tensor cores, how its operands get there, and which blocks to try.

use rexla_ir::{DType, Kernel};
use rexla_schedule::Attention;

use super::problem::{KEY, Problem, VALUE};
use super::schedule::{Schedule, head};
use super::{decode, mma, wgmma};
use crate::builder::WARP;
use crate::gpu::Isa;
use crate::index::div_ceil;
use crate::tensor::{Feed, Generation, Path};
use crate::{Family, Gpu};

/// Less work takes no longer than a launch without tensor cores.
const FEWEST_MULTIPLICATIONS: i64 = 1 << 20;

/// What makes attention large, for TF32 and for Hopper's instructions.
const LARGE: i64 = 1 << 26;

/// Hopper's tiles would be mostly padding with no more rows or keys, or no wider a head, than these.
const SHORT_SIDE: i64 = 64;
const NARROW_HEAD: i64 = 32;

/// Warps and the strips of each, from the block that reads shared memory least for its work.
const MMA_BLOCKS: [(i64, i64); 5] = [(4, 2), (8, 1), (4, 1), (2, 1), (1, 1)];
const WGMMA_BLOCKS: [(i64, i64); 2] = [(8, 1), (12, 1)];

/// The most registers of a thread, and those that each family needs for addresses and passing values.
const THREAD_REGISTERS: i64 = 255;
const MMA_SPARE: i64 = 56;
const WGMMA_SPARE: i64 = 40;

const VARIANTS: usize = 2;

/// The schedules worth timing, best first. They differ only in the rows of a block.
pub fn schedules(kernel: &Kernel, gpu: &Gpu) -> Vec<Schedule> {
    let kernel = Attention::new(kernel).with_groups_as_rows();
    let problem = Problem::new(&kernel);
    let Some(element) = element(&problem, gpu) else {
        return Vec::new();
    };
    let sources = problem.sources(element);
    let feeds = sources.each_ref().map(|source| source.feed(Isa::AMPERE.runs_on(gpu)));
    let mut boxed = feeds;
    (KEY..=VALUE).for_each(|at| boxed[at] = Feed { path: Path::Boxes, lanes: 8, ..feeds[at] });
    // `wgmma` would take TF32 values only if the keys were contiguous.
    let suits_hopper = Isa::HOPPER.runs_on(gpu)
        && element != DType::F32
        && problem.multiplications() >= LARGE
        && problem.rows.min(problem.keys) > SHORT_SIDE
        && problem.depth.min(problem.features) > NARROW_HEAD
        && (KEY..=VALUE).all(|at| sources[at].allows(boxed[at]));

    let fitting = |generation: Generation, feeds, (warps, strips), keys| {
        let [depth, features] = head(generation, &problem, element);
        let schedule =
            Schedule { generation, element, feeds, depth, features, keys, parts: 1, warps, strips };
        fits(&problem, gpu, &schedule).then_some(schedule)
    };
    let best = |generation, feeds, blocks: &[(i64, i64)], keys: &[i64]| {
        let mut all = blocks.iter().flat_map(|&block| keys.iter().map(move |&keys| (block, keys)));
        let first = all.find_map(|(block, keys)| fitting(generation, feeds, block, keys))?;
        let parts = problem.tiled_parts(first.rows(), first.warps, gpu);
        let alike =
            blocks.iter().filter_map(|&block| fitting(generation, feeds, block, first.keys));
        Some(alike.map(|it| Schedule { parts, ..it }).take(VARIANTS).collect())
    };
    // A block is too tall if half of it would do, or if shorter ones would fill more of the card.
    let is_useful = |&(warps, strips): &(i64, i64)| {
        let rows = warps * strips * 16;
        let fills = rows <= 64 || problem.tiles(rows) >= gpu.multiprocessors.into();
        rows == 16 || (rows / 2 < problem.rows && fills)
    };
    let blocks: Vec<_> = MMA_BLOCKS.into_iter().filter(is_useful).collect();
    (suits_hopper.then(|| best(Generation::Wgmma, boxed, &WGMMA_BLOCKS, &[128, 64])).flatten())
        .or_else(|| best(Generation::Mma, feeds, &blocks, &[64, 32]))
        .or_else(|| best(Generation::Mma, feeds, &blocks, &[16]))
        .unwrap_or_default()
}

/// The type in which the tensor cores would take the operands.
fn element(problem: &Problem, gpu: &Gpu) -> Option<DType> {
    let (element, isa, least) = match problem.narrow_type() {
        _ if gpu.max_family == Family::Fma || problem.rows <= decode::MOST_ROWS => return None,
        Some(DType::F16) => (DType::F16, Isa::TURING, FEWEST_MULTIPLICATIONS),
        Some(narrow) => (narrow, Isa::AMPERE, FEWEST_MULTIPLICATIONS),
        None if problem.may_round => (DType::F32, Isa::AMPERE, LARGE),
        None => return None,
    };
    (isa.runs_on(gpu) && problem.multiplications() >= least).then_some(element)
}

/// Whether the card has the shared memory for it, and by an estimate the registers.
fn fits(problem: &Problem, gpu: &Gpu, schedule: &Schedule) -> bool {
    let Schedule { keys, strips, warps, features, element, .. } = *schedule;
    let scores = strips * keys / 2;
    // A mask or a bias holds values and addresses of its own.
    let held = strips * features / 2 + scores + if problem.logit.is_bare() { 0 } else { keys / 2 };
    let (bytes, needed, available) = match schedule.generation {
        Generation::Wgmma => {
            (wgmma::shared_bytes(schedule), held + WGMMA_SPARE, wgmma::registers(schedule)[1])
        }
        Generation::Mma => {
            let staging = |at: usize| {
                let Feed { path, lanes, .. } = schedule.feeds[at];
                let [side, depth] = schedule.tiles()[at].extents;
                let slots = div_ceil(side * depth, lanes * warps * WARP);
                let words = div_ceil(lanes * element.bytes() as i64, 4);
                if path == Path::Registers { slots * (words + 1) } else { slots }
            };
            let kept = Some(mma::query_registers(schedule)).filter(|&it| it <= mma::KEPT_QUERIES);
            let needed = held + kept.unwrap_or(0) + staging(KEY) + staging(VALUE) + MMA_SPARE;
            (schedule.tiles()[VALUE].end(), needed, THREAD_REGISTERS)
        }
    };
    bytes <= gpu.shared_bytes.into() && needed <= available && scores <= problem.logit.most_copies
}
