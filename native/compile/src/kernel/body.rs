//! Builds a kernel's scalar body out of the operations that devices have.
//!
//! The graph's ops allow more than a kernel may hold, such as arithmetic on 16-bit floats. The rest
//! is spelled out here, once, so that every device gives the same bits for it.

use rexla_ir::kernel::{Scalar, Value, ValueId};
use rexla_ir::{
    Atom, BinaryOp, Bound, CompareOp, DType, Index, Literal, Number, Op, ReduceOp, UnaryOp,
};

#[derive(Default)]
pub(crate) struct Body {
    /// These may still have types that devices lack, where they only move the bits.
    values: Vec<Value>,
}

/// The native type that holds the bits of a real type.
pub(crate) fn stored_as(dtype: DType) -> DType {
    if dtype.is_native() { dtype } else { DType::U8 }
}

/// Whether it is a power of two whose reciprocal is a normal `f32`.
fn has_exact_reciprocal(divisor: f64) -> bool {
    divisor.to_bits().trailing_zeros() >= f64::MANTISSA_DIGITS - 1
        && (divisor.recip() as f32).is_normal()
}

impl Body {
    pub fn finish(mut self) -> Vec<Value> {
        for value in &mut self.values {
            value.dtype = stored_as(value.dtype);
            if let Scalar::Const(literal) = &mut value.scalar {
                literal.dtype = value.dtype;
            }
        }
        self.values
    }

    pub fn push(&mut self, dtype: DType, scalar: Scalar) -> ValueId {
        self.values.push(Value { dtype, scalar });
        ValueId(self.values.len() as u32 - 1)
    }

    pub fn constant(&mut self, literal: Literal) -> ValueId {
        self.push(literal.dtype, Scalar::Const(literal))
    }

    pub fn index(&mut self, index: Index, dtype: DType) -> ValueId {
        let narrowest = if index.fits_i32() { DType::S32 } else { DType::S64 };
        let value = match index.as_constant() {
            Some(position) => self.int(narrowest, position),
            None => self.push(narrowest, Scalar::Index(index)),
        };
        self.convert(value, dtype)
    }

    /// An integer of any type as a position in `0..extent`, clamped.
    pub fn position(&mut self, mut value: ValueId, extent: i64) -> Index {
        if let Some(Number::Int(position)) = self.number(value) {
            return (position.clamp(0, (extent - 1).into()) as i64).into();
        }
        let clamped_as = match self.dtype(value) {
            DType::U64 => DType::U64,
            DType::S64 | DType::U32 => DType::S64,
            _ if extent > i32::MAX.into() => DType::S64,
            _ => DType::S32,
        };
        value = self.convert(value, clamped_as);
        if clamped_as.is_signed_int() {
            value = self.with_int(BinaryOp::Max, value, 0);
        }
        value = self.with_int(BinaryOp::Min, value, extent - 1);
        Atom::Value { value: self.convert(value, DType::S64), extent }.into()
    }

    /// An op for which [`Op::is_elementwise`] holds.
    pub fn elementwise(&mut self, op: &Op, args: &[ValueId]) -> ValueId {
        match *op {
            Op::Unary(op) => self.unary(op, args[0]),
            Op::Binary(op) => self.binary(op, args[0], args[1]),
            Op::Compare(op) => self.compare(op, args[0], args[1]),
            Op::Select => self.select(args[0], args[1], args[2]),
            Op::Convert(dtype) => self.convert(args[0], dtype),
            Op::Bitcast(dtype) => self.bitcast(args[0], dtype),
            _ => unreachable!("{} is not elementwise", op.name()),
        }
    }

    pub fn unary(&mut self, op: UnaryOp, a: ValueId) -> ValueId {
        let dtype = self.dtype(a);
        let counts_bits = matches!(op, UnaryOp::PopulationCount | UnaryOp::CountLeadingZeros);
        let a = if counts_bits { self.bitcast(a, stored_as(dtype)) } else { self.widen(a) };
        let result = match op {
            UnaryOp::CountLeadingZeros if dtype.bits() < 8 => {
                let in_byte = self.push(DType::U8, Scalar::Unary(op, a));
                self.with_int(BinaryOp::Subtract, in_byte, (8 - dtype.bits()).into())
            }
            UnaryOp::Abs if !dtype.is_float() && !dtype.is_signed_int() => a,
            UnaryOp::Sign => {
                let [zero, one, minus_one] = [0, 1, -1].map(|value| self.int(self.dtype(a), value));
                let negative = self.compare(CompareOp::Less, a, zero);
                let positive = self.compare(CompareOp::Greater, a, zero);
                let otherwise = self.select(negative, minus_one, a);
                self.select(positive, one, otherwise)
            }
            _ => self.push(self.dtype(a), Scalar::Unary(op, a)),
        };
        self.convert(result, dtype)
    }

