//! Sorting, as the ranking of unsigned keys that are ordered as the elements are.
//!
//! Every sort is stable, in both directions. NaN is the greatest value, and -0 equals +0.

use super::{Attributes, axis_of, is_nan, swap_last};
use crate::error::{Result, ensure};
use crate::graph::Builder;
use crate::{BinaryOp, CompareOp, DType, NodeId, Number, Op, Routine, TensorType, UnaryOp};

/// A rank sort by slices is quadratic, and its vectors lie along the axes that follow. Guessed.
const MAX_SHORT_AXIS: i64 = 8;
const MIN_RUN: i64 = 16;

pub(super) fn sort(
    builder: &mut Builder,
    a: NodeId,
    attributes: &mut Attributes,
) -> Result<NodeId> {
    let axis = axis_of(builder, a, attributes)?;
    let positions = rank(builder, a, axis, attributes)?;
    if !is_short(builder.ty(a), axis) {
        return builder.add(Op::TakeAlongAxis(axis), &[a, positions]);
    }
    let first = builder.slice_along(a, axis, 0, 1)?;
    let first = builder.broadcast_to(first, &builder.ty(positions).dims.clone())?;
    (1..builder.ty(a).dims[axis]).try_fold(first, |sorted, at| {
        let (element, is_it) = (
            builder.slice_along(a, axis, at, 1)?,
            builder.compare_int(CompareOp::Equal, positions, at)?,
        );
        builder.select(is_it, element, sorted)
    })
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
    let is_short = is_short(builder.ty(a), axis) && (1..=builder.ty(a).dims[axis]).contains(&count);
    let rows = if is_short { a } else { swap_last(builder, a, axis)? };
    let mut keys = keys(builder, rows)?;
    if attributes.flag("descending")? {
        keys = builder.unary(UnaryOp::Not, keys)?;
    }
    if is_short {
        return rank_sort(builder, keys, axis, count);
    }
    let positions = builder.add(Op::Routine(Routine::Argsort { count }), &[keys])?;
    swap_last(builder, positions, axis)
}

/// Whether elementwise ops on whole slices beat transposing the tensor into tiny rows and back.
fn is_short(ty: &TensorType, axis: usize) -> bool {
    let run: i64 = ty.dims[axis + 1..].iter().product();
    ty.dims[axis] == 1 || ty.dims[axis] <= MAX_SHORT_AXIS && run >= MIN_RUN
}

/// A key's place is the number of keys that precede it.
fn rank_sort(builder: &mut Builder, keys: NodeId, axis: usize, count: i64) -> Result<NodeId> {
    let mut ty = TensorType::new(DType::S32, &builder.ty(keys).dims);
    let (length, own) = (ty.dims[axis], builder.add(Op::Iota { ty: ty.clone(), axis }, &[])?);
    let mut places = builder.fill(&ty, Number::Int(0))?;
    for at in 0..length {
        let other = builder.slice_along(keys, axis, at, 1)?;
        let is_earlier = builder.compare_int(CompareOp::Greater, own, at)?;
        let [strictly, or_ties] =
            [CompareOp::Less, CompareOp::LessEqual].map(|op| builder.compare(op, other, keys));
        let precedes = builder.select(is_earlier, or_ties?, strictly?)?;
        let precedes = builder.convert(precedes, DType::S32)?;
        places = builder.binary(BinaryOp::Add, places, precedes)?;
    }
    ty.dims[axis] = count;
    let own = builder.add(Op::Iota { ty: ty.clone(), axis }, &[])?;
    (1..length).try_fold(builder.fill(&ty, Number::Int(0))?, |positions, at| {
        let place = builder.slice_along(places, axis, at, 1)?;
        let is_here = builder.compare(CompareOp::Equal, place, own)?;
        let position = builder.scalar_like(positions, Number::Int(at.into()))?;
        builder.select(is_here, position, positions)
    })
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
