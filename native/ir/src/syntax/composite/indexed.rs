//! Reads and writes at positions that are known only at run time.
//!
//! Each coordinate is clamped or checked on its own before they are joined into one position, so
//! one that is out of range never lands in another row.

use super::{Attributes, predicate};
use crate::error::{Result, bail, ensure};
use crate::graph::{Axes, Builder};
use crate::{
    BinaryOp, CompareOp, DType, Dims, Literal, NodeId, Number, Op, ReduceOp, Routine, TensorType,
};

/// `indices` has the extents of `a`, but for `axis`.
pub(super) fn take_along_axis(
    builder: &mut Builder,
    a: NodeId,
    indices: NodeId,
    axis: usize,
) -> Result<NodeId> {
    let (ty, wanted) = (builder.ty(a).clone(), builder.ty(indices).clone());
    ensure!(wanted.dtype.is_int(), "the indices are {wanted}, not integers");
    let fits = wanted.rank() == ty.rank()
        && (0..ty.rank()).all(|other| other == axis || ty.dims[other] == wanted.dims[other]);
    ensure!(fits, "{ty} and {wanted} differ beyond axis {axis}");
    let (outer, inner) = (ty.dims[..axis].iter().product(), ty.dims[axis + 1..].iter().product());
    let dims = [outer, wanted.dims[axis], inner, 1];
    // The type holds the greatest position of either tensor.
    let small = ty.elements().max(wanted.elements()) <= i32::MAX.into();
    let counter = TensorType::new(if small { DType::S32 } else { DType::S64 }, &dims);
    let indices = builder.reshape(indices, &dims)?;
    let along = clamp(builder, indices, ty.dims[axis])?;
    let at = [
        builder.add(Op::Iota { ty: counter.clone(), axis: 0 }, &[])?,
        builder.convert(along, counter.dtype)?,
        builder.add(Op::Iota { ty: counter, axis: 2 }, &[])?,
    ];
    let positions = row_major(builder, &at, &[outer, ty.dims[axis], inner])?;
    let flat = builder.reshape(a, &[ty.elements()])?;
    let taken = builder.add(Op::Gather(Axes::from_slice(&[0])), &[flat, positions])?;
    builder.reshape(taken, &wanted.dims)
}

/// Clamps to `0..extent`, in a type that holds both the indices and the extent.
fn clamp(builder: &mut Builder, indices: NodeId, extent: i64) -> Result<NodeId> {
    let dtype = builder.ty(indices).dtype.accumulator();
    let dtype = if dtype.int_range().1 >= extent.into() { dtype } else { DType::S64 };
    let wide = builder.convert(indices, dtype)?;
    let raised = builder.binary_int(BinaryOp::Max, wide, 0)?;
    builder.binary_int(BinaryOp::Min, raised, extent - 1)
}

