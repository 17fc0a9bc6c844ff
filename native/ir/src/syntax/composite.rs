//! Statements that stand for several nodes. Fusion makes one kernel of each again, so devices need
//! not know them.

use super::attributes::Attributes;
use crate::error::{Result, bail};
use crate::graph::{Axes, Builder};
use crate::{
    BinaryOp, CompareOp, DType, Literal, NodeId, Number, Op, ReduceOp, TensorType, UnaryOp,
};

pub(super) fn add(
    builder: &mut Builder,
    name: &str,
    args: &[NodeId],
    attributes: &mut Attributes,
) -> Result<NodeId> {
    match (name, args) {
        ("is_nan", &[a]) => is_nan(builder, a),
        ("is_infinity", &[a]) => is_infinity(builder, a),
        ("nonzero", &[a]) => nonzero(builder, a),
        ("logical_and", &[a, b]) => logical(builder, BinaryOp::And, a, b),
        ("logical_or", &[a, b]) => logical(builder, BinaryOp::Or, a, b),
        ("logical_xor", &[a, b]) => logical(builder, BinaryOp::Xor, a, b),
        ("clip", &[a, low, high]) => {
            let raised = builder.elementwise(Op::Binary(BinaryOp::Max), &[a, low])?;
            builder.elementwise(Op::Binary(BinaryOp::Min), &[raised, high])
        }
        ("all", &[a]) => quantify(builder, ReduceOp::Min, a, attributes),
        ("any", &[a]) => quantify(builder, ReduceOp::Max, a, attributes),
        ("argmin", &[a]) => position_of(builder, ReduceOp::Min, a, attributes),
        ("argmax", &[a]) => position_of(builder, ReduceOp::Max, a, attributes),
        ("eye", []) => eye(builder, attributes.declared_type()?),
        _ => bail!("there is no such op with {} operands", args.len()),
    }
}

/// Without an `axis`, counts through all elements in row-major order.
pub(super) fn iota(builder: &mut Builder, attributes: &mut Attributes) -> Result<NodeId> {
    let ty = attributes.declared_type()?;
    if let Some(axis) = attributes.optional_int("axis")? {
        return builder.add(Op::Iota { ty: ty.clone(), axis }, &[]);
    }
    let flat =
        builder.add(Op::Iota { ty: TensorType::new(ty.dtype, &[ty.elements()]), axis: 0 }, &[])?;
    builder.reshape(flat, &ty.dims)
}

fn eye(builder: &mut Builder, ty: &TensorType) -> Result<NodeId> {
    let Some(row_axis) = ty.rank().checked_sub(2) else { bail!("{ty} has under two axes") };
    let rows = positions(builder, ty, row_axis)?;
    let columns = positions(builder, ty, row_axis + 1)?;
    let diagonal = builder.add(Op::Compare(CompareOp::Equal), &[rows, columns])?;
    builder.convert(diagonal, ty.dtype)
}

/// An iota along `axis`, in the narrowest index type that holds any position in `ty`.
fn positions(builder: &mut Builder, ty: &TensorType, axis: usize) -> Result<NodeId> {
    let dtype = if ty.elements() <= i32::MAX.into() { DType::S32 } else { DType::S64 };
    builder.add(Op::Iota { ty: ty.with_dtype(dtype), axis }, &[])
}

fn compare_with(builder: &mut Builder, op: CompareOp, a: NodeId, number: Number) -> Result<NodeId> {
    let constant = builder.splat(Literal::new(builder.ty(a).dtype, number), &[])?;
    builder.elementwise(Op::Compare(op), &[a, constant])
}

fn is_nan(builder: &mut Builder, a: NodeId) -> Result<NodeId> {
    builder.add(Op::Compare(CompareOp::NotEqual), &[a, a])
}

fn is_infinity(builder: &mut Builder, a: NodeId) -> Result<NodeId> {
    let ty = builder.ty(a).clone();
    if !ty.dtype.is_float() {
        return builder.splat(Literal::int(DType::U8, 0), &ty.dims);
    }
    let magnitude = builder.add(Op::Unary(UnaryOp::Abs), &[a])?;
    compare_with(builder, CompareOp::Equal, magnitude, Number::Float(f64::INFINITY))
}

fn nonzero(builder: &mut Builder, a: NodeId) -> Result<NodeId> {
    if matches!(builder.graph().node(a).op, Op::Compare(_)) {
        return Ok(a);
    }
    compare_with(builder, CompareOp::NotEqual, a, Number::Int(0))
}

fn logical(builder: &mut Builder, op: BinaryOp, a: NodeId, b: NodeId) -> Result<NodeId> {
    let args = [nonzero(builder, a)?, nonzero(builder, b)?];
    builder.elementwise(Op::Binary(op), &args)
}

fn quantify(
    builder: &mut Builder,
    op: ReduceOp,
    a: NodeId,
    attributes: &mut Attributes,
) -> Result<NodeId> {
    let mut axes = attributes.axes_or("axes", 0..builder.ty(a).rank())?;
    axes.sort_unstable();
    let truth = nonzero(builder, a)?;
    builder.add(Op::Reduce(op, axes), &[truth])
}

/// Finds the extreme, then the first or last position that holds it. A row with a NaN has NaN as
/// its extreme, which nothing equals, so only its NaNs are candidates.
fn position_of(
    builder: &mut Builder,
    op: ReduceOp,
    a: NodeId,
    attributes: &mut Attributes,
) -> Result<NodeId> {
    let dtype = attributes.declared_type()?.dtype;
    let pick = [ReduceOp::Min, ReduceOp::Max][attributes.word("tie_break", &["low", "high"])?];
    let (a, axis) = match attributes.optional_int("axis")? {
        Some(axis) => (a, axis),
        None => (builder.reshape(a, &[builder.ty(a).elements()])?, 0),
    };
    let ty = builder.ty(a).clone();
    let reduced = Axes::from_slice(&[axis]);
    let extreme = builder.add(Op::Reduce(op, reduced.clone()), &[a])?;
    let kept = (0..ty.rank()).filter(|&other| other != axis).collect();
    let extreme = builder.add(Op::Broadcast { dims: ty.dims.clone(), axes: kept }, &[extreme])?;
    let mut found = builder.add(Op::Compare(CompareOp::Equal), &[a, extreme])?;
    if ty.dtype.is_float() {
        let nan = is_nan(builder, a)?;
        found = builder.add(Op::Binary(BinaryOp::Or), &[found, nan])?;
    }
    let positions = positions(builder, &ty, axis)?;
    let never = builder.splat(pick.identity(builder.ty(positions).dtype), &ty.dims)?;
    let candidates = builder.add(Op::Select, &[found, positions, never])?;
    let position = builder.add(Op::Reduce(pick, reduced), &[candidates])?;
    builder.convert(position, dtype)
}
