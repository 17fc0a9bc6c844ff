//! Working matrices, and passes over whole ones: copying, transposing and scaling.

use std::marker::PhantomData;

use bytemuck::{cast_slice, cast_slice_mut};
use rexla_host::lanes::*;
use rexla_host::{Result, vectorized};

use crate::spare::Buffer;
use crate::vector::{load, store};
use crate::{Mut, Ref, Scalar};

/// A shorter row is not padded.
const LEAST_PADDED_BYTES: usize = 256;

/// The source rows that a transposition goes back to while their lines are in the cache.
const TRANSPOSED_ROWS: usize = 64;

pub(crate) struct Matrix<T> {
    buffer: Buffer,
    columns: usize,
    stride: usize,
    element: PhantomData<T>,
}

impl<T: Scalar> Matrix<T> {
    pub fn zeros(rows: usize, columns: usize) -> Result<Self> {
        let line = size_of::<Line>() / size_of::<T>();
        // With an odd number of lines in a row, a column is spread over all the sets of a cache.
        let stride = match columns * size_of::<T>() {
            ..LEAST_PADDED_BYTES => columns.max(1),
            _ => (columns.div_ceil(line) | 1) * line,
        };
        let buffer = Buffer::zeros::<T>(rows.saturating_mul(stride))?;
        Ok(Self { buffer, columns, stride, element: PhantomData })
    }

    pub fn identity(order: usize) -> Result<Self> {
        let mut matrix = Self::zeros(order, order)?;
        set_diagonal(matrix.edit(), 0);
        Ok(matrix)
    }

    /// A copy of `a`, or of its adjoint.
    pub fn from(a: Ref<T>, adjoin: bool) -> Result<Self> {
        let mut matrix = match adjoin {
            true => Self::zeros(a.columns(), a.rows())?,
            false => Self::zeros(a.rows(), a.columns())?,
        };
        (if adjoin { adjoint } else { copy })(matrix.edit(), a);
        Ok(matrix)
    }

    pub fn view(&self) -> Ref<'_, T> {
        Ref::of(self.buffer.elements(), self.stride).part(.., ..self.columns)
    }

    pub fn edit(&mut self) -> Mut<'_, T> {
        Mut::of(self.buffer.elements_mut(), self.stride).split_columns(self.columns).0
    }
}

/// Puts ones on the diagonal, from a row on.
pub(crate) fn set_diagonal<T: Scalar>(mut a: Mut<T>, from: usize) {
    (from..a.rows()).for_each(|i| a.row(i)[i] = T::of(1.0));
}

pub(crate) fn fill<T: Scalar>(mut a: Mut<T>, value: f64) {
    (0..a.rows()).for_each(|i| a.row(i).fill(T::of(value)));
}

pub(crate) fn copy<T: Scalar>(mut to: Mut<T>, from: Ref<T>) {
    (0..to.rows()).for_each(|i| to.row(i).copy_from_slice(from.row(i)));
}

/// Writes the conjugate transpose.
pub(crate) fn adjoint<T: Scalar>(mut to: Mut<T>, from: Ref<T>) {
    let (rows, columns, side) = (from.rows(), from.columns(), T::WIDTH);
    assert!((to.rows(), to.columns()) == (columns, rows));
    if T::IS_COMPLEX || rows.min(columns) < side {
        for j in 0..columns {
            to.row(j).iter_mut().enumerate().for_each(|(i, to)| *to = from.row(i)[j].conjugated());
        }
        return;
    }
    vectorized!(simd => for band in (0..rows).step_by(TRANSPOSED_ROWS) {
        // The last square of each row and column overlaps the one before it.
        for j in (0..columns).step_by(side).map(|j| j.min(columns - side)) {
            let mut to = to.part(j..j + side, ..);
            for i in (band..rows.min(band + TRANSPOSED_ROWS)).step_by(side) {
                let i = i.min(rows - side);
                let from = from.part(i..i + side, j..j + side);
                let mut square = [T::Part::default().splat(simd); MOST_LANES];
                for (row, vector) in square.iter_mut().enumerate().take(T::WIDTH) {
                    *vector = load(simd, from.row(row));
                }
                T::Part::transpose(simd, &mut square);
                for (row, &vector) in square.iter().enumerate().take(T::WIDTH) {
                    store(vector, &mut to.row(row)[i..]);
                }
            }
        }
    });
}

/// The power of two at or below a magnitude, but no less than the least normal number of `R`.
pub(crate) fn binade<R: Real>(magnitude: f64) -> f64 {
    f64::from_bits(magnitude.to_bits() & f64::INFINITY.to_bits()).max(R::MIN_POSITIVE)
}

/// Divides by the power of two that brings the largest part near 1, so that squares neither overflow
/// nor vanish, and returns that power. Gives `None` if any part is not finite.
pub(crate) fn normalize<T: Scalar>(mut a: Mut<T>) -> Option<f64> {
    vectorized!(_ => {
        // The upper half of a magnitude's bits rises with it, and is greatest for NaN.
        let mut largest = 0;
        for i in 0..a.rows() {
            for part in cast_slice::<T, T::Part>(a.row(i)) {
                largest = largest.max((part.real().abs().to_bits() >> 32) as u32);
            }
        }
        let scale = binade::<T::Part>(f64::from_bits(u64::from(largest) << 32));
        if !scale.is_finite() {
            return None;
        }
        let factor = T::Part::rounded(scale.recip());
        for i in 0..a.rows() {
            for part in cast_slice_mut::<T, T::Part>(a.row(i)) {
                *part *= factor;
            }
        }
        Some(scale)
    })
}
