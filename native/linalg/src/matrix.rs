//! Working matrices: allocation that can fail, conversion to and from tensors, and scaling.
//!
//! They are column-major and aligned by `faer`, so no result depends on where a tensor lies.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use faer::dyn_stack::{MemBuffer, StackReq};
use faer::{Mat, MatMut};

use crate::{OutOfMemory, Result, Scalar};

pub(crate) fn filled<T: Scalar>(rows: usize, columns: usize, value: f64) -> Result<Mat<T>> {
    let bytes = rows.saturating_mul(columns).saturating_mul(size_of::<T>());
    let mut matrix = Mat::new();
    matrix.try_reserve(rows, columns).map_err(|_| OutOfMemory { bytes })?;
    matrix.resize_with(rows, columns, |_, _| T::from(value));
    Ok(matrix)
}

pub(crate) fn identity<T: Scalar>(rows: usize, columns: usize) -> Result<Mat<T>> {
    let mut matrix = filled(rows, columns, 0.0)?;
    (0..rows.min(columns)).for_each(|i| matrix[(i, i)] = T::from(1.0));
    Ok(matrix)
}

pub(crate) fn scratch(request: StackReq) -> Result<MemBuffer> {
    MemBuffer::try_new(request).map_err(|_| OutOfMemory { bytes: request.size_bytes() })
}

/// Replaces each element with a function of its row, its column and itself.
pub(crate) fn update<T: Scalar>(mut a: MatMut<T>, mut new: impl FnMut(usize, usize, T) -> T) {
    for j in 0..a.ncols() {
        for i in 0..a.nrows() {
            a[(i, j)] = new(i, j, a[(i, j)]);
        }
    }
}

/// Multiplies by a number of magnitude 1, and leaves no negative zeros.
pub(crate) fn turn<T: Scalar>(a: MatMut<T>, direction: T) {
    update(a, |_, _, x| x * direction + T::from(0.0));
}

/// Divides by the power of two that brings the largest part near 1, so that squares neither overflow
/// nor vanish, and returns that power. Gives `None` if any part is not finite.
pub(crate) fn normalize<T: Scalar>(mut a: MatMut<T>) -> Option<f64> {
    const EXPONENT: u64 = f64::INFINITY.to_bits();
    let mut largest = f64::MIN_POSITIVE.to_bits();
    update(a.as_mut(), |_, _, x| {
        let (real, imaginary) = x.parts();
        largest = largest.max(real.to_bits() & EXPONENT).max(imaginary.to_bits() & EXPONENT);
        x
    });
    let scale = Some(f64::from_bits(largest)).filter(|scale| scale.is_finite())?;
    update(a, |_, _, x| x * scale.recip());
    Some(scale)
}

/// The type of a tensor's real numbers, or of the parts of its complex ones.
#[derive(Clone, Copy)]
pub(crate) enum Precision {
    Single,
    Double,
}

impl Precision {
    pub fn read<T: Scalar>(self, bytes: &[u8], rows: usize, columns: usize) -> Result<Mat<T>> {
        fn widen<Part: Pod + Into<f64>, T: Scalar>(parts: &[Part], a: &mut Mat<T>) {
            let columns = a.ncols();
            update(a.as_mut(), |i, j, _| {
                let at = (i * columns + j) * T::PARTS;
                T::from_parts(parts[at].into(), parts[at + T::PARTS - 1].into())
            });
        }
        let mut a = filled(rows, columns, 0.0)?;
        match self {
            Self::Single => widen::<f32, T>(cast_slice(bytes), &mut a),
            Self::Double => widen::<f64, T>(cast_slice(bytes), &mut a),
        }
        Ok(a)
    }

    /// Fills a tensor from a function of the row and the column.
    pub fn write<T: Scalar>(
        self,
        bytes: &mut [u8],
        columns: usize,
        at: &dyn Fn(usize, usize) -> T,
    ) {
        fn fill<Part, T: Scalar>(
            parts: &mut [Part],
            columns: usize,
            at: &dyn Fn(usize, usize) -> T,
            round: impl Fn(f64) -> Part,
        ) {
            for (i, row) in parts.chunks_exact_mut(columns * T::PARTS).enumerate() {
                for (j, parts) in row.chunks_exact_mut(T::PARTS).enumerate() {
                    let (real, imaginary) = at(i, j).parts();
                    parts.iter_mut().zip([real, imaginary]).for_each(|(to, x)| *to = round(x));
                }
            }
        }
        match self {
            Self::Single => fill(cast_slice_mut(bytes), columns, at, |x| x as f32),
            Self::Double => fill(cast_slice_mut(bytes), columns, at, |x| x),
        }
    }
}
