//! Scatter without atomics, in one of three ways.
//!
//! - Few updates for the size of the buffer are written one after another, in place.
//! - In a small problem, each row looks through all the positions.
//! - Otherwise the positions are sorted, and each row finds its updates by a binary search.
//!
//! A row that no update names keeps its bits.

use rexla_ir::{DType, Number, Op, ReduceOp};

use super::argsort::{argsort, last_where};
use super::powers_below;
use super::tensor::{Tensor, for_each, index_type, repeat};

/// A pass over this many elements is taken to cost as much as the launches of one update in place.
const ELEMENTS_PER_UPDATE: i64 = 1 << 17;

/// Rows look through the positions if there are at most so many, or at most so many looks in all.
const FEW_POSITIONS: i64 = 32;
const FEW_LOOKS: i64 = 1 << 24;

/// How many partial sums of equal positions one pass joins.
const RADIX: i64 = 8;

pub(super) fn scatter<'s>(
    a: Tensor<'s>,
    positions: Tensor<'s>,
    updates: Tensor<'s>,
    add: bool,
) -> Tensor<'s> {
    let ([rows, width], [n]) = (a.dims(), positions.dims());
    if a.dtype().is_complex() {
        let parts = |x, rows| a.scope.add(Op::Parts, &[x]).reshape(&[rows, 2 * width]);
        let result = scatter(parts(a, rows), positions, parts(updates, n), add);
        return a.scope.add(Op::FromParts, &[result.reshape(&[rows, width, 2])]);
    }
    if n == 1 || n <= rows * width / ELEMENTS_PER_UPDATE {
        return one_by_one(a, positions, updates, add);
    }
    let looks = rows.saturating_mul(if add { n * width } else { n });
    let [is_named, values] = if n <= FEW_POSITIONS || looks <= FEW_LOOKS {
        by_looking(rows, positions, updates, add)
    } else {
        by_sorting(rows, positions, updates, add)
    };
    is_named.select(if add { a + values } else { values }, a)
}

fn one_by_one<'s>(
    a: Tensor<'s>,
    positions: Tensor<'s>,
    updates: Tensor<'s>,
    add: bool,
) -> Tensor<'s> {
    let ([rows], [n]) = (a.dims(), positions.dims());
    let [a, ..] = repeat(n, [a, positions, updates], |trip, [a, positions, updates]| {
        let position = positions.at(0, trip).reshape(&[]);
        let (old, update) = (a.at(0, position), updates.at(0, trip));
        let is_inside = position.ge(0) & position.lt(rows);
        let new = is_inside.select(if add { old + update } else { update }, old);
        [a.put(0, position, new), positions, updates]
    });
    a
}

/// Whether each row has an update, and the sum or the last of its updates.
fn by_looking<'s>(
    rows: i64,
    positions: Tensor<'s>,
    updates: Tensor<'s>,
    add: bool,
) -> [Tensor<'s>; 2] {
    let [n, width] = updates.dims();
    let (scope, positions) = (updates.scope, positions.reshape(&[1, n, 1]));
    let names = |width| positions.eq(scope.iota(DType::S64, &[rows, n, width], 0));
    let order = scope.iota(index_type(n * width), &[rows, n, 1], 1);
    let last = names(1).select(order, -1).reduce(ReduceOp::Max, 1).reshape(&[rows, 1]);
    let last = last.broadcast(&[rows, width]);
    let values = match add {
        true => names(width).select(updates, 0).reduce(ReduceOp::Sum, 1).reshape(&[rows, width]),
        false => take_rows(updates, last),
    };
    [last.ge(0), values]
}

/// The same as [`by_looking`].
fn by_sorting<'s>(
    rows: i64,
    positions: Tensor<'s>,
    updates: Tensor<'s>,
    add: bool,
) -> [Tensor<'s>; 2] {
    let [n, width] = updates.dims();
    let (scope, index) = (updates.scope, index_type(n * width));
    let key = if rows <= u32::MAX.into() { DType::U32 } else { DType::U64 };
    // A negative position wraps around, so all that are outside get the key `rows`.
    let keys = positions.convert(DType::U64).min(rows).convert(key);
    let order = argsort(keys.reshape(&[1, n]), n).convert(index).reshape(&[n, 1]);
    let keys = keys.take(order);

    let row = scope.iota(key, &[rows, 1], 0);
    let limits = [0, n - 1].map(|limit| scope.fill(index, &[rows, 1], Number::Int(limit.into())));
    let last = last_where(limits, n, |at| keys.take(at).le(row)).broadcast(&[rows, width]);
    let values = match add {
        true => take_rows(run_sums(keys, take_rows(updates, order.broadcast(&[n, width]))), last),
        false => take_rows(updates, order.take(last)),
    };
    [keys.take(last).eq(row), values]
}

/// The running sums of `values [n, width]`, starting anew with each run of equal `keys`.
fn run_sums<'s>(keys: Tensor<'s>, values: Tensor<'s>) -> Tensor<'s> {
    let [n, width] = values.dims();
    let index = index_type(n * RADIX * width);
    let [_, sums] = for_each(&powers_below(RADIX, n), [keys, values], |stride, [keys, sums]| {
        let [own, term] = [0, 1].map(|axis| keys.scope.iota(index, &[n, RADIX, width], axis));
        let earlier = own - term * stride.convert(index);
        let is_in_run = earlier.ge(0) & keys.take(earlier).eq(keys.reshape(&[n, 1, 1]));
        // Most terms are outside the run. They read a row that is in the cache anyway.
        let column = keys.scope.iota(index, &[n, RADIX, width], 2);
        let terms = sums.take(is_in_run.select(earlier, own) * width + column);
        [keys, is_in_run.select(terms, 0).reduce(ReduceOp::Sum, 1).reshape(&[n, width])]
    });
    sums
}

/// `a[rows[i, j], j]`.
fn take_rows<'s>(a: Tensor<'s>, rows: Tensor<'s>) -> Tensor<'s> {
    let dims @ [_, width] = rows.dims();
    a.take(rows * width + a.scope.iota(rows.dtype(), &dims, 1))
}
