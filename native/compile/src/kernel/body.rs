//! Builds a kernel's scalar body out of the operations that devices have.
//!
//! The graph's ops allow more than a kernel may hold, such as arithmetic on 16-bit floats. The rest
//! is spelled out here, once, so that every device gives the same bits for it.

use rexla_ir::kernel::{Scalar, Value, ValueId};
use rexla_ir::{
    Atom, BinaryOp, Bound, CompareOp, DType, Index, Literal, Number, Precision, ReduceOp, UnaryOp,
};

#[derive(Default)]
pub(super) struct Body {
    pub values: Vec<Value>,
}

impl Body {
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
        if self.dtype(value) == DType::U64 {
            value = self.with_int(BinaryOp::Min, value, extent - 1);
        } else {
            value = self.convert(value, DType::S64);
            value = self.with_int(BinaryOp::Max, value, 0);
            value = self.with_int(BinaryOp::Min, value, extent - 1);
        }
        Atom::Value { value: self.convert(value, DType::S64), extent }.into()
    }

    pub fn unary(&mut self, op: UnaryOp, a: ValueId) -> ValueId {
        let dtype = self.dtype(a);
        let a = self.widen(a);
        let result = match op {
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
        // `rexla-math` defines these two powers as exactly these products.
        let result = match (op, self.number(b)) {
            (BinaryOp::Pow, Some(Number::Int(2) | Number::Float(2.0))) => {
                self.binary(BinaryOp::Multiply, a, a)
            }
            (BinaryOp::Pow, Some(Number::Int(3) | Number::Float(3.0))) => {
                let square = self.binary(BinaryOp::Multiply, a, a);
                self.binary(BinaryOp::Multiply, square, a)
            }
            _ => self.push(self.dtype(a), Scalar::Binary(op, a, b)),
        };
        self.convert(result, dtype)
    }

    pub fn compare(&mut self, op: CompareOp, a: ValueId, b: ValueId) -> ValueId {
        let (a, b) = (self.widen(a), self.widen(b));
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

    pub fn convert(&mut self, mut a: ValueId, dtype: DType) -> ValueId {
        if let Scalar::Const(literal) = *self.scalar(a) {
            return self.constant(literal.convert(dtype));
        }
        let from = self.dtype(a);
        if from == dtype {
            return a;
        }
        if from != DType::F32 && dtype != DType::F32 {
            if from.is_narrow_float() || (dtype.is_narrow_float() && from.bytes() <= 2) {
                a = self.convert(a, DType::F32);
            } else if dtype.is_narrow_float() {
                a = self.round_to_odd_f32(a);
            }
        }
        self.push(dtype, Scalar::Convert(a))
    }

    pub fn reduce(&mut self, op: ReduceOp, a: ValueId) -> ValueId {
        let dtype = self.dtype(a);
        let a = self.convert(a, dtype.accumulator());
        let result = self.push(dtype.accumulator(), Scalar::Reduce(op, a));
        self.convert(result, dtype)
    }

    pub fn dot(&mut self, left: ValueId, right: ValueId, precision: Precision) -> ValueId {
        let dtype = self.dtype(left);
        let [left, right] = [left, right].map(|side| self.convert(side, dtype.accumulator()));
        let result = self.push(dtype.accumulator(), Scalar::Dot { left, right, precision });
        self.convert(result, dtype)
    }

    pub fn int(&mut self, dtype: DType, value: i64) -> ValueId {
        self.constant(Literal::int(dtype, value))
    }

    fn with_int(&mut self, op: BinaryOp, a: ValueId, b: i64) -> ValueId {
        let b = self.int(self.dtype(a), b);
        self.binary(op, a, b)
    }

    fn dtype(&self, id: ValueId) -> DType {
        self.values[id.index()].dtype
    }

    fn scalar(&self, id: ValueId) -> &Scalar {
        &self.values[id.index()].scalar
    }

    fn number(&self, id: ValueId) -> Option<Number> {
        match self.scalar(id) {
            Scalar::Const(literal) => Some(literal.number()),
            _ => None,
        }
    }

    /// The value in a type that devices compute in.
    fn widen(&mut self, a: ValueId) -> ValueId {
        if self.dtype(a).is_narrow_float() { self.convert(a, DType::F32) } else { a }
    }

    /// Whether the value is a load, perhaps converted, that gives zero where one of `bounds` fails.
    fn is_zero_outside(&self, mut id: ValueId, bounds: &[Bound]) -> bool {
        while let Scalar::Convert(operand) = self.scalar(id) {
            id = *operand;
        }
        let Scalar::Load { bounds: own, .. } = self.scalar(id) else { return false };
        bounds.iter().all(|bound| own.contains(bound))
    }

    /// Truncates a wide value to f32 and sets the last bit if anything was lost. Rounding that to a
    /// 16-bit float gives what one direct rounding would.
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
