//! LU with partial pivoting, by recursive halving of the columns (Toledo's algorithm).
//!
//! Recursion puts nearly all of the work in GEMM and TRSM, with no block size to tune. A pivot of 0
//! does not stop it, and ends on the diagonal of `u`.

use std::ops::Range;

use rexla_host::interrupt::paced;
use rexla_host::{Result, vectorized};

use crate::context::Context;
use crate::gemm::{Update, gemm};
use crate::matrix::{Matrix, adjoint, copy};
use crate::scalar::Scalar;
use crate::triangular::{Triangle, split_point, trsm};
use crate::vector::axpy;
use crate::view::{MatMut, MatRef};

/// Up to this many columns are eliminated one by one. Guessed.
const MAX_UNBLOCKED_COLUMNS: usize = 16;

/// Writes the factors, and the row of `a` that each of their rows came from.
pub(crate) fn lu<T: Scalar>(
    a: MatRef<T>,
    permutation: &mut [i32],
    mut l: MatMut<T>,
    mut u: MatMut<T>,
    cx: Context,
) -> Result<()> {
    let n = a.rows();
    permutation.iter_mut().zip(0..).for_each(|(row, number)| *row = number);
    copy(u.reborrow(), a);
    let panel = Matrix::zeros(MAX_UNBLOCKED_COLUMNS.min(n), n)?;
    Factorisation { a: u.reborrow(), permutation, panel, cx }.recursive(0..n)?;
    for i in paced(0..n, n) {
        let (l, u) = (l.row(i), u.row(i));
        l.fill(T::from_real(0.0));
        l[..i].swap_with_slice(&mut u[..i]);
        l[i] = T::from_real(1.0);
    }
    Ok(())
}

/// Overwrites `a` with `u` and, below the diagonal, `l`.
struct Factorisation<'a, T> {
    a: MatMut<'a, T>,
    permutation: &'a mut [i32],
    /// The current panel as its adjoint, so that the pivot search and the updates run along rows.
    panel: Matrix<T>,
    cx: Context<'a>,
}

impl<T: Scalar> Factorisation<'_, T> {
    /// Factors columns to which every earlier one has been applied.
    fn recursive(&mut self, Range { start, end }: Range<usize>) -> Result<()> {
        if end - start <= MAX_UNBLOCKED_COLUMNS {
            self.unblocked(start..end);
            return Ok(());
        }
        let half = split_point(end - start);
        self.recursive(start..start + half)?;
        let [a11, mut a12, a21, a22] = self.a.submatrix(start.., start..end).quadrants(half);
        trsm(a11.view(), Triangle::UnitLower, a12.reborrow(), self.cx)?;
        gemm(a22, Update::Subtract, a21.view(), a12.view(), self.cx)?;
        self.recursive(start + half..end)
    }

    fn unblocked(&mut self, columns: Range<usize>) {
        let (start, mut panel) = (columns.start, self.panel.view_mut());
        let mut panel = panel.submatrix(..columns.len(), start..);
        adjoint(self.cx.level, panel.reborrow(), self.a.view().submatrix(start.., columns.clone()));
        for j in 0..columns.len() {
            let best = j + pivot_row(&panel.row(j)[j..]);
            if best != j {
                self.permutation.swap(start + j, start + best);
                let [upper, lower] = self.a.rows_mut([start + j, start + best]);
                upper.swap_with_slice(lower);
                (0..columns.len()).for_each(|column| panel.row(column).swap(j, best));
            }
            let (mut done, mut later) = panel.submatrix(j.., j..).split_rows(1);
            let (&mut pivot, below) = done.row(0).split_first_mut().expect("a square matrix");
            vectorized!(self.cx.level, simd => {
                if pivot != T::from_real(0.0) {
                    below.iter_mut().for_each(|x| *x = x.safe_div(pivot));
                }
                for column in 0..later.rows() {
                    let (head, rest) = later.row(column).split_at_mut(1);
                    axpy(simd, rest, -head[0], below);
                }
            });
        }
        adjoint(self.cx.level, self.a.submatrix(start.., columns), panel.view());
    }
}

/// The position of the first element of the largest magnitude.
fn pivot_row<T: Scalar>(column: &[T]) -> usize {
    let (mut best, mut largest) = (0, 0.0);
    for (at, x) in column.iter().enumerate() {
        if x.magnitude() > largest {
            std::hint::cold_path();
            (best, largest) = (at, x.magnitude());
        }
    }
    best
}
