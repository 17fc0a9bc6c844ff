//! Reduction of an angle to a number of quarter turns and a remainder.
//!
//! The remainder keeps its full relative precision for every finite float, although it can be as
//! small as 2^-30 in f32 and 2^-61 in f64. It is NaN for an infinite or NaN angle.

use std::f64::consts::FRAC_2_PI;

use crate::Arith;
use crate::format::two_to;
use crate::number::{Num, by_width};
use crate::pair::Pair;
use crate::tables::{HALF_PI, TWO_OVER_PI};

/// The digits of 2 / pi that bear on one angle: two span its own bits, and three more outlast the
/// worst cancellation.
const WINDOW: usize = 5;

/// `(n, r)` with `v = n pi/2 + r` modulo whole turns and `|r| <= 0.8`, for `v >= 0`.
#[inline(always)]
pub(crate) fn reduce<A: Arith>(v: Num<A>) -> (Num<A>, Pair<A>) {
    let half_pi = HALF_PI.of::<A>();
    let n = v.fma(FRAC_2_PI, Num::<A>::ROUNDER) - Num::<A>::ROUNDER;
    let exact = n.fma(-half_pi[0], v);
    let r = Pair::product(n, -half_pi[1]).plus(exact);
    let r = Pair::ordered_sum(r.hi, n.fma(-half_pi[2], r.lo));
    let [n, hi, lo] = v.a.when(
        v.gt(two_to(by_width::<A, _>(17, 40))).mask(),
        [n.raw, r.hi.raw, r.lo.raw],
        #[inline(always)]
        || {
            let (n, r) = reduce_huge(v);
            [n.raw, r.hi.raw, r.lo.raw]
        },
    );
    (v.with(n), Pair { hi: v.with(hi), lo: v.with(lo) })
}

/// Payne and Hanek's method: `v 2/pi` modulo 4, from only the digits of 2 / pi that matter.
#[inline(always)]
fn reduce_huge<A: Arith>(v: Num<A>) -> (Num<A>, Pair<A>) {
    let digits = TWO_OVER_PI.of::<A>();
    let base = 2.0 * Num::<A>::UNIT;

    // Once the ULP of `scaled` reaches 4, its product with the leading digit is whole turns, and
    // the window moves on. Selects stand in for a table look-up, which lanes do not have.
    let mut scaled = v * (1.0 / base);
    let mut window = [v; WINDOW];
    for (place, slot) in window.iter_mut().enumerate() {
        *slot = v.constant(digits[place]);
    }
    for first in 1..digits.len() - WINDOW + 1 {
        let advance = scaled.ge(2.0 * base);
        scaled = advance.select(scaled * (1.0 / base), scaled);
        for (place, slot) in window.iter_mut().enumerate() {
            *slot = advance.select(digits[first + place], *slot);
        }
    }

    let mut limbs = [v.constant(0.0); 3];
    for digit in window {
        let product = Pair::product(scaled, digit);
        limbs = add_modulo_four(add_modulo_four(limbs, product.hi), product.lo);
        scaled = scaled * (1.0 / base);
    }
    let n = limbs[0].round_even();
    let fraction = Pair::sum(limbs[0] - n, limbs[1]).plus(limbs[2]).normalized();
    (n, (fraction * Pair::constant(v, HALF_PI)).normalized())
}

/// Adds `term` modulo 4 to a fixed-point number of three limbs.
///
/// The upper two limbs lie on grids that leave five bits for carries, so ten terms add exactly.
#[inline(always)]
fn add_modulo_four<A: Arith>(limbs: [Num<A>; 3], term: Num<A>) -> [Num<A>; 3] {
    let grid = 16.0 / Num::<A>::UNIT;
    let (coarse, fine) = (Num::<A>::ROUNDER * grid, Num::<A>::ROUNDER * grid * grid);
    let term = (term * 0.25).round_even().fma(-4.0, term);
    let top = (term + coarse) - coarse;
    let rest = term - top;
    let middle = (rest + fine) - fine;
    [limbs[0] + top, limbs[1] + middle, limbs[2] + (rest - middle)]
}
