//! The determinant of a tiny matrix in double precision, by expansion in minors.
//!
//! Products of numbers that were widened cannot leave the range. Others are carried as a mantissa and
//! an integer exponent, which gives the same bits wherever plain arithmetic would have stayed in range.

use crate::error::Result;
use crate::graph::Builder;
use crate::{BinaryOp, CompareOp, DType, NodeId, Number, Op, UnaryOp};

const BIAS: i64 = f64::MAX_EXP as i64 - 1;
const FRACTION_BITS: i64 = f64::MANTISSA_DIGITS as i64 - 1;

/// The exponent of 0, which is below that of any product of other numbers.
const OF_ZERO: i64 = -(1 << 16);

#[derive(Clone, Copy)]
struct Scaled {
    mantissa: NodeId,
    exponent: Option<NodeId>,
}

/// It keeps both of the matrix's axes, with an extent of 1.
pub(super) fn determinant(builder: &mut Builder, a: NodeId, may_overflow: bool) -> Result<NodeId> {
    let n = builder.ty(a).dims[builder.ty(a).rank() - 1];
    let a = if may_overflow { split(builder, a)? } else { Scaled { mantissa: a, exponent: None } };
    let Scaled { mut mantissa, exponent } = minor(builder, a, &Vec::from_iter(0..n))?;
    if let Some(exponent) = exponent {
        // A mantissa is near 1, so the first half is exact and the second rounds once.
        let half = builder.binary_int(BinaryOp::ShiftRight, exponent, 1)?;
        let rest = builder.binary(BinaryOp::Subtract, exponent, half)?;
        mantissa = times_power_of_two(builder, mantissa, half)?;
        mantissa = times_power_of_two(builder, mantissa, rest)?;
    }
    Ok(mantissa)
}

/// The determinant of the last rows and these columns, by expansion along the first of those rows.
fn minor(builder: &mut Builder, a: Scaled, columns: &[i64]) -> Result<Scaled> {
    let last = builder.ty(a.mantissa).rank() - 1;
    let row = builder.ty(a.mantissa).dims[last] - columns.len() as i64;
    let term = |builder: &mut Builder, at: usize| {
        let mut pick = |part| {
            let row = builder.slice_along(part, last - 1, row, 1)?;
            builder.slice_along(row, last, columns[at], 1)
        };
        let (mut mantissa, mut exponent) = (pick(a.mantissa)?, a.exponent.map(pick).transpose()?);
        let others = [&columns[..at], &columns[at + 1..]].concat();
        if !others.is_empty() {
            let rest = minor(builder, a, &others)?;
            mantissa = builder.binary(BinaryOp::Multiply, mantissa, rest.mantissa)?;
            let both = exponent.zip(rest.exponent);
            exponent = both.map(|(x, y)| builder.binary(BinaryOp::Add, x, y)).transpose()?;
        }
        Ok(Scaled { mantissa, exponent })
    };
    (1..columns.len()).try_fold(term(builder, 0)?, |sum, at| {
        let next = term(builder, at)?;
        combine(builder, [BinaryOp::Add, BinaryOp::Subtract][at % 2], sum, next)
    })
}

/// A sum or a difference.
fn combine(builder: &mut Builder, op: BinaryOp, x: Scaled, y: Scaled) -> Result<Scaled> {
    let Some((first, second)) = x.exponent.zip(y.exponent) else {
        return Ok(Scaled {
            mantissa: builder.binary(op, x.mantissa, y.mantissa)?,
            exponent: None,
        });
    };
    let common = builder.binary(BinaryOp::Max, first, second)?;
    let mut aligned = |mantissa, exponent| {
        let shift = builder.binary(BinaryOp::Subtract, exponent, common)?;
        times_power_of_two(builder, mantissa, shift)
    };
    let (x, y) = (aligned(x.mantissa, first)?, aligned(y.mantissa, second)?);
    let result = builder.binary(op, x, y)?;
    let Scaled { mantissa, exponent } = split(builder, result)?;
    let exponent = exponent.map(|own| builder.binary(BinaryOp::Add, own, common)).transpose()?;
    Ok(Scaled { mantissa, exponent })
}

fn split(builder: &mut Builder, x: NodeId) -> Result<Scaled> {
    let size = builder.unary(UnaryOp::Abs, x)?;
    let bits = builder.add(Op::Bitcast(DType::U64), &[size])?;
    let field = builder.binary_int(BinaryOp::ShiftRight, bits, FRACTION_BITS)?;
    let field = builder.convert(field, DType::S32)?;
    let exponent = builder.binary_int(BinaryOp::Subtract, field, BIAS)?;
    let exponent = builder.binary_int(BinaryOp::Min, exponent, BIAS - 1)?;
    let opposite = builder.unary(UnaryOp::Negate, exponent)?;
    let mantissa = times_power_of_two(builder, x, opposite)?;
    let is_zero = builder.compare_int(CompareOp::Equal, size, 0)?;
    let least = builder.scalar_like(exponent, Number::Int(OF_ZERO.into()))?;
    Ok(Scaled { mantissa, exponent: Some(builder.select(is_zero, least, exponent)?) })
}

/// The exponent is clamped to that of a normal number, so that an infinity stays one.
fn times_power_of_two(builder: &mut Builder, x: NodeId, exponent: NodeId) -> Result<NodeId> {
    let field = builder.binary_int(BinaryOp::Add, exponent, BIAS)?;
    let field = builder.binary_int(BinaryOp::Max, field, 1)?;
    let field = builder.binary_int(BinaryOp::Min, field, 2 * BIAS)?;
    let field = builder.convert(field, DType::U64)?;
    let bits = builder.binary_int(BinaryOp::ShiftLeft, field, FRACTION_BITS)?;
    let power = builder.add(Op::Bitcast(DType::F64), &[bits])?;
    if !builder.ty(x).dtype.is_complex() {
        return builder.binary(BinaryOp::Multiply, x, power);
    }
    let [real, imaginary] =
        builder.split_complex(x)?.map(|part| builder.binary(BinaryOp::Multiply, part, power));
    builder.join_complex([real?, imaginary?])
}
