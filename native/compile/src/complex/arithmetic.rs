//! Complex tensors in formulas: the four operations, the absolute value and the root.
//!
//! Zeros have the signs of the schoolbook formulas. An imaginary part of 0 is exact: it stays 0 beside
//! an infinity, so that a real converted to complex multiplies and divides as the real does.

use std::ops::{Add, Div, Mul, Neg, Sub};

use super::real::{Real, Truth, two_to};

#[derive(Clone, Copy)]
pub(super) struct Complex<'a> {
    pub re: Real<'a>,
    pub im: Real<'a>,
}

pub(super) fn complex<'a>(re: Real<'a>, im: Real<'a>) -> Complex<'a> {
    Complex { re, im }
}

impl<'a> Complex<'a> {
    /// The greater magnitude of the two parts.
    pub fn extent(self) -> Real<'a> {
        self.re.abs().max(self.im.abs())
    }

    /// Whether either part is infinite, even if the other is NaN.
    pub fn is_infinite(self) -> Truth<'a> {
        self.re.is_infinite() | self.im.is_infinite()
    }

    /// A real number, of this one's type.
    pub fn constant(self, value: f64) -> Self {
        complex(self.re.constant(value), self.re.constant(0.0))
    }

    pub fn times_i(self) -> Self {
        complex(-self.im, self.re)
    }

    pub fn over_i(self) -> Self {
        complex(self.im, -self.re)
    }

    /// `other` where the condition holds, and elsewhere this number.
    pub fn unless(self, condition: Truth<'a>, other: Self) -> Self {
        complex(condition.select(other.re, self.re), condition.select(other.im, self.im))
    }

    pub fn scaled(self, factor: Real<'a>) -> Self {
        complex(self.re * factor, self.im * factor)
    }

    /// re² + im², which may overflow or underflow.
    pub fn norm(self) -> Real<'a> {
        self.re * self.re + self.im * self.im
    }

    /// An even power of two that brings the number to where its norm is safe.
    pub fn safe_scale(self) -> Real<'a> {
        let (extent, limit) = (self.extent(), self.re.max_exponent() * 3 / 8);
        let up = extent.lt(two_to(-limit)).select(two_to(2 * limit), 1.0);
        extent.gt(two_to(limit)).select(two_to(-2 * limit), up)
    }

    pub fn abs(self) -> Real<'a> {
        let scale = self.safe_scale();
        self.is_infinite().select(f64::INFINITY, self.scaled(scale).norm().sqrt() / scale)
    }

    /// A power of two after which the sum of the parts neither overflows nor is denormal.
    pub fn headroom(self) -> Real<'a> {
        let (extent, top, bits) = (self.extent(), self.re.max_exponent(), self.re.precision());
        let up = extent.lt(two_to(bits - top)).select(two_to(2 * bits), 1.0);
        extent.gt(two_to(top - 2)).select(0.25, up)
    }

    /// The root with no negative real part. On the cut it lies above the axis, for either zero.
    pub fn sqrt(self) -> Self {
        let (Self { re: x, im: y }, scale) = (self, self.safe_scale());
        let scaled = self.scaled(scale);
        let larger = (0.5 * (scaled.re.abs() + scaled.norm().sqrt())).sqrt() / scale.sqrt();
        let smaller = (y / (2.0 * larger)).or_zero(y.eq(0.0), y);
        let left = complex(smaller, larger);
        let left = left.unless(y.lt(0.0), -left);
        let root = complex(larger, smaller).unless(x.lt(0.0), left);
        root.unless(y.is_infinite(), complex(y.abs(), y))
    }
}

impl Neg for Complex<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        complex(-self.re, -self.im)
    }
}

impl Add for Complex<'_> {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        complex(self.re + other.re, self.im + other.im)
    }
}

impl Sub for Complex<'_> {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        complex(self.re - other.re, self.im - other.im)
    }
}

impl Mul for Complex<'_> {
    type Output = Self;
    fn mul(self, Self { re: c, im: d }: Self) -> Self {
        let Self { re: a, im: b } = self;
        let bd = (b * d).or_zero(b.eq(0.0) | d.eq(0.0), 0.0);
        complex(a * c - bd, a.weighted(d) + c.weighted(b))
    }
}

impl Div for Complex<'_> {
    type Output = Self;

    /// Smith's method: both numbers are multiplied by `u - vi`, the divisor's conjugate over its
    /// extent, so nothing is squared.
    fn div(self, other: Self) -> Self {
        let (above, below) = (self.headroom(), other.headroom());
        let (Self { re: a, im: b }, divisor) = (self.scaled(above), other.scaled(below));
        let (Self { re: c, im: d }, extent) = (divisor, divisor.extent());
        let u = c.abs().eq(extent).select(c.is_negative().select(-1.0, 1.0), c / extent);
        let v = d.abs().eq(extent).select(d.sign(), d / extent);
        let length = c * u + d * v;
        let re = (a.weighted(u) + b.weighted(v)) / length;
        let im = (b.weighted(u) - a.weighted(v)) / length;
        complex(re, im.or_zero(b.eq(0.0) & d.eq(0.0), 0.0)).scaled(below / above)
    }
}
