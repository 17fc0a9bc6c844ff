//! Gives each elementwise op on complex numbers its formula.

use rexla_ir::graph::Builder;
use rexla_ir::{BinaryOp, CompareOp, Error, NodeId, UnaryOp};

use super::arithmetic::{Complex, complex};
use super::real::Formula;
use crate::rewrite::Result;

pub(super) fn unary(builder: &mut Builder, op: UnaryOp, id: NodeId) -> Result<NodeId> {
    let function: fn(Complex) -> Complex = match op {
        UnaryOp::Abs => return write(builder, [id], |[z]| z.abs().id),
        UnaryOp::Negate => |z| -z,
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

fn write_complex<const N: usize>(
    builder: &mut Builder,
    args: [NodeId; N],
    function: impl FnOnce([Complex; N]) -> Complex,
) -> Result<NodeId> {
    let parts = write(builder, args, |args| {
        let Complex { re, im } = function(args);
        [re.id, im.id]
    })?;
    builder.join_complex(parts)
}
