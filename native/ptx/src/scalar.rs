//! The unary and binary operations of `rexla_ir`, bit for bit.
//!
//! Where PTX leaves a case to the machine, as it does for division by zero, that case never
//! reaches the instruction.

use rexla_ir::CompareOp::{Equal, GreaterEqual, NotEqual};
use rexla_ir::{BinaryOp, DType, UnaryOp};

use crate::builder::{Builder, Val, count};
use crate::gpu::Isa;
use crate::math;

impl Builder {
    pub fn unary(&self, op: UnaryOp, x: Val) -> Val {
        let dtype = x.dtype;
        match op {
            UnaryOp::Negate if dtype == DType::F64 => self.flip_sign(x),
            UnaryOp::Negate if dtype.is_float() => self.typed("neg", &[x]),
            UnaryOp::Negate => self.wrap(self.sub(x.like(0), x)),
            UnaryOp::Abs if dtype.is_float() => self.typed("abs", &[x]),
            UnaryOp::Abs if dtype.is_signed_int() => self.wrap(self.wrapping_abs(x)),
            UnaryOp::Abs => x,
            UnaryOp::Not => self.wrap(self.bitwise("not", &[x])),
            UnaryOp::PopulationCount => self.resize(self.count_bits("popc", x), dtype),
            UnaryOp::CountLeadingZeros => {
                let spare = x.unsigned().dtype.bits() - dtype.bits();
                self.resize(self.sub(self.count_bits("clz", x), count(spare)), dtype)
            }
            UnaryOp::Floor => self.typed(&format!("cvt.rmi.{dtype}"), &[x]),
            UnaryOp::Ceil => self.typed(&format!("cvt.rpi.{dtype}"), &[x]),
            UnaryOp::Sqrt => self.typed("sqrt.rn", &[x]),
            _ => self.once(op.name(), &[x], || math::unary(self, op, x)),
        }
    }

    pub fn binary(&self, op: BinaryOp, x: Val, y: Val) -> Val {
        let float = x.dtype.is_float();
        match op {
            BinaryOp::Add => self.wrap(self.add(x, y)),
            BinaryOp::Subtract => self.wrap(self.sub(x, y)),
            BinaryOp::Multiply => self.wrap(self.mul(x, y)),
            BinaryOp::Divide if float => self.typed("div.rn", &[x, y]),
            BinaryOp::Divide => self.int_quotient(x, y),
            // The quotient's special cases make this `x` for a divisor of 0, and 0 for -1.
            BinaryOp::Remainder if !float => {
                self.wrap(self.sub(x, self.mul(self.int_quotient(x, y), y)))
            }
            BinaryOp::Pow if !float => self.once(op.name(), &[x, y], || self.int_power(x, y)),
            BinaryOp::Remainder | BinaryOp::Pow | BinaryOp::Atan2 => {
                self.once(op.name(), &[x, y], || math::binary(self, op, x, y))
            }
            BinaryOp::Min => self.extreme("min", x, y),
            BinaryOp::Max => self.extreme("max", x, y),
            BinaryOp::And => self.bitwise("and", &[x, y]),
            BinaryOp::Or => self.bitwise("or", &[x, y]),
            BinaryOp::Xor => self.bitwise("xor", &[x, y]),
            BinaryOp::ShiftLeft => self.wrap(self.shl(x, self.shift_count(y))),
            BinaryOp::ShiftRight => self.shr(x, self.shift_count(y)),
        }
    }

    /// Extends the low bits of a narrow value through its register again.
    pub fn wrap(&self, x: Val) -> Val {
        if x.dtype.bytes() < 4 { self.extract(x, 0, x.dtype) } else { x }
    }

    /// Whether one instruction gives a minimum or maximum that propagates NaN.
    pub fn has_nan_extremes(&self, dtype: DType) -> bool {
        dtype == DType::F32 && self.enable(Isa::AMPERE)
    }

    /// PTX orders -0 below +0, but its plain forms drop a NaN.
    pub fn extreme(&self, name: &str, x: Val, y: Val) -> Val {
        if self.has_nan_extremes(x.dtype) {
            return self.typed(&format!("{name}.NaN"), &[x, y]);
        }
        let plain = self.typed(name, &[x, y]);
        if !x.dtype.is_float() {
            return self.guard_extreme(plain);
        }
        self.select(self.either_is_nan(x, y), Val::float(x.dtype, f64::NAN), plain)
    }

    fn count_bits(&self, name: &str, x: Val) -> Val {
        let zero_extended = match x.dtype {
            DType::S8 => self.wrap(x.retyped(DType::U8)),
            DType::S16 => self.wrap(x.retyped(DType::U16)),
            _ => x,
        };
        self.op(&format!("{name}.b{}", x.dtype.bits().max(32)), DType::U32, &[&zero_extended])
    }

    /// Read as unsigned, a negative count is past the width, which PTX treats as the IR does.
    ///
    /// A constant count of 64 bits must not be folded here. Given two immediate counts, `ptxas`
    /// takes `(x << k) - (x >> (64 - k))` for a rotation, and a sum with an arithmetic shift too.
    fn shift_count(&self, y: Val) -> Val {
        let y = y.unsigned();
        let y = if y.dtype == DType::U64 { self.typed("min", &[y, y.like(64)]) } else { y };
        self.resize(y, DType::U32)
    }

    fn int_quotient(&self, x: Val, y: Val) -> Val {
        let by_zero = self.compare(Equal, y, y.like(0));
        let divide = |avoided| self.typed("div", &[x, self.select(avoided, y.like(1), y)]);
        let quotient = if x.dtype.is_signed_int() {
            let negates = self.compare(Equal, y, y.like(-1));
            self.select(negates, self.unary(UnaryOp::Negate, x), divide(self.or(by_zero, negates)))
        } else {
            divide(by_zero)
        };
        self.select(by_zero, x.like(-1), quotient)
    }

    fn int_power(&self, base: Val, exponent: Val) -> Val {
        let state = self.iterate(&[base.like(1), base, exponent.unsigned()], |state| {
            let (power, square, bits) = (state[0], state[1], state[2]);
            let even =
                self.compare(Equal, self.bitwise("and", &[bits, bits.like(1)]), bits.like(0));
            let power = self.select(even, power, self.mul(power, square));
            let bits = self.shr(bits, count(1));
            (
                vec![power, self.mul(square, square), bits],
                self.compare(NotEqual, bits, bits.like(0)),
            )
        });
        let power = self.wrap(state[0]);
        if !base.dtype.is_signed_int() {
            return power;
        }
        // A negative exponent, read as unsigned, keeps its parity, so ±1 come out right.
        let is_unit = self.compare(Equal, self.wrapping_abs(base), base.like(1));
        let is_whole = self.or(is_unit, self.compare(GreaterEqual, exponent, exponent.like(0)));
        self.select(is_whole, power, base.like(0))
    }
}
