//! The running sum of adjacent floats, with a run in each lane of a vector.
//!
//! It makes the same additions as the general scan, and some of -0, which change nothing. A tree of
//! additions within a vector would be simpler, but could round a sum below the one before it.

use rexla_host::lanes::*;
use rexla_host::{PIECE, vectorized};

use super::FAN;

const _: () = assert!(PIECE <= FAN * FAN * FAN, "a block has three levels");

pub(super) fn block<R: Real>(from: &[R], to: &mut [R]) {
    let (nothing, span) = (-R::default(), R::LANES * FAN);
    vectorized!(simd => {
        let mut high = nothing;
        for (from, to) in from.chunks(FAN * FAN).zip(to.chunks_mut(FAN * FAN)) {
            let (mut low, whole) = (nothing, from.len() - from.len() % span);
            for (from, to) in from.chunks_exact(span).zip(to.chunks_exact_mut(span)) {
                abreast(simd, from, to, high, &mut low);
            }
            for (from, to) in from[whole..].chunks(FAN).zip(to[whole..].chunks_mut(FAN)) {
                let mut total = nothing;
                for (to, &from) in to.iter_mut().zip(from) {
                    total += from;
                    *to = high + (low + total);
                }
                low += total;
            }
            high += low;
        }
    });
}

/// As many runs as lanes. `low` is the total of the earlier runs, since `high` was last added to.
#[inline(always)]
fn abreast<R: Real, S: Simd>(simd: S, from: &[R], to: &mut [R], high: R, low: &mut R) {
    let mut totals = (-R::default()).splat(simd);
    let (mut steps, mut square) = ([totals; FAN], [totals; MOST_LANES]);
    for (number, steps) in steps.chunks_exact_mut(R::LANES).enumerate() {
        for run in 0..R::LANES {
            square[run] = R::load(simd, &from[run * FAN + number * R::LANES..]);
        }
        R::transpose(simd, &mut square);
        for (step, &terms) in steps.iter_mut().zip(&square) {
            totals += terms;
            *step = totals;
        }
    }
    let mut lows = [*low; MOST_LANES];
    for (before, &total) in lows.iter_mut().zip(totals.as_slice()) {
        *before = *low;
        *low += total;
    }
    for (number, steps) in steps.chunks_exact(R::LANES).enumerate() {
        square[..R::LANES].copy_from_slice(steps);
        R::transpose(simd, &mut square);
        for run in 0..R::LANES {
            R::store(square[run] + lows[run] + high, &mut to[run * FAN + number * R::LANES..]);
        }
    }
}
