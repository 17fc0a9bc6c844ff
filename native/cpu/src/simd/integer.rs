//! Elementwise arithmetic on integers. It wraps and never traps.
//!
//! Operations that ignore the sign are compiled once for both types of a width, and those that no
//! level has vector instructions for are compiled for one level only.

use rexla_ir::{BinaryOp, DType, UnaryOp};

use super::{CHUNK, ElementwiseFn, each_chunk, load, store};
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
        BinaryOp::Divide | BinaryOp::Remainder if dtype.bytes() == 8 => long_division(op, dtype),
        BinaryOp::Divide | BinaryOp::Remainder => division::<S>(op, dtype),
        BinaryOp::Pow => power::<S>(dtype),
        BinaryOp::Atan2 => unreachable!("no kernel holds {op} of integers"),
    })
}

fn extreme<S: Isa>(op: BinaryOp, dtype: DType) -> ElementwiseFn {
    for_integer!(dtype, T => match op {
        BinaryOp::Min => lanewise!(S, |x: T, y: T| -> T { x.min(y) }),
        _ => lanewise!(S, |x: T, y: T| -> T { x.max(y) }),
    })
}

/// Vectors divide only floats. With operands of up to 32 bits, a quotient that is not whole is at
/// least 2^-32 of itself away from the next integer, so rounding it to `f64` never reaches that.
fn division<S: Isa>(op: BinaryOp, dtype: DType) -> ElementwiseFn {
    for_type!(dtype, T => {
        #[inline(always)]
        fn quotient(x: T, y: T) -> T {
            let exact = f64::from(x) / f64::from(if y == 0 { 1 } else { y });
            // SAFETY: it is finite, and less than 2^32 in magnitude.
            unsafe { exact.to_int_unchecked::<i64>() as T }
        }
        match op {
            BinaryOp::Divide => {
                lanewise!(S, |x: T, y: T| -> T { if y == 0 { !0 } else { quotient(x, y) } })
            }
            _ => lanewise!(S, |x: T, y: T| -> T { x.wrapping_sub(quotient(x, y).wrapping_mul(y)) }),
        }
    }, DType::S8 => i8, DType::S16 => i16, DType::S32 => i32,
        DType::U8 => u8, DType::U16 => u16, DType::U32 => u32)
}

fn long_division(op: BinaryOp, dtype: DType) -> ElementwiseFn {
    for_type!(dtype, T => match op {
        BinaryOp::Divide => lanewise!(Baseline, |x: T, y: T| -> T {
            if y == 0 { !0 } else { x.wrapping_div(y) }
        }),
        _ => lanewise!(Baseline, |x: T, y: T| -> T { if y == 0 { x } else { x.wrapping_rem(y) } }),
    }, DType::S64 => i64, DType::U64 => u64)
}

/// Exponentiation by squaring, for as long as any lane of the chunk has a bit of its exponent left.
fn power<S: Isa>(dtype: DType) -> ElementwiseFn {
    for_integer!(dtype, T => compiled!(S, |_, call| each_chunk(
        call,
        #[inline(always)]
        |out, [x, y]| {
            let (mut squares, mut bits) = (load::<[T; CHUNK]>(x, 0), load::<[T; CHUNK]>(y, 0));
            let mut results: [T; CHUNK] = [1; CHUNK];
            // A negative power is 0 unless its base is 1 or -1, for which only the parity counts.
            for lane in 0..CHUNK {
                let is_negative = i128::from(bits[lane]) < 0;
                let is_unit = (squares[lane] == 1) | (squares[lane] == !0);
                results[lane] = T::from(!is_negative | is_unit);
                bits[lane] = if is_negative { bits[lane] & 1 } else { bits[lane] };
            }
            let all = bits.into_iter().fold(0, |all, bits| all | bits);
            for _ in all.leading_zeros()..T::BITS {
                for lane in 0..CHUNK {
                    let factor = if bits[lane] & 1 == 1 { squares[lane] } else { 1 };
                    results[lane] = results[lane].wrapping_mul(factor);
                    squares[lane] = squares[lane].wrapping_mul(squares[lane]);
                    bits[lane] >>= 1;
                }
            }
            store(out, 0, results);
        }
    )))
}
