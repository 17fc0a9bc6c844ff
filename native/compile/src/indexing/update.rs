//! `indexed_add` and `indexed_put` as a scatter of rows. With the indexed axes first, the operand is a table
//! of rows; if they lead, nothing moves.
//!
//! Each coordinate is checked on its own before they are joined into one position, so one that is out of
//! range never lands in another row.

use rexla_ir::graph::{Axes, Builder};
use rexla_ir::{CompareOp, DType, Dims, Literal, NodeId, Number, Op, ReduceOp, Routine};

use crate::rewrite::Result;

pub(super) fn expand(
    builder: &mut Builder,
    add: bool,
    axes: &Axes,
    [a, indices, updates]: [NodeId; 3],
) -> Result<NodeId> {
    let (rank, depth) = (builder.ty(a).rank(), axes.len());
    let order: Axes =
        axes.iter().copied().chain((0..rank).filter(|axis| !axes.contains(axis))).collect();
    let table = builder.transpose(a, &order)?;
    let ty = builder.ty(table).clone();
    let indexed = &ty.dims[..depth];
    let dims: Dims = indexed.iter().chain(&builder.ty(updates).dims[1..]).copied().collect();
    // A `u64` that is too large for an `s64` turns negative, and is dropped as it should be.
    let wide = builder.convert(indices, DType::S64)?;
    let at = (0..depth).map(|column| builder.slice_along(wide, 1, column as i64, 1));
    let at = at.collect::<Result<Vec<_>>>()?;
    let rows = checked_rows(builder, &at, indexed)?;
    let height = indexed.iter().product();
    let table = if dims == ty.dims {
        scatter(builder, add, table, height, rows, updates)?
    } else {
        let (starts, strides) = (Dims::from_elem(0, rank), Dims::from_elem(1, rank));
        let corner = builder.add(Op::Slice { starts, dims, strides }, &[table])?;
        let corner = scatter(builder, add, corner, height, rows, updates)?;
        let origin = vec![builder.splat(Literal::int(DType::S64, 0), &[])?; rank];
        builder.add(Op::UpdateSlice, &[&[table, corner], &origin[..]].concat())?
    };
    let mut back: Axes = (0..rank).collect();
    back.sort_unstable_by_key(|&axis| order[axis]);
    builder.transpose(table, &back)
}

/// The position of `s64` coordinates in `dims`, which is out of range if any of them is.
fn checked_rows(builder: &mut Builder, at: &[NodeId], dims: &[i64]) -> Result<NodeId> {
    let dropped = builder.splat(Literal::int(DType::S64, -1), &[])?;
    let mut rows = builder.row_major(at, dims)?;
    if at.len() > 1 {
        for (&at, &extent) in at.iter().zip(dims) {
            let unsigned = builder.add(Op::Bitcast(DType::U64), &[at])?;
            let inside = builder.compare_int(CompareOp::Less, unsigned, extent)?;
            rows = builder.select(inside, rows, dropped)?;
        }
    }
    Ok(rows)
}

/// Takes `a` as `height` rows, and has one update for each element of `rows`.
pub(super) fn scatter(
    builder: &mut Builder,
    add: bool,
    a: NodeId,
    height: i64,
    rows: NodeId,
    updates: NodeId,
) -> Result<NodeId> {
    let ty = builder.ty(a).clone();
    if add && ty.dtype.is_complex() {
        let (a, updates) = (builder.add(Op::Parts, &[a])?, builder.add(Op::Parts, &[updates])?);
        let parts = scatter(builder, add, a, height, rows, updates)?;
        return builder.add(Op::FromParts, &[parts]);
    }
    let dtype = if add { ty.dtype.accumulator() } else { ty.dtype };
    let (count, width) = (builder.ty(rows).elements(), ty.elements() / height);
    let updates = builder.convert(updates, dtype)?;
    let (rows, updates) =
        (builder.reshape(rows, &[count])?, builder.reshape(updates, &[count, width])?);
    let table =
        if dtype != ty.dtype && count.saturating_mul(count + width) <= ty.elements() / FEW_ROWS {
            let table = builder.reshape(a, &[height, width])?;
            add_to_few_rows(builder, table, rows, updates)?
        } else {
            let table = builder.convert(a, dtype)?;
            let table = builder.reshape(table, &[height, width])?;
            builder.add(Op::Routine(Routine::Scatter { add }), &[table, rows, updates])?
        };
    let table = builder.reshape(table, &ty.dims)?;
    builder.convert(table, ty.dtype)
}

/// Widening a narrow table must cost this many times the work on its updated rows alone. Guessed.
const FEW_ROWS: i64 = 8;

/// Adds wider updates to a narrow table in place. Each row's sum forms where its first update lies.
fn add_to_few_rows(
    builder: &mut Builder,
    table: NodeId,
    rows: NodeId,
    updates: NodeId,
) -> Result<NodeId> {
    let (count, narrow) = (builder.ty(rows).elements(), builder.ty(table).dtype);
    let (take, column) = (Op::Gather(Axes::from_slice(&[0])), builder.reshape(rows, &[count, 1])?);
    let is_same = builder.compare(CompareOp::Equal, column, rows)?;
    let updates_at = builder.positions(&[count, count], 1)?;
    let beyond = builder.scalar_like(updates_at, Number::Int(count.into()))?;
    let sharers = builder.select(is_same, updates_at, beyond)?;
    let first = builder.reduce(ReduceOp::Min, sharers, &[1])?;
    let first = builder.convert(first, DType::S64)?;
    let old = builder.add(take.clone(), &[table, column])?;
    let old = builder.convert(old, builder.ty(updates).dtype)?;
    let sums = builder.add(Op::Routine(Routine::Scatter { add: true }), &[old, first, updates])?;
    let first = builder.reshape(first, &[count, 1])?;
    let new = builder.add(take, &[sums, first])?;
    let new = builder.convert(new, narrow)?;
    builder.add(Op::Routine(Routine::Scatter { add: false }), &[table, rows, new])
}
