//! `erf`, `erfc` and `erf_inv`.
//!
//! Each factors out its growth or decay, so that a polynomial supplies only a small correction and
//! its rounding errors count for little. The tables state the exact forms.

use crate::Arith;
use crate::exponential::exp_parts;
use crate::logarithm::log_as_pair;
use crate::number::{Num, by_width};
use crate::pair::Pair;
use crate::tables::{ERF, ERF_INV, ERF_INV_TAIL, ERF_TAIL, ERFC};

/// The error function.
#[inline(always)]
pub fn erf<A: Arith>(a: A, x: A::Float) -> A::Float {
    let x = Num { a, raw: x };
    let v = x.abs().at_most(by_width::<A, _>(4.0, 6.0));
    let near_zero = v.fma((v * v).polynomial(ERF), v);
    // The fourth root of erfc decays gently enough for a polynomial, which saves an exponential.
    let root = (v - 1.0).polynomial(ERF_TAIL);
    let square = root * root;
    let near_one = (-square).fma(square, 1.0);
    v.lt(1.0).select(near_zero, near_one).times_sign_of(x).raw
}

/// `1 - erf(x)`, with its full relative accuracy down into the denormals.
#[inline(always)]
pub fn erfc<A: Arith>(a: A, x: A::Float) -> A::Float {
    let x = Num { a, raw: x };
    let one = x.constant(1.0);
    let difference = Pair::ordered_sum(one, -x);
    let near_zero = difference.hi + (-x).fma((x * x).polynomial(ERF), difference.lo);

    let v = x.abs().at_most(by_width::<A, _>(10.5, 27.5));
    let exponent = Pair::product(-v, v);
    let (gaussian, n) = exp_parts(exponent.hi, exponent.lo);
    let factor = Pair::ordered_sum(one, ((v - 2.0) / (v + 2.0)).polynomial(ERFC));
    let tail = (gaussian * factor / Pair::sum(v + v, 1.0)).rounded().scale(n);
    v.lt(0.47).select(near_zero, x.lt(0.0).select(2.0 - tail, tail)).raw
}

/// The inverse of [`erf`]; infinite at ±1 and NaN beyond.
#[inline(always)]
pub fn erf_inv<A: Arith>(a: A, x: A::Float) -> A::Float {
    let x = Num { a, raw: x };
    let v = x.abs();
    let gap = Pair::product(-v, v).plus(1.0).normalized();
    // log(1 + t) for the gap's relative low part: near zero that part is all of w.
    let t = gap.lo / gap.hi;
    let w = -log_as_pair(gap.hi).plus((t * -0.5).fma(t, t)).normalized();
    let root = w.sqrt();
    let [correction] = a.when(
        w.hi.gt(5.0).mask(),
        [(w.hi - 2.5).polynomial(ERF_INV).raw],
        #[inline(always)]
        || [(1.0 / root.hi - 0.3125).polynomial(ERF_INV_TAIL).raw],
    );
    let result = root.hi + root.hi.fma(x.with(correction), root.lo);
    let linear = v * (1.0 / std::f64::consts::FRAC_2_SQRT_PI);
    let finite = v.lt(Num::<A>::TINY).select(linear, result);
    v.eq(1.0).select(f64::INFINITY, finite).times_sign_of(x).raw
}
