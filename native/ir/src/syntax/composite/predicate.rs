//! Tests of elements, and the reductions that are built on them.

use super::Attributes;
use crate::error::Result;
use crate::graph::Builder;
use crate::{BinaryOp, CompareOp, DType, Literal, NodeId, Number, Op, ReduceOp, UnaryOp};

pub(super) fn is_nan(builder: &mut Builder, a: NodeId) -> Result<NodeId> {
    builder.add(Op::Compare(CompareOp::NotEqual), &[a, a])
}

pub(super) fn is_infinity(builder: &mut Builder, a: NodeId) -> Result<NodeId> {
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

pub(super) fn nonzero(builder: &mut Builder, a: NodeId) -> Result<NodeId> {
    if matches!(builder.graph().node(a).op, Op::Compare(_)) {
        return Ok(a);
    }
    builder.compare_int(CompareOp::NotEqual, a, 0)
}

pub(super) fn logical(builder: &mut Builder, op: BinaryOp, a: NodeId, b: NodeId) -> Result<NodeId> {
    let args = [nonzero(builder, a)?, nonzero(builder, b)?];
    builder.elementwise(Op::Binary(op), &args)
}

pub(super) fn quantify(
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

/// The first or last position that holds the extreme.
pub(super) fn position_of(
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
    let (found, dims) = (is_extreme(builder, op, a, &[axis])?, builder.ty(a).dims.clone());
    let positions = builder.positions(&dims, axis)?;
    let never = builder.splat(pick.identity(builder.ty(positions).dtype), &dims)?;
    let candidates = builder.add(Op::Select, &[found, positions, never])?;
    let position = builder.reduce(pick, candidates, &[axis])?;
    builder.convert(position, dtype)
}

/// Whether each element is the extreme `op` along `axes`. A row with a NaN has NaN as its extreme,
/// which nothing equals, so there only the NaNs count.
pub fn is_extreme(
    builder: &mut Builder,
    op: ReduceOp,
    a: NodeId,
    axes: &[usize],
) -> Result<NodeId> {
    let ty = builder.ty(a).clone();
    let extreme = builder.reduce(op, a, axes)?;
    let kept = (0..ty.rank()).filter(|other| !axes.contains(other)).collect();
    let extreme = builder.add(Op::Broadcast { dims: ty.dims.clone(), axes: kept }, &[extreme])?;
    let is_equal = builder.add(Op::Compare(CompareOp::Equal), &[a, extreme])?;
    if !ty.dtype.is_float() {
        return Ok(is_equal);
    }
    let nan = is_nan(builder, a)?;
    builder.add(Op::Binary(BinaryOp::Or), &[is_equal, nan])
}
