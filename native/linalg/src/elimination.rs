//! Triangular solves, Cholesky and LU. Each halves its problem, so nearly all of the work is in
//! matrix products. None of them branches on a failure: a bad pivot spreads by arithmetic.

use faer::linalg::matmul::matmul;
use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::{Accum, MatMut, MatRef, Par};

use crate::Scalar;
use crate::matrix::update;

/// Up to this many rows, substitution is faster than halving.
const SUBSTITUTED_ROWS: usize = 8;

#[derive(Clone, Copy, PartialEq)]
enum Diagonal {
    Stored,
    Ones,
}

fn subtract_product<T: Scalar>(from: MatMut<T>, left: MatRef<T>, right: MatRef<T>) {
    matmul(from, Accum::Add, left, right, T::from(-1.0), Par::Seq);
}

/// Replaces `b` with the `x` of `a x = b`, reading one triangle of `a`.
pub(crate) fn solve<T: Scalar>(a: MatRef<T>, lower: bool, b: MatMut<T>) {
    let (a, b) = if lower { (a, b) } else { (a.reverse_rows_and_cols(), b.reverse_rows_mut()) };
    solve_lower(a, Diagonal::Stored, b);
}

fn solve_lower<T: Scalar>(a: MatRef<T>, diagonal: Diagonal, mut b: MatMut<T>) {
    let n = a.nrows();
    if n <= SUBSTITUTED_ROWS {
        for j in 0..b.ncols() {
            for i in 0..n {
                let rest = (0..i).fold(b[(i, j)], |rest, k| rest - a[(i, k)] * b[(k, j)]);
                b[(i, j)] = if diagonal == Diagonal::Ones { rest } else { rest.over(a[(i, i)]) };
            }
        }
        return;
    }
    let (first, _, below, second) = a.split_at(n / 2, n / 2);
    let (mut top, mut bottom) = b.split_at_row_mut(n / 2);
    solve_lower(first, diagonal, top.as_mut());
    subtract_product(bottom.as_mut(), below, top.as_ref());
    solve_lower(second, diagonal, bottom);
}

/// Replaces the lower triangle with its factor. The upper triangle is working space.
pub(crate) fn cholesky<T: Scalar>(mut a: MatMut<T>) {
    let n = a.nrows();
    if n == 1 {
        let (pivot, _) = a[(0, 0)].parts();
        a[(0, 0)] = T::from(if pivot > 0.0 { pivot.sqrt() } else { f64::NAN });
        return;
    }
    let (mut first, mut above, mut below, mut second) = a.split_at_mut(n / 2, n / 2);
    cholesky(first.as_mut());
    update(above.as_mut(), |i, j, _| below[(j, i)].conjugated());
    solve_lower(first.as_ref(), Diagonal::Stored, above.as_mut());
    update(below.as_mut(), |i, j, _| above[(j, i)].conjugated());
    triangular::matmul(
        second.as_mut(),
        BlockStructure::TriangularLower,
        Accum::Add,
        below.as_ref(),
        BlockStructure::Rectangular,
        above.as_ref(),
        BlockStructure::Rectangular,
        T::from(-1.0),
        Par::Seq,
    );
    cholesky(second);
}

/// Replaces `a` with `u` and, below the diagonal, `l`. Gives the row of `a` that each came from.
pub(crate) fn lu<T: Scalar>(a: MatMut<T>, rows: &mut [i32]) {
    rows.iter_mut().zip(0..).for_each(|(row, number)| *row = number);
    eliminate(a, rows, 0, rows.len());
}

/// Factors the columns `start..end`, to which every earlier column has been applied.
fn eliminate<T: Scalar>(mut a: MatMut<T>, rows: &mut [i32], start: usize, end: usize) {
    if end - start == 1 {
        return eliminate_column(a, rows, start);
    }
    let half = (end - start) / 2;
    eliminate(a.as_mut(), rows, start, start + half);
    let panel = a.as_mut().get_mut(start.., start..end);
    let (first, mut above, below, second) = panel.split_at_mut(half, half);
    solve_lower(first.as_ref(), Diagonal::Ones, above.as_mut());
    subtract_product(second, below.as_ref(), above.as_ref());
    eliminate(a, rows, start + half, end);
}

fn eliminate_column<T: Scalar>(mut a: MatMut<T>, rows: &mut [i32], j: usize) {
    let (mut best, mut largest) = (j, 0.0);
    for i in j..a.nrows() {
        let magnitude = a[(i, j)].magnitude();
        if magnitude > largest {
            (best, largest) = (i, magnitude);
        }
    }
    if best != j {
        rows.swap(j, best);
        faer::perm::swap_rows_idx(a.as_mut(), j, best);
    }
    let pivot = a[(j, j)];
    if pivot != T::from(0.0) {
        update(a.get_mut(j + 1.., j..j + 1), |_, _, x| x.over(pivot));
    }
}
