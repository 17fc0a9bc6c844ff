//! Into how many parts a long sum is split, so that a product with few results still fills the card.
//!
//! Blocks write the parts to working memory, and a second launch adds them in a fixed order. The
//! number follows from the shape and the card alone.

use rexla_ir::kernel::Role;
use rexla_schedule::Gemm;

use super::MOST_SCRATCH_BYTES;
use crate::Gpu;
use crate::index::div_ceil;

const SHORTEST_PART: i64 = 256;
const MOST_PARTS: i64 = 256;

/// The partial results that keep a multiprocessor busy. More would not be worth their memory.
const PARTIAL_RESULTS: i64 = 1 << 16;

/// Tensor cores add a part in one chain, whose error grows with its length.
const LONGEST_PART: i64 = 1 << 16;

/// The cycles that one more launch takes, and the bytes that a multiprocessor moves in a cycle.
const LAUNCH_CYCLES: f64 = 5000.0;
const BYTES_A_CYCLE: f64 = 20.0;

pub fn is_possible(gemm: &Gemm) -> bool {
    (0..2).any(|side| gemm.varies(side, Role::Inner))
}

/// The number of parts that takes least time, given the `cycles` of the product's own launch.
pub fn choose(gemm: &Gemm, gpu: &Gpu, cycles: impl Fn(i64) -> f64) -> i64 {
    if !is_possible(gemm) {
        return 1;
    }
    let bytes = gemm.results().saturating_mul(gemm.accumulator().bytes() as i64);
    let most = (gemm.depth / SHORTEST_PART).min(MOST_SCRATCH_BYTES / bytes).clamp(1, MOST_PARTS);
    let fewest = div_ceil(gemm.depth, LONGEST_PART).min(most);
    let room = i64::from(gpu.multiprocessors) * PARTIAL_RESULTS;
    let most = (room / gemm.results()).clamp(fewest, most);
    let total = |parts: i64| {
        let moved = (2 * parts * bytes) as f64 / f64::from(gpu.multiprocessors.max(1));
        cycles(parts) + if parts > 1 { LAUNCH_CYCLES + moved / BYTES_A_CYCLE } else { 0.0 }
    };
    // Rounding the parts up may leave the last ones empty.
    let needed = (fewest..=most).map(|parts| div_ceil(gemm.depth, gemm.terms_in(parts)));
    let timed = needed.map(|parts| (total(parts), parts));
    timed.min_by(|x, y| x.0.total_cmp(&y.0)).map_or(1, |(_, parts)| parts)
}

/// The tiles that the busiest multiprocessor takes.
pub fn rounds(tiles: i64, gpu: &Gpu) -> i64 {
    div_ceil(tiles, gpu.multiprocessors.max(1).into())
}
