//! Cholesky factorisation, by recursive halving (Gustavson's algorithm).
//!
//! Recursion puts nearly all of the work in GEMM and TRSM, with no block size to tune. A negative
//! pivot does not stop it, and spreads NaN by arithmetic.

use rexla_host::vector::Real;
use rexla_host::{Result, rows_per_task};

use crate::context::Context;
use crate::gemm::{Update, gemm};
use crate::matrix::adjoint;
use crate::scalar::Scalar;
use crate::triangular::{Triangle, split_point, split_threads, trsm};
use crate::view::{MatMut, MatRef};

/// Up to this many columns are eliminated one by one. Guessed.
const MAX_UNBLOCKED_COLUMNS: usize = 16;

/// Writes the factor of the lower triangle of `a`.
pub(crate) fn cholesky<T: Scalar>(a: MatRef<T>, mut l: MatMut<T>, cx: Context) -> Result<()> {
    let each_row = |l: MatMut<T>, body: &(dyn Fn(usize, &mut [T]) + Sync)| {
        let bands = l.row_blocks(rows_per_task(a.rows()));
        cx.for_work(a.rows() * a.rows()).each(bands, |(first, mut band)| {
            (0..band.rows()).for_each(|i| body(first + i, band.row(i)));
        });
    };
    each_row(l.reborrow(), &|i, row| row[..=i].copy_from_slice(&a.row(i)[..=i]));
    recursive(l.reborrow(), cx)?;
    each_row(l, &|i, row| {
        let zeros_from = if row[i].real() == zero_root::<T>() { i } else { i + 1 };
        row[zeros_from..].fill(T::from_real(0.0));
    });
    Ok(())
}

/// Stands for the root of a pivot of 0 until the end; no true root is as small. Divided by it, the
/// zeros below such a pivot in a semidefinite matrix stay 0, and anything else makes a later pivot
/// negative.
fn zero_root<T: Scalar>() -> f64 {
    T::Part::MIN_POSITIVE
}

/// The upper triangle is used as scratch memory.
fn recursive<T: Scalar>(a: MatMut<T>, cx: Context) -> Result<()> {
    let n = a.rows();
    if n <= MAX_UNBLOCKED_COLUMNS {
        unblocked(a);
        return Ok(());
    }
    let [mut a11, mut a12, mut a21, mut a22] = a.quadrants(split_point(n));
    recursive(a11.reborrow(), cx)?;
    // `L11 L21^H = A21^H` is a solve from the left, and the update needs both `L21` and its adjoint.
    let (width, [across, within]) = split_threads(a12.view(), cx);
    let blocks = a12.reborrow().column_blocks(width).zip(a21.reborrow().row_blocks(width));
    across.try_each(blocks, |((_, mut a12), (_, a21))| {
        adjoint(cx.level, a12.reborrow(), a21.view());
        trsm(a11.view(), Triangle::Lower, a12.reborrow(), within)?;
        adjoint(cx.level, a21, a12.view());
        Ok(())
    })?;
    gemm(a22.reborrow(), Update::SubtractLower, a21.view(), a12.view(), cx)?;
    recursive(a22, cx)
}

fn unblocked<T: Scalar>(mut a: MatMut<T>) {
    for j in 0..a.rows() {
        let (mut top, mut later) = a.reborrow().split_rows(j + 1);
        let (known, rest) = top.row(j).split_at_mut(j);
        let less =
            |x: T, row: &[T]| row.iter().zip(&*known).fold(x, |x, (&a, b)| x - a * b.conjugated());
        let pivot = less(rest[0], known).real();
        let root = if pivot == 0.0 { zero_root::<T>() } else { pivot.sqrt() };
        rest[0] = T::from_real(root);
        for i in 0..later.rows() {
            let row = later.row(i);
            row[j] = less(row[j], row).divided(root);
        }
    }
}
