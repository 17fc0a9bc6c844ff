//! Instruction selection: says which operations the JIT supports, and expands each to nodes.
//!
//! All lanes of a loop have one width. An element of 8 or 16 bits is zero-extended to a lane of 32,
//! whatever its sign, since a bitcast changes a value's type and nothing else.

use std::cell::RefCell;

use rexla_ir::{BinaryOp, CompareOp, DType, UnaryOp};
use rexla_math::Arith;

use super::assembler::Machine;
use super::nodes::{Builder, Comparison, Id, Kind, Nodes, Op, Rounding, Shift};
use super::{Body, Statement, Term};
use crate::simd::Operation;

/// Whether it is a math function of many instructions and no branch.
pub(crate) fn is_transcendental(operation: Operation) -> bool {
    use UnaryOp::{Erf, Exp, Expm1, Log, Log1p, Sigmoid, Tanh};
    matches!(operation, Operation::Unary(Exp | Expm1 | Log | Log1p | Sigmoid | Tanh | Erf, _))
}

/// The lane width at which the JIT does the operation, or `None` to leave it to the interpreter.
pub(super) fn lane_bytes(operation: Operation) -> Option<usize> {
    use {BinaryOp::*, UnaryOp::*};
    let (dtype, is_supported) = match operation {
        Operation::Unary(_, dtype) if is_transcendental(operation) => (dtype, true),
        Operation::Unary(op, dtype) if dtype.is_float() => {
            (dtype, matches!(op, Negate | Abs | Floor | Ceil | Round | Sqrt | Rsqrt))
        }
        Operation::Unary(op, dtype) => (dtype, matches!(op, Negate | Not)),
        Operation::Binary(op, dtype) if dtype.is_float() => {
            (dtype, matches!(op, Add | Subtract | Multiply | Divide | Min | Max))
        }
        Operation::Binary(op, dtype) => match op {
            Add | Subtract | And | Or | Xor | ShiftLeft => (dtype, true),
            ShiftRight => (dtype, dtype != DType::S64),
            Multiply | Min | Max => (dtype, dtype.bytes() <= 4),
            Divide | Remainder | Pow | Atan2 => return None,
        },
        Operation::Compare(_, dtype) | Operation::Select(dtype) => (dtype, dtype.bytes() <= 4),
        Operation::Convert { from, to } => {
            let fits = |dtype: DType| dtype.bytes() <= 4;
            (from, fits(from) && fits(to) && (to.is_float() || !from.is_float()))
        }
    };
    is_supported.then_some(dtype.bytes().max(4))
}

pub(super) fn nodes(machine: Machine, body: &Body) -> Nodes {
    let nodes = RefCell::new(Nodes { machine, list: Vec::new(), constants: Vec::new() });
    match body.lane_bytes {
        8 => Builder::<true>(&nodes).body(body),
        _ => Builder::<false>(&nodes).body(body),
    }
    nodes.into_inner()
}

#[derive(Clone, Copy)]
struct Value {
    lanes: Id,
    /// For lanes that are known to be 0 or 1, the same as a mask. Only the form in use is computed.
    mask: Option<Id>,
    /// For a `bf16`, the same as an `f32`.
    wide: Option<Id>,
    low_bits: LowBits,
}

/// What is known of the low half of an `f32`. Arithmetic on `bf16` rounds after each operation, and this
/// makes most of those roundings cheaper.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum LowBits {
    Zero,
    /// So rounding cannot turn a NaN into a number. Arithmetic passes a NaN on, or makes a default one.
    ZeroInNan,
    Unknown,
}

