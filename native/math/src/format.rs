//! Everything that knows how a float is laid out in bits: signs, exponents and powers of two.
//!
//! Integers stay in floats, because conversion instructions disagree on NaN and on overflow.
//! Adding [`Num::ROUNDER`] rounds a small value to an integer and leaves it in the low bits.
//! What these methods make of a NaN is arbitrary: a caller must carry the NaN by another route.

use crate::Arith;
use crate::number::{Cond, Num};

/// 2^n, for the exponent of a normal f64.
pub(crate) const fn two_to(n: i32) -> f64 {
    f64::from_bits(((n + 1023) as u64) << 52)
}

impl<A: Arith> Num<A> {
    /// The stored bits of the significand, one fewer than its precision.
    pub const FRACTION_BITS: u32 = if A::DOUBLE { 52 } else { 23 };
    pub const BIAS: f64 = if A::DOUBLE { 1023.0 } else { 127.0 };
    /// The reciprocal of the spacing of floats just above 1.
    pub const UNIT: f64 = two_to(Self::FRACTION_BITS as i32);
    /// The middle of the binade in which floats are the integers.
    pub const ROUNDER: f64 = 1.5 * Self::UNIT;
    /// Below this, `x^2` is under half an ULP of 1, so `x + c x^3` rounds to about `x`.
    pub const TINY: f64 = two_to(if A::DOUBLE { -27 } else { -12 });

    const MIN_NORMAL: f64 = two_to(1 - Self::BIAS as i32);
    const SIGN_MASK: u64 = if A::DOUBLE { 1 << 63 } else { 1 << 31 };
    const FRACTION_MASK: u64 = (1 << Self::FRACTION_BITS) - 1;

    #[inline(always)]
    fn bits_of(value: f64) -> u64 {
        if A::DOUBLE { value.to_bits() } else { (value as f32).to_bits().into() }
    }

    #[inline(always)]
    fn bits(self) -> A::Int {
        self.a.as_int(self.raw)
    }

    #[inline(always)]
    fn with_bits(self, bits: A::Int) -> Self {
        self.with(self.a.as_float(bits))
    }

    /// `self`, negated where the sign bit of `other` is set.
    #[inline(always)]
    pub fn times_sign_of(self, other: Self) -> Self {
        let a = self.a;
        self.with_bits(a.xor(self.bits(), a.and(other.bits(), a.int(Self::SIGN_MASK))))
    }

    /// Whether the given bit of the integer `self` is set, in two's complement.
    #[inline(always)]
    pub fn has_bit(self, bit: u32) -> Cond<A> {
        let a = self.a;
        let isolated = a.and((self + Self::ROUNDER).bits(), a.int(1 << bit));
        self.with_bits(a.shl(isolated, Self::FRACTION_BITS)).gt(0.0)
    }

    /// 2^n, where `self` is `n + ROUNDER + BIAS` and the result is normal.
    #[inline(always)]
    pub fn biased_power(self) -> Self {
        self.with_bits(self.a.shl(self.bits(), Self::FRACTION_BITS))
    }

    /// 2^self, for an integer that gives a normal result.
    #[inline(always)]
    pub fn power_of_two(self) -> Self {
        (self + (Self::ROUNDER + Self::BIAS)).biased_power()
    }

    /// `self * 2^n`, where `biased` is `n + ROUNDER + 2 BIAS`.
    ///
    /// Two factors of half the exponent each let the product overflow, or round into the
    /// denormals, where 2^n is not itself a float.
    #[inline(always)]
    pub fn scale_biased(self, biased: Self) -> Self {
        let a = self.a;
        let first = a.shl(a.shr(biased.bits(), 1), Self::FRACTION_BITS);
        let second = a.int_sub(a.shl(biased.bits(), Self::FRACTION_BITS), first);
        self * self.with_bits(first) * self.with_bits(second)
    }

    /// `self * 2^n`, for an integer up to about twice the exponent range.
    #[inline(always)]
    pub fn scale(self, n: Self) -> Self {
        self.scale_biased(n + (Self::ROUNDER + 2.0 * Self::BIAS))
    }

    /// The largest power of two not above a positive normal `self`; zero for a denormal.
    #[inline(always)]
    pub fn binade(self) -> Self {
        let a = self.a;
        self.with_bits(a.and(self.bits(), a.int(Self::bits_of(f64::INFINITY))))
    }

    /// A positive finite `self`, scaled by a power of two into [1, 2).
    #[inline(always)]
    pub fn significand(self) -> Self {
        let a = self.a;
        let normal = self.lt(Self::MIN_NORMAL).select(self * Self::UNIT, self);
        let fraction = a.and(normal.bits(), a.int(Self::FRACTION_MASK));
        self.with_bits(a.or(fraction, a.int(Self::bits_of(1.0))))
    }

    /// `(m, e)` with `self = m 2^e` and `m` within a factor of sqrt(2) of 1.
    ///
    /// Where `self` is not positive and finite, `e` is its logarithm (an infinity or NaN) and `m`
    /// is some value in the same range.
    #[inline(always)]
    pub fn split(self) -> (Self, Self) {
        let a = self.a;
        let offset = Self::UNIT + Self::BIAS;
        let ordinary = self.ge(Self::MIN_NORMAL) & self.lt(f64::INFINITY);
        let [normal, offset] = a.when(
            (!ordinary).mask(),
            [self.raw, a.float(offset)],
            #[inline(always)]
            || {
                let denormal = offset + f64::from(Self::FRACTION_BITS);
                let positive = self.lt(1.0).select(denormal, f64::NEG_INFINITY);
                let other = self.eq(0.0).select(f64::INFINITY, f64::NAN);
                [(self * Self::UNIT).raw, self.gt(0.0).select(positive, other).raw]
            },
        );
        // Moves the step of the exponent field from 1 down to sqrt(1/2).
        let low = Self::bits_of(std::f64::consts::FRAC_1_SQRT_2);
        let moved = a.int_add(a.as_int(normal), a.int(Self::bits_of(1.0) - low));
        let m = a.int_add(a.and(moved, a.int(Self::FRACTION_MASK)), a.int(low));
        let e = a.or(a.shr(moved, Self::FRACTION_BITS), a.int(Self::bits_of(Self::UNIT)));
        (self.with_bits(m), self.with_bits(e) - self.with(offset))
    }
}
