//! Cholesky and LU. Each halves its problem, so nearly all of the work is in products and triangular
//! solves. Neither stops at a failure: a bad pivot spreads by arithmetic.

use std::ops::Range;

use rexla_host::lanes::Real;
use rexla_host::{Result, Workers, rows_per_piece, vectorized};

use crate::matrix::{Matrix, adjoint, copy};
use crate::product::{Update, multiply};
use crate::triangular::{Triangle, middle, sharing, solve};
use crate::vector::add_scaled;
use crate::{Mut, Ref, Scalar};

/// Up to this many columns are eliminated one by one.
const NARROW: usize = 16;

/// Writes the factor of the lower triangle of `a`.
pub(crate) fn cholesky<T: Scalar>(a: Ref<T>, mut l: Mut<T>, workers: Workers) {
    let each_row = |l: Mut<T>, body: &(dyn Fn(usize, &mut [T]) + Sync)| {
        let bands = l.bands(rows_per_piece(a.rows()));
        workers.for_work(a.rows() * a.rows()).each(bands, |(first, mut band)| {
            (0..band.rows()).for_each(|i| body(first + i, band.row(i)));
        });
    };
    each_row(l.again(), &|i, row| row[..=i].copy_from_slice(&a.row(i)[..=i]));
    halve_cholesky(l.again(), workers);
    each_row(l, &|i, row| {
        let zeros_from = if row[i].real() == zero_root::<T>() { i } else { i + 1 };
        row[zeros_from..].fill(T::of(0.0));
    });
}

/// Stands for the root of a pivot of 0 until the end; no true root is as small. Divided by it, the
/// zeros below such a pivot in a semidefinite matrix stay 0, and anything else makes a later pivot
/// negative.
fn zero_root<T: Scalar>() -> f64 {
    T::Part::MIN_POSITIVE
}

/// The upper triangle is working space.
fn halve_cholesky<T: Scalar>(a: Mut<T>, workers: Workers) {
    let n = a.rows();
    if n <= NARROW {
        return narrow_cholesky(a);
    }
    let [mut first, mut above, mut below, mut second] = a.quarters(middle(n));
    halve_cholesky(first.again(), workers);
    // The adjoint of the block below is a solution, and the product wants it both ways round.
    let (width, [across, within]) = sharing(above.view(), workers);
    let slabs = above.again().slabs(width).zip(below.again().bands(width));
    across.each(slabs, |((_, mut above), (_, below))| {
        adjoint(above.again(), below.view());
        solve(first.view(), Triangle::Lower, above.again(), within);
        adjoint(below, above.view());
    });
    multiply(second.again(), Update::SubtractLower, below.view(), above.view(), workers);
    halve_cholesky(second, workers);
}

fn narrow_cholesky<T: Scalar>(mut a: Mut<T>) {
    for j in 0..a.rows() {
        let (mut top, mut later) = a.again().split_rows(j + 1);
        let (known, rest) = top.row(j).split_at_mut(j);
        let less =
            |x: T, row: &[T]| row.iter().zip(&*known).fold(x, |x, (&a, b)| x - a * b.conjugated());
        let pivot = less(rest[0], known).real();
        let root = if pivot == 0.0 { zero_root::<T>() } else { pivot.sqrt() };
        rest[0] = T::of(root);
        for i in 0..later.rows() {
            let row = later.row(i);
            row[j] = less(row[j], row).divided(root);
        }
    }
}

/// Writes the factors, and the row of `a` that each of their rows came from.
pub(crate) fn lu<T: Scalar>(
    a: Ref<T>,
    rows: &mut [i32],
    mut l: Mut<T>,
    mut u: Mut<T>,
    workers: Workers,
) -> Result<()> {
    let n = a.rows();
    rows.iter_mut().zip(0..).for_each(|(row, number)| *row = number);
    copy(u.again(), a);
    let panel = Matrix::zeros(NARROW.min(n), n)?;
    Elimination { a: u.again(), rows, panel, workers }.halve(0..n);
    for i in 0..n {
        let (l, u) = (l.row(i), u.row(i));
        l.fill(T::of(0.0));
        l[..i].swap_with_slice(&mut u[..i]);
        l[i] = T::of(1.0);
    }
    Ok(())
}

/// Turns `a` into `u` and, below the diagonal, `l`.
struct Elimination<'a, T> {
    a: Mut<'a, T>,
    rows: &'a mut [i32],
    /// Room for the adjoint of a few columns, in which each is adjacent elements.
    panel: Matrix<T>,
    workers: Workers<'a>,
}

impl<T: Scalar> Elimination<'_, T> {
    /// Factors columns to which every earlier one has been applied.
    fn halve(&mut self, Range { start, end }: Range<usize>) {
        if end - start <= NARROW {
            return self.narrow(start..end);
        }
        let half = middle(end - start);
        self.halve(start..start + half);
        let [first, mut above, below, second] = self.a.part(start.., start..end).quarters(half);
        solve(first.view(), Triangle::UnitLower, above.again(), self.workers);
        multiply(second, Update::Subtract, below.view(), above.view(), self.workers);
        self.halve(start + half..end);
    }

    fn narrow(&mut self, columns: Range<usize>) {
        let (start, mut panel) = (columns.start, self.panel.edit());
        let mut panel = panel.part(..columns.len(), start..);
        adjoint(panel.again(), self.a.view().part(start.., columns.clone()));
        for j in 0..columns.len() {
            let best = j + first_largest(&panel.row(j)[j..]);
            if best != j {
                self.rows.swap(start + j, start + best);
                let [upper, lower] = self.a.several([start + j, start + best]);
                upper.swap_with_slice(lower);
                (0..columns.len()).for_each(|column| panel.row(column).swap(j, best));
            }
            let (mut done, mut later) = panel.part(j.., j..).split_rows(1);
            let (&mut pivot, below) = done.row(0).split_first_mut().expect("a square matrix");
            vectorized!(simd => {
                if pivot != T::of(0.0) {
                    below.iter_mut().for_each(|x| *x = x.over(pivot));
                }
                for column in 0..later.rows() {
                    let (head, rest) = later.row(column).split_at_mut(1);
                    add_scaled(simd, rest, -head[0], below);
                }
            });
        }
        adjoint(self.a.part(start.., columns), panel.view());
    }
}

fn first_largest<T: Scalar>(column: &[T]) -> usize {
    let (mut best, mut largest) = (0, 0.0);
    for (at, x) in column.iter().enumerate() {
        if x.magnitude() > largest {
            std::hint::cold_path();
            (best, largest) = (at, x.magnitude());
        }
    }
    best
}
