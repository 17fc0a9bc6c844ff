//! The operations of `rexla_ir`, bit for bit, on a scalar or on a vector.
//!
//! An element narrower than 32 bits lives in 32: sign-extended if it is a signed integer, and else
//! zero-extended. No instruction traps, since a divisor that would is replaced first.

use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::immediates::{Ieee32, Ieee64};
use cranelift_codegen::ir::types::{F32, F64, I32, I64};
use cranelift_codegen::ir::{InstBuilder, Type, Value};
use half::f16;
use rexla_ir::{BinaryOp, CompareOp, DType, Literal, Number, UnaryOp};

use super::jit::{Assembler, Convention};
use super::math::Function;

pub(super) fn scalar_type(dtype: DType) -> Type {
    match dtype {
        DType::F32 => F32,
        DType::F64 => F64,
        DType::S64 | DType::U64 => I64,
        _ => I32,
    }
}

/// Whether [`Assembler::unary`] takes vectors.
pub(super) fn unary_has_vectors(op: UnaryOp) -> bool {
    !matches!(op, UnaryOp::PopulationCount | UnaryOp::CountLeadingZeros)
}

/// Whether [`Assembler::binary`] does. The count of a shift is always a scalar.
pub(super) fn binary_has_vectors(op: BinaryOp, dtype: DType) -> bool {
    use BinaryOp::{Divide, Pow, Remainder, ShiftLeft, ShiftRight};
    dtype.is_float() || !matches!(op, Divide | Remainder | Pow | ShiftLeft | ShiftRight)
}

/// Whether [`Assembler::convert`] does.
pub(super) fn conversion_has_vectors(from: DType, to: DType) -> bool {
    [from, to].iter().all(|dtype| dtype.bytes() <= 4 && *dtype != DType::F16)
}

