//! The hyperbolic functions and their inverses.
//!
//! The odd ones work on `|x|` and restore the sign last, which keeps the sign of zero. All but
//! `tanh` follow their textbook formula in [`Pair`] arithmetic, which absorbs its cancellation.

use std::f64::consts::{LN_2, LOG2_E};

use crate::Arith;
use crate::exponential::{exp_limit, exp_parts};
use crate::logarithm::log_of_pair;
use crate::number::Num;
use crate::pair::Pair;
use crate::tables::{TANH, TANH_EXP};

/// The hyperbolic tangent.
#[inline(always)]
pub fn tanh<A: Arith>(a: A, x: A::Float) -> A::Float {
    let x = Num { a, raw: x };
    let v = x.abs().at_most(20.0);
    let z = v * v;
    let near_zero = (v * z).fma(z.polynomial(TANH), v);

    // With s = 2^n and e^(2v) = e^(2r) / s, tanh(v) = 1 - 2 s / (s + e^(2r)). The quotient's error
    // shrinks with the quotient, so a short polynomial and one term of ln(2) are enough.
    let offset = Num::<A>::ROUNDER + Num::<A>::BIAS;
    let biased = v.fma(-2.0 * LOG2_E, offset);
    let r = (biased - offset).fma(0.5 * LN_2, v);
    let s = biased.biased_power();
    let near_one = (s / r.fma(r.polynomial(TANH_EXP), s + 1.0)).fma(-2.0, 1.0);
    v.lt(0.55).select(near_zero, near_one).times_sign_of(x).raw
}

/// `(e^v + sign e^-v) / 2` for `v >= 0`, finite wherever the result is.
#[inline(always)]
fn half_sum_of_exponentials<A: Arith>(v: Num<A>, sign: f64) -> Num<A> {
    let (p, n) = exp_parts(v.at_most(exp_limit::<A>()), v.constant(0.0));
    let ratio = (n * -2.0).at_least(-80.0).power_of_two();
    (p + p.dividing(ratio * sign)).rounded().scale(n - 1.0)
}

/// The hyperbolic sine.
#[inline(always)]
pub fn sinh<A: Arith>(a: A, x: A::Float) -> A::Float {
    let x = Num { a, raw: x };
    let v = x.abs();
    v.lt(Num::<A>::TINY).select(v, half_sum_of_exponentials(v, -1.0)).times_sign_of(x).raw
}

/// The hyperbolic cosine.
#[inline(always)]
pub fn cosh<A: Arith>(a: A, x: A::Float) -> A::Float {
    half_sum_of_exponentials(Num { a, raw: x }.abs(), 1.0).raw
}

/// `log(v + sqrt(v^2 + one))`, where `one` is 1 or -1.
#[inline(always)]
fn log_of_root_sum<A: Arith>(v: Num<A>, one: f64) -> Num<A> {
    let sum = Pair::product(v, v).plus(one).normalized().sqrt().plus(v).normalized();
    // Long before v^2 overflows, the sum is 2v to full precision.
    let huge = v.gt(1.0 / Num::<A>::TINY);
    let argument = Pair { hi: huge.select(v, sum.hi), lo: huge.select(0.0, sum.lo) };
    log_of_pair(argument, huge.select(1.0, 0.0))
}

/// The inverse hyperbolic sine.
#[inline(always)]
pub fn asinh<A: Arith>(a: A, x: A::Float) -> A::Float {
    let x = Num { a, raw: x };
    let v = x.abs();
    v.lt(Num::<A>::TINY).select(v, log_of_root_sum(v, 1.0)).times_sign_of(x).raw
}

/// The inverse hyperbolic cosine; NaN below 1.
#[inline(always)]
pub fn acosh<A: Arith>(a: A, x: A::Float) -> A::Float {
    let x = Num { a, raw: x };
    x.ge(1.0).select(log_of_root_sum(x, -1.0), f64::NAN).raw
}

/// The inverse hyperbolic tangent; infinite at ±1 and NaN beyond.
#[inline(always)]
pub fn atanh<A: Arith>(a: A, x: A::Float) -> A::Float {
    let x = Num { a, raw: x };
    let (v, one) = (x.abs(), x.constant(1.0));
    let ratio = Pair::ordered_sum(one, v) / Pair::ordered_sum(one, -v);
    let result = log_of_pair(ratio, x.constant(0.0)) * 0.5;
    v.lt(Num::<A>::TINY).select(v, result).times_sign_of(x).raw
}
