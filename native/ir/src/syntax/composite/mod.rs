//! Statements that stand for several nodes, so that devices need not know them. Some fuse into one
//! kernel again; the others bring a general form to a routine's plain one.
//!
//! Operands come from outside: each statement checks an axis or a rank before it indexes by it.

mod fold;
mod linear;
mod minors;
mod order;
mod predicate;
mod series;

use super::attributes::Attributes;
use crate::error::{Result, bail, ensure};
use crate::graph::{Axes, Builder, WindowScatter};
use crate::{BinaryOp, CompareOp, NodeId, Number, Op, ReduceOp, TensorType};
pub use predicate::is_extreme;
use predicate::{is_infinity, is_nan, logical, nonzero, position_of, quantify};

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
        ("sort", &[a]) => order::sort(builder, a, attributes),
        ("argsort", &[a]) => order::argsort(builder, a, attributes),
        ("cumulative", &[a]) => series::cumulative(builder, a, attributes),
        ("fft", &[a]) => series::fft(builder, a, attributes),
        ("take_along_axis", &[a, indices]) => {
            let axis = axis_of(builder, a, attributes)?;
            builder.add(Op::TakeAlongAxis(axis), &[a, indices])
        }
        ("indexed_add" | "indexed_put", &[a, indices, _]) => {
            let depth = builder.ty(indices).dims.last().map_or(0, |&dim| dim as usize);
            let axes = attributes.axes_or("axes", 0..builder.ty(a).rank().min(depth))?;
            builder.add(Op::IndexedUpdate { add: name == "indexed_add", axes }, args)
        }
        ("window_scatter_min" | "window_scatter_max", &[a, _, _]) => {
            let rank = builder.ty(a).rank();
            let spec = WindowScatter {
                extreme: if name == "window_scatter_min" { ReduceOp::Min } else { ReduceOp::Max },
                dims: attributes.dims("sizes")?,
                strides: attributes.dims_or("strides", 1, rank)?,
                dilations: attributes.dims_or("dilations", 1, rank)?,
                padding: attributes.padding(rank)?,
            };
            builder.add(Op::WindowScatter(Box::new(spec)), args)
        }
        ("triangular_solve", &[a, b]) => linear::triangular_solve(builder, a, b, attributes),
        ("solve", &[a, b]) => linear::solve(builder, a, b),
        ("determinant", &[a]) => linear::determinant(builder, a),
        ("reduce", [_, _, ..]) => fold::reduce(builder, args, attributes),
        ("window_reduce", [_, _, ..]) => fold::window_reduce(builder, args, attributes),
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

/// The attribute `axis`, which `a` must have. It is the last by default.
fn axis_of(builder: &Builder, a: NodeId, attributes: &mut Attributes) -> Result<usize> {
    let ty = builder.ty(a);
    let axis = attributes.optional_int("axis")?.unwrap_or(ty.rank().saturating_sub(1));
    ensure!(axis < ty.rank(), "{ty} has no axis {axis}");
    Ok(axis)
}

/// Exchanges an axis with the last one, which is its own inverse.
fn swap_last(builder: &mut Builder, a: NodeId, axis: usize) -> Result<NodeId> {
    let mut axes: Axes = (0..builder.ty(a).rank()).collect();
    axes.swap(axis, builder.ty(a).rank() - 1);
    builder.transpose(a, &axes)
}

/// The row-major coordinates in `dims` of the integers `position`, which must lie inside.
fn coordinates(builder: &mut Builder, position: NodeId, dims: &[i64]) -> Result<Vec<NodeId>> {
    let elements: i64 = dims.iter().product();
    let mut stride = elements;
    let coordinate = |&extent: &i64| {
        let outermost = stride == elements;
        stride /= extent;
        if extent == 1 {
            return builder.scalar_like(position, Number::Int(0));
        }
        let steps = builder.binary_int(BinaryOp::Divide, position, stride)?;
        if outermost { Ok(steps) } else { builder.binary_int(BinaryOp::Remainder, steps, extent) }
    };
    dims.iter().map(coordinate).collect()
}
