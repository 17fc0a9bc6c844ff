//! Gaussian elimination with partial pivoting. Both factors grow in one matrix, `l` below the diagonal.

use rexla_ir::{DType, ReduceOp};

use super::tensor::{Tensor, repeat};

/// The order of the rows, `l` and `u`.
pub(super) fn lu(a: Tensor) -> [Tensor; 3] {
    let [batch, n] = a.dims();
    let order = a.scope.iota(DType::S32, &[batch, n, 1], 1);
    let [order, both] = repeat(n - 1, [order, a], |k, [order, a]| {
        let pivot_row = pivot_row(a.column(k), k);
        let swapped = |i| swapped(i, k, pivot_row);

        let [i, first] = order.coordinates();
        let order = order.elements(swapped(i), first);
        let column = a.elements(swapped(i), k);
        let pivot = a.elements(pivot_row.broadcast(&[batch, n, 1]), k);
        let multiples = pivot.eq(0).select(column, column / pivot);

        let [i, j] = a.coordinates();
        let (old, top) =
            (a.elements(swapped(i), j), a.elements(pivot_row.broadcast(&[batch, n, n]), j));
        let eliminated = j.eq(k).select(multiples, old - multiples * top);
        [order, (i.gt(k) & j.ge(k)).select(eliminated, old)]
    });
    let [i, j] = both.coordinates();
    [order, i.gt(j).select(both, i.eq(j).convert(a.dtype())), i.le(j).select(both, 0)]
}

/// The first row from `k` on with the largest magnitude. A NaN counts as 0, as on the host.
fn pivot_row<'s>(column: Tensor<'s>, k: Tensor<'s>) -> Tensor<'s> {
    let ([_, n], [i, _]) = (column.dims(), column.coordinates());
    let size = column.abs();
    let size = i.ge(k).select(size.eq(size).select(size, 0), -1);
    let is_largest = size.eq(size.reduce(ReduceOp::Max, 1));
    is_largest.select(i, n).reduce(ReduceOp::Min, 1)
}

/// The row that comes to `i` when rows `a` and `b` change places.
fn swapped<'s>(i: Tensor<'s>, a: Tensor<'s>, b: Tensor<'s>) -> Tensor<'s> {
    i.eq(a).select(b, i.eq(b).select(a, i))
}
