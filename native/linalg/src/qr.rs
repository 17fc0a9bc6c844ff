//! QR, as the LQ factorisation of the adjoint, whose reflections are of adjacent elements.

use rexla_host::{Result, Workers};

use crate::matrix::{Matrix, adjoint, copy, fill, normalize, set_diagonal};
use crate::reflect::{Order, block, reflect, reflection, undo};
use crate::vector::scale;
use crate::{Mut, Ref, Scalar};

/// Gives the lower triangular `l`, and replaces as many rows of `a` as that has columns with the
/// reflections that took `a` to it.
pub(crate) fn lq<T: Scalar>(mut a: Mut<T>, workers: Workers) -> Result<Matrix<T>> {
    let (rows, least) = (a.rows(), a.rows().min(a.columns()));
    let mut l = Matrix::zeros(rows, least)?;
    let mut lower = l.edit();
    for start in (0..least).step_by(block(rows)) {
        let end = least.min(start + block(rows));
        for i in start..end {
            let (before, rest) = a.row(i).split_at_mut(i);
            lower.row(i)[..i].swap_with_slice(before);
            lower.row(i)[i] = reflection(rest).head;
            let (v, later) = a.part(i..end, i..).split_rows(1);
            reflect(v.view(), Order::FirstToLast, later, workers)?;
        }
        let (v, later) = a.part(start.., start..).split_rows(end - start);
        reflect(v.view(), Order::FirstToLast, later, workers)?;
    }
    copy(lower.part(least.., ..), a.view().part(least.., ..least));
    Ok(l)
}

pub(crate) fn qr<T: Scalar>(a: Ref<T>, q: Mut<T>, mut r: Mut<T>, workers: Workers) -> Result<()> {
    let least = a.rows().min(a.columns());
    let mut reflections = Matrix::from(a, true)?;
    let Some(unit) = normalize(reflections.edit()) else {
        fill(q, f64::NAN);
        fill(r, f64::NAN);
        return Ok(());
    };
    adjoint(r.part(..least, ..), lq(reflections.edit(), workers)?.view());
    fill(r.part(least.., ..), 0.0);
    let mut qh = Matrix::zeros(q.columns(), q.rows())?;
    set_diagonal(qh.edit(), least);
    for i in 0..least {
        let diagonal = r.row(i)[i];
        let correction = diagonal.direction().conjugated();
        qh.edit().row(i)[i] = correction;
        scale(&mut r.row(i)[i..], correction.scaled(unit));
        r.row(i)[i] = T::of(diagonal.magnitude() * unit);
    }
    undo(reflections.view().part(..least, ..), qh.edit(), true, workers)?;
    adjoint(q, qh.view());
    Ok(())
}
