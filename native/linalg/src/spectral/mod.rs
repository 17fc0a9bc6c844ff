//! The Hermitian eigenproblem and the SVD, in the three stages of LAPACK's `heevd` and `gesdd`.
//!
//! Householder reflectors reduce the matrix to a real tridiagonal or bidiagonal one ([`band`]).
//! Divide and conquer solves that ([`divide`]), and the vectors are back-transformed. Unlike QR
//! iteration, divide and conquer does most of its work in GEMM. Vectors are rows until the end.
//!
//! A matrix that is not finite gives NaN throughout. In each eigenvector and each left singular
//! vector, the first of the largest elements is made real and positive.

mod band;
mod divide;
mod merge;
mod secular;
mod sweep;

use rexla_host::interrupt::paced;
use rexla_host::vector::Real;
use rexla_host::{Result, collect};

use crate::context::Context;
use crate::householder::apply_q;
use crate::matrix::{Matrix, adjoint, copy, fill, normalize, set_diagonal};
use crate::qr::lq;
use crate::scalar::Scalar;
use crate::vector::scale_row;
use crate::view::{MatMut, MatRef};
use sweep::padded;

/// Elements within this factor of the largest count as equal to it, so that rounding does not pick
/// the sign of a vector such as `[1, -1]`. Guessed: about eight `f32` epsilons.
pub(crate) const TIE_FACTOR: f64 = 1.0 - 1e-6;

/// From this many columns for each row, the SVD starts with an LQ factorisation (Chan's method).
/// Guessed: the operation counts cross at 5/3.
const MIN_LQ_ASPECT: usize = 2;

/// What to multiply a vector by to give it the conventional sign.
fn sign_correction<T: Scalar>(vector: &[T]) -> T {
    let square = |x: &T| (*x * x.conjugated()).real();
    // The bits of a square rise with it, and integers are quicker to compare.
    let largest = f64::from_bits(vector.iter().fold(0, |max, x| square(x).to_bits().max(max)));
    let leader = vector.iter().find(|x| square(x) >= TIE_FACTOR * TIE_FACTOR * largest);
    leader.map_or(T::from_real(1.0), |leader| leader.phase().conjugated())
}

/// The positions of the values by descending magnitude, the positive first.
fn descending_order(values: &[f64]) -> Result<Vec<usize>> {
    let mut order = collect(0..values.len())?;
    order.sort_unstable_by_key(|&j| (!values[j].abs().to_bits(), values[j] < 0.0, j));
    Ok(order)
}

/// Copies the real vectors of the reduced matrix to the top left of `to`, in order, with each
/// element times its phase.
fn write_with_phases<T: Scalar>(
    mut to: MatMut<T>,
    vectors: MatRef<T::Part>,
    order: &[usize],
    phases: &[T],
) {
    for (row, &from) in paced(order.iter().enumerate(), phases.len()) {
        for ((to, x), phase) in to.row(row).iter_mut().zip(vectors.row(from)).zip(phases) {
            *to = *phase * T::from_parts(*x, T::Part::default());
        }
    }
}

/// Writes the eigenvalues of the lower triangle of `a`, and their vectors as columns.
pub(crate) fn eigh<T: Scalar>(
    a: MatRef<T>,
    values: &mut [T::Part],
    vectors: MatMut<T>,
    cx: Context,
) -> Result<()> {
    let n = a.rows();
    let mut reflectors = Matrix::zeros(n, padded(n))?;
    let mut full = reflectors.view_mut();
    adjoint(cx.level, full.submatrix(.., ..n), a);
    for i in paced(0..n, n) {
        full.row(i)[..i].copy_from_slice(&a.row(i)[..i]);
        full.row(i)[i] = T::from_real(a.row(i)[i].real());
    }
    let Some(scale) = normalize(cx.level, full.reborrow()) else {
        values.fill(T::Part::rounded(f64::NAN));
        fill(vectors, f64::NAN);
        return Ok(());
    };
    let (mut band, phases) = band::tridiagonalize(full, cx)?;
    let mut real = Matrix::identity(n)?;
    divide::eigen(&mut band.diagonal, &band.off_diagonal, real.view_mut(), cx)?;
    let order = descending_order(&band.diagonal)?;
    for (to, &from) in values.iter_mut().zip(&order) {
        *to = T::Part::rounded(band.diagonal[from] * scale + 0.0);
    }
    let mut rows = Matrix::zeros(n, n)?;
    let mut rows = rows.view_mut();
    write_with_phases(rows.reborrow(), real.view(), &order, &phases);
    apply_q(reflectors.view().submatrix(..n - 1, 1..n), rows.submatrix(.., 1..), false, cx)?;
    for i in paced(0..n, n) {
        let correction = sign_correction(rows.row(i));
        scale_row(cx.level, rows.row(i), correction);
    }
    adjoint(cx.level, vectors, rows.view());
    Ok(())
}

