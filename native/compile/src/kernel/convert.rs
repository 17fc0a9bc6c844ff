//! Conversions between all real types, out of those that devices have.
//!
//! Each gives the bits of `Literal::new`. In particular a float is rounded only once.

use rexla_ir::kernel::{Scalar, ValueId};
use rexla_ir::{BinaryOp, CompareOp, DType, Literal, Minifloat, Number, UnaryOp};

use super::body::Body;

const F32_FRACTION_BITS: u32 = 23;
const F32_BIAS: i32 = 127;

impl Body {
    pub fn convert(&mut self, a: ValueId, dtype: DType) -> ValueId {
        let from = self.dtype(a);
        if from == dtype {
            return a;
        }
        if let Scalar::Const(literal) = *self.scalar(a) {
            return self.constant(literal.convert(dtype));
        }
        let mut a = self.widen(a);
        if dtype.is_narrow_float() {
            let fits_f32 = from == DType::F32 || from.bits() <= 16;
            a = if fits_f32 { self.convert(a, DType::F32) } else { self.round_to_odd_f32(a) };
        }
        match Minifloat::of(dtype) {
            Some(format) => self.encode_minifloat(a, format, dtype),
            None if dtype.bits() < 8 => self.narrow_int(a, dtype),
            None if self.dtype(a) == dtype => a,
            None => self.push(dtype, Scalar::Convert(a)),
        }
    }

    /// The same number in a type that devices compute in.
    pub fn widen(&mut self, a: ValueId) -> ValueId {
        let dtype = self.dtype(a);
        let wide = match dtype {
            _ if dtype.is_narrow_float() => DType::F32,
            DType::S2 | DType::S4 => DType::S8,
            DType::U2 | DType::U4 => DType::U8,
            _ => return a,
        };
        match (self.scalar(a), Minifloat::of(dtype)) {
            (&Scalar::Const(literal), _) => self.constant(literal.convert(wide)),
            (_, Some(format)) => self.decode_minifloat(a, format),
            _ if dtype.is_float() => self.push(wide, Scalar::Convert(a)),
            _ => {
                let spare = (8 - dtype.bits()).into();
                let byte = self.bitcast(a, wide);
                let raised = self.with_int(BinaryOp::ShiftLeft, byte, spare);
                self.with_int(BinaryOp::ShiftRight, raised, spare)
            }
        }
    }

    /// To an integer of under 8 bits: a float saturates, and an integer wraps.
    fn narrow_int(&mut self, mut a: ValueId, dtype: DType) -> ValueId {
        if self.dtype(a).is_float() {
            let (least, greatest) = dtype.int_range();
            a = self.convert(a, DType::S32);
            a = self.with_int(BinaryOp::Max, a, least as i64);
            a = self.with_int(BinaryOp::Min, a, greatest as i64);
        }
        let byte = self.convert(a, DType::U8);
        let low_bits = self.with_int(BinaryOp::And, byte, (1 << dtype.bits()) - 1);
        self.bitcast(low_bits, dtype)
    }

    /// Moves the fields to where f32 has them, and corrects the bias with a multiply, which is exact
    /// for denormals too.
    fn decode_minifloat(&mut self, a: ValueId, format: Minifloat) -> ValueId {
        let byte = self.bitcast(a, DType::U8);
        let bits = self.convert(byte, DType::U32);
        let code = self.with_int(BinaryOp::And, bits, 0x7f);
        let shift = F32_FRACTION_BITS - format.fraction_bits;
        let fields = self.with_int(BinaryOp::ShiftLeft, code, shift.into());
        let (unscaled, scale) =
            (self.bitcast(fields, DType::F32), self.power_of_two(F32_BIAS - format.bias));
        let mut magnitude = self.binary(BinaryOp::Multiply, unscaled, scale);
        let overflow = self.int(DType::U32, format.overflow.into());
        for (op, special) in [(CompareOp::Equal, format.overflow), (CompareOp::Greater, format.nan)]
        {
            let (is_special, special) =
                (self.compare(op, code, overflow), self.float(format.decode(special)));
            magnitude = self.select(is_special, special, magnitude);
        }
        let is_positive = self.compare(CompareOp::Equal, code, bits);
        let negated = self.unary(UnaryOp::Negate, magnitude);
        self.select(is_positive, magnitude, negated)
    }

