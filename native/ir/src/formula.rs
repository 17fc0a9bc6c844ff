//! Scalar operations that the executor does itself, so that a branch need not wait for the device.
//!
//! Only operations whose bits are the same on every device are here: integer arithmetic, and the
//! IEEE 754 basics in `f32` and `f64`. So the host decides each branch as a kernel would have.

use std::cmp::Ordering;

use crate::{BinaryOp, CompareOp, DType, Literal, Number, Op, TensorType, UnaryOp};

/// A scalar in the executor's own memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Register(pub u32);

impl Register {
    pub fn index(self) -> usize {
        self.0 as usize
    }

    /// Whether a register can stand for a tensor of this type.
    pub fn holds(ty: &TensorType) -> bool {
        ty.elements() == 1 && (ty.dtype.is_int() || matches!(ty.dtype, DType::F32 | DType::F64))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Formula {
    Const(Literal),
    Copy(Register),
    Convert(DType, Register),
    Unary(UnaryOp, Register),
    Binary(BinaryOp, [Register; 2]),
    Compare(CompareOp, [Register; 2]),
    Select([Register; 3]),
}

impl Formula {
    /// `op` with a result of type `dtype`, if the host can do it. `operand` gives the register of
    /// the operand at a position.
    pub fn of(op: &Op, dtype: DType, operand: impl Fn(usize) -> Register) -> Option<Self> {
        use BinaryOp::{Add, Atan2, Divide, Multiply, Pow, Subtract};
        Some(match *op {
            Op::Reshape(_) | Op::Broadcast { .. } => Self::Copy(operand(0)),
            Op::Convert(dtype) => Self::Convert(dtype, operand(0)),
            Op::Unary(op @ (UnaryOp::Negate | UnaryOp::Abs | UnaryOp::Not)) => {
                Self::Unary(op, operand(0))
            }
            Op::Binary(Pow | Atan2) => return None,
            Op::Binary(op)
                if dtype.is_int() || matches!(op, Add | Subtract | Multiply | Divide) =>
            {
                Self::Binary(op, std::array::from_fn(operand))
            }
            Op::Compare(op) => Self::Compare(op, std::array::from_fn(operand)),
            Op::Select => Self::Select(std::array::from_fn(operand)),
            _ => return None,
        })
    }

    pub fn operands(&self) -> &[Register] {
        match self {
            Self::Const(_) => &[],
            Self::Copy(a) | Self::Convert(_, a) | Self::Unary(_, a) => std::slice::from_ref(a),
            Self::Binary(_, both) | Self::Compare(_, both) => both,
            Self::Select(all) => all,
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Const(_) => "const",
            Self::Copy(_) => "copy",
            Self::Convert(..) => "convert",
            Self::Unary(op, _) => op.name(),
            Self::Binary(op, _) => op.name(),
            Self::Compare(op, _) => op.name(),
            Self::Select(_) => "select",
        }
    }

    pub fn evaluate(&self, registers: &[Literal]) -> Literal {
        let value = |register: Register| registers[register.index()];
        match *self {
            Self::Const(literal) => literal,
            Self::Copy(a) => value(a),
            Self::Convert(dtype, a) => value(a).convert(dtype),
            Self::Unary(op, a) => Literal::new(value(a).dtype, unary(op, value(a).number())),
            Self::Binary(op, both) => binary(op, both.map(value)),
            Self::Compare(op, both) => compare(op, both.map(value)),
            Self::Select([condition, a, b]) => {
                value(if value(condition).bits != 0 { a } else { b })
            }
        }
    }
}

const COVERED: &str = "`Formula::of` takes only these ops, and a graph's operands have one type";

fn unary(op: UnaryOp, a: Number) -> Number {
    match (op, a) {
        (UnaryOp::Negate, Number::Int(a)) => Number::Int(-a),
        (UnaryOp::Negate, Number::Float(a)) => Number::Float(-a),
        (UnaryOp::Abs, Number::Int(a)) => Number::Int(a.abs()),
        (UnaryOp::Abs, Number::Float(a)) => Number::Float(a.abs()),
        (UnaryOp::Not, Number::Int(a)) => Number::Int(!a),
        _ => unreachable!("{COVERED}"),
    }
}

fn binary(op: BinaryOp, [a, b]: [Literal; 2]) -> Literal {
    // An `f64` has over twice the digits of an `f32`, so rounding these four twice changes nothing.
    let result = match (op, a.number(), b.number()) {
        (_, Number::Int(x), Number::Int(y)) => Number::Int(integer(op, x, y, a.dtype.bits())),
        (BinaryOp::Add, Number::Float(x), Number::Float(y)) => Number::Float(x + y),
        (BinaryOp::Subtract, Number::Float(x), Number::Float(y)) => Number::Float(x - y),
        (BinaryOp::Multiply, Number::Float(x), Number::Float(y)) => Number::Float(x * y),
        (BinaryOp::Divide, Number::Float(x), Number::Float(y)) => Number::Float(x / y),
        _ => unreachable!("{COVERED}"),
    };
    Literal::new(a.dtype, result)
}

/// A number that wraps to the result in `width` bits.
fn integer(op: BinaryOp, a: i128, b: i128, width: u32) -> i128 {
    let shift = u32::try_from(b).map_or(width, |count| count.min(width));
    match op {
        BinaryOp::Add => a + b,
        BinaryOp::Subtract => a - b,
        BinaryOp::Multiply => a.wrapping_mul(b),
        BinaryOp::Divide => a.checked_div(b).unwrap_or(-1),
        BinaryOp::Remainder => a.checked_rem(b).unwrap_or(a),
        BinaryOp::Min => a.min(b),
        BinaryOp::Max => a.max(b),
        BinaryOp::And => a & b,
        BinaryOp::Or => a | b,
        BinaryOp::Xor => a ^ b,
        BinaryOp::ShiftLeft => a << shift,
        BinaryOp::ShiftRight => a >> shift,
        BinaryOp::Pow | BinaryOp::Atan2 => unreachable!("{COVERED}"),
    }
}

/// The truth value of a comparison of two literals of one type.
pub fn compare(op: CompareOp, [a, b]: [Literal; 2]) -> Literal {
    let order = match (a.number(), b.number()) {
        (Number::Int(a), Number::Int(b)) => Some(a.cmp(&b)),
        (Number::Float(a), Number::Float(b)) => a.partial_cmp(&b),
        _ => unreachable!("{COVERED}"),
    };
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
