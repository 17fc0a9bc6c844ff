//! `log` and `log1p`, and the logarithms of pairs that other functions are built on.
//!
//! All write `x = m 2^e` with `m` near 1 and add `e ln(2)` to `log(m)`. The special values come
//! from [`Num::split`], which returns them as `e`.

use crate::Arith;
use crate::number::Num;
use crate::pair::Pair;
use crate::tables::{LN_2, LOG, LOG_ODD, TWO_THIRDS};

/// The natural logarithm.
#[inline(always)]
pub fn log<A: Arith>(a: A, x: A::Float) -> A::Float {
    let (m, e) = Num { a, raw: x }.split();
    let f = m - 1.0;
    e.fma(LN_2.of::<A>()[0], (f * f).fma(f.polynomial(LOG), f)).raw
}

/// `log(1 + x)`, accurate near zero.
#[inline(always)]
pub fn log1p<A: Arith>(a: A, x: A::Float) -> A::Float {
    let x = Num { a, raw: x };
    x.eq(0.0).select(x, log_of_pair(Pair::sum(x, 1.0), x.constant(0.0))).raw
}

/// `log(x 2^doublings)`. Where `x.hi` is zero or infinite, `x.lo` may be anything.
#[inline(always)]
pub(crate) fn log_of_pair<A: Arith>(x: Pair<A>, doublings: Num<A>) -> Num<A> {
    let ln_2 = LN_2.of::<A>();
    let (m, e) = x.hi.split();
    let (f, e) = (m - 1.0, e + doublings);
    let small = e.fma(ln_2[1], x.lo / x.hi);
    let small = small.abs().lt(1.0).select(small, 0.0);
    e.fma(ln_2[0], f + (f * f).fma(f.polynomial(LOG), small))
}

/// `log(x)` with about eleven bits to spare, which `pow` spends on its exponent.
///
/// An infinite or NaN result is in `hi`.
#[inline(always)]
pub(crate) fn log_as_pair<A: Arith>(x: Num<A>) -> Pair<A> {
    let (m, e) = x.split();
    // log(m) = 2 atanh(s) with s = (m - 1) / (m + 1).
    let s = Pair::ordered_sum(x.constant(1.0), m).dividing(m - 1.0);
    let z = s * s;
    let two_thirds = Pair::constant(x, TWO_THIRDS);
    let series = Pair::ordered_sum(two_thirds.hi, z.hi * z.hi.polynomial(LOG_ODD));
    let log_m = s.scaled(2.0) + s * z * series.plus_small(two_thirds.lo);
    let sum = (Pair::constant(x, LN_2).times(e) + log_m).normalized();
    Pair { hi: e.abs().lt(f64::INFINITY).select(sum.hi, e), lo: sum.lo }
}
