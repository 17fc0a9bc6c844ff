//! A stable merge sort. Short runs are sorted by counting, and each pass then merges pairs of runs.
//!
//! In a pass, each place of the result finds its element by a binary search of its own. That is as
//! many comparisons as a sorting network makes, in `log n` passes over memory instead of `log² n`.

use rexla_ir::{DType, Number, ReduceOp};

use super::powers_below;
use super::tensor::{Tensor, for_each, index_type};

/// The length of the runs that merging starts from.
const RUN: i64 = 32;

/// Up to this many comparisons in all, counting whole rows beats the launches of a merge.
const FEW_COMPARISONS: i64 = 1 << 22;

/// The positions `[rows, count]` of the least of the keys `[rows, n]`.
pub(super) fn argsort(keys: Tensor, count: i64) -> Tensor {
    let [rows, n] = keys.dims();
    if n <= 2 * RUN || (rows * n).saturating_mul(n) <= FEW_COMPARISONS {
        return by_counting(keys, count, DType::S32).reshape(&[rows, count]);
    }

    // The greatest key fills the last run. The sort is stable, so the filling stays at the end.
    let runs = (n + RUN - 1) / RUN;
    let (dims, index) = ([rows, runs * RUN], index_type(rows * runs * RUN));
    let keys = keys.pad(1, 0, runs * RUN - n, Number::Int(keys.dtype().int_range().1));
    let in_run = by_counting(keys.reshape(&[rows * runs, RUN]), RUN, index).reshape(&dims);
    let [row, place] = [0, 1].map(|axis| keys.scope.iota(index, &dims, axis));
    let positions = (place & -RUN) + in_run;
    let keys = keys.take(row * dims[1] + positions);

    let widths: Vec<i64> = powers_below(2, runs).iter().map(|runs| runs * RUN).collect();
    let [_, positions] = for_each(&widths, [keys, positions], |width, [keys, positions]| {
        let sources = merge_sources(keys, width.convert(index));
        [keys.take(sources), positions.take(sources)]
    });
    positions.slice(1, 0, count)
}

/// The greatest `x` in `low..=high` for which `holds`, or else `low`. The condition must not fail
/// before it holds, and `high - low` must be below `span`.
pub(super) fn last_where<'s>(
    [low, high]: [Tensor<'s>; 2],
    span: i64,
    holds: impl Fn(Tensor<'s>) -> Tensor<'s>,
) -> Tensor<'s> {
    powers_below(2, span).into_iter().rev().fold(low, |found, step| {
        let further = (found + step).min(high);
        holds(further).select(further, found)
    })
}

/// A key's rank is the number of keys that go before it, and each place looks for its rank.
fn by_counting(keys: Tensor, count: i64, index: DType) -> Tensor {
    let [rows, n] = keys.dims();
    let (own, other) = (keys.reshape(&[rows, n, 1]), keys.reshape(&[rows, 1, n]));
    let [i, j] = [1, 2].map(|axis| keys.scope.iota(index, &[rows, n, n], axis));
    let goes_before = j.lt(i).select(other.le(own), other.lt(own));
    let ranks = goes_before.convert(index).reduce(ReduceOp::Sum, 2).reshape(&[rows, 1, n]);
    let [place, position] = [1, 2].map(|axis| keys.scope.iota(index, &[rows, count, n], axis));
    ranks.eq(place).select(position, 0).reduce(ReduceOp::Sum, 2)
}

/// For each place, the flat position of the key that goes there when pairs of sorted runs merge.
/// `width` is a power of two. A row's last pair may be short, or have no right run.
fn merge_sources<'s>(keys: Tensor<'s>, width: Tensor<'s>) -> Tensor<'s> {
    let dims @ [_, n] = keys.dims();
    let [row, place] = [0, 1].map(|axis| keys.scope.iota(width.dtype(), &dims, axis));
    let (here, row_end) = (row * n + place, row * n + n);
    let start = here - (place & (width * 2 - 1));
    let middle = (start + width).min(row_end);
    let end = (middle + width).min(row_end);

    // The places before this one take the left run up to `left` and the right run up to `right`,
    // and those two have a known sum.
    let sum = here + middle;
    let limits = [(sum - end).max(start), here.min(middle)];
    let widest = powers_below(2, n).pop().unwrap_or(1);
    let left = last_where(limits, widest + 1, |left| keys.take(left - 1).le(keys.take(sum - left)));
    let right = sum - left;
    let is_left = left.lt(middle) & (right.ge(end) | keys.take(left).le(keys.take(right)));
    is_left.select(left, right)
}
