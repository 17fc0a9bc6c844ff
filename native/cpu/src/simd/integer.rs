//! Elementwise arithmetic on integers. It wraps and never traps.
//!
//! Operations that ignore the sign are compiled once for both types of a width, and those that no
//! level has vector instructions for are compiled for one level only.

use rexla_ir::{BinaryOp, DType, UnaryOp};

use super::ElementwiseFn;
use rexla_host::level::{Baseline, Isa};

pub(super) fn unary<S: Isa>(op: UnaryOp, dtype: DType) -> ElementwiseFn {
    for_width!(dtype.bytes(), U => match op {
        UnaryOp::Negate => lanewise!(S, |x: U| -> U { x.wrapping_neg() }),
        UnaryOp::Abs if dtype.is_signed_int() => {
            lanewise!(S, |x: U| -> U { x.cast_signed().unsigned_abs() })
        }
        UnaryOp::Abs => lanewise!(Baseline, |x: U| -> U { x }),
        UnaryOp::Not => lanewise!(S, |x: U| -> U { !x }),
        UnaryOp::PopulationCount => lanewise!(S, |x: U| -> U { x.count_ones() as _ }),
        UnaryOp::CountLeadingZeros => lanewise!(S, |x: U| -> U { x.leading_zeros() as _ }),
        _ => unreachable!("no kernel holds {op} of an integer"),
    })
}

pub(super) fn binary<S: Isa>(op: BinaryOp, dtype: DType) -> ElementwiseFn {
    for_width!(dtype.bytes(), U => match op {
        BinaryOp::Add => lanewise!(S, |x: U, y: U| -> U { x.wrapping_add(y) }),
        BinaryOp::Subtract => lanewise!(S, |x: U, y: U| -> U { x.wrapping_sub(y) }),
        BinaryOp::Multiply => lanewise!(S, |x: U, y: U| -> U { x.wrapping_mul(y) }),
        BinaryOp::And => lanewise!(S, |x: U, y: U| -> U { x & y }),
        BinaryOp::Or => lanewise!(S, |x: U, y: U| -> U { x | y }),
        BinaryOp::Xor => lanewise!(S, |x: U, y: U| -> U { x ^ y }),
        // Read as unsigned, a negative count is past the width too.
        BinaryOp::ShiftLeft => {
            lanewise!(S, |x: U, y: U| -> U { if y < U::BITS as _ { x << y } else { 0 } })
        }
        BinaryOp::ShiftRight if dtype.is_signed_int() => {
            lanewise!(S, |x: U, y: U| -> U { (x.cast_signed() >> y.min((U::BITS - 1) as _)) as U })
        }
        BinaryOp::ShiftRight => {
            lanewise!(S, |x: U, y: U| -> U { if y < U::BITS as _ { x >> y } else { 0 } })
        }
        BinaryOp::Min | BinaryOp::Max => extreme::<S>(op, dtype),
        BinaryOp::Divide | BinaryOp::Remainder | BinaryOp::Pow => serial(op, dtype),
        BinaryOp::Atan2 => unreachable!("no kernel holds {op} of integers"),
    })
}

fn extreme<S: Isa>(op: BinaryOp, dtype: DType) -> ElementwiseFn {
    for_integer!(dtype, T => match op {
        BinaryOp::Min => lanewise!(S, |x: T, y: T| -> T { x.min(y) }),
        _ => lanewise!(S, |x: T, y: T| -> T { x.max(y) }),
    })
}

fn serial(op: BinaryOp, dtype: DType) -> ElementwiseFn {
    for_integer!(dtype, T => match op {
        BinaryOp::Divide => lanewise!(Baseline, |x: T, y: T| -> T {
            if y == 0 { !0 } else { x.wrapping_div(y) }
        }),
        BinaryOp::Remainder => lanewise!(Baseline, |x: T, y: T| -> T {
            if y == 0 { x } else { x.wrapping_rem(y) }
        }),
        _ => lanewise!(Baseline, |x: T, y: T| -> T { power(x.into(), y.into()) as T }),
    })
}

/// The low 64 bits of a power, which hold the wrapped result for every width.
#[inline(never)]
fn power(base: i128, exponent: i128) -> u64 {
    if exponent < 0 && base.abs() != 1 {
        return 0;
    }
    let (mut result, mut square, mut bits) = (1u64, base as u64, exponent.unsigned_abs() as u64);
    while bits != 0 {
        if bits & 1 == 1 {
            result = result.wrapping_mul(square);
        }
        square = square.wrapping_mul(square);
        bits >>= 1;
    }
    result
}
