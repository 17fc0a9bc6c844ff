//! Vectors of complex numbers in split format, with the real and the imaginary parts apart so that
//! arithmetic needs no shuffles; and twiddle factors.

use std::f64::consts::FRAC_PI_2;
use std::ops::{Add, Sub};

use num_complex::{Complex, Complex64};
use rexla_host::vector::*;

/// `exp(-2πi at / length)`. The angle is reduced in integers, so quarter turns are exact.
pub(crate) fn twiddle<R: Real>(at: usize, length: usize) -> Complex<R> {
    let quarters = (4 * at + length / 2) / length;
    let rest = (4 * at) as f64 - (quarters * length) as f64;
    let twiddle = Complex64::cis(-FRAC_PI_2 * rest / length as f64);
    rounded((0..quarters % 4).fold(twiddle, |z, _| Complex::new(z.im, -z.re)))
}

pub(crate) fn rounded<R: Real>(z: Complex64) -> Complex<R> {
    Complex::new(R::rounded(z.re), R::rounded(z.im))
}

#[derive(Clone, Copy)]
pub(crate) struct ComplexVector<R: Real, S: Simd> {
    pub re: R::Vector<S>,
    pub im: R::Vector<S>,
}

impl<R: Real, S: Simd> ComplexVector<R, S> {
    #[inline(always)]
    pub fn splat(simd: S, z: Complex<R>) -> Self {
        Self { re: z.re.splat(simd), im: z.im.splat(simd) }
    }

    #[inline(always)]
    pub fn zero(simd: S) -> Self {
        Self::load(simd, &CacheLine::ZERO)
    }

    #[inline(always)]
    pub fn load(simd: S, line: &CacheLine) -> Self {
        let [re, im] = line.vectors::<R, S>(simd);
        Self { re, im }
    }

    #[inline(always)]
    pub fn line(self) -> CacheLine {
        CacheLine::new::<R, S>([self.re, self.im])
    }

    #[inline(always)]
    pub fn times(self, other: Self) -> Self {
        Self {
            re: self.re.mul_sub(other.re, self.im * other.im),
            im: self.re.mul_add(other.im, self.im * other.re),
        }
    }

    #[inline(always)]
    pub fn scaled(self, factor: R) -> Self {
        Self { re: self.re * factor, im: self.im * factor }
    }

    #[inline(always)]
    pub fn plus_scaled(self, other: Self, factor: R) -> Self {
        Self { re: other.re.mul_add(factor, self.re), im: other.im.mul_add(factor, self.im) }
    }

    /// `self - i other` and `self + i other`.
    #[inline(always)]
    pub fn rotate_add_sub(self, other: Self) -> (Self, Self) {
        (
            Self { re: self.re + other.im, im: self.im - other.re },
            Self { re: self.re - other.im, im: self.im + other.re },
        )
    }

    /// An imaginary part of 0 does not become -0.
    #[inline(always)]
    pub fn conjugated(self) -> Self {
        Self { re: self.re, im: R::default().splat(self.im.token()) - self.im }
    }

    #[inline(always)]
    pub fn reversed(self) -> Self {
        Self { re: self.re.reverse(), im: self.im.reverse() }
    }
}

impl<R: Real, S: Simd> Add for ComplexVector<R, S> {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self { re: self.re + other.re, im: self.im + other.im }
    }
}

impl<R: Real, S: Simd> Sub for ComplexVector<R, S> {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        Self { re: self.re - other.re, im: self.im - other.im }
    }
}
