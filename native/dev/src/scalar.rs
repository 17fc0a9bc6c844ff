//! The scalar operations on single literals, as the comments of `rexla-ir` define them.
//!
//! Integers are computed exactly and then wrapped. Narrower floats are computed in `f32` and then
//! rounded.

use std::cmp::Ordering;

use rexla_ir::{BinaryOp, CompareOp, DType, Literal, Number, UnaryOp};
use rexla_math::{self as math, Scalar32, Scalar64};

/// `value`, converted to `dtype`.
pub fn float(dtype: DType, value: f64) -> Literal {
    Literal::new(dtype, Number::Float(value))
}

/// The nearest `f64`, which for a float is the value itself.
pub fn to_f64(a: Literal) -> f64 {
    match a.number() {
        Number::Int(value) if a.dtype.is_signed_int() => value as i64 as f64,
        Number::Int(value) => value as u64 as f64,
        Number::Float(value) => value,
    }
}

/// The value of an integer.
pub fn to_int(a: Literal) -> i128 {
    match a.number() {
        Number::Int(value) => value,
        Number::Float(_) => panic!("{} is not an integer type", a.dtype),
    }
}

pub fn is_nan(a: Literal) -> bool {
    a.dtype.is_float() && to_f64(a).is_nan()
}

/// Whether the bits are the same, NaN payloads aside.
pub fn same(a: Literal, b: Literal) -> bool {
    a == b || (is_nan(a) && is_nan(b))
}

pub fn unary(op: UnaryOp, a: Literal) -> Literal {
    let result = match a.number() {
        Number::Int(x) => Number::Int(match op {
            UnaryOp::Negate => -x,
            UnaryOp::Abs => x.abs(),
            UnaryOp::Sign => x.signum(),
            UnaryOp::Not => !x,
            UnaryOp::PopulationCount => a.bits.count_ones().into(),
            UnaryOp::CountLeadingZeros => (a.bits.leading_zeros() - (64 - a.dtype.bits())).into(),
            _ => panic!("{op} is not defined for integers"),
        }),
        Number::Float(x) if a.dtype == DType::F64 => Number::Float(unary_f64(op, x)),
        Number::Float(x) => Number::Float(unary_f32(op, x as f32).into()),
    };
    Literal::new(a.dtype, result)
}

pub fn binary(op: BinaryOp, a: Literal, b: Literal) -> Literal {
    let result = match (a.number(), b.number()) {
        (Number::Int(x), Number::Int(y)) => Number::Int(binary_int(op, x, y, a.dtype.bits())),
        (Number::Float(x), Number::Float(y)) => Number::Float(match a.dtype {
            DType::F64 => binary_f64(op, x, y),
            _ => binary_f32(op, x as f32, y as f32).into(),
        }),
        _ => panic!("{op} takes one type, not {} and {}", a.dtype, b.dtype),
    };
    Literal::new(a.dtype, result)
}

/// `None` if either is NaN.
pub fn order(a: Literal, b: Literal) -> Option<Ordering> {
    match (a.number(), b.number()) {
        (Number::Int(x), Number::Int(y)) => Some(x.cmp(&y)),
        _ => to_f64(a).partial_cmp(&to_f64(b)),
    }
}

pub fn compare(op: CompareOp, a: Literal, b: Literal) -> Literal {
    let order = order(a, b);
    let holds = match op {
        CompareOp::Equal => order.is_some_and(Ordering::is_eq),
        CompareOp::NotEqual => order.is_none_or(Ordering::is_ne),
        CompareOp::Less => order.is_some_and(Ordering::is_lt),
        CompareOp::LessEqual => order.is_some_and(Ordering::is_le),
        CompareOp::Greater => order.is_some_and(Ordering::is_gt),
        CompareOp::GreaterEqual => order.is_some_and(Ordering::is_ge),
    };
    Literal::int(DType::U8, holds.into())
}

