//! Running reductions and Fourier transforms, along any axis and of any type.

use super::{Attributes, axis_of, swap_last};
use crate::error::{Result, ensure};
use crate::graph::{Axes, Builder, Padding};
use crate::limits::MAX_ELEMENTS;
use crate::{DType, NodeId, Number, Op, Routine};

/// A narrow type runs in its accumulator, so each result is rounded once.
pub(super) fn cumulative(
    builder: &mut Builder,
    a: NodeId,
    attributes: &mut Attributes,
) -> Result<NodeId> {
    let (op, axis) = (attributes.reduction("op")?, axis_of(builder, a, attributes)?);
    let reverse = attributes.flag("reverse")?;
    let orient = |builder: &mut Builder, id| match reverse {
        true => builder.add(Op::Reverse(Axes::from_slice(&[axis])), &[id]),
        false => Ok(id),
    };
    let dtype = builder.ty(a).dtype;
    let wide = builder.convert(a, dtype.accumulator())?;
    let wide = orient(builder, wide)?;
    let running = builder.add(Op::Routine(Routine::Scan { op, axis }), &[wide])?;
    let running = if builder.ty(a).dims[axis] == 1 { wide } else { running };
    let running = orient(builder, running)?;
    builder.convert(running, dtype)
}

/// The axis is first cut, or filled with zeros, to `length`.
pub(super) fn fft(builder: &mut Builder, a: NodeId, attributes: &mut Attributes) -> Result<NodeId> {
    let ty = builder.ty(a).clone();
    let (axis, inverse) = (axis_of(builder, a, attributes)?, attributes.flag("inverse")?);
    let length = attributes.optional_int("length")?.unwrap_or(ty.dims[axis]);
    ensure!((1..=MAX_ELEMENTS).contains(&length), "`length` must be from 1 to {MAX_ELEMENTS}");
    let a = real_if_known(builder, a)?;
    let mut signal = a;
    if length != ty.dims[axis] {
        let mut padding = vec![Padding::default(); ty.rank()];
        padding[axis].high = length - ty.dims[axis];
        let zero = builder.scalar_like(a, Number::Int(0))?;
        signal = builder.add(Op::Pad(padding), &[a, zero])?;
    }
    let rows = swap_last(builder, signal, axis)?;
    let spectrum = builder.add(Op::Routine(Routine::Fft { inverse }), &[rows])?;
    swap_last(builder, spectrum, axis)
}

/// A signal in a type that the routine takes. One that is complex only by a conversion goes back to
/// being real, which halves the work.
fn real_if_known(builder: &mut Builder, a: NodeId) -> Result<NodeId> {
    let (node, dtype) = (builder.graph().node(a), builder.ty(a).dtype);
    match node.op {
        _ if dtype.real().complex().is_none() => builder.convert(a, DType::F32),
        Op::Convert(_) if !builder.ty(node.args[0]).dtype.is_complex() => {
            builder.convert(node.args[0], dtype.real())
        }
        _ => Ok(a),
    }
}