fn low_bits(operation: Operation, operands: LowBits) -> LowBits {
    use BinaryOp::{Add, Divide, Max, Min, Multiply, Subtract};
    match operation {
        Operation::Convert { from: DType::BF16, .. } => LowBits::Zero,
        Operation::Unary(UnaryOp::Negate | UnaryOp::Abs, DType::F32) => operands,
        // On x86 these join the bits of a NaN and the other operand.
        Operation::Binary(Min | Max, DType::F32) if operands == LowBits::Zero => operands,
        Operation::Binary(Add | Subtract | Multiply | Divide, DType::F32) => {
            operands.max(LowBits::ZeroInNan)
        }
        _ => LowBits::Unknown,
    }
}

impl<const DOUBLE: bool> Builder<'_, DOUBLE> {
    fn body(self, body: &Body) {
        let mut values: Vec<Value> = Vec::with_capacity(body.statements.len());
        for &Statement { ref term, bytes, written } in &body.statements {
            let plain = |lanes| Value { lanes, mask: None, wide: None, low_bits: LowBits::Unknown };
            let known = |is_zero| if is_zero { LowBits::Zero } else { LowBits::Unknown };
            let value = match *term {
                Term::Const(bits) => Value {
                    low_bits: known(bits as u16 == 0),
                    ..plain(self.int(bits & u64::MAX >> (64 - 8 * bytes)))
                },
                Term::Read { stream, repeats, is_widened } => Value {
                    low_bits: known(is_widened),
                    ..plain(self.push(Kind::Load { stream, bytes, repeats }, &[]))
                },
                Term::Prefetch(stream) => plain(self.push(Kind::Prefetch { stream, bytes }, &[])),
                Term::Sum { terms, stream, dtype } => {
                    let add = if dtype.is_float() { Op::Add } else { Op::IntAdd };
                    plain(self.push(Kind::Accumulate { stream, add }, &[values[terms].lanes]))
                }
                Term::Apply(Operation::Convert { to: DType::BF16, .. }, ref operands) => {
                    let rounded = self.round_to_bf16(values[operands[0]]);
                    Value {
                        wide: Some(self.and(rounded, self.int(0xffff_0000))),
                        ..plain(self.shr(rounded, 16))
                    }
                }
                Term::Apply(operation, ref operands) => {
                    let at = |place: usize| values[operands[place.min(operands.len() - 1)]];
                    let low_bits = low_bits(operation, at(0).low_bits.max(at(1).low_bits));
                    match self.as_mask(operation, at(0), at(1)) {
                        Some(mask) => Value { mask: Some(mask), ..plain(self.zero_or_one(mask)) },
                        None => Value {
                            low_bits,
                            ..plain(self.apply(operation, at(0), at(1).lanes, at(2).lanes))
                        },
                    }
                }
            };
            if let Some(stream) = written {
                self.store(stream, bytes, value.lanes);
            }
            values.push(value);
        }
    }

    fn store(self, stream: usize, bytes: usize, x: Id) {
        self.push(Kind::Store { stream, bytes }, &[self.packed(x, bytes)]);
    }

    fn zero_or_one(self, mask: Id) -> Id {
        match self.machine().mask_registers {
            0 => self.shr(mask, 31),
            _ => self.select(mask, self.int(1), self.int(0)),
        }
    }

    /// The result as a mask, if it is a truth value.
    fn as_mask(self, operation: Operation, x: Value, y: Value) -> Option<Id> {
        Some(match operation {
            Operation::Compare(op, dtype) => self.comparison(op, dtype, x.lanes, y.lanes),
            Operation::Binary(BinaryOp::And, _) => self.mask_and(x.mask?, y.mask?),
            Operation::Binary(BinaryOp::Or, _) => self.mask_or(x.mask?, y.mask?),
            _ => return None,
        })
    }

    fn comparison(self, op: CompareOp, dtype: DType, x: Id, y: Id) -> Id {
        let as_signed = |i| match dtype {
            DType::U32 => self.xor(i, self.sign()),
            _ => self.extended(i, dtype),
        };
        let above =
            |i, j| self.op(Op::Compare(Comparison::IntGreater), &[as_signed(i), as_signed(j)]);
        match (op, dtype.is_float()) {
            (CompareOp::Equal, true) => self.eq(x, y),
            (CompareOp::NotEqual, true) => self.mask_not(self.eq(x, y)),
            (CompareOp::Less, true) => self.lt(x, y),
            (CompareOp::LessEqual, true) => self.le(x, y),
            (CompareOp::Equal, false) => self.same(x, y),
            (CompareOp::NotEqual, false) => self.mask_not(self.same(x, y)),
            (CompareOp::Less, false) => above(y, x),
            (CompareOp::LessEqual, false) => self.mask_not(above(x, y)),
            (CompareOp::Greater | CompareOp::GreaterEqual, _) => {
                unreachable!("{op} is lowered away")
            }
        }
    }

    fn same(self, i: Id, j: Id) -> Id {
        self.op(Op::Compare(Comparison::IntEqual), &[i, j])
    }

    /// Sign-extends a narrow signed integer to the whole lane.
    fn extended(self, i: Id, dtype: DType) -> Id {
        match Self::BITS - 8 * dtype.bytes() as u32 {
            spare @ 1.. if dtype.is_signed_int() => {
                self.shift(Shift::Arithmetic, self.shl(i, spare), spare)
            }
            _ => i,
        }
    }

    /// Truncates a lane to an integer of the type.
    fn wrapped(self, i: Id, dtype: DType) -> Id {
        match dtype.bytes() {
            bytes @ ..4 => self.and(i, self.int((1 << (8 * bytes)) - 1)),
            _ => i,
        }
    }

    fn apply(self, operation: Operation, first: Value, y: Id, z: Id) -> Id {
        let x = first.lanes;
        match operation {
            Operation::Unary(op, dtype) if dtype.is_float() => self.function(op, x),
            Operation::Unary(UnaryOp::Not, dtype) => {
                self.wrapped(self.xor(x, self.int(u64::MAX)), dtype)
            }
            Operation::Unary(UnaryOp::Negate, dtype) => {
                self.wrapped(self.int_sub(self.int(0), x), dtype)
            }
            Operation::Binary(op, dtype) if dtype.is_float() => self.real(op, x, y),
            Operation::Binary(op, dtype) => self.integer(op, dtype, x, y),
            Operation::Select(_) => match first.mask {
                Some(mask) => self.select(mask, y, z),
                None => self.select(self.same(x, self.int(0)), z, y),
            },
            Operation::Convert { from: DType::BF16, .. } if let Some(wide) = first.wide => wide,
            Operation::Convert { from, to } => self.convert(from, to, x),
            Operation::Unary(..) | Operation::Compare(..) => {
                unreachable!("{operation:?} in a loop")
            }
        }
    }

    fn function(self, op: UnaryOp, x: Id) -> Id {
        match op {
            UnaryOp::Negate => self.neg(x),
            UnaryOp::Abs => self.abs(x),
            UnaryOp::Floor => self.op(Op::Round(Rounding::Down), &[x]),
            UnaryOp::Ceil => self.op(Op::Round(Rounding::Up), &[x]),
            UnaryOp::Sqrt => self.sqrt(x),
            UnaryOp::Round => rexla_math::round(self, x),
            UnaryOp::Rsqrt => rexla_math::rsqrt(self, x),
            UnaryOp::Exp => rexla_math::exp(self, x),
            UnaryOp::Expm1 => rexla_math::expm1(self, x),
            UnaryOp::Log => rexla_math::log(self, x),
            UnaryOp::Log1p => rexla_math::log1p(self, x),
            UnaryOp::Sigmoid => rexla_math::sigmoid(self, x),
            UnaryOp::Tanh => rexla_math::tanh(self, x),
            UnaryOp::Erf => rexla_math::erf(self, x),
            _ => unreachable!("{op} in a loop"),
        }
    }

    fn real(self, op: BinaryOp, x: Id, y: Id) -> Id {
        // x86 gives one operand for a NaN or two zeros, so both orders are joined.
        let minimum = |x, y| self.or(self.at_most(x, y), self.at_most(y, x));
        let is_zero = |id| self.known(id) == Some(0);
        match op {
            BinaryOp::Add => self.add(x, y),
            BinaryOp::Subtract => self.sub(x, y),
            BinaryOp::Multiply => self.mul(x, y),
            BinaryOp::Divide => self.div(x, y),
            BinaryOp::Min if self.machine().has_ieee_extremes => self.op(Op::Min, &[x, y]),
            BinaryOp::Max if self.machine().has_ieee_extremes => self.op(Op::Max, &[x, y]),
            BinaryOp::Min => minimum(x, y),
            // ReLU lets only -0 through wrongly, and adding 0 changes nothing else.
            BinaryOp::Max if is_zero(y) => self.add(self.at_least(x, y), y),
            BinaryOp::Max if is_zero(x) => self.real(op, y, x),
            BinaryOp::Max => self.neg(minimum(self.neg(x), self.neg(y))),
            _ => unreachable!("{op} in a loop"),
        }
    }

    fn integer(self, op: BinaryOp, dtype: DType, i: Id, j: Id) -> Id {
        let is_signed = dtype.is_signed_int();
        let count = self.known(j).map(|count| count.min(64) as u32);
        let shifted = |shift, i| match count {
            Some(count) => self.shift(shift, i, count),
            None => self.op(Op::ShiftBy(shift), &[i, j]),
        };
        let extreme = |op| self.op(op, &[self.extended(i, dtype), self.extended(j, dtype)]);
        let whole = match op {
            BinaryOp::And => return self.and(i, j),
            BinaryOp::Or => return self.or(i, j),
            BinaryOp::Xor => return self.xor(i, j),
            BinaryOp::Add => self.int_add(i, j),
            BinaryOp::Subtract => self.int_sub(i, j),
            BinaryOp::Multiply => self.op(Op::IntMultiply, &[i, j]),
            BinaryOp::Min => extreme(Op::IntMin { is_signed }),
            BinaryOp::Max => extreme(Op::IntMax { is_signed }),
            BinaryOp::ShiftLeft => shifted(Shift::Left, i),
            BinaryOp::ShiftRight if is_signed => {
                shifted(Shift::Arithmetic, self.extended(i, dtype))
            }
            BinaryOp::ShiftRight => shifted(Shift::Right, i),
            _ => unreachable!("{op} in a loop"),
        };
        self.wrapped(whole, dtype)
    }

    /// The result is the high half of each lane.
    fn round_to_bf16(self, Value { lanes: x, low_bits, .. }: Value) -> Id {
        let is_odd = self.and(self.shr(x, 16), self.int(1));
        let number = self.int_add(self.int_add(x, self.int(0x7fff)), is_odd);
        match low_bits {
            LowBits::Zero => x,
            LowBits::ZeroInNan => number,
            LowBits::Unknown => self.select(self.eq(x, x), number, self.or(x, self.int(0x40_0000))),
        }
    }

    fn convert(self, from: DType, to: DType, x: Id) -> Id {
        let real = |i| self.op(Op::IntToFloat, &[i]);
        match (from, to) {
            (DType::F16, _) => self.op(Op::FromHalves, &[self.packed(x, 2)]),
            (_, DType::F16) => self.op(Op::UnpackHalves, &[self.op(Op::ToHalves, &[x])]),
            (DType::BF16, _) => self.shl(x, 16),
            // Each half converts exactly, so only their sum is rounded.
            (DType::U32, DType::F32) => {
                let (high, low) = (real(self.shr(x, 16)), real(self.wrapped(x, DType::U16)));
                self.fma(high, self.float(65536.0), low)
            }
            (_, DType::F32) => real(self.extended(x, from)),
            _ => self.wrapped(self.extended(x, from), to),
        }
    }
}
