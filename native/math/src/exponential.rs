//! `exp`, `expm1` and `sigmoid`.
//!
//! All write `x = n ln(2) + r` with `|r| <= ln(2) / 2` and take `e^r` from a polynomial. The
//! argument is clamped first, to just past overflow and underflow, so that `n` fits an exponent
//! and infinities need no case of their own. A NaN travels through `r`.

use std::f64::consts::LOG2_E;

use crate::Arith;
use crate::format::two_to;
use crate::number::{Num, by_width};
use crate::pair::Pair;
use crate::tables::{EXP, EXP_TAIL, LN_2};

/// A magnitude at which `e^x` is surely infinite and `e^-x` surely zero.
#[inline(always)]
pub(crate) fn exp_limit<A: Arith>() -> f64 {
    by_width::<A, _>(112.0, 760.0)
}

/// `(p, n)` with `e^(x + small) = p 2^n`, good to about a fifth of an ULP.
///
/// `|x|` is at most [`exp_limit`], and `small` within a few ULP of it.
#[inline(always)]
pub(crate) fn exp_parts<A: Arith>(x: Num<A>, small: Num<A>) -> (Pair<A>, Num<A>) {
    let ln_2 = LN_2.of::<A>();
    let n = x.fma(LOG2_E, Num::<A>::ROUNDER) - Num::<A>::ROUNDER;
    let exact = n.fma(-ln_2[0], x);
    let rest = n.fma(-ln_2[1], small);
    let r = exact + rest;
    let tail = (r * r).fma(r.polynomial(EXP_TAIL), rest);
    (Pair::ordered_sum(x.constant(1.0), exact).plus_small(tail).normalized(), n)
}

/// `e^x`.
#[inline(always)]
pub fn exp<A: Arith>(a: A, x: A::Float) -> A::Float {
    let x = Num { a, raw: x }.at_most(exp_limit::<A>()).at_least(-exp_limit::<A>());
    let ln_2 = LN_2.of::<A>();
    let offset = Num::<A>::ROUNDER + 2.0 * Num::<A>::BIAS;
    let biased = x.fma(LOG2_E, offset);
    let n = biased - offset;
    let r = n.fma(-ln_2[1], n.fma(-ln_2[0], x));
    r.fma(r.polynomial(EXP), 1.0).scale_biased(biased).raw
}

/// `e^x - 1`, accurate near zero.
#[inline(always)]
pub fn expm1<A: Arith>(a: A, x: A::Float) -> A::Float {
    let x = Num { a, raw: x };
    let (p, n) = exp_parts(x.at_most(exp_limit::<A>()).at_least(-40.0), x.constant(0.0));
    // Subtracts 1 as 2^-n before scaling, where nothing overflows; past 2^-100 it is negligible.
    let one = (-n).at_least(-100.0).power_of_two();
    x.eq(0.0).select(x, p.plus(-one).rounded().scale(n)).raw
}

/// `1 / (1 + e^-x)`, with its full relative accuracy down into the denormals.
#[inline(always)]
pub fn sigmoid<A: Arith>(a: A, x: A::Float) -> A::Float {
    let x = Num { a, raw: x }.at_most(40.0).at_least(-exp_limit::<A>());
    let ln_2 = LN_2.of::<A>();
    // With s = 2^n and e^-x = e^r / s, the result is s / (s + e^r), in which nothing overflows.
    // s is built too large at first, so that a multiplication takes it into the denormals.
    let headroom = by_width::<A, _>(64, 128);
    let offset = Num::<A>::ROUNDER + Num::<A>::BIAS + f64::from(headroom);
    let biased = x.fma(LOG2_E, offset);
    let n = biased - offset;
    let r = n.fma(ln_2[1], n.fma(ln_2[0], -x));
    let s = biased.biased_power() * two_to(-headroom);
    // Rounding the denominator twice would break the bound, so what 1 + s loses is put back.
    let sum = s + 1.0;
    let lost = s - (sum - 1.0);
    (s / (sum + r.fma(r.polynomial(EXP), lost))).raw
}