impl Assembler<'_> {
    pub fn constant(&self, literal: Literal) -> Value {
        let bits = match literal.number() {
            Number::Int(value) => value as i64,
            Number::Float(_) => literal.bits as i64,
        };
        match scalar_type(literal.dtype) {
            F32 => ins!(self, f32const(Ieee32::with_bits(bits as u32))),
            F64 => ins!(self, f64const(Ieee64::with_bits(bits as u64))),
            I64 => self.word(bits),
            _ => ins!(self, iconst(I32, i64::from(bits as u32))),
        }
    }

    /// An integer constant of the type of `like`.
    pub fn like(&self, like: Value, value: i64) -> Value {
        let ty = self.type_of(like);
        let dtype = if ty.lane_bits() == 64 { DType::S64 } else { DType::S32 };
        self.spread(self.constant(Literal::int(dtype, value)), ty)
    }

    fn spread(&self, scalar: Value, ty: Type) -> Value {
        if ty.is_vector() { ins!(self, splat(ty, scalar)) } else { scalar }
    }

    /// The type that holds `dtype` in as many lanes as `like` has.
    fn shaped(&self, like: Value, dtype: DType) -> Type {
        scalar_type(dtype).by(self.type_of(like).lane_count()).expect("the lanes are as wide")
    }

    /// `condition` is the result of a comparison, or for scalars any integer.
    pub fn select(&self, condition: Value, yes: Value, no: Value) -> Value {
        let ty = self.type_of(yes);
        if ty.is_vector() {
            return ins!(self, bitselect(self.reinterpret(condition, ty), yes, no));
        }
        // On x86-64 Cranelift selects between floats with a branch, which data would mispredict.
        let [yes, no] = [yes, no].map(|side| self.reinterpret(side, ty.as_int()));
        self.reinterpret(ins!(self, select(condition, yes, no)), ty)
    }

    /// Extends the low bits of a narrow element again.
    fn wrap(&self, x: Value, dtype: DType) -> Value {
        match 32i64.saturating_sub(dtype.bits().into()) {
            ..=0 => x,
            spare if dtype.is_signed_int() => {
                ins!(self, sshr(ins!(self, ishl(x, self.word(spare))), self.word(spare)))
            }
            _ => ins!(self, band(x, self.like(x, (1 << dtype.bits()) - 1))),
        }
    }

    pub fn bitcast(&self, x: Value, from: DType, to: DType) -> Value {
        let x = self.reinterpret(x, self.shaped(x, to));
        if from.is_signed_int() == to.is_signed_int() { x } else { self.wrap(x, to) }
    }

    pub fn unary(&self, op: UnaryOp, dtype: DType, x: Value) -> Value {
        let unsigned = || {
            if dtype.bits() < 32 {
                ins!(self, band(x, self.like(x, (1 << dtype.bits()) - 1)))
            } else {
                x
            }
        };
        match op {
            UnaryOp::Negate if dtype.is_float() => ins!(self, fneg(x)),
            UnaryOp::Abs if dtype.is_float() => ins!(self, fabs(x)),
            UnaryOp::Floor => ins!(self, floor(x)),
            UnaryOp::Ceil => ins!(self, ceil(x)),
            UnaryOp::Sqrt => ins!(self, sqrt(x)),
            UnaryOp::Negate => self.wrap(ins!(self, ineg(x)), dtype),
            UnaryOp::Abs => self.wrap(ins!(self, iabs(x)), dtype),
            UnaryOp::Not => self.wrap(ins!(self, bnot(x)), dtype),
            UnaryOp::PopulationCount => ins!(self, popcnt(unsigned())),
            UnaryOp::CountLeadingZeros => {
                let spare = self.like(x, 32u32.saturating_sub(dtype.bits()).into());
                ins!(self, isub(ins!(self, clz(unsigned())), spare))
            }
            _ => self.math(Function::Unary(op), &[x]),
        }
    }

    pub fn binary(&self, op: BinaryOp, dtype: DType, x: Value, y: Value) -> Value {
        if dtype.is_float() {
            return match op {
                BinaryOp::Add => ins!(self, fadd(x, y)),
                BinaryOp::Subtract => ins!(self, fsub(x, y)),
                BinaryOp::Multiply => ins!(self, fmul(x, y)),
                BinaryOp::Divide => ins!(self, fdiv(x, y)),
                BinaryOp::Min | BinaryOp::Max
                    if cfg!(target_arch = "x86_64") && self.type_of(x).is_vector() =>
                {
                    self.extreme(op, x, y)
                }
                BinaryOp::Min => ins!(self, fmin(x, y)),
                BinaryOp::Max => ins!(self, fmax(x, y)),
                _ => self.math(Function::Binary(op), &[x, y]),
            };
        }
        let signed = dtype.is_signed_int();
        match op {
            BinaryOp::Add => self.wrap(ins!(self, iadd(x, y)), dtype),
            BinaryOp::Subtract => self.wrap(ins!(self, isub(x, y)), dtype),
            BinaryOp::Multiply => self.wrap(ins!(self, imul(x, y)), dtype),
            BinaryOp::Divide | BinaryOp::Remainder => {
                self.wrap(self.divide(op, signed, x, y), dtype)
            }
            BinaryOp::Pow => {
                let [x, y] = [x, y].map(|it| self.convert(it, dtype, DType::S64));
                let args = [x, y, self.word(signed.into())];
                self.convert(self.call(Convention::C, power as _, &args, I64), DType::S64, dtype)
            }
            BinaryOp::Min if signed => ins!(self, smin(x, y)),
            BinaryOp::Max if signed => ins!(self, smax(x, y)),
            BinaryOp::Min => ins!(self, umin(x, y)),
            BinaryOp::Max => ins!(self, umax(x, y)),
            BinaryOp::And => ins!(self, band(x, y)),
            BinaryOp::Or => ins!(self, bor(x, y)),
            BinaryOp::Xor => ins!(self, bxor(x, y)),
            BinaryOp::ShiftLeft | BinaryOp::ShiftRight => self.shift(op, dtype, x, y),
            BinaryOp::Atan2 => unreachable!("{op} is not defined for integers"),
        }
    }

    /// Cranelift's `fmin` and `fmax` take eight instructions on x86-64, to give one particular NaN. The
    /// processor's own give their second operand for a NaN or two zeros, so both orders are joined.
    fn extreme(&self, op: BinaryOp, x: Value, y: Value) -> Value {
        let pick = |x, y| {
            let (low, high) = if op == BinaryOp::Min { (x, y) } else { (y, x) };
            self.select(ins!(self, fcmp(FloatCC::LessThan, low, high)), x, y)
        };
        let (first, second) = (pick(x, y), pick(y, x));
        if op == BinaryOp::Min {
            return ins!(self, bor(first, second));
        }
        let is_nan = self.reinterpret(ins!(self, fcmp(FloatCC::Unordered, x, y)), self.type_of(x));
        ins!(self, bor(ins!(self, band(first, second)), is_nan))
    }

    fn divide(&self, op: BinaryOp, signed: bool, x: Value, y: Value) -> Value {
        let [zero, one, all] = [0, 1, -1].map(|value| self.like(y, value));
        let by_zero = ins!(self, icmp(IntCC::Equal, y, zero));
        let safe = self.select(by_zero, one, y);
        let negates = ins!(self, icmp(IntCC::Equal, y, all));
        let signed_safe = self.select(negates, one, safe);
        match (op, signed) {
            (BinaryOp::Divide, false) => self.select(by_zero, all, ins!(self, udiv(x, safe))),
            (BinaryOp::Divide, true) => {
                let quotient = ins!(self, sdiv(x, signed_safe));
                self.select(by_zero, all, self.select(negates, ins!(self, ineg(x)), quotient))
            }
            (_, false) => self.select(by_zero, x, ins!(self, urem(x, safe))),
            (_, true) => self.select(by_zero, x, ins!(self, srem(x, signed_safe))),
        }
    }

    /// `count` is a scalar, though `x` may be a vector.
    pub fn shift(&self, op: BinaryOp, dtype: DType, x: Value, count: Value) -> Value {
        let last = self.like(count, i64::from(dtype.bits()) - 1);
        let is_short = ins!(self, icmp(IntCC::UnsignedLessThanOrEqual, count, last));
        let shifted = match op {
            BinaryOp::ShiftLeft => self.wrap(ins!(self, ishl(x, count)), dtype),
            _ if dtype.is_signed_int() => {
                return ins!(self, sshr(x, self.select(is_short, count, last)));
            }
            _ => ins!(self, ushr(x, count)),
        };
        let kept = self.select(is_short, self.like(count, -1), self.like(count, 0));
        ins!(self, band(shifted, self.spread(kept, self.type_of(x))))
    }

    /// A mask for vectors, and for scalars a byte of 0 or 1.
    pub fn compare(&self, op: CompareOp, dtype: DType, x: Value, y: Value) -> Value {
        let (float, signed) = match op {
            CompareOp::Equal => (FloatCC::Equal, IntCC::Equal),
            CompareOp::NotEqual => (FloatCC::NotEqual, IntCC::NotEqual),
            CompareOp::Less => (FloatCC::LessThan, IntCC::SignedLessThan),
            CompareOp::LessEqual => (FloatCC::LessThanOrEqual, IntCC::SignedLessThanOrEqual),
            CompareOp::Greater => (FloatCC::GreaterThan, IntCC::SignedGreaterThan),
            CompareOp::GreaterEqual => {
                (FloatCC::GreaterThanOrEqual, IntCC::SignedGreaterThanOrEqual)
            }
        };
        match dtype {
            _ if dtype.is_float() => ins!(self, fcmp(float, x, y)),
            _ if dtype.is_signed_int() || dtype.bits() < 32 => ins!(self, icmp(signed, x, y)),
            _ => ins!(self, icmp(signed.unsigned(), x, y)),
        }
    }

    pub fn convert(&self, x: Value, from: DType, to: DType) -> Value {
        let ty = self.shaped(x, to);
        let is_signed = |dtype: DType| dtype.is_signed_int() || dtype.bits() < 32;
        match (from, to) {
            (DType::F16, _) => self.call(Convention::C, widen_f16 as _, &[x], F32),
            (_, DType::F16) => self.call(Convention::C, narrow_f16 as _, &[x], I32),
            (DType::BF16, _) => self.reinterpret(ins!(self, ishl(x, self.word(16))), ty),
            (_, DType::BF16) => self.round_to_bf16(x, ty),
            (DType::F32, DType::F64) => ins!(self, fpromote(ty, x)),
            (DType::F64, DType::F32) => ins!(self, fdemote(ty, x)),
            _ if to.is_float() && is_signed(from) => ins!(self, fcvt_from_sint(ty, x)),
            _ if to.is_float() => ins!(self, fcvt_from_uint(ty, x)),
            _ if from.is_float() && to.bits() < 32 => {
                let (wide, (least, greatest)) =
                    (ins!(self, fcvt_to_sint_sat(ty, x)), to.int_range());
                let raised = ins!(self, smax(wide, self.like(wide, least as i64)));
                ins!(self, smin(raised, self.like(wide, greatest as i64)))
            }
            _ if from.is_float() && to.is_signed_int() => ins!(self, fcvt_to_sint_sat(ty, x)),
            _ if from.is_float() => ins!(self, fcvt_to_uint_sat(ty, x)),
            _ => match (from.bytes() == 8, to.bytes() == 8) {
                (true, false) => self.wrap(ins!(self, ireduce(ty, x)), to),
                (false, true) if from.is_signed_int() => ins!(self, sextend(ty, x)),
                (false, true) => ins!(self, uextend(ty, x)),
                _ => self.wrap(x, to),
            },
        }
    }

    /// Adds just under half a step, and one more if the kept part is odd.
    fn round_to_bf16(&self, x: Value, ty: Type) -> Value {
        let bits = self.reinterpret(x, ty);
        let kept = ins!(self, ushr(bits, self.word(16)));
        let odd = ins!(self, band(kept, self.like(bits, 1)));
        let nudged = ins!(self, iadd(ins!(self, iadd(bits, self.like(bits, 0x7fff))), odd));
        let quiet_nan = ins!(self, bor(kept, self.like(bits, 0x40)));
        let is_nan = ins!(self, fcmp(FloatCC::Unordered, x, x));
        self.select(is_nan, quiet_nan, ins!(self, ushr(nudged, self.word(16))))
    }
}

extern "C" fn widen_f16(bits: u32) -> f32 {
    f16::from_bits(bits as u16).to_f32()
}

extern "C" fn narrow_f16(x: f32) -> u32 {
    f16::from_f32(x).to_bits().into()
}

extern "C" fn power(base: i64, exponent: i64, signed: i64) -> i64 {
    if signed != 0 && exponent < 0 && base.unsigned_abs() != 1 {
        return 0;
    }
    // A negative exponent has the parity of its magnitude, which is all that counts for 1 and -1.
    let bits = (0..u64::BITS - exponent.leading_zeros()).rev();
    bits.fold(1i64, |power, bit| {
        power.wrapping_mul(power).wrapping_mul(if exponent >> bit & 1 == 1 { base } else { 1 })
    })
}
