//! The prefix sum of contiguous floats, transposed so that each SIMD lane scans a run of its own.
//!
//! It makes the same additions as the general scan, and some of -0, which change nothing. A
//! Hillis-Steele scan within a vector would be simpler, but could round a sum below the one before
//! it.

use rexla_host::vector::*;
use rexla_host::{Level, TASK_ELEMENTS, vectorized};

use super::FAN_OUT;

const _: () = assert!(TASK_ELEMENTS <= FAN_OUT * FAN_OUT * FAN_OUT, "a block has three levels");

pub(super) fn block<R: Real>(level: Level, from: &[R], to: &mut [R]) {
    let (identity, span) = (-R::default(), R::LANES * FAN_OUT);
    vectorized!(level, simd => {
        let mut high = identity;
        for (from, to) in from.chunks(FAN_OUT * FAN_OUT).zip(to.chunks_mut(FAN_OUT * FAN_OUT)) {
            let (mut low, whole) = (identity, from.len() - from.len() % span);
            for (from, to) in from.chunks_exact(span).zip(to.chunks_exact_mut(span)) {
                transposed_runs(simd, from, to, high, &mut low);
            }
            for (from, to) in from[whole..].chunks(FAN_OUT).zip(to[whole..].chunks_mut(FAN_OUT)) {
                let mut total = identity;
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
fn transposed_runs<R: Real, S: Simd>(simd: S, from: &[R], to: &mut [R], high: R, low: &mut R) {
    let mut totals = (-R::default()).splat(simd);
    let (mut steps, mut tile) = ([totals; FAN_OUT], [totals; MAX_LANES]);
    for (number, steps) in steps.chunks_exact_mut(R::LANES).enumerate() {
        for run in 0..R::LANES {
            tile[run] = R::load(simd, &from[run * FAN_OUT + number * R::LANES..]);
        }
        R::transpose(simd, &mut tile);
        for (step, &terms) in steps.iter_mut().zip(&tile) {
            totals += terms;
            *step = totals;
        }
    }
    let mut lows = [*low; MAX_LANES];
    for (before, &total) in lows.iter_mut().zip(totals.as_slice()) {
        *before = *low;
        *low += total;
    }
    for (number, steps) in steps.chunks_exact(R::LANES).enumerate() {
        tile[..R::LANES].copy_from_slice(steps);
        R::transpose(simd, &mut tile);
        for run in 0..R::LANES {
            R::store(tile[run] + lows[run] + high, &mut to[run * FAN_OUT + number * R::LANES..]);
        }
    }
}
