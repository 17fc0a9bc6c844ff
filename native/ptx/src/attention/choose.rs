//! Attention heuristics: whether to use the tensor cores, how to load the operands, and which block
//! sizes to autotune among.

use rexla_ir::{DType, Kernel};
use rexla_schedule::Attention;

use super::problem::{KEY, Problem, QUERY, VALUE};
use super::schedule::{Schedule, head};
use super::training::{SharedScores, score_element};
use super::{decode, mma, wgmma};
use crate::builder::WARP;
use crate::gpu::Isa;
use crate::index::div_ceil;
use crate::tensor::{Generation, Path, Tile, Transfer};
use crate::{Family, Gpu};

/// Derived: without tensor cores, less work still takes no longer than a launch.
const MIN_MULTIPLICATIONS: i64 = 1 << 20;

/// From this size on, attention uses TF32 and `wgmma`. Guessed.
pub const LARGE_MULTIPLICATIONS: i64 = 1 << 26;

/// Derived: with no more rows or keys, or no wider a head, `wgmma`'s tiles are half padding.
const SHORT_SIDE: i64 = 64;
const NARROW_HEAD: i64 = 32;

/// Warps, and the 16-row strips of each. Derived: in order of shared-memory reads for the same
/// work.
const MMA_BLOCKS: [(i64, i64); 5] = [(4, 2), (8, 1), (4, 1), (2, 1), (1, 1)];
const WGMMA_BLOCKS: [(i64, i64); 2] = [(8, 1), (12, 1)];

/// The hardware's limit, and a guess at what each family needs for addresses and temporaries.
pub const MAX_THREAD_REGISTERS: i64 = 255;
const MMA_SPARE: i64 = 56;
const WGMMA_SPARE: i64 = 40;

/// The most variants to autotune. Guessed.
const MAX_VARIANTS: usize = 2;

/// The schedules worth timing, best first. They differ only in the rows of a block.
pub fn schedules(kernel: &Kernel, gpu: &Gpu) -> Vec<Schedule> {
    let kernel = Attention::new(kernel).with_groups_as_rows();
    let problem = Problem::new(&kernel);
    let Some(element) = element(&problem, gpu) else {
        return Vec::new();
    };
    let sources = problem.sources(element);
    let transfers = sources.each_ref().map(|source| source.transfer(Isa::AMPERE.runs_on(gpu)));
    let mut by_tma = transfers;
    (KEY..=VALUE)
        .for_each(|at| by_tma[at] = Transfer { path: Path::Tma, width: 8, ..transfers[at] });
    // `wgmma` would take TF32 values only if the keys were contiguous.
    let suits_hopper = Isa::HOPPER.runs_on(gpu)
        && element != DType::F32
        && !problem.is_training()
        && problem.multiplications() >= LARGE_MULTIPLICATIONS
        && problem.rows.min(problem.keys) > SHORT_SIDE
        && problem.depth.min(problem.features) > NARROW_HEAD
        && (KEY..=VALUE).all(|at| sources[at].allows(by_tma[at]));

    let fitting = |generation: Generation, transfers, (warps, strips), keys| {
        let [depth, features] = head(generation, &problem, element);
        let schedule = Schedule {
            generation,
            element,
            transfers,
            depth,
            features,
            keys,
            splits: 1,
            warps,
            strips,
        };
        fits(&problem, gpu, &schedule).then_some(schedule)
    };
    let best = |generation, transfers, blocks: &[(i64, i64)], keys: &[i64]| {
        let mut all = blocks.iter().flat_map(|&block| keys.iter().map(move |&keys| (block, keys)));
        let first = all.find_map(|(block, keys)| fitting(generation, transfers, block, keys))?;
        let splits = problem.tiled_splits(first.rows(), first.warps, gpu);
        let alike =
            blocks.iter().filter_map(|&block| fitting(generation, transfers, block, first.keys));
        Some(alike.map(|it| Schedule { splits, ..it }).take(MAX_VARIANTS).collect())
    };
    // A block is too tall if half of it would do, or if shorter ones would fill more of the card.
    let is_useful = |&(warps, strips): &(i64, i64)| {
        let rows = warps * strips * 16;
        let fills = rows <= 64 || problem.tiles(rows) >= gpu.multiprocessors.into();
        rows == 16 || (rows / 2 < problem.rows && fills)
    };
    let blocks: Vec<_> = MMA_BLOCKS.into_iter().filter(is_useful).collect();
    (suits_hopper.then(|| best(Generation::Wgmma, by_tma, &WGMMA_BLOCKS, &[128, 64])).flatten())
        .or_else(|| best(Generation::Mma, transfers, &blocks, &[64, 32]))
        .or_else(|| best(Generation::Mma, transfers, &blocks, &[16]))
        .unwrap_or_default()
}

/// The type in which the tensor cores would take the operands.
fn element(problem: &Problem, gpu: &Gpu) -> Option<DType> {
    if let Some(shared) = SharedScores::of(problem.kernel) {
        let element = problem.narrow_type().unwrap_or(DType::F32);
        let of_scores = score_element(problem.kernel, [QUERY, KEY].map(|at| problem.operands[at]));
        let suits = element == of_scores && shared.suit_tensor_cores(problem.may_round, gpu);
        return suits.then_some(element);
    }
    let (element, isa, least) = match problem.narrow_type() {
        _ if gpu.max_family == Family::Fma || problem.rows <= decode::MAX_ROWS => return None,
        Some(DType::F16) => (DType::F16, Isa::TURING, MIN_MULTIPLICATIONS),
        Some(narrow) => (narrow, Isa::AMPERE, MIN_MULTIPLICATIONS),
        None if problem.may_round => (DType::F32, Isa::AMPERE, LARGE_MULTIPLICATIONS),
        None => return None,
    };
    (isa.runs_on(gpu) && problem.multiplications() >= least).then_some(element)
}

/// The registers that each thread holds while one stage of `tile` is on its way.
pub fn staging_registers(tile: &Tile, Transfer { path, width, .. }: Transfer, warps: i64) -> i64 {
    let slots = div_ceil(tile.extents[0] * tile.extents[1], width * warps * WARP);
    let words = div_ceil(width * tile.element.bytes() as i64, 4);
    if path == Path::Registers { slots * (words + 1) } else { slots }
}

/// Whether the card has the shared memory for it, and by an estimate the registers.
fn fits(problem: &Problem, gpu: &Gpu, schedule: &Schedule) -> bool {
    let Schedule { keys, strips, warps, features, .. } = *schedule;
    let scores = strips * keys / 2;
    // A mask or a bias holds values and addresses of its own.
    let is_bare = problem.logit.is_bare() && problem.factor.is_none();
    let held = strips * features / 2 + scores + if is_bare { 0 } else { keys / 2 };
    let (bytes, needed, available) = match schedule.generation {
        Generation::Wgmma => {
            (wgmma::shared_bytes(schedule), held + WGMMA_SPARE, wgmma::registers(schedule).consumer)
        }
        Generation::Mma => {
            let staging =
                |at: usize| staging_registers(&schedule.tiles()[at], schedule.transfers[at], warps);
            let kept =
                Some(mma::query_registers(schedule)).filter(|&it| it <= mma::MAX_QUERY_REGISTERS);
            let needed = held + kept.unwrap_or(0) + staging(KEY) + staging(VALUE) + MMA_SPARE;
            (schedule.tiles()[VALUE].end(), needed, MAX_THREAD_REGISTERS)
        }
    };
    bytes <= gpu.shared_bytes.into() && needed <= available && scores <= problem.logit.max_unroll
}