fn binary_int(op: BinaryOp, x: i128, y: i128, width: u32) -> i128 {
    let count = if (0..width.into()).contains(&y) { y as u32 } else { width };
    match op {
        BinaryOp::Add => x + y,
        BinaryOp::Subtract => x - y,
        BinaryOp::Multiply => x.wrapping_mul(y),
        BinaryOp::Divide => x.checked_div(y).unwrap_or(-1),
        BinaryOp::Remainder => x.checked_rem(y).unwrap_or(x),
        BinaryOp::Pow if y < 0 && x.abs() != 1 => 0,
        BinaryOp::Pow => (0..64).rev().fold(1i128, |power, bit| {
            let square = power.wrapping_mul(power);
            if y.abs() >> bit & 1 == 1 { square.wrapping_mul(x) } else { square }
        }),
        BinaryOp::Min => x.min(y),
        BinaryOp::Max => x.max(y),
        BinaryOp::And => x & y,
        BinaryOp::Or => x | y,
        BinaryOp::Xor => x ^ y,
        BinaryOp::ShiftLeft => x << count,
        BinaryOp::ShiftRight => x >> count,
        BinaryOp::Atan2 => panic!("{op} is not defined for integers"),
    }
}

macro_rules! float_operations {
    ($unary:ident, $binary:ident, $float:ty, $arith:expr) => {
        fn $unary(op: UnaryOp, x: $float) -> $float {
            match op {
                UnaryOp::Negate => -x,
                UnaryOp::Abs => x.abs(),
                UnaryOp::Sign if x == 0.0 => x,
                UnaryOp::Sign => x.signum(),
                UnaryOp::Floor => x.floor(),
                UnaryOp::Ceil => x.ceil(),
                UnaryOp::Sqrt => x.sqrt(),
                UnaryOp::Round => x.round(),
                UnaryOp::Rsqrt => math::rsqrt($arith, x),
                UnaryOp::Cbrt => math::cbrt($arith, x),
                UnaryOp::Exp => math::exp($arith, x),
                UnaryOp::Expm1 => math::expm1($arith, x),
                UnaryOp::Log => math::log($arith, x),
                UnaryOp::Log1p => math::log1p($arith, x),
                UnaryOp::Sigmoid => math::sigmoid($arith, x),
                UnaryOp::Sin => math::sin($arith, x),
                UnaryOp::Cos => math::cos($arith, x),
                UnaryOp::Tan => math::tan($arith, x),
                UnaryOp::Asin => math::asin($arith, x),
                UnaryOp::Acos => math::acos($arith, x),
                UnaryOp::Atan => math::atan($arith, x),
                UnaryOp::Sinh => math::sinh($arith, x),
                UnaryOp::Cosh => math::cosh($arith, x),
                UnaryOp::Tanh => math::tanh($arith, x),
                UnaryOp::Asinh => math::asinh($arith, x),
                UnaryOp::Acosh => math::acosh($arith, x),
                UnaryOp::Atanh => math::atanh($arith, x),
                UnaryOp::Erf => math::erf($arith, x),
                UnaryOp::Erfc => math::erfc($arith, x),
                UnaryOp::ErfInv => math::erf_inv($arith, x),
                UnaryOp::Not | UnaryOp::PopulationCount | UnaryOp::CountLeadingZeros => {
                    panic!("{op} is not defined for floats")
                }
            }
        }

        fn $binary(op: BinaryOp, x: $float, y: $float) -> $float {
            match op {
                BinaryOp::Add => x + y,
                BinaryOp::Subtract => x - y,
                BinaryOp::Multiply => x * y,
                BinaryOp::Divide => x / y,
                BinaryOp::Remainder => x % y,
                BinaryOp::Pow => math::pow($arith, x, y),
                BinaryOp::Atan2 => math::atan2($arith, x, y),
                BinaryOp::Min | BinaryOp::Max if x.is_nan() || y.is_nan() => <$float>::NAN,
                BinaryOp::Min => std::cmp::min_by(x, y, <$float>::total_cmp),
                BinaryOp::Max => std::cmp::max_by(x, y, <$float>::total_cmp),
                _ => panic!("{op} is not defined for floats"),
            }
        }
    };
}

float_operations!(unary_f32, binary_f32, f32, Scalar32);
float_operations!(unary_f64, binary_f64, f64, Scalar64);
