//! Eigenvalues of a Hermitian matrix, and singular values.
//!
//! Reflections make the matrix a narrow band ([`band`]), which is divided and conquered ([`divide`]),
//! and its vectors are reflected back. They are rows until the end. Only a finite matrix is started
//! on, and any other gives NaN throughout. In each eigenvector and each left singular vector, the first
//! of the largest elements is made real and positive.

mod band;
mod divide;
mod merge;
mod secular;
mod sweep;

use rexla_host::lanes::Real;
use rexla_host::{Result, Workers, collect};

use crate::matrix::{Matrix, adjoint, copy, fill, normalize, set_diagonal};
use crate::qr::lq;
use crate::reflect::undo;
use crate::vector::scale;
use crate::{Mut, Ref, Scalar};
use sweep::padded;

/// Elements within this factor of the largest count as equal to it, so that rounding does not pick
/// the sign of a vector such as `[1, -1]`.
const NEARLY: f64 = 1.0 - 1e-6;

/// With this many columns for each row, it is faster to start from the `l` of an LQ factorisation.
const WIDE: usize = 2;

/// What to multiply a vector by to give it the conventional sign.
fn correction<T: Scalar>(vector: &[T]) -> T {
    let square = |x: &T| (*x * x.conjugated()).real();
    // The bits of a square rise with it, and integers are quicker to compare.
    let largest = f64::from_bits(vector.iter().fold(0, |most, x| square(x).to_bits().max(most)));
    let leader = vector.iter().find(|x| square(x) >= NEARLY * NEARLY * largest);
    leader.map_or(T::of(1.0), |leader| leader.direction().conjugated())
}

/// The positions of the values by descending magnitude, the positive first.
fn ranked(values: &[f64]) -> Result<Vec<usize>> {
    let mut order = collect(0..values.len())?;
    order.sort_unstable_by_key(|&j| (!values[j].abs().to_bits(), values[j] < 0.0, j));
    Ok(order)
}

/// Fills the corner of `to` with the real vectors of a band, in order, each element times its phase.
fn lift<T: Scalar>(mut to: Mut<T>, vectors: Ref<T::Part>, order: &[usize], phases: &[T]) {
    for (row, &from) in order.iter().enumerate() {
        for ((to, x), phase) in to.row(row).iter_mut().zip(vectors.row(from)).zip(phases) {
            *to = *phase * T::from_parts(*x, T::Part::default());
        }
    }
}

/// Writes the eigenvalues of the lower triangle of `a`, and their vectors as columns.
pub(crate) fn eigh<T: Scalar>(
    a: Ref<T>,
    values: &mut [T::Part],
    vectors: Mut<T>,
    workers: Workers,
) -> Result<()> {
    let n = a.rows();
    let mut reflections = Matrix::zeros(n, padded(n))?;
    let mut full = reflections.edit();
    adjoint(full.part(.., ..n), a);
    for i in 0..n {
        full.row(i)[..i].copy_from_slice(&a.row(i)[..i]);
        full.row(i)[i] = T::of(a.row(i)[i].real());
    }
    let Some(unit) = normalize(full.again()) else {
        values.fill(T::Part::rounded(f64::NAN));
        fill(vectors, f64::NAN);
        return Ok(());
    };
    let (mut band, phases) = band::tridiagonal(full, workers)?;
    let mut real = Matrix::identity(n)?;
    divide::eigen(&mut band.diagonal, &band.beside, real.edit(), workers)?;
    let order = ranked(&band.diagonal)?;
    for (to, &from) in values.iter_mut().zip(&order) {
        *to = T::Part::rounded(band.diagonal[from] * unit + 0.0);
    }
    let mut rows = Matrix::zeros(n, n)?;
    let mut rows = rows.edit();
    lift(rows.again(), real.view(), &order, &phases);
    undo(reflections.view().part(..n - 1, 1..n), rows.part(.., 1..), false, workers)?;
    for i in 0..n {
        let correction = correction(rows.row(i));
        scale(rows.row(i), correction);
    }
    adjoint(vectors, rows.view());
    Ok(())
}

/// Writes `u`, the descending singular values, and `v^H`.
pub(crate) fn svd<T: Scalar>(
    a: Ref<T>,
    u: Mut<T>,
    values: &mut [T::Part],
    mut vh: Mut<T>,
    workers: Workers,
) -> Result<()> {
    let is_tall = a.rows() > a.columns();
    let (least, most) = (a.rows().min(a.columns()), a.rows().max(a.columns()));
    let mut wide = Matrix::zeros(least, padded(most))?;
    (if is_tall { adjoint } else { copy })(wide.edit().part(.., ..most), a);
    let Some(unit) = normalize(wide.edit()) else {
        values.fill(T::Part::rounded(f64::NAN));
        fill(u, f64::NAN);
        fill(vh, f64::NAN);
        return Ok(());
    };
    let mut uh = Matrix::zeros(u.columns(), u.rows())?;
    let mut uh = uh.edit();
    fill(vh.again(), 0.0);
    let (short, mut long) =
        if is_tall { (vh.again(), uh.again()) } else { (uh.again(), vh.again()) };
    set_diagonal(long.again(), least);
    let found = if most >= WIDE * least {
        let mut l = Matrix::zeros(least, padded(least))?;
        copy(l.edit().part(.., ..least), lq(wide.edit().part(.., ..most), workers)?.view());
        let found = wide_svd(l.edit(), short, long.part(..least, ..least), workers)?;
        undo(wide.view().part(.., ..most), long, false, workers)?;
        found
    } else {
        wide_svd(wide.edit(), short, long, workers)?
    };
    values.iter_mut().zip(found).for_each(|(to, value)| *to = T::Part::rounded(value * unit));
    for i in 0..uh.rows() {
        let correction = correction(uh.row(i));
        scale(uh.row(i), correction);
        if i < least {
            scale(vh.row(i), correction);
        }
    }
    adjoint(u, uh.view());
    Ok(())
}

/// Gives the singular values of a padded matrix with no more rows than columns. Its `u^H` and `v^H`
/// start as zeros, but for ones on the diagonal of any rows that have no value.
fn wide_svd<T: Scalar>(
    mut a: Mut<T>,
    mut uh: Mut<T>,
    mut vh: Mut<T>,
    workers: Workers,
) -> Result<Vec<f64>> {
    let (n, columns) = (a.rows(), vh.columns());
    let mut of_columns = Matrix::zeros(n - 1, n)?;
    let (mut band, phases) = band::bidiagonal(a.again(), of_columns.edit(), workers)?;
    // The band is below the diagonal, and that of its transpose above, so the sides change places.
    let (mut left, mut right) = (Matrix::identity(n)?, Matrix::identity(n)?);
    divide::singular(&mut band.diagonal, &band.beside, right.edit(), left.edit(), workers)?;
    let order = ranked(&band.diagonal)?;
    workers.for_work((n * n).saturating_mul(2 * columns)).both(
        |workers| {
            lift(uh.again(), left.view(), &order, &phases[0]);
            undo(of_columns.view().part(.., 1..), uh.part(.., 1..), false, workers)
        },
        |workers| {
            lift(vh.again(), right.view(), &order, &phases[1]);
            undo(a.view().part(.., ..columns), vh.again(), false, workers)
        },
    )?;
    collect(order.iter().map(|&from| band.diagonal[from]))
}
