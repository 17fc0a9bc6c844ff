//! The two types that the algorithms compute in.

use std::ops::{Add, Div, Mul, Sub};

use faer::c64;
use faer::traits::ComplexField;

pub(crate) trait Scalar:
    ComplexField<Real = f64>
    + Copy
    + From<f64>
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Mul<f64, Output = Self>
    + Div<f64, Output = Self>
{
    const PARTS: usize;

    /// A real number ignores the second.
    fn from_parts(real: f64, imaginary: f64) -> Self;
    fn parts(self) -> (f64, f64);
    fn magnitude(self) -> f64;
    /// A quotient whose intermediate values do not overflow.
    fn over(self, divisor: Self) -> Self;

    fn conjugated(self) -> Self {
        let (real, imaginary) = self.parts();
        Self::from_parts(real, 0.0 - imaginary)
    }

    /// The number of magnitude 1 in the same direction, or 1 for a zero.
    fn direction(self) -> Self {
        let magnitude = self.magnitude();
        if magnitude == 0.0 { Self::from(1.0) } else { self / magnitude }
    }
}

impl Scalar for f64 {
    const PARTS: usize = 1;

    fn from_parts(real: f64, _: f64) -> Self {
        real
    }

    fn parts(self) -> (f64, f64) {
        (self, 0.0)
    }

    fn magnitude(self) -> f64 {
        self.abs()
    }

    fn over(self, divisor: Self) -> Self {
        self / divisor
    }
}

impl Scalar for c64 {
    const PARTS: usize = 2;

    fn from_parts(real: f64, imaginary: f64) -> Self {
        Self::new(real, imaginary)
    }

    fn parts(self) -> (f64, f64) {
        (self.re, self.im)
    }

    fn magnitude(self) -> f64 {
        self.re.hypot(self.im)
    }

    fn over(self, divisor: Self) -> Self {
        let scale = divisor.re.abs().max(divisor.im.abs());
        self / (divisor / scale) / scale
    }
}