    fn encode_minifloat(&mut self, a: ValueId, format: Minifloat, dtype: DType) -> ValueId {
        let shift = F32_FRACTION_BITS - format.fraction_bits;
        let (magnitude, limit) =
            (self.unary(UnaryOp::Abs, a), self.float(format.magnitude(format.overflow)));
        let magnitude = self.binary(BinaryOp::Min, magnitude, limit);

        // A normal number: add just under half a step, and one more if the kept part is odd.
        let bits = self.bitcast(magnitude, DType::U32);
        let kept = self.with_int(BinaryOp::ShiftRight, bits, shift.into());
        let odd = self.with_int(BinaryOp::And, kept, 1);
        let rebias = i64::from(format.bias - F32_BIAS) << F32_FRACTION_BITS;
        let nudged = self.with_int(BinaryOp::Add, bits, rebias + (1 << (shift - 1)) - 1);
        let nudged = self.binary(BinaryOp::Add, nudged, odd);
        let normal = self.with_int(BinaryOp::ShiftRight, nudged, shift.into());

        // A denormal: adding a float whose last bit is one step rounds it into the low bits.
        let rounder = self.power_of_two(shift as i32 + 1 - format.bias);
        let sum = self.binary(BinaryOp::Add, magnitude, rounder);
        let denormal = self.bitcast(sum, DType::U32);
        let least_normal = self.power_of_two(1 - format.bias);
        let is_denormal = self.compare(CompareOp::Less, magnitude, least_normal);
        let code = self.select(is_denormal, denormal, normal);

        let signed = self.bitcast(a, DType::U32);
        let top = self.with_int(BinaryOp::ShiftRight, signed, 24);
        let sign = self.with_int(BinaryOp::And, top, 0x80);
        let code = self.binary(BinaryOp::Or, code, sign);
        let (is_nan, nan) =
            (self.compare(CompareOp::NotEqual, a, a), self.int(DType::U32, format.nan.into()));
        let code = self.select(is_nan, nan, code);
        let byte = self.convert(code, DType::U8);
        self.bitcast(byte, dtype)
    }

    fn float(&mut self, value: f32) -> ValueId {
        self.constant(Literal::new(DType::F32, Number::Float(value.into())))
    }

    fn power_of_two(&mut self, exponent: i32) -> ValueId {
        self.float(f32::from_bits(((exponent + F32_BIAS) as u32) << F32_FRACTION_BITS))
    }

    /// Truncates a wide value to f32 and sets the last bit if anything was lost. Rounding that to a
    /// narrower float gives what one direct rounding would.
    fn round_to_odd_f32(&mut self, mut a: ValueId) -> ValueId {
        if matches!(self.dtype(a), DType::S64 | DType::U64) {
            a = self.round_to_odd_53_bits(a);
        }
        let exact = self.convert(a, DType::F64);
        let nearest = self.convert(exact, DType::F32);
        let back = self.convert(nearest, DType::F64);
        let [exact, back] = [exact, back].map(|value| self.unary(UnaryOp::Abs, value));
        let [went_up, went_down] = [CompareOp::Greater, CompareOp::Less].map(|op| {
            let flag = self.compare(op, back, exact);
            self.convert(flag, DType::U32)
        });
        let bits = self.bitcast(nearest, DType::U32);
        let truncated = self.binary(BinaryOp::Subtract, bits, went_up);
        let inexact = self.binary(BinaryOp::Or, went_up, went_down);
        let odd = self.binary(BinaryOp::Or, truncated, inexact);
        self.bitcast(odd, DType::F32)
    }

    /// Folds the low 11 bits of a 64-bit integer into the next one if f64 could not hold them.
    fn round_to_odd_53_bits(&mut self, a: ValueId) -> ValueId {
        const LOW: i64 = (1 << 11) - 1;
        let low = self.with_int(BinaryOp::And, a, LOW);
        let carry = self.with_int(BinaryOp::Add, low, LOW);
        let sticky = self.binary(BinaryOp::Or, a, carry);
        let folded = self.with_int(BinaryOp::And, sticky, !LOW);
        let magnitude = self.unary(UnaryOp::Abs, a);
        let limit = self.int(self.dtype(a), 1 << 53);
        let is_long = self.compare(CompareOp::Greater, magnitude, limit);
        self.select(is_long, folded, a)
    }
}