    pub fn binary(&mut self, op: BinaryOp, a: ValueId, b: ValueId) -> ValueId {
        let dtype = self.dtype(a);
        let (a, b) = (self.widen(a), self.widen(b));
        // `rexla-math` defines these powers as exactly these operations.
        let result = match (op, self.number(b)) {
            (BinaryOp::Pow, Some(Number::Int(2) | Number::Float(2.0))) => {
                self.binary(BinaryOp::Multiply, a, a)
            }
            (BinaryOp::Pow, Some(Number::Int(3) | Number::Float(3.0))) => {
                let square = self.binary(BinaryOp::Multiply, a, a);
                self.binary(BinaryOp::Multiply, square, a)
            }
            (BinaryOp::Pow, Some(Number::Float(1.0))) => a,
            (BinaryOp::Pow, Some(Number::Float(0.5))) => {
                let (root, size) = (self.unary(UnaryOp::Sqrt, a), self.unary(UnaryOp::Abs, a));
                let (root, least) =
                    (self.unary(UnaryOp::Abs, root), self.float_like(a, f64::NEG_INFINITY));
                let is_least = self.compare(CompareOp::Equal, a, least);
                self.select(is_least, size, root)
            }
            (BinaryOp::Pow, Some(Number::Float(exponent @ (-1.0 | -0.5)))) => {
                let (one, opposite) = (self.float_like(a, 1.0), self.float_like(a, -exponent));
                let power = self.binary(op, a, opposite);
                self.binary(BinaryOp::Divide, one, power)
            }
            // The reciprocal of a power of two is exact, and so the result has the same bits.
            (BinaryOp::Divide, Some(Number::Float(divisor))) if has_exact_reciprocal(divisor) => {
                let factor = self.float_like(b, divisor.recip());
                self.binary(BinaryOp::Multiply, a, factor)
            }
            _ => self.push(self.dtype(a), Scalar::Binary(op, a, b)),
        };
        self.convert(result, dtype)
    }

    pub fn compare(&mut self, op: CompareOp, a: ValueId, b: ValueId) -> ValueId {
        let (mut a, b) = (self.widen(a), self.widen(b));
        // Whether a power of two divides an integer does not depend on its sign.
        if let (CompareOp::Equal | CompareOp::NotEqual, Some(Number::Int(0))) = (op, self.number(b))
            && let Scalar::Binary(BinaryOp::Remainder, dividend, divisor) = *self.scalar(a)
            && let Some(Number::Int(divisor @ 1..)) = self.number(divisor)
            && divisor.count_ones() == 1
        {
            a = self.with_int(BinaryOp::And, dividend, (divisor - 1) as i64);
        }
        self.push(DType::U8, Scalar::Compare(op, a, b))
    }

    pub fn select(&mut self, condition: ValueId, a: ValueId, b: ValueId) -> ValueId {
        self.push(self.dtype(a), Scalar::Select(condition, a, b))
    }

    /// `inside` where all of `bounds` hold, and `outside` elsewhere.
    pub fn guard(&mut self, bounds: &[Bound], inside: ValueId, outside: ValueId) -> ValueId {
        if bounds.iter().any(|bound| bound.decided() == Some(false)) {
            return outside;
        }
        let outside_is_zero = matches!(self.scalar(outside), Scalar::Const(zero) if zero.bits == 0);
        if bounds.is_empty() || (outside_is_zero && self.is_zero_outside(inside, bounds)) {
            return inside;
        }
        let within = self.push(DType::U8, Scalar::Within(bounds.to_vec()));
        self.select(within, inside, outside)
    }

    pub fn bitcast(&mut self, a: ValueId, dtype: DType) -> ValueId {
        self.push(dtype, Scalar::Bitcast(a))
    }

    pub fn reduce(&mut self, op: ReduceOp, a: ValueId) -> ValueId {
        let dtype = self.dtype(a);
        let a = self.convert(a, dtype.accumulator());
        let result = self.push(dtype.accumulator(), Scalar::Reduce(op, a));
        self.convert(result, dtype)
    }

    /// The `sum` of products of two factors, widened for it, as a value of the second one's type.
    pub fn contraction(
        &mut self,
        factors: [ValueId; 2],
        sum: impl FnOnce(ValueId, ValueId) -> Scalar,
    ) -> ValueId {
        let dtype = self.dtype(factors[1]);
        let [left, right] = factors.map(|side| self.convert(side, dtype.accumulator()));
        let result = self.push(dtype.accumulator(), sum(left, right));
        self.convert(result, dtype)
    }

    pub fn int(&mut self, dtype: DType, value: i64) -> ValueId {
        self.constant(Literal::int(dtype, value))
    }

    fn float_like(&mut self, like: ValueId, value: f64) -> ValueId {
        self.constant(Literal::new(self.dtype(like), Number::Float(value)))
    }

    pub fn with_int(&mut self, op: BinaryOp, a: ValueId, b: i64) -> ValueId {
        let b = self.int(self.dtype(a), b);
        self.binary(op, a, b)
    }

    pub fn dtype(&self, id: ValueId) -> DType {
        self.values[id.index()].dtype
    }

    pub fn scalar(&self, id: ValueId) -> &Scalar {
        &self.values[id.index()].scalar
    }

    fn number(&self, id: ValueId) -> Option<Number> {
        match self.scalar(id) {
            Scalar::Const(literal) => Some(literal.number()),
            _ => None,
        }
    }

    /// Whether the value is a load, perhaps converted, that gives zero where one of `bounds` fails.
    fn is_zero_outside(&self, mut id: ValueId, bounds: &[Bound]) -> bool {
        while let Scalar::Convert(operand) = self.scalar(id) {
            id = *operand;
        }
        let Scalar::Load { bounds: own, .. } = self.scalar(id) else { return false };
        bounds.iter().all(|bound| own.contains(bound))
    }
}
