//! Temporary matrices in scratch memory, and passes over whole matrices: copying, transposing and
//! scaling.

use std::marker::PhantomData;

use bytemuck::{cast_slice, cast_slice_mut};
use rexla_host::interrupt::{Pacer, paced};
use rexla_host::vector::*;
use rexla_host::{Level, Result, Scratch, vectorized};

use crate::scalar::Scalar;
use crate::vector::{load, store};
use crate::view::{MatMut, MatRef};

/// A shorter row is not padded to an odd number of cache lines. Guessed.
const MIN_PADDED_BYTES: usize = 256;

/// The source rows that a transpose revisits while their cache lines are in L1. Guessed.
const TRANSPOSE_BLOCK_ROWS: usize = 64;

pub(crate) struct Matrix<T> {
    scratch: Scratch<'static>,
    columns: usize,
    stride: usize,
    element: PhantomData<T>,
}

impl<T: Scalar> Matrix<T> {
    pub fn zeros(rows: usize, columns: usize) -> Result<Self> {
        let line = size_of::<CacheLine>() / size_of::<T>();
        // With an odd number of cache lines in a row, a column is spread over all cache sets.
        let stride = match columns * size_of::<T>() {
            ..MIN_PADDED_BYTES => columns.max(1),
            _ => (columns.div_ceil(line) | 1) * line,
        };
        let scratch = Scratch::zeros::<T>(rows.saturating_mul(stride))?;
        Ok(Self { scratch, columns, stride, element: PhantomData })
    }

    pub fn identity(order: usize) -> Result<Self> {
        let mut matrix = Self::zeros(order, order)?;
        set_diagonal(matrix.view_mut(), 0);
        Ok(matrix)
    }

    /// A copy of `a`, or of its adjoint.
    pub fn copy_of(level: Level, a: MatRef<T>, is_adjoint: bool) -> Result<Self> {
        let mut matrix = match is_adjoint {
            true => Self::zeros(a.columns(), a.rows())?,
            false => Self::zeros(a.rows(), a.columns())?,
        };
        match is_adjoint {
            true => adjoint(level, matrix.view_mut(), a),
            false => copy(matrix.view_mut(), a),
        }
        Ok(matrix)
    }

    pub fn view(&self) -> MatRef<'_, T> {
        MatRef::new(self.scratch.elements(), self.stride).submatrix(.., ..self.columns)
    }

    pub fn view_mut(&mut self) -> MatMut<'_, T> {
        MatMut::new(self.scratch.elements_mut(), self.stride).split_columns(self.columns).0
    }
}

/// Puts ones on the diagonal, from a row on.
pub(crate) fn set_diagonal<T: Scalar>(mut a: MatMut<T>, from: usize) {
    // Each element may be on a page that is new.
    paced(from..a.rows(), a.columns()).for_each(|i| a.row(i)[i] = T::from_real(1.0));
}

pub(crate) fn fill<T: Scalar>(mut a: MatMut<T>, value: f64) {
    paced(0..a.rows(), a.columns()).for_each(|i| a.row(i).fill(T::from_real(value)));
}

pub(crate) fn copy<T: Scalar>(mut to: MatMut<T>, from: MatRef<T>) {
    paced(0..to.rows(), to.columns()).for_each(|i| to.row(i).copy_from_slice(from.row(i)));
}

/// Writes the conjugate transpose, by cache blocking and tiles that are transposed in registers.
pub(crate) fn adjoint<T: Scalar>(level: Level, mut to: MatMut<T>, from: MatRef<T>) {
    let (rows, columns, side) = (from.rows(), from.columns(), T::WIDTH);
    assert!((to.rows(), to.columns()) == (columns, rows));
    if T::IS_COMPLEX || rows.min(columns) < side {
        for j in paced(0..columns, rows) {
            to.row(j).iter_mut().enumerate().for_each(|(i, to)| *to = from.row(i)[j].conjugated());
        }
        return;
    }
    let mut pacer = Pacer::default();
    vectorized!(level, simd => for band in (0..rows).step_by(TRANSPOSE_BLOCK_ROWS) {
        // The last tile of each row and column overlaps the one before it.
        for j in (0..columns).step_by(side).map(|j| j.min(columns - side)) {
            pacer.step(side * TRANSPOSE_BLOCK_ROWS);
            let mut to = to.submatrix(j..j + side, ..);
            for i in (band..rows.min(band + TRANSPOSE_BLOCK_ROWS)).step_by(side) {
                let i = i.min(rows - side);
                let from = from.submatrix(i..i + side, j..j + side);
                let mut tile = [T::Part::default().splat(simd); MAX_LANES];
                for (row, vector) in tile.iter_mut().enumerate().take(T::WIDTH) {
                    *vector = load(simd, from.row(row));
                }
                T::Part::transpose(simd, &mut tile);
                for (row, &vector) in tile.iter().enumerate().take(T::WIDTH) {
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
pub(crate) fn normalize<T: Scalar>(level: Level, mut a: MatMut<T>) -> Option<f64> {
    vectorized!(level, _ => {
        // The upper half of a magnitude's bits rises with it, and is greatest for NaN.
        let mut largest = 0;
        for i in paced(0..a.rows(), a.columns()) {
            for part in cast_slice::<T, T::Part>(a.row(i)) {
                largest = largest.max((part.real().abs().to_bits() >> 32) as u32);
            }
        }
        let scale = binade::<T::Part>(f64::from_bits(u64::from(largest) << 32));
        if !scale.is_finite() {
            return None;
        }
        let factor = T::Part::rounded(scale.recip());
        for i in paced(0..a.rows(), a.columns()) {
            for part in cast_slice_mut::<T, T::Part>(a.row(i)) {
                *part *= factor;
            }
        }
        Some(scale)
    })
}
