//! QR by blocks of Householder reflections, one reflection for each column.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::householder::{
    apply_block_householder_on_the_left_in_place_scratch as reflect_scratch,
    apply_block_householder_sequence_on_the_left_in_place_with_conj as reflect_all,
    apply_block_householder_transpose_on_the_left_in_place_with_conj as reflect_back,
    make_householder_in_place, upgrade_householder_factor,
};
use faer::linalg::qr::no_pivoting::factor::recommended_block_size;
use faer::{Conj, Mat, MatMut, MatRef, Par};

use crate::matrix::{filled, identity, normalize, scratch, turn, update};
use crate::{Result, Scalar};

/// With the vectors that [`Reflections::factor`] leaves below the diagonal, these make `q`.
pub(crate) struct Reflections<T> {
    /// Each block's triangular factor, side by side.
    factors: Mat<T>,
    scratch: MemBuffer,
}

impl<T: Scalar> Reflections<T> {
    /// Replaces the upper triangle with `r`. `q` can then multiply up to `columns` columns.
    pub fn factor(mut a: MatMut<T>, columns: usize) -> Result<Self> {
        let (m, n) = a.shape();
        let (least, block) = (m.min(n), recommended_block_size::<T>(m, n));
        let mut factors = filled(block, least, 0.0)?;
        let mut scratch = scratch(reflect_scratch::<T>(m, block, n.max(columns)))?;
        for start in (0..least).step_by(block) {
            let width = block.min(least - start);
            let factor = factors.as_mut().submatrix_mut(0, start, width, width);
            factor_block(a.as_mut().get_mut(start.., start..), factor, MemStack::new(&mut scratch));
        }
        Ok(Self { factors, scratch })
    }

    /// Replaces `b` with the square `q` times `b`.
    pub fn apply(&mut self, vectors: MatRef<T>, b: MatMut<T>) {
        let stack = MemStack::new(&mut self.scratch);
        reflect_all(vectors, self.factors.as_ref(), Conj::No, b, Par::Seq, stack);
    }
}

/// Factors as many leading columns as `factor` has, and applies their reflections to the others.
fn factor_block<T: Scalar>(a: MatMut<T>, mut factor: MatMut<T>, stack: &mut MemStack) {
    let width = factor.ncols();
    let (mut block, rest) = a.split_at_col_mut(width);
    if width == 1 {
        let (mut head, tail) = block.as_mut().col_mut(0).split_at_row_mut(1);
        factor[(0, 0)] = T::from(make_householder_in_place(&mut head[0], tail).tau);
    } else {
        let half = width / 2;
        let (first, _, _, second) = factor.as_mut().split_at_mut(half, half);
        factor_block(block.as_mut(), first, stack);
        factor_block(block.as_mut().get_mut(half.., half..), second, stack);
        upgrade_householder_factor(factor.as_mut(), block.as_ref(), width, 1, Par::Seq);
    }
    if rest.ncols() > 0 {
        reflect_back(block.as_ref(), factor.as_ref(), Conj::Yes, rest, Par::Seq, stack);
    }
}

/// Gives the first `columns` columns of `q`, and replaces the upper triangle of `a` with `r`.
pub(crate) fn qr<T: Scalar>(mut a: MatMut<T>, columns: usize) -> Result<Mat<T>> {
    let Some(scale) = normalize(a.as_mut()) else {
        a.fill(T::from(f64::NAN));
        return filled(a.nrows(), columns, f64::NAN);
    };
    let mut q = identity(a.nrows(), columns)?;
    Reflections::factor(a.as_mut(), columns)?.apply(a.as_ref(), q.as_mut());
    for i in 0..a.nrows().min(a.ncols()) {
        let diagonal = a[(i, i)];
        turn(q.as_mut().subcols_mut(i, 1), diagonal.direction());
        turn(a.as_mut().get_mut(i..i + 1, i..), diagonal.direction().conjugated());
        a[(i, i)] = T::from(diagonal.magnitude());
    }
    update(a, |_, _, x| x * scale);
    Ok(q)
}
