//! Finds the tiles of attention in which a mask leaves no weight, without computing their scores.
//!
//! The operands' magnitudes bound each score. A logit is monotonic in its score, so it is at most its
//! value at an end of that range. If that is far below what each query has seen, every weight would be
//! exactly 0. So masks, biases and padding of any form are found, and skipping changes no result.

use rexla_host::{Level, vectorized};
use rexla_ir::Kernel;
use rexla_ir::kernel::{Scalar, ValueId};
use rexla_runtime::{Address, Result};

use super::indirection::Rows;
use super::operand_a::ReaderA;
use super::tiling::{Block, Tiler, Tiling, fill};
use crate::arena::Arena;
use crate::simd::{BAND_ROWS, View};
use crate::skeleton::config::Config;
use crate::skeleton::grid::{Grid, pieces};

/// Covers the rounding of a score's sum.
const SLACK: f32 = 1.01;

pub(super) struct Masking {
    level: Level,
    /// Whether a logit is known to rise with its score.
    is_rising: bool,
    depth: usize,
    /// The logits of one score, and of a block. Apart, each keeps the values that it has hoisted.
    programs: [Tiling; 2],
}

/// Whether a value needs a float that is loaded for each key, other than for `logit`. That may be NaN,
/// which a weight of 0 does not hide.
pub(super) fn loads_a_factor(
    kernel: &Kernel,
    values: impl IntoIterator<Item = ValueId>,
    logit: ValueId,
    keys: &Grid,
) -> bool {
    let dependence = kernel.dependence();
    kernel.slice_until(values, |id| id == logit).into_iter().any(|id| {
        let value = kernel.value(id);
        value.dtype.is_float()
            && matches!(value.scalar, Scalar::Load { .. })
            && dependence[id.index()].intersects(keys.axes())
    })
}

impl Masking {
    /// `grids` are the queries, the keys and the depth.
    pub fn new(
        kernel: &Kernel,
        config: Config,
        [score, logit]: [ValueId; 2],
        is_rising: bool,
        [queries, keys, depth]: [&Grid; 3],
        slice: usize,
    ) -> Self {
        let program =
            |size| Tiling::after(kernel, config, (score, Some(logit)), [queries, keys], size);
        Self {
            level: config.level,
            is_rising,
            depth: depth.count,
            programs: [[1, 1], [BAND_ROWS, slice]].map(program),
        }
    }

    /// The greatest magnitude, or NaN if there is one.
    ///
    /// # Safety
    /// The rows are that many, of so many `f32` or `bf16` lanes.
    pub unsafe fn magnitude(&self, (rows, [count, lanes]): (Rows, [usize; 2])) -> f32 {
        let Rows::Strided(view) = rows else { return f32::NAN };
        macro_rules! greatest {
            ($bits:ty) => {{
                // SAFETY: the caller's promise.
                let row = |at| unsafe { std::slice::from_raw_parts(view.at(at, 0).cast::<$bits>(), lanes) };
                let mut greatest = 0;
                vectorized!(self.level, _ => for at in 0..count {
                    greatest = row(at).iter().fold(greatest, |all, it| (it & <$bits>::MAX >> 1).max(all));
                });
                u32::from(greatest) << (32 - <$bits>::BITS)
            }};
        }
        f32::from_bits(if view.lane_stride == 2 { greatest!(u16) } else { greatest!(u32) })
    }

    /// The same over a block of an operand, which is read in pieces of at most `step` steps of K.
    ///
    /// # Safety
    /// As for [`ReaderA::read`] of each band and piece.
    pub unsafe fn magnitude_of(
        &self,
        operand: &mut ReaderA,
        [rows, depth]: Block,
        step: usize,
        point: &mut [i64],
    ) -> f32 {
        let mut greatest = 0;
        for band in pieces(rows.clone(), BAND_ROWS) {
            for piece in pieces(depth.clone(), step) {
                // SAFETY: the caller's promise.
                let own = unsafe {
                    self.magnitude((operand.read(&band, &piece, point), [band.len(), piece.len()]))
                };
                greatest = own.to_bits().max(greatest);
            }
        }
        f32::from_bits(greatest)
    }

    /// No score of operands of these magnitudes has a greater one.
    pub fn bound(&self, queries: f32, keys: f32) -> f32 {
        queries * keys * self.depth as f32 * SLACK + f32::MIN_POSITIVE
    }
}

/// One thread's registers for a [`Masking`].
pub(super) struct Probe<'a> {
    pub masking: &'a Masking,
    tilers: [Tiler<'a>; 2],
    /// A band by a slice, which it overwrites.
    scores: View,
}

impl<'a> Probe<'a> {
    pub fn new(
        masking: &'a Masking,
        scores: View,
        buffers: &'a [Address],
        scratch: &mut Arena,
    ) -> Result<Self> {
        let [one, all] = &masking.programs;
        Ok(Self {
            masking,
            tilers: [Tiler::new(one, buffers, scratch)?, Tiler::new(all, buffers, scratch)?],
            scores,
        })
    }

    /// A quick look at the corners that a causal mask leaves last, which is enough for most blocks that
    /// are not empty. `limit` takes a row of the block.
    ///
    /// # Safety
    /// The block is in the domain, and within a band and a slice.
    pub unsafe fn may_be_below(
        &mut self,
        [band, slice]: Block,
        point: &mut [i64],
        limit: impl Fn(usize) -> f32,
    ) -> bool {
        [[band.end - 1, slice.start], [band.start, slice.end - 1]].into_iter().all(|[row, lane]| {
            // SAFETY: the corner is in the block.
            unsafe {
                self.at_score(0, [&(row..row + 1), &(lane..lane + 1)], point, 0.0, |_| {
                    limit(row - band.start)
                })
            }
        })
    }

    /// Whether each logit is below its row's limit, for any score up to `bound` in magnitude.
    ///
    /// # Safety
    /// As for [`Probe::may_be_below`].
    pub unsafe fn is_below(
        &mut self,
        block: Block,
        point: &mut [i64],
        bound: f32,
        limit: impl Fn(usize) -> f32,
    ) -> bool {
        // SAFETY: the caller's promise.
        bound.is_finite()
            && unsafe {
                self.at_score(1, block, point, bound, &limit)
                    && (self.masking.is_rising || self.at_score(1, block, point, -bound, &limit))
            }
    }

    unsafe fn at_score(
        &mut self,
        tiler: usize,
        block: Block,
        point: &mut [i64],
        score: f32,
        limit: impl Fn(usize) -> f32,
    ) -> bool {
        let [rows, lanes] = block.map(|it| it.len());
        // SAFETY: the caller's promise, and the logits have contiguous lanes.
        unsafe {
            fill(self.masking.level, self.scores, [rows, lanes], score);
            let logits = self.tilers[tiler].apply(block, self.scores, point);
            let mut is_below = true;
            vectorized!(self.masking.level, _ => for row in 0..rows {
                let (logits, limit) = (std::slice::from_raw_parts(logits.at(row, 0).cast::<f32>(), lanes), limit(row));
                is_below = logits.iter().fold(is_below, |all, &logit| all & (logit < limit));
            });
            is_below
        }
    }
}
