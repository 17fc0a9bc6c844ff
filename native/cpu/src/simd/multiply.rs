//! The register kernels of products, and what they share.
//!
//! The order in which a result's terms are added depends on the depth alone, wherever the result
//! lies in a block. So the way rows and columns are shared among threads does not change it.

#![allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]

mod packed;
mod small;
mod softmax;
mod stored;
mod stream;
mod taps;

use fearless_simd::prelude::*;

pub(crate) use packed::{BAND, Multiplier, Strip};
pub(crate) use small::{Entries, Smalls, smalls};
pub(crate) use softmax::{Softmax, Weights};
pub(crate) use stream::{Stream, Streamer};
pub(crate) use taps::{Line, TAP_ROWS, Tapper, Taps};

use super::number::Accumulator;
use super::{CACHE_LINE, LONG_STREAM, Lookahead, View, load, prefetch, store};
use crate::level::Isa;

/// Rows that are held in registers together.
pub(crate) const STRIP_ROWS: usize = 6;

/// `ROWS` by `VECTORS` sums in registers, whose lanes are columns.
struct Sums<S: Isa, T: Accumulator<S>, const ROWS: usize, const VECTORS: usize>(
    [[T::Native; VECTORS]; ROWS],
);

impl<S: Isa, T: Accumulator<S>, const ROWS: usize, const VECTORS: usize> Sums<S, T, ROWS, VECTORS> {
    #[inline(always)]
    fn new(simd: S) -> Self {
        Self([[T::Native::splat(simd, T::default()); VECTORS]; ROWS])
    }

    /// Adds the products of one element of each left row with a row of the right operand.
    ///
    /// # Safety
    /// Each left row has an element at `step`.
    #[inline(always)]
    unsafe fn add(
        &mut self,
        simd: S,
        left: &[*mut u8; ROWS],
        step: usize,
        right: [T::Native; VECTORS],
    ) {
        for row in 0..ROWS {
            // SAFETY: the caller's promise.
            let factor = T::Native::splat(simd, unsafe { load::<T>(left[row], step) });
            for at in 0..VECTORS {
                self.0[row][at] = T::multiply_add(factor, right[at], self.0[row][at]);
            }
        }
    }

    /// Writes the first `rows` rows to `out`, or adds them to it.
    ///
    /// # Safety
    /// `out` has that many rows of `VECTORS` vectors.
    #[inline(always)]
    unsafe fn put(&self, out: View, rows: usize, adds: bool) {
        for row in 0..ROWS {
            let out = out.at(row, 0);
            // SAFETY: the caller's promise.
            unsafe {
                if row < rows && adds {
                    for at in 0..VECTORS {
                        store(out, at, load::<T::Native>(out, at) + self.0[row][at]);
                    }
                } else if row < rows {
                    for at in 0..VECTORS {
                        store(out, at, self.0[row][at]);
                    }
                }
            }
        }
    }
}

/// The starts of the first `N` rows of a view that has `rows`. Missing ones repeat the last.
#[inline(always)]
fn starts<const N: usize>(view: View, rows: usize) -> [*mut u8; N] {
    let mut starts = [view.start; N];
    for row in 0..N {
        starts[row] = view.at(row.min(rows - 1), 0);
    }
    starts
}
