//! Split-K: several blocks share each sum, so that a GEMM with few tiles still fills the card.
//!
//! Blocks write partial sums to scratch memory, and a second launch adds them in a fixed order.
//! Atomics would save that launch but make results vary between runs. The number of splits follows
//! from the shape and the card alone.

use rexla_ir::kernel::Role;
use rexla_schedule::Gemm;

use super::MAX_SCRATCH_BYTES;
use crate::Gpu;
use crate::index::div_ceil;

/// Bounds on the search. Guessed.
const MIN_SPLIT_DEPTH: i64 = 256;
const MAX_SPLITS: i64 = 256;

/// For each multiprocessor. Guessed: more would not be worth their memory.
const MAX_PARTIAL_RESULTS: i64 = 1 << 16;

/// Tensor cores add a split in one chain, whose error grows with its length. Guessed.
const MAX_SPLIT_DEPTH: i64 = 1 << 16;

/// The cycles that one more launch takes, and the bytes that a multiprocessor moves in a cycle.
/// Guessed.
const LAUNCH_CYCLES: f64 = 5000.0;
const BYTES_PER_CYCLE: f64 = 20.0;

pub fn is_possible(gemm: &Gemm) -> bool {
    (0..2).any(|side| gemm.varies(side, Role::Inner))
}

/// The number of splits that takes least time, given the `cycles` of the GEMM's own launch.
pub fn choose(gemm: &Gemm, gpu: &Gpu, cycles: impl Fn(i64) -> f64) -> i64 {
    if !is_possible(gemm) {
        return 1;
    }
    let bytes = gemm.results().saturating_mul(gemm.accumulator().bytes() as i64);
    let max_splits =
        (gemm.depth / MIN_SPLIT_DEPTH).min(MAX_SCRATCH_BYTES / bytes).clamp(1, MAX_SPLITS);
    let min_splits = div_ceil(gemm.depth, MAX_SPLIT_DEPTH).min(max_splits);
    let room = i64::from(gpu.multiprocessors) * MAX_PARTIAL_RESULTS;
    let max_splits = (room / gemm.results()).clamp(min_splits, max_splits);
    let total = |splits: i64| {
        let moved = (2 * splits * bytes) as f64 / f64::from(gpu.multiprocessors.max(1));
        cycles(splits) + if splits > 1 { LAUNCH_CYCLES + moved / BYTES_PER_CYCLE } else { 0.0 }
    };
    // Rounding the splits up may leave the last ones empty.
    let needed =
        (min_splits..=max_splits).map(|splits| div_ceil(gemm.depth, gemm.terms_in(splits)));
    let timed = needed.map(|splits| (total(splits), splits));
    timed.min_by(|x, y| x.0.total_cmp(&y.0)).map_or(1, |(_, splits)| splits)
}

/// The waves of tiles: how many the busiest multiprocessor takes.
pub fn waves(tiles: i64, gpu: &Gpu) -> i64 {
    div_ceil(tiles, gpu.multiprocessors.max(1).into())
}
