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
        ("real", &[a]) => Ok(builder.split_complex(a)?[0]),
        ("imag", &[a]) => Ok(builder.split_complex(a)?[1]),
        ("complex", &[real, imaginary]) => builder.join_complex([real, imaginary]),
        ("conjugate", &[a]) => builder.conjugate(a),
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
    let rows = builder.positions(&ty.dims, row_axis)?;
    let columns = builder.positions(&ty.dims, row_axis + 1)?;
    let diagonal = builder.add(Op::Compare(CompareOp::Equal), &[rows, columns])?;
    builder.convert(diagonal, ty.dtype)
}

fn is_nan(builder: &mut Builder, a: NodeId) -> Result<NodeId> {
    builder.add(Op::Compare(CompareOp::NotEqual), &[a, a])
}

fn is_infinity(builder: &mut Builder, a: NodeId) -> Result<NodeId> {
    let ty = builder.ty(a).clone();
    if ty.dtype.is_complex() {
        let [real, imaginary] = builder.split_complex(a)?;
        let flags = [is_infinity(builder, real)?, is_infinity(builder, imaginary)?];
        return builder.add(Op::Binary(BinaryOp::Or), &flags);
    }
    let infinity = Number::Float(f64::INFINITY);
    if Literal::new(ty.dtype, infinity).number() != infinity {
        return builder.splat(Literal::int(DType::U8, 0), &ty.dims);
    }
    let (magnitude, infinity) =
        (builder.unary(UnaryOp::Abs, a)?, builder.scalar_like(a, infinity)?);
    builder.compare(CompareOp::Equal, magnitude, infinity)
}

fn nonzero(builder: &mut Builder, a: NodeId) -> Result<NodeId> {
    if matches!(builder.graph().node(a).op, Op::Compare(_)) {
        return Ok(a);
    }
    builder.compare_int(CompareOp::NotEqual, a, 0)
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
    let positions = builder.positions(&ty.dims, axis)?;
    let never = builder.splat(pick.identity(builder.ty(positions).dtype), &ty.dims)?;
    let candidates = builder.add(Op::Select, &[found, positions, never])?;
    let position = builder.add(Op::Reduce(pick, reduced), &[candidates])?;
    builder.convert(position, dtype)
}
