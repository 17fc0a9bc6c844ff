//! Sorting, as the ranking of unsigned keys that are ordered as the elements are.
//!
//! Every sort is stable, in both directions. NaN is the greatest value, and -0 equals +0.

use super::{Attributes, axis_of, indexed, is_nan, swap_last};
use crate::error::{Result, ensure};
use crate::graph::Builder;
use crate::{BinaryOp, CompareOp, DType, NodeId, Number, Op, Routine, UnaryOp};

pub(super) fn sort(
    builder: &mut Builder,
    a: NodeId,
    attributes: &mut Attributes,
) -> Result<NodeId> {
    let axis = axis_of(builder, a, attributes)?;
    let positions = rank(builder, a, axis, attributes)?;
    indexed::take_along_axis(builder, a, positions, axis)
}

pub(super) fn argsort(
    builder: &mut Builder,
    a: NodeId,
    attributes: &mut Attributes,
) -> Result<NodeId> {
    let axis = axis_of(builder, a, attributes)?;
    let positions = rank(builder, a, axis, attributes)?;
    builder.convert(positions, attributes.declared_type()?.dtype)
}

fn rank(
    builder: &mut Builder,
    a: NodeId,
    axis: usize,
    attributes: &mut Attributes,
) -> Result<NodeId> {
    let count = attributes.optional_int("count")?.unwrap_or(builder.ty(a).dims[axis]);
    let rows = swap_last(builder, a, axis)?;
    let mut keys = keys(builder, rows)?;
    if attributes.flag("descending")? {
        keys = builder.unary(UnaryOp::Not, keys)?;
    }
    let positions = builder.add(Op::Routine(Routine::Argsort { count }), &[keys])?;
    swap_last(builder, positions, axis)
}

fn keys(builder: &mut Builder, a: NodeId) -> Result<NodeId> {
    let dtype = builder.ty(a).dtype.accumulator();
    ensure!(!dtype.is_complex(), "is not defined for {dtype}");
    let a = builder.convert(a, dtype)?;
    let unsigned = if dtype.bits() == 32 { DType::U32 } else { DType::U64 };
    if dtype == unsigned {
        return Ok(a);
    }
    let bits = builder.add(Op::Bitcast(unsigned), &[a])?;
    let sign = builder.scalar_like(bits, Number::Int(1 << (dtype.bits() - 1)))?;
    let raised = builder.binary(BinaryOp::Xor, bits, sign)?;
    if dtype.is_int() {
        return Ok(raised);
    }
    // A negative float's key is `sign` less its magnitude, so both zeros meet at `sign`.
    let negative = builder.compare(CompareOp::GreaterEqual, bits, sign)?;
    let lowered = builder.binary(BinaryOp::Subtract, sign, raised)?;
    let key = builder.select(negative, lowered, raised)?;
    let (nan, greatest) = (is_nan(builder, a)?, builder.scalar_like(bits, Number::Int(-1))?);
    builder.select(nan, greatest, key)
}
