//! The microkernel of a direct depthwise convolution. Each SIMD lane has weights of its own, so
//! there is no GEMM to reduce it to. A sliding window in registers shares each input load between
//! taps.

use fearless_simd::prelude::*;
use rexla_ir::DType;

use super::widen::{Stored, Vector, for_stored};
use super::{Accumulators, Element, Update, View};
use crate::Level;
use rexla_host::level::Isa;

/// Rows that share each load of a weight. Derived: with three weights and three inputs, they take
/// 14 of 16 registers.
pub(crate) const TAP_ROWS: usize = 8;

/// Taps on consecutive rows of the input, which share their loads.
#[derive(Clone, Copy)]
pub(crate) struct TapRun {
    /// The row and the lane that the first tap adds to the first result.
    pub start: [usize; 2],
    /// From 1 to [`TapRun::MAX_TAPS`].
    pub taps: usize,
}

impl TapRun {
    /// Derived, with [`TAP_ROWS`].
    pub const MAX_TAPS: usize = 3;
}

/// All views have contiguous rows, and rows that are padded to whole units.
pub(crate) struct DepthwiseArgs<'a> {
    /// Can be read for a multiple of [`TAP_ROWS`] from the start of each tap.
    pub input: View,
    pub runs: &'a [TapRun],
    /// A row for each tap of each run.
    pub weights: View,
    pub out: View,
    pub rows: usize,
    pub lanes: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct DepthwiseMicrokernel {
    /// Needs the memory that [`DepthwiseArgs`] describes.
    pub run: unsafe fn(&DepthwiseArgs),
    /// Lanes are read and written in multiples of this, which divides a chunk.
    pub unit: usize,
}

impl DepthwiseMicrokernel {
    pub fn new(level: Level, stored: DType, sum: DType) -> Option<Self> {
        at_level!(level, S => for_stored!(S, stored, sum, W => Self::of::<S, W>()))
    }

    fn of<S: Isa, W: Stored<S>>() -> Self {
        Self { run: compiled!(S, |simd, args| run::<S, W>(simd, args)), unit: Vector::<S, W>::LEN }
    }
}

/// # Safety
/// As for [`DepthwiseMicrokernel::run`].
#[inline(always)]
unsafe fn run<S: Isa, W: Stored<S>>(simd: S, args: &DepthwiseArgs) {
    let DepthwiseArgs { input, runs, weights, out, rows, lanes } = *args;
    for first in (0..rows).step_by(TAP_ROWS) {
        for lane in (0..lanes).step_by(Vector::<S, W>::LEN) {
            let (mut sums, mut weights) = (Accumulators::new(simd), weights.from(0, lane));
            // SAFETY: whole vectors and whole groups of rows end inside the padding.
            unsafe {
                for &TapRun { start, taps } in runs {
                    let input = input.from(first + start[0], lane + start[1]);
                    match taps {
                        1 => add::<S, W, 1>(simd, &mut sums, input, weights),
                        2 => add::<S, W, 2>(simd, &mut sums, input, weights),
                        _ => add::<S, W, { TapRun::MAX_TAPS }>(simd, &mut sums, input, weights),
                    }
                    weights = weights.from(taps, 0);
                }
                sums.write(out.from(first, lane), rows - first, Update::Assign);
            }
        }
    }
}

/// # Safety
/// `weights` has `TAPS` rows of a vector, and `input` has as many as each sum needs.
#[inline(always)]
unsafe fn add<S: Isa, W: Stored<S>, const TAPS: usize>(
    simd: S,
    sums: &mut Accumulators<S, W::Sum, TAP_ROWS, 1>,
    input: View,
    weights: View,
) {
    // SAFETY: the caller's promise.
    unsafe {
        let mut factors = [W::widen(simd, weights.start); TAPS];
        let mut window = [W::widen(simd, input.start); TAPS];
        for tap in 1..TAPS {
            factors[tap] = W::widen(simd, weights.at(tap, 0));
            window[tap] = W::widen(simd, input.at(tap - 1, 0));
        }
        for row in 0..TAP_ROWS {
            for tap in 1..TAPS {
                window[tap - 1] = window[tap];
            }
            window[TAPS - 1] = W::widen(simd, input.at(row + TAPS - 1, 0));
            for tap in 0..TAPS {
                sums.0[row][0] = W::Sum::multiply_add(window[tap], factors[tap], sums.0[row][0]);
            }
        }
    }
}
