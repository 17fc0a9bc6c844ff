//! Blocked Householder QR. It is computed as the LQ factorisation of the adjoint, so that each
//! reflector is a contiguous row.

use rexla_host::Result;
use rexla_host::interrupt::paced;

use crate::context::Context;
use crate::householder::{Order, apply_q, apply_reflectors, block_size, make_reflector};
use crate::matrix::{Matrix, adjoint, copy, fill, normalize, set_diagonal};
use crate::scalar::Scalar;
use crate::vector::scale_row;
use crate::view::{MatMut, MatRef};

/// Returns the lower triangular `l`, and leaves the reflectors in the first `min(m, n)` rows of
/// `a`.
pub(crate) fn lq<T: Scalar>(mut a: MatMut<T>, cx: Context) -> Result<Matrix<T>> {
    let (rows, k) = (a.rows(), a.rows().min(a.columns()));
    let mut l = Matrix::zeros(rows, k)?;
    let mut lower = l.view_mut();
    for start in (0..k).step_by(block_size(rows)) {
        let end = k.min(start + block_size(rows));
        for i in paced(start..end, a.columns()) {
            let (before, rest) = a.row(i).split_at_mut(i);
            lower.row(i)[..i].swap_with_slice(before);
            lower.row(i)[i] = make_reflector(cx.level, rest).head;
            let (v, later) = a.submatrix(i..end, i..).split_rows(1);
            apply_reflectors(v.view(), Order::FirstToLast, later, cx)?;
        }
        let (v, later) = a.submatrix(start.., start..).split_rows(end - start);
        apply_reflectors(v.view(), Order::FirstToLast, later, cx)?;
    }
    copy(lower.submatrix(k.., ..), a.view().submatrix(k.., ..k));
    Ok(l)
}

/// Writes `q` and `r`. Phases move from `r` to `q`, so that the diagonal of `r` is real and not
/// negative.
pub(crate) fn qr<T: Scalar>(
    a: MatRef<T>,
    q: MatMut<T>,
    mut r: MatMut<T>,
    cx: Context,
) -> Result<()> {
    let k = a.rows().min(a.columns());
    let mut reflectors = Matrix::copy_of(cx.level, a, true)?;
    let Some(scale) = normalize(cx.level, reflectors.view_mut()) else {
        fill(q, f64::NAN);
        fill(r, f64::NAN);
        return Ok(());
    };
    adjoint(cx.level, r.submatrix(..k, ..), lq(reflectors.view_mut(), cx)?.view());
    fill(r.submatrix(k.., ..), 0.0);
    let mut qh = Matrix::zeros(q.columns(), q.rows())?;
    set_diagonal(qh.view_mut(), k);
    for i in paced(0..k, r.columns()) {
        let diagonal = r.row(i)[i];
        let correction = diagonal.phase().conjugated();
        qh.view_mut().row(i)[i] = correction;
        scale_row(cx.level, &mut r.row(i)[i..], correction.scaled(scale));
        r.row(i)[i] = T::from_real(diagonal.magnitude() * scale);
    }
    apply_q(reflectors.view().submatrix(..k, ..), qh.view_mut(), true, cx)?;
    adjoint(cx.level, q, qh.view());
    Ok(())
}
