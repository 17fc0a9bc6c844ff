//! The three types that the algorithms compute in: `f32`, `f64` and `Complex64`. One trait covers
//! them, so that each algorithm is written once.

use std::ops::{Add, Mul, Neg, Sub};

use bytemuck::Pod;
use num_complex::Complex64;
use rexla_host::vector::*;

/// Adjacent elements, with the parts of complex ones interleaved.
pub(crate) type Vector<T, S> = <<T as Scalar>::Part as Real>::Vector<S>;

pub(crate) trait Scalar:
    Pod
    + PartialEq
    + Send
    + Sync
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Neg<Output = Self>
{
    type Part: Real + Scalar<Part = Self::Part>;
    const PARTS: usize = size_of::<Self>() / size_of::<Self::Part>();
    const IS_COMPLEX: bool = Self::PARTS == 2;
    /// The elements in a vector.
    const WIDTH: usize = Self::Part::LANES / Self::PARTS;

    /// A real type ignores the imaginary part.
    fn from_parts(real: Self::Part, imaginary: Self::Part) -> Self;
    fn parts(self) -> [Self::Part; 2];
    /// A quotient whose intermediate values do not overflow.
    fn safe_div(self, divisor: Self) -> Self;
    /// Each element times `i`, if they are complex.
    fn times_i<S: Simd>(vector: Vector<Self, S>) -> Vector<Self, S>;

    #[inline(always)]
    fn from_real(real: f64) -> Self {
        Self::from_parts(Self::Part::rounded(real), Self::Part::default())
    }

    #[inline(always)]
    fn real(self) -> f64 {
        self.parts()[0].into()
    }

    #[inline(always)]
    fn magnitude(self) -> f64 {
        if Self::IS_COMPLEX { self.real().hypot(self.parts()[1].into()) } else { self.real().abs() }
    }

    #[inline(always)]
    fn scaled(self, factor: f64) -> Self {
        let ([real, imaginary], factor) = (self.parts(), Self::Part::rounded(factor));
        Self::from_parts(real * factor, imaginary * factor)
    }

    #[inline(always)]
    fn divided(self, divisor: f64) -> Self {
        let ([real, imaginary], divisor) = (self.parts(), Self::Part::rounded(divisor));
        Self::from_parts(real / divisor, imaginary / divisor)
    }

    #[inline(always)]
    fn conjugated(self) -> Self {
        let [real, imaginary] = self.parts();
        Self::from_parts(real, Self::Part::default() - imaginary)
    }

    /// The larger absolute value of the two parts.
    #[inline(always)]
    fn max_part(self) -> f64 {
        self.real().abs().max(self.parts()[1].real().abs())
    }

    /// `self / |self|`, or 1 for a zero.
    fn phase(self) -> Self {
        if self == Self::from_real(0.0) {
            return Self::from_real(1.0);
        }
        // The magnitude of a denormal has too few digits to divide by.
        let moderate = self.divided(self.max_part());
        moderate.divided(moderate.magnitude())
    }
}

macro_rules! real {
    ($($real:ty),*) => {$(
        impl Scalar for $real {
            type Part = Self;

            #[inline(always)]
            fn from_parts(real: Self, _: Self) -> Self {
                real
            }

            #[inline(always)]
            fn parts(self) -> [Self; 2] {
                [self, 0.0]
            }

            #[inline(always)]
            fn safe_div(self, divisor: Self) -> Self {
                self / divisor
            }

            #[inline(always)]
            fn times_i<S: Simd>(vector: Vector<Self, S>) -> Vector<Self, S> {
                vector
            }
        }
    )*};
}
real!(f32, f64);

impl Scalar for Complex64 {
    type Part = f64;

    #[inline(always)]
    fn from_parts(real: f64, imaginary: f64) -> Self {
        Self::new(real, imaginary)
    }

    #[inline(always)]
    fn parts(self) -> [f64; 2] {
        [self.re, self.im]
    }

    #[inline(always)]
    fn safe_div(self, divisor: Self) -> Self {
        self / (divisor / divisor.max_part()) / divisor.max_part()
    }

    #[inline(always)]
    fn times_i<S: Simd>(vector: Vector<Self, S>) -> Vector<Self, S> {
        vector.slide_within_blocks::<1>(vector) * f64::load(vector.token(), &[-1.0, 1.0, -1.0, 1.0])
    }
}
