//! Substitution: each step finishes one row of the solution, and takes it out of the rows to come.

use super::tensor::{Tensor, repeat};

pub(super) fn solve<'s>(a: Tensor<'s>, b: Tensor<'s>, lower: bool) -> Tensor<'s> {
    let [_, n] = a.dims();
    let [_, x] = repeat(n, [a, b], |iteration, [a, x]| {
        let k = if lower { iteration } else { -iteration + (n - 1) };
        let [i, _] = x.coordinates();
        let solved = x.row(k) / a.diagonal(k, x.row(k));
        let is_to_come = if lower { i.gt(k) } else { i.lt(k) };
        [a, is_to_come.select(x - a.column(k) * solved, i.eq(k).select(solved, x))]
    });
    x
}
