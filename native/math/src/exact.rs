//! `round` and `rem`, whose results are always floats and so carry no error at all.

use crate::Arith;
use crate::number::Num;

/// The nearest integer, with halves rounded away from zero.
#[inline(always)]
pub fn round<A: Arith>(a: A, x: A::Float) -> A::Float {
    let x = Num { a, raw: x };
    let v = x.abs();
    let even = v.round_even();
    (v - even).eq(0.5).select(even + 1.0, even).times_sign_of(x).raw
}

/// C's `fmod`: what is left of `x` after a whole number of `y`, with the sign of `x`.
///
/// This is long division by nearly a significand at a time, so ordinary operands take one step.
#[inline(always)]
pub fn rem<A: Arith>(a: A, x: A::Float, y: A::Float) -> A::Float {
    let x = Num { a, raw: x };
    let (v, divisor) = (x.abs(), x.with(y).abs());
    let defined = v.lt(f64::INFINITY) & divisor.gt(0.0);
    let significand = divisor.significand();
    let [left] = a.repeat(
        (defined & v.ge(divisor)).mask(),
        [v.raw],
        #[inline(always)]
        |[left]| {
            let left = x.with(left);
            // The divisor, doubled until the quotient is an integer that a float holds.
            let raised = significand * left.binade() * (4.0 / Num::<A>::UNIT);
            let step = raised.gt(divisor).select(raised, divisor);
            // Smaller than the step and a multiple of its ULP, so exact.
            let signed = (-(left / step).round_even()).fma(step, left);
            let left = signed.lt(0.0).select(signed + step, signed);
            ([left.raw], left.ge(divisor).mask())
        },
    );
    defined.select(x.with(left).times_sign_of(x), f64::NAN).raw
}
