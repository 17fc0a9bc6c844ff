//! Cholesky by outer products: each step finishes one column of the factor, and takes it out of the
//! columns to its right. No element of the lower triangle depends on one of the upper.

use rexla_ir::UnaryOp;

use super::tensor::{Tensor, repeat};

pub(super) fn cholesky(a: Tensor) -> Tensor {
    let [batch, n] = a.dims();
    let [l] = repeat(n, [a], |k, [a]| {
        let (dtype, column) = (a.dtype(), a.column(k));
        let pivot = a.diagonal(k, column).convert(dtype.real());
        let root = pivot.unary(UnaryOp::Sqrt);
        let [i, _] = column.coordinates();
        // A semidefinite matrix has only zeros below a pivot of 0.
        let below = (pivot.eq(0) & column.eq(0)).select(column, column.over_real(root));
        let column = i.gt(k).select(below, i.eq(k).select(root.convert(dtype), 0));
        let rest = a - column * column.reshape(&[batch, 1, n]).conjugate();
        let [_, j] = a.coordinates();
        [j.gt(k).select(rest, j.eq(k).select(column, a))]
    });
    l
}