/// Writes `u`, the descending singular values, and `v^H`.
pub(crate) fn svd<T: Scalar>(
    a: MatRef<T>,
    u: MatMut<T>,
    values: &mut [T::Part],
    mut vh: MatMut<T>,
    cx: Context,
) -> Result<()> {
    let is_tall = a.rows() > a.columns();
    let (k, longer) = (a.rows().min(a.columns()), a.rows().max(a.columns()));
    let mut wide = Matrix::zeros(k, padded(longer))?;
    match is_tall {
        true => adjoint(cx.level, wide.view_mut().submatrix(.., ..longer), a),
        false => copy(wide.view_mut().submatrix(.., ..longer), a),
    }
    let Some(scale) = normalize(cx.level, wide.view_mut()) else {
        values.fill(T::Part::rounded(f64::NAN));
        fill(u, f64::NAN);
        fill(vh, f64::NAN);
        return Ok(());
    };
    let mut uh = Matrix::zeros(u.columns(), u.rows())?;
    let mut uh = uh.view_mut();
    fill(vh.reborrow(), 0.0);
    let (short, mut long) =
        if is_tall { (vh.reborrow(), uh.reborrow()) } else { (uh.reborrow(), vh.reborrow()) };
    set_diagonal(long.reborrow(), k);
    let found = if longer >= MIN_LQ_ASPECT * k {
        let mut l = Matrix::zeros(k, padded(k))?;
        copy(
            l.view_mut().submatrix(.., ..k),
            lq(wide.view_mut().submatrix(.., ..longer), cx)?.view(),
        );
        let found = wide_svd(l.view_mut(), short, long.submatrix(..k, ..k), cx)?;
        apply_q(wide.view().submatrix(.., ..longer), long, false, cx)?;
        found
    } else {
        wide_svd(wide.view_mut(), short, long, cx)?
    };
    values.iter_mut().zip(found).for_each(|(to, value)| *to = T::Part::rounded(value * scale));
    for i in paced(0..uh.rows(), longer) {
        let correction = sign_correction(uh.row(i));
        scale_row(cx.level, uh.row(i), correction);
        if i < k {
            scale_row(cx.level, vh.row(i), correction);
        }
    }
    adjoint(cx.level, u, uh.view());
    Ok(())
}

/// Gives the singular values of a padded matrix with no more rows than columns. Its `u^H` and `v^H`
/// start as zeros, but for ones on the diagonal of any rows that have no value.
fn wide_svd<T: Scalar>(
    mut a: MatMut<T>,
    mut uh: MatMut<T>,
    mut vh: MatMut<T>,
    cx: Context,
) -> Result<Vec<f64>> {
    let (n, columns) = (a.rows(), vh.columns());
    let mut column_reflectors = Matrix::zeros(n - 1, n)?;
    let (mut band, phases) = band::bidiagonalize(a.reborrow(), column_reflectors.view_mut(), cx)?;
    // The matrix is lower bidiagonal and the solver takes its transpose, so left and right swap.
    let (mut left, mut right) = (Matrix::identity(n)?, Matrix::identity(n)?);
    divide::singular(
        &mut band.diagonal,
        &band.off_diagonal,
        right.view_mut(),
        left.view_mut(),
        cx,
    )?;
    let order = descending_order(&band.diagonal)?;
    cx.for_work((n * n).saturating_mul(2 * columns)).join(
        |cx| {
            write_with_phases(uh.reborrow(), left.view(), &order, &phases[0]);
            apply_q(column_reflectors.view().submatrix(.., 1..), uh.submatrix(.., 1..), false, cx)
        },
        |cx| {
            write_with_phases(vh.reborrow(), right.view(), &order, &phases[1]);
            apply_q(a.view().submatrix(.., ..columns), vh.reborrow(), false, cx)
        },
    )?;
    collect(order.iter().map(|&from| band.diagonal[from]))
}
