//! Values held as the sum of two floats, for the steps that need about twice the precision.
//!
//! `lo` is within a few ULP of `hi` unless a function says otherwise. An infinite `hi` usually
//! comes with a NaN `lo`, so callers settle infinities apart.

use std::ops::{Add, Div, Mul, Neg};

use crate::Arith;
use crate::format::two_to;
use crate::number::{Num, Operand, Table};

#[derive(Clone, Copy)]
pub(crate) struct Pair<A: Arith> {
    pub hi: Num<A>,
    pub lo: Num<A>,
}

impl<A: Arith> Pair<A> {
    /// The first two terms of a split constant, under the arithmetic of `like`.
    #[inline(always)]
    pub fn constant(like: Num<A>, table: Table) -> Self {
        Pair { hi: like.constant(table.of::<A>()[0]), lo: like.constant(table.of::<A>()[1]) }
    }

    /// `x + y`, exactly.
    #[inline(always)]
    pub fn sum(x: Num<A>, y: impl Operand<A>) -> Self {
        let y = x.with(y.lanes(x.a));
        let hi = x + y;
        let from_y = hi - x;
        Pair { hi, lo: (x - (hi - from_y)) + (y - from_y) }
    }

    /// `large + small`, exactly, in half the steps: `large` is zero or has the greater exponent.
    #[inline(always)]
    pub fn ordered_sum(large: Num<A>, small: Num<A>) -> Self {
        let hi = large + small;
        Pair { hi, lo: (large - hi) + small }
    }

    /// `x * y`, exactly unless it underflows.
    #[inline(always)]
    pub fn product(x: Num<A>, y: impl Operand<A>) -> Self {
        let hi = x * y;
        Pair { hi, lo: x.fma(y, -hi) }
    }

    /// Adds a term small enough to belong to `lo`.
    #[inline(always)]
    pub fn plus_small(self, small: Num<A>) -> Self {
        Pair { hi: self.hi, lo: self.lo + small }
    }

    /// Adds any float. After cancellation `lo` may be large: see [`Pair::normalized`].
    #[inline(always)]
    pub fn plus(self, y: impl Operand<A>) -> Self {
        Pair::sum(self.hi, y).plus_small(self.lo)
    }

    /// Multiplies by a float; `hi` is the plain product of `self.hi` and `y`.
    #[inline(always)]
    pub fn times(self, y: Num<A>) -> Self {
        let product = Pair::product(self.hi, y);
        Pair { hi: product.hi, lo: self.lo.fma(y, product.lo) }
    }

    /// Multiplies by a signed power of two, which is exact.
    #[inline(always)]
    pub fn scaled(self, power: impl Operand<A>) -> Self {
        Pair { hi: self.hi * power, lo: self.lo * power }
    }

    /// The same value with `lo` at most half an ULP of `hi`.
    #[inline(always)]
    pub fn normalized(self) -> Self {
        Pair::ordered_sum(self.hi, self.lo)
    }

    /// The nearest float.
    #[inline(always)]
    pub fn rounded(self) -> Num<A> {
        self.hi + self.lo
    }

    /// `numerator / self`.
    #[inline(always)]
    pub fn dividing(self, numerator: Num<A>) -> Self {
        let inverse = 1.0 / self.hi;
        let hi = numerator * inverse;
        let remainder = (-hi).fma(self.lo, (-hi).fma(self.hi, numerator));
        Pair { hi, lo: remainder * inverse }
    }

    /// The square root of zero or of a value above 2^-100.
    #[inline(always)]
    pub fn sqrt(self) -> Self {
        let hi = self.hi.sqrt();
        let remainder = (-hi).fma(hi, self.hi) + self.lo;
        Pair { hi, lo: remainder / (hi + hi).at_least(two_to(-100)) }
    }
}

impl<A: Arith> Neg for Pair<A> {
    type Output = Self;
    #[inline(always)]
    fn neg(self) -> Self {
        Pair { hi: -self.hi, lo: -self.lo }
    }
}

impl<A: Arith> Add for Pair<A> {
    type Output = Self;
    #[inline(always)]
    fn add(self, other: Self) -> Self {
        self.plus(other.hi).plus_small(other.lo)
    }
}

impl<A: Arith> Mul for Pair<A> {
    type Output = Self;
    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        let product = self.times(other.hi);
        Pair { hi: product.hi, lo: self.hi.fma(other.lo, product.lo) }
    }
}

impl<A: Arith> Div for Pair<A> {
    type Output = Self;
    #[inline(always)]
    fn div(self, other: Self) -> Self {
        let inverse = 1.0 / other.hi;
        let hi = self.hi * inverse;
        let remainder = (-hi).fma(other.lo, (-hi).fma(other.hi, self.hi) + self.lo);
        Pair { hi, lo: remainder * inverse }
    }
}
