//! The online softmax of FlashAttention. It takes one block of keys at a time, so that the matrix of
//! scores is never stored.
//!
//! Each query keeps its greatest logit so far, and its total weight and weighted values relative to
//! that. The greatest starts as the least finite number, so that minus infinity has no weight, and
//! a row of nothing else ends as 0 / 0.
//!
//! The division by the total comes last. So that large values cannot overflow before it, all weights
//! are scaled by a power of two that keeps their total under 1, and that the division cancels
//! exactly.

use std::f32::consts::{LN_2, LOG2_E};

use fearless_simd::f32x16;
use fearless_simd::prelude::*;
use rexla_ir::ReduceOp;

use super::{View, load, store};
use crate::Level;
use crate::simd::CHUNK;
use rexla_host::level::Isa;

/// Both views have contiguous `f32` lanes, and rows that are padded to whole chunks.
#[derive(Clone, Copy)]
pub(crate) struct SoftmaxArgs {
    /// `rows` by `keys`.
    pub logits: View,
    /// `rows` by `features`.
    pub sums: View,
    /// For each row, its greatest logit and its total weight.
    pub state: *mut [f32; 2],
    pub rows: usize,
    pub keys: usize,
    pub features: usize,
    /// The greatest weight is 2 to the minus this.
    pub headroom: u32,
    /// Whether the state and the sums hold nothing yet.
    pub is_first: bool,
}

impl SoftmaxArgs {
    /// A finished row's [`Statistic`](rexla_ir::kernel::Scalar::Statistic).
    ///
    /// # Safety
    /// The state has the row.
    pub unsafe fn statistic(&self, op: ReduceOp, row: usize) -> f32 {
        // SAFETY: the caller's promise.
        match (op, unsafe { *self.state.add(row) }) {
            (ReduceOp::Max, [greatest, _]) => greatest,
            (_, [_, 0.0]) => f32::NAN,
            (_, [_, total]) => total * 2f32.powi(self.headroom as i32),
        }
    }
}

/// Both loops need the memory that [`SoftmaxArgs`] describes.
#[derive(Clone, Copy)]
pub(crate) struct OnlineSoftmax {
    /// Turns the logits into weights, and scales the sums to match.
    pub weigh: unsafe fn(&SoftmaxArgs),
    /// Divides the sums by the total weight.
    pub normalize: unsafe fn(&SoftmaxArgs),
}

impl OnlineSoftmax {
    pub fn new(level: Level) -> Self {
        at_level!(level, S => Self::of::<S>())
    }

    fn of<S: Isa>() -> Self {
        Self {
            weigh: compiled!(S, |simd, args| weigh::<S>(simd, args)),
            normalize: compiled!(S, |_, args| for row in 0..args.rows {
                let (sums, [_, total]) = (args.sums.at(row, 0), *args.state.add(row));
                for at in 0..args.features.div_ceil(CHUNK) {
                    store(sums, at, load::<f32x16<S>>(sums, at) / total);
                }
            }),
        }
    }
}

/// # Safety
/// As for [`OnlineSoftmax::weigh`].
#[inline(always)]
unsafe fn weigh<S: Isa>(simd: S, args: &SoftmaxArgs) {
    let SoftmaxArgs { logits, sums, state, rows, keys, features, headroom, is_first } = *args;
    let vectors = keys.div_ceil(CHUNK);
    // SAFETY: whole vectors end inside the rows' padding.
    unsafe {
        // The rows' chains overlap when each pass takes all of them.
        for row in 0..rows {
            let (logits, state) = (logits.at(row, 0), &mut *state.add(row));
            for padding in keys..vectors * CHUNK {
                store(logits, padding, f32::NEG_INFINITY);
            }
            let [before, total] = if is_first { [f32::MIN, 0.0] } else { *state };
            let mut greatest = f32x16::<S>::splat(simd, before);
            for at in 0..vectors {
                greatest = greatest.max(load::<f32x16<S>>(logits, at));
            }
            // A NaN may or may not survive this; its own weight is NaN either way.
            let greatest = greatest.reduce_max();
            *state = [greatest, total];
            if !is_first && greatest != before {
                let (scale, sums) =
                    (exp(simd, f32x16::<S>::splat(simd, before - greatest), 0), sums.at(row, 0));
                state[1] *= scale.as_slice()[0];
                for at in 0..features.div_ceil(CHUNK) {
                    store(sums, at, load::<f32x16<S>>(sums, at) * scale);
                }
            }
        }
        for row in 0..rows {
            let (logits, [greatest, total]) = (logits.at(row, 0), &mut *state.add(row));
            let (greatest, mut sum) =
                (f32x16::<S>::splat(simd, *greatest), f32x16::<S>::splat(simd, 0.0));
            for at in 0..vectors {
                let weight = exp(simd, load::<f32x16<S>>(logits, at) - greatest, headroom);
                store(logits, at, weight);
                sum += weight;
            }
            *total += sum.reduce_sum();
        }
    }
}

/// `e^x / 2^halvings` for `x <= 0`, within a relative `(4 + 2|x|) 2^-24`, or 0 where that is below
/// `2^-125`.
#[inline(always)]
fn exp<S: Isa>(simd: S, x: f32x16<S>, halvings: u32) -> f32x16<S> {
    /// Adding this rounds to a whole number, and leaves its biased exponent in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
    /// The Taylor series of `2^r`.
    const SERIES: [f32; 7] = {
        let (mut series, mut power) = ([1.0; 7], 1);
        while power < series.len() {
            series[power] = series[power - 1] * LN_2 / power as f32;
            power += 1;
        }
        series
    };
    let power = x * LOG2_E;
    let rounded = power + ROUNDER;
    let rest = power - (rounded - ROUNDER);
    let mut sum = f32x16::<S>::splat(simd, SERIES[6]);
    for term in (0..6).rev() {
        sum = sum.mul_add(rest, SERIES[term]);
    }
    let scale = f32x16::<S>::from_bits((rounded - halvings as f32).to_bits() << 23);
    power.simd_lt(halvings as f32 - 125.0).select(f32x16::<S>::splat(simd, 0.0), sum * scale)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_are_within_their_bound() {
        let logits: Vec<f32> = (0..1 << 16).map(|step| step as f32 * -0.001_373).collect();
        for level in Level::available() {
            let (mut found, mut state) = (logits.clone(), [0.0; 2]);
            let weights = SoftmaxArgs {
                logits: View::new(found.as_mut_ptr().cast(), 0, size_of::<f32>()),
                sums: View::default(),
                state: &raw mut state,
                rows: 1,
                keys: logits.len(),
                features: 0,
                headroom: 0,
                is_first: true,
            };
            // SAFETY: the level is available, the row is whole chunks, and there are no sums.
            unsafe { (OnlineSoftmax::new(level).weigh)(&weights) };
            for (&x, &found) in logits.iter().zip(&found) {
                let (x, found) = (f64::from(x), f64::from(found));
                let bound = (4.0 - 2.0 * x) * 2f64.powi(-24) * x.exp();
                let is_flushed = found == 0.0 && x.exp() < 2f64.powi(-125);
                assert!(is_flushed || (found - x.exp()).abs() <= bound, "{level:?}: {x}, {found}");
            }
        }
    }
}
