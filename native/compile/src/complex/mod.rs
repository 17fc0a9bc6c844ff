//! Complex arithmetic as real arithmetic on the two parts.
//!
//! Afterwards a complex node is a parameter, a constant, a routine, a result or a `FromParts`, and
//! only `Parts`, routines, control ops and outputs use one. Each rule joins its result, and the next
//! splits it again at no cost, so only what leaves a chain of ops is ever interleaved.

mod arithmetic;
mod contraction;
mod elementwise;
mod exponential;
mod hyperbolic;
mod inverse;
mod loops;
mod movement;
mod power;
mod real;

use rexla_ir::graph::Builder;
use rexla_ir::{BinaryOp, Literal, Module, NodeId, Number, Op, ReduceOp, TensorType};

use crate::Target;
use crate::rewrite::{Result, Rewritten, rewrite};
use crate::simplify::guard_only;

/// The module in that form, or `None` if it has no complex node.
pub(crate) fn split(module: &Module, target: &Target) -> Result<Option<Module>> {
    if !module.nodes().any(|node| node.ty.dtype.is_complex()) {
        return Ok(None);
    }
    let rewritten = rewrite(&guard_only(module, target)?, &|builder, op, args, ty| match *op {
        Op::While { test, body } => loops::planar(builder, [test, body], args),
        _ => rule(builder, op, args, ty).map(Rewritten::Node),
    });
    rewritten.map(Some)
}

fn rule(builder: &mut Builder, op: &Op, args: &[NodeId], ty: &TensorType) -> Result<NodeId> {
    let real = ty.dtype.real();
    let is_complex = |&id: &NodeId| builder.ty(id).dtype.is_complex();
    if !ty.dtype.is_complex() && !args.iter().any(is_complex) {
        return builder.add(op.clone(), args);
    }
    match op {
        Op::Const(_, bytes) if ty.elements() == 1 => {
            let mut part = |at| builder.splat(Literal::from_bytes(real, &bytes[at..]), &ty.dims);
            let parts = [part(0)?, part(real.bytes())?];
            builder.join_complex(parts)
        }
        Op::Iota { axis, .. } => {
            let positions = builder.add(Op::Iota { ty: ty.with_dtype(real), axis: *axis }, &[])?;
            convert(builder, positions, ty)
        }
        Op::Convert(_) => convert(builder, args[0], ty),
        Op::Unary(op) => elementwise::unary(builder, *op, args[0]),
        Op::Binary(BinaryOp::Pow) => power::pow(builder, [args[0], args[1]], ty),
        Op::Binary(op) => elementwise::binary(builder, *op, [args[0], args[1]]),
        Op::Compare(op) => elementwise::compare(builder, *op, [args[0], args[1]]),
        Op::Reduce(ReduceOp::Product, axes) => contraction::product(builder, args[0], axes, ty),
        Op::Dot(_) | Op::Conv(_) => contraction::bilinear(builder, op, [args[0], args[1]]),
        Op::Select
        | Op::Reshape(_)
        | Op::Transpose(_)
        | Op::Broadcast { .. }
        | Op::Slice { .. }
        | Op::Reverse(_)
        | Op::Pad(_)
        | Op::Concat(_)
        | Op::Window { .. }
        | Op::DynamicSlice(_)
        | Op::UpdateSlice
        | Op::Gather(_)
        | Op::TakeAlongAxis(_)
        | Op::IndexedUpdate { .. }
        | Op::WindowScatter(_)
        | Op::Reduce(..) => movement::partwise(builder, op, args),
        Op::Parameter(_)
        | Op::Const(..)
        | Op::Bitcast(_)
        | Op::Parts
        | Op::FromParts
        | Op::Routine(_)
        | Op::Custom(_)
        | Op::While { .. }
        | Op::Cond { .. }
        | Op::HostCall { .. }
        | Op::Result(_) => builder.add(op.clone(), args),
    }
}

fn convert(builder: &mut Builder, id: NodeId, to: &TensorType) -> Result<NodeId> {
    let (from, real) = (builder.ty(id).dtype, to.dtype.real());
    if from == to.dtype {
        return Ok(id);
    }
    let id = if from.is_complex() { id } else { builder.convert(id, real)? };
    let [re, im] = builder.split_complex(id)?;
    let re = builder.convert(re, real)?;
    if !to.dtype.is_complex() {
        return Ok(re);
    }
    let im = builder.convert(im, real)?;
    builder.join_complex([re, im])
}

/// The number that a real tensor holds everywhere, if it is plainly a constant.
fn uniform_value(builder: &Builder, id: NodeId) -> Option<f64> {
    let (graph, dtype) = (builder.graph(), builder.ty(id).dtype);
    let mut node = graph.node(id);
    let mut is_converted = false;
    loop {
        match node.op {
            Op::Broadcast { .. } | Op::Reshape(_) | Op::Transpose(_) => {}
            Op::Convert(_) if !is_converted => is_converted = true,
            _ => break,
        }
        node = graph.node(node.args[0]);
    }
    match node.as_literal()?.convert(dtype).number() {
        Number::Float(value) => Some(value),
        Number::Int(_) => None,
    }
}
