//! Level 1 BLAS on rows: dot products, AXPY and scaling. A function that takes a SIMD token must be
//! called inside `vectorized!`.

use bytemuck::{cast_slice, cast_slice_mut};
use rexla_host::vector::*;
use rexla_host::{Level, vectorized};

use crate::scalar::{Scalar, Vector};

/// A norm adds blocks of this many squares in `f64`, which bounds the error of a long `f32` row.
/// Guessed.
const NORM_BLOCK: usize = 512;

#[inline(always)]
pub(crate) fn load<T: Scalar, S: Simd>(simd: S, from: &[T]) -> Vector<T, S> {
    T::Part::load(simd, cast_slice(&from[..T::WIDTH]))
}

#[inline(always)]
pub(crate) fn store<T: Scalar, S: Simd>(vector: Vector<T, S>, to: &mut [T]) {
    T::Part::store(vector, cast_slice_mut(&mut to[..T::WIDTH]));
}

/// `sum + factor x`.
#[inline(always)]
pub(crate) fn axpy_vector<T: Scalar, S: Simd>(
    sum: Vector<T, S>,
    factor: T,
    x: Vector<T, S>,
) -> Vector<T, S> {
    let [real, imaginary] = factor.parts();
    let sum = x.mul_add(real, sum);
    if T::IS_COMPLEX { T::times_i(x).mul_add(imaginary, sum) } else { sum }
}

/// An accumulator of `x` times the conjugate of `y`: a vector for the real part, and one for the
/// imaginary.
#[derive(Clone, Copy)]
pub(crate) struct Dot<T: Scalar, S: Simd>([Vector<T, S>; 2]);

impl<T: Scalar, S: Simd> Dot<T, S> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        Self([T::Part::default().splat(simd); 2])
    }

    #[inline(always)]
    pub fn add(&mut self, x: Vector<T, S>, y: Vector<T, S>) {
        self.0 = [x.mul_add(y, self.0[0]), x.mul_add(T::times_i(y), self.0[1])];
    }

    #[inline(always)]
    fn join(self, other: Self) -> Self {
        Self([self.0[0] + other.0[0], self.0[1] + other.0[1]])
    }

    #[inline(always)]
    pub fn total(self) -> T {
        T::from_parts(self.0[0].reduce_sum(), self.0[1].reduce_sum())
    }
}

/// The sum of `x` times the conjugate of `y`.
#[inline(always)]
pub(crate) fn dot<T: Scalar, S: Simd>(simd: S, x: &[T], y: &[T]) -> T {
    let (mut sums, mut x, mut y) = ([Dot::<T, S>::new(simd); 4], x, &y[..x.len()]);
    while x.len() >= 4 * T::WIDTH {
        for sum in &mut sums {
            sum.add(load(simd, x), load(simd, y));
            (x, y) = (&x[T::WIDTH..], &y[T::WIDTH..]);
        }
    }
    let mut sum = sums[0].join(sums[1]).join(sums[2].join(sums[3]));
    while x.len() >= T::WIDTH {
        sum.add(load(simd, x), load(simd, y));
        (x, y) = (&x[T::WIDTH..], &y[T::WIDTH..]);
    }
    sum.total() + x.iter().zip(y).fold(T::from_real(0.0), |sum, (&x, y)| sum + x * y.conjugated())
}

/// The square of the 2-norm.
#[inline(always)]
pub(crate) fn norm_squared<T: Scalar, S: Simd>(simd: S, x: &[T]) -> f64 {
    let mut sum = 0.0;
    for run in x.chunks(NORM_BLOCK) {
        sum += dot(simd, run, run).real();
    }
    sum
}

/// `to += factor from`.
#[inline(always)]
pub(crate) fn axpy<T: Scalar, S: Simd>(simd: S, to: &mut [T], factor: T, from: &[T]) {
    let mut from = from[..to.len()].chunks_exact(T::WIDTH);
    let mut to = to.chunks_exact_mut(T::WIDTH);
    for (to, from) in (&mut to).zip(&mut from) {
        store(axpy_vector(load(simd, to), factor, load(simd, from)), to);
    }
    for (to, &from) in to.into_remainder().iter_mut().zip(from.remainder()) {
        *to = *to + factor * from;
    }
}

/// Multiplies each element, and leaves no negative zeros.
pub(crate) fn scale_row<T: Scalar>(level: Level, row: &mut [T], factor: T) {
    vectorized!(level, _ => for x in row {
        *x = *x * factor + T::from_real(0.0);
    });
}
