//! `pow`, `cbrt` and `rsqrt`.
//!
//! `pow` and `cbrt` are within half an ULP before their last rounding for moderate operands, so
//! results such as `pow(3, 2)` and `cbrt(27)` are exact.

use crate::Arith;
use crate::exponential::{exp_limit, exp_parts};
use crate::logarithm::log_as_pair;
use crate::number::Num;
use crate::pair::Pair;
use crate::tables::CBRT;

const CBRT_2: f64 = 1.2599210498948732;

/// `x` to the power `y`, with the special cases of C99.
///
/// The powers 2 and 3 are exactly `x * x` and `(x * x) * x`. The powers 1 and 1/2 are `x` and its square
/// root, and -1 and -1/2 their reciprocals. The compiler puts those in place of a constant exponent, so
/// a program gives the same bits whether or not its exponent is a constant.
#[inline(always)]
pub fn pow<A: Arith>(a: A, x: A::Float, y: A::Float) -> A::Float {
    let (x, y) = (Num { a, raw: x }, Num { a, raw: y });
    let limit = exp_limit::<A>();
    // Zero and infinite operands give an infinite exponent, which the clamp turns into 0 or Inf.
    let exponent = log_as_pair(x.abs()).times(y);
    let small = exponent.hi.abs().lt(limit).select(exponent.lo, 0.0);
    let (p, n) = exp_parts(exponent.hi.at_most(limit).at_least(-limit), small);
    let magnitude = p.hi.scale(n);

    let half = y * 0.5;
    let integer = y.round_even().eq(y);
    let odd = integer & !half.round_even().eq(half);
    let signed = magnitude.times_sign_of(odd.select(x, 0.0));
    let complex = x.lt(0.0) & x.gt(f64::NEG_INFINITY) & !integer;
    let one = y.eq(0.0) | x.eq(1.0) | (x.eq(-1.0) & y.abs().eq(f64::INFINITY));
    let general = one.select(1.0, complex.select(f64::NAN, signed));
    let is_root = y.abs().eq(0.5);
    let [power] = a.when(
        (is_root | y.abs().eq(1.0)).mask(),
        [y.eq(2.0).select(x * x, y.eq(3.0).select(x * x * x, general)).raw],
        #[inline(always)]
        || {
            let root = x.eq(f64::NEG_INFINITY).select(f64::INFINITY, x.sqrt().abs());
            let base = is_root.select(root, x);
            [y.lt(0.0).select(x.constant(1.0) / base, base).raw]
        },
    );
    power
}

/// The real cube root.
#[inline(always)]
pub fn cbrt<A: Arith>(a: A, x: A::Float) -> A::Float {
    let x = Num { a, raw: x };
    let (m, e) = x.abs().split();
    let third = (e * (1.0 / 3.0)).round_even();
    let left = third.fma(-3.0, e);
    let factor = left.gt(0.0).select(CBRT_2, left.lt(0.0).select(1.0 / CBRT_2, 1.0));
    let guess = (m - 1.0).polynomial(CBRT) * factor;
    // One Newton step on an exact residual doubles the guess's precision.
    let square = Pair::product(guess, guess);
    let residual = square.lo.fma(guess, square.hi.fma(guess, -(m * left.power_of_two())));
    let root = (residual / square.hi).fma(-1.0 / 3.0, guess) * third.power_of_two();
    e.abs().lt(f64::INFINITY).select(root.times_sign_of(x), x).raw
}

/// `1 / sqrt(x)`. Its two roundings stay within 1.5 ULP.
#[inline(always)]
pub fn rsqrt<A: Arith>(a: A, x: A::Float) -> A::Float {
    a.div(a.float(1.0), a.sqrt(x))
}
