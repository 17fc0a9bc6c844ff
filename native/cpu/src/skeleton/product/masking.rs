//! Finds the tiles of attention in which a mask leaves no weight, without computing their scores.
//!
//! The operands' magnitudes bound each score. A logit is monotonic in its score, so it is at most its
//! value at an end of that range. If that is far below what each query has seen, every weight would be
//! exactly 0. So masks, biases and padding of any form are found, and skipping changes no result.

use rexla_host::{Level, vectorized};

use super::indirection::Rows;
use super::tiling::{Block, Tiler};
use crate::simd::View;

/// A logit this far below the greatest has a weight under `2^-125`, which the online softmax makes 0.
const NEGLIGIBLE: f32 = 88.0;

/// Covers the rounding of a score's sum.
const SLACK: f32 = 1.01;

#[derive(Clone, Copy)]
pub(super) struct Masking {
    pub level: Level,
    /// Whether a logit is known to rise with its score.
    pub is_rising: bool,
    pub depth: usize,
}

impl Masking {
    /// The greatest magnitude, or NaN if there is one.
    ///
    /// # Safety
    /// The rows are that many, of so many `f32` or `bf16` lanes.
    pub unsafe fn magnitude(self, (rows, [count, lanes]): (Rows, [usize; 2])) -> f32 {
        let Rows::Strided(view) = rows else { return f32::NAN };
        macro_rules! greatest {
            ($bits:ty) => {{
                // SAFETY: the caller's promise.
                let row = |at| unsafe { std::slice::from_raw_parts(view.at(at, 0).cast::<$bits>(), lanes) };
                let with_row = |all, at| row(at).iter().fold(all, |all, it| (it & <$bits>::MAX >> 1).max(all));
                u32::from(vectorized!(self.level, _ => (0..count).fold(0, with_row))) << (32 - <$bits>::BITS)
            }};
        }
        f32::from_bits(if view.lane_stride == 2 { greatest!(u16) } else { greatest!(u32) })
    }

    /// No score of operands of these magnitudes has a greater one.
    pub fn bound(self, queries: f32, keys: f32) -> f32 {
        queries * keys * self.depth as f32 * SLACK + f32::MIN_POSITIVE
    }

    /// `state` is the band's online softmax. `keys` gives the keys' magnitude, or NaN if a value is not
    /// finite, since a weight of 0 then gives NaN.
    ///
    /// # Safety
    /// As for [`Tiler::fill`] of `scores`, which it overwrites. `queries` has the band's rows.
    pub unsafe fn is_empty(
        self,
        (logits, scores): (&mut Tiler, View),
        block @ [band, slice]: Block,
        point: &mut [i64],
        (queries, state): (Rows, &[[f32; 2]]),
        keys: impl FnOnce() -> f32,
    ) -> bool {
        // SAFETY: the caller's promise.
        let row = |view: View, row, length| unsafe {
            std::slice::from_raw_parts_mut(view.at(row, 0).cast::<f32>(), length)
        };
        let mut is_negligible = |block @ [rows, lanes]: Block, score: f32| {
            (0..rows.len()).for_each(|at| row(scores, at, lanes.len()).fill(score));
            // SAFETY: the block is within the caller's.
            unsafe { logits.fill(block, scores, point) };
            let limits = state[rows.start - band.start..].iter().map(|it| it[0] - NEGLIGIBLE);
            vectorized!(self.level, _ => limits.zip(0..rows.len()).all(|(limit, at)| {
                row(scores, at, lanes.len()).iter().fold(true, |all, &logit| all & (logit < limit))
            }))
        };
        // A causal mask leaves this corner last, and one look there is enough for most other tiles.
        if !is_negligible([&(band.end - 1..band.end), &(slice.start..slice.start + 1)], 0.0) {
            return false;
        }
        // SAFETY: the caller's promise.
        let of_queries = unsafe { self.magnitude((queries, [band.len(), self.depth])) };
        let bound = self.bound(of_queries, keys());
        bound.is_finite()
            && is_negligible(block, bound)
            && (self.is_rising || is_negligible(block, -bound))
    }
}
