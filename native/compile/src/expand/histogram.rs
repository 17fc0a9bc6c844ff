//! A scatter that adds scalars into a few bins, as a sum of the updates for each bin. It needs no sort.

use rexla_ir::{DType, ReduceOp, TensorType};

use super::tensor::Tensor;

/// Each bin looks at every update. Guessed: with this many, that takes the instructions of a sort.
const MAX_BINS: i64 = 64;

/// `table` is the type of the scatter's result.
pub(super) fn suits(table: &TensorType) -> bool {
    table.dims[0] <= MAX_BINS && table.dims[1] == 1
}

pub(super) fn add<'s>(table: Tensor<'s>, rows: Tensor<'s>, updates: Tensor<'s>) -> Tensor<'s> {
    let ([bins], [count]) = (table.dims(), rows.dims());
    let is_own = table.scope.iota(DType::S64, &[bins, count], 0).eq(rows);
    let sums = is_own.select(updates.reshape(&[1, count]), 0).reduce(ReduceOp::Sum, 1);
    let more = table + sums;
    if table.dtype().is_int() {
        return more;
    }
    // A bin that gets nothing keeps the sign of its zero.
    is_own.reduce(ReduceOp::Max, 1).select(more, table)
}
