//! Gives each elementwise op on complex numbers its formula.

use rexla_ir::graph::Builder;
use rexla_ir::{BinaryOp, CompareOp, Error, NodeId, UnaryOp};

use super::arithmetic::{Complex, complex};
use super::exponential::{exp, expm1, log, log1p, sigmoid};
use super::hyperbolic::{cosh, sinh, tanh};
use super::inverse::{acos, acosh, asin, atanh};
use super::real::Formula;
use crate::rewrite::Result;

pub(super) fn unary(builder: &mut Builder, op: UnaryOp, id: NodeId) -> Result<NodeId> {
    let function: fn(Complex) -> Complex = match op {
        UnaryOp::Abs => return write(builder, [id], |[z]| z.abs().id),
        UnaryOp::Negate => |z| -z,
        UnaryOp::Sqrt => |z| z.sqrt(),
        UnaryOp::Rsqrt => |z| z.constant(1.0) / z.sqrt(),
        UnaryOp::Exp => exp,
        UnaryOp::Expm1 => expm1,
        UnaryOp::Log => log,
        UnaryOp::Log1p => log1p,
        UnaryOp::Sigmoid => sigmoid,
        UnaryOp::Sin => |z| sinh(z.times_i()).over_i(),
        UnaryOp::Cos => |z| cosh(z.times_i()),
        UnaryOp::Tan => |z| tanh(z.times_i()).over_i(),
        UnaryOp::Sinh => sinh,
        UnaryOp::Cosh => cosh,
        UnaryOp::Tanh => tanh,
        UnaryOp::Asin => asin,
        UnaryOp::Acos => acos,
        UnaryOp::Atan => |z| atanh(z.times_i()).over_i(),
        UnaryOp::Asinh => |z| asin(z.times_i()).over_i(),
        UnaryOp::Acosh => acosh,
        UnaryOp::Atanh => atanh,
        _ => return Err(undefined(op.name())),
    };
    write_complex(builder, [id], |[z]| function(z))
}

pub(super) fn binary(builder: &mut Builder, op: BinaryOp, args: [NodeId; 2]) -> Result<NodeId> {
    match op {
        BinaryOp::Add => write_complex(builder, args, |[z, w]| z + w),
        BinaryOp::Subtract => write_complex(builder, args, |[z, w]| z - w),
        BinaryOp::Multiply => write_complex(builder, args, |[z, w]| z * w),
        BinaryOp::Divide => write_complex(builder, args, |[z, w]| z / w),
        _ => Err(undefined(op.name())),
    }
}

pub(super) fn compare(builder: &mut Builder, op: CompareOp, args: [NodeId; 2]) -> Result<NodeId> {
    match op {
        CompareOp::Equal => write(builder, args, |[z, w]| (z.re.eq(w.re) & z.im.eq(w.im)).0.id),
        CompareOp::NotEqual => write(builder, args, |[z, w]| (z.re.ne(w.re) | z.im.ne(w.im)).0.id),
        _ => Err(undefined(op.name())),
    }
}

fn undefined(name: &str) -> Error {
    Error(format!("{name} is not defined for complex numbers"))
}

fn write<const N: usize, T>(
    builder: &mut Builder,
    args: [NodeId; N],
    function: impl FnOnce([Complex; N]) -> T,
) -> Result<T> {
    let mut parts = args.map(|id| [id; 2]);
    for pair in &mut parts {
        *pair = builder.split_complex(pair[0])?;
    }
    let dtype = builder.ty(args[0]).dtype.real();
    Formula::write(builder, dtype, |formula| {
        function(parts.map(|[re, im]| complex(formula.real(re), formula.real(im))))
    })
}

/// Adds a formula of complex operands, all of one type, that has a complex result.
pub(super) fn write_complex<const N: usize>(
    builder: &mut Builder,
    args: [NodeId; N],
    function: impl FnOnce([Complex; N]) -> Complex,
) -> Result<NodeId> {
    let parts = write(builder, args, |args| {
        let Complex { re, im } = function(args);
        [re.id, im.id]
    })?;
    // A part that is a constant is still a scalar.
    let dims = builder.ty(args[0]).dims.clone();
    let parts = [builder.broadcast_to(parts[0], &dims)?, builder.broadcast_to(parts[1], &dims)?];
    builder.join_complex(parts)
}