/// `indices` is `[n, axes]`, and `updates` is `n` times the other axes of `a`, or a leading part of
/// them. With the indexed axes first, `a` is a table of rows; if they lead, nothing moves.
pub(super) fn update(
    builder: &mut Builder,
    add: bool,
    [a, indices, updates]: [NodeId; 3],
    attributes: &mut Attributes,
) -> Result<NodeId> {
    let listed = builder.ty(indices).clone();
    let (true, &[count, depth]) = (listed.dtype.is_int(), &listed.dims[..]) else {
        bail!("the indices are {listed}, not a matrix of integers")
    };
    let rank = builder.ty(a).rank();
    let mut order = attributes.axes_or("axes", 0..rank.min(depth as usize))?;
    let depth = depth as usize;
    ensure!(order.len() == depth, "the last axis of {listed} must have {} elements", order.len());
    order.extend((0..rank).filter(|axis| !order.contains(axis)).collect::<Axes>());
    let table = builder.transpose(a, &order)?;
    let ty = builder.ty(table).clone();
    let (indexed, given) = (&ty.dims[..depth], builder.ty(updates).clone());
    let dims: Dims = indexed.iter().chain(given.dims.iter().skip(1)).copied().collect();
    let fits = given.dims.first() == Some(&count)
        && given.dtype == ty.dtype
        && dims.len() == rank
        && dims.iter().zip(&ty.dims).all(|(part, whole)| part <= whole);
    ensure!(fits, "the updates {given} do not fit {} and {listed}", builder.ty(a));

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

/// Starts from `initial` everywhere, and adds each element of `source` where its window of `a` has
/// its extreme. The last of equal extremes wins. Padding never does, even in a tie, and a window
/// that holds nothing else adds nothing.
pub(super) fn window_scatter(
    builder: &mut Builder,
    op: ReduceOp,
    [a, source, initial]: [NodeId; 3],
    attributes: &mut Attributes,
) -> Result<NodeId> {
    let ty = builder.ty(a).clone();
    let rank = ty.rank();
    let window = Op::Window {
        dims: attributes.dims("sizes")?,
        strides: attributes.dims_or("strides", 1, rank)?,
        dilations: attributes.dims_or("dilations", 1, rank)?,
    };
    let padding = attributes.padding(rank)?;
    ensure!(padding.iter().all(|pad| pad.interior == 0), "takes no interior padding");
    let windows_of = |builder: &mut Builder, tensor, filler| {
        let padded = builder.add(Op::Pad(padding.clone()), &[tensor, filler])?;
        builder.add(window.clone(), &[padded])
    };
    let identity = builder.splat(op.identity(ty.dtype), &[])?;
    let windows = windows_of(builder, a, identity)?;
    let wanted = TensorType::new(builder.ty(initial).dtype, &builder.ty(windows).dims[..rank]);
    ensure!(*builder.ty(source) == wanted, "the source is {}, not {wanted}", builder.ty(source));

    // Padding has the position -1, which loses to that of any element and which a scatter drops.
    let flat = builder.positions(&[ty.elements()], 0)?;
    let nowhere = builder.scalar_like(flat, Number::Int(-1))?;
    let positions = builder.reshape(flat, &ty.dims)?;
    let positions = windows_of(builder, positions, nowhere)?;
    let within: Axes = (rank..2 * rank).collect();
    let is_extreme = predicate::is_extreme(builder, op, windows, &within)?;
    let candidates = builder.select(is_extreme, positions, nowhere)?;
    let rows = builder.reduce(ReduceOp::Max, candidates, &within)?;
    let rows = builder.convert(rows, DType::S64)?;
    let table = builder.broadcast_to(initial, &ty.dims)?;
    scatter(builder, true, table, ty.elements(), rows, source)
}

/// The position of `s64` coordinates in `dims`, which is out of range if any of them is.
fn checked_rows(builder: &mut Builder, at: &[NodeId], dims: &[i64]) -> Result<NodeId> {
    let dropped = builder.splat(Literal::int(DType::S64, -1), &[])?;
    let mut rows = row_major(builder, at, dims)?;
    if at.len() > 1 {
        for (&at, &extent) in at.iter().zip(dims) {
            let unsigned = builder.add(Op::Bitcast(DType::U64), &[at])?;
            let inside = builder.compare_int(CompareOp::Less, unsigned, extent)?;
            rows = builder.select(inside, rows, dropped)?;
        }
    }
    Ok(rows)
}

fn row_major(builder: &mut Builder, at: &[NodeId], dims: &[i64]) -> Result<NodeId> {
    let Some((&first, rest)) = at.split_first() else {
        return builder.splat(Literal::int(DType::S64, 0), &[]);
    };
    rest.iter().zip(&dims[1..]).try_fold(first, |position, (&at, &extent)| {
        let scaled = builder.binary_int(BinaryOp::Multiply, position, extent)?;
        builder.binary(BinaryOp::Add, scaled, at)
    })
}

/// Takes `a` as `height` rows, and has one update for each element of `rows`.
fn scatter(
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
