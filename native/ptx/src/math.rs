//! The functions of `rexla-math`, with arithmetic that writes instructions and computes nothing.

use rexla_ir::{BinaryOp, CompareOp, DType, UnaryOp};
use rexla_math::Arith;

use crate::builder::{Builder, Pred, Val, count};

pub fn unary(b: &Builder, op: UnaryOp, x: Val) -> Val {
    if x.dtype == DType::F64 { Ptx::<true>(b).unary(op, x) } else { Ptx::<false>(b).unary(op, x) }
}

pub fn binary(b: &Builder, op: BinaryOp, x: Val, y: Val) -> Val {
    if x.dtype == DType::F64 {
        Ptx::<true>(b).binary(op, x, y)
    } else {
        Ptx::<false>(b).binary(op, x, y)
    }
}

#[derive(Clone, Copy)]
struct Ptx<'a, const DOUBLE: bool>(&'a Builder);

impl<const DOUBLE: bool> Ptx<'_, DOUBLE> {
    const FLOAT: DType = if DOUBLE { DType::F64 } else { DType::F32 };
    const INT: DType = if DOUBLE { DType::U64 } else { DType::U32 };

    fn unary(self, op: UnaryOp, x: Val) -> Val {
        use UnaryOp::*;
        let function = match op {
            Round => rexla_math::round,
            Rsqrt => rexla_math::rsqrt,
            Cbrt => rexla_math::cbrt,
            Exp => rexla_math::exp,
            Expm1 => rexla_math::expm1,
            Log => rexla_math::log,
            Log1p => rexla_math::log1p,
            Sigmoid => rexla_math::sigmoid,
            Sin => rexla_math::sin,
            Cos => rexla_math::cos,
            Tan => rexla_math::tan,
            Asin => rexla_math::asin,
            Acos => rexla_math::acos,
            Atan => rexla_math::atan,
            Sinh => rexla_math::sinh,
            Cosh => rexla_math::cosh,
            Tanh => rexla_math::tanh,
            Asinh => rexla_math::asinh,
            Acosh => rexla_math::acosh,
            Atanh => rexla_math::atanh,
            Erf => rexla_math::erf,
            Erfc => rexla_math::erfc,
            ErfInv => rexla_math::erf_inv,
            Negate | Abs | Sign | Not | PopulationCount | CountLeadingZeros | Floor | Ceil
            | Sqrt => {
                unreachable!("{op} is not a function of rexla-math")
            }
        };
        function(self, x)
    }

    fn binary(self, op: BinaryOp, x: Val, y: Val) -> Val {
        match op {
            BinaryOp::Pow => rexla_math::pow(self, x, y),
            BinaryOp::Atan2 => rexla_math::atan2(self, x, y),
            BinaryOp::Remainder => rexla_math::rem(self, x, y),
            _ => unreachable!("{op} is not a function of rexla-math"),
        }
    }
}

impl<const DOUBLE: bool> Arith for Ptx<'_, DOUBLE> {
    const DOUBLE: bool = DOUBLE;

    type Float = Val;
    type Int = Val;
    type Mask = Pred;

    fn float(self, value: f64) -> Val {
        Val::float(Self::FLOAT, value)
    }

    fn int(self, value: u64) -> Val {
        Val::int(Self::INT, value as i64)
    }

    fn add(self, x: Val, y: Val) -> Val {
        self.0.add(x, y)
    }

    fn sub(self, x: Val, y: Val) -> Val {
        self.0.sub(x, y)
    }

    fn mul(self, x: Val, y: Val) -> Val {
        self.0.mul(x, y)
    }

    fn div(self, x: Val, y: Val) -> Val {
        self.0.binary(BinaryOp::Divide, x, y)
    }

    fn fma(self, x: Val, y: Val, z: Val) -> Val {
        self.0.mul_add(x, y, z)
    }

    fn sqrt(self, x: Val) -> Val {
        self.0.unary(UnaryOp::Sqrt, x)
    }

    fn neg(self, x: Val) -> Val {
        self.0.unary(UnaryOp::Negate, x)
    }

    fn abs(self, x: Val) -> Val {
        self.0.unary(UnaryOp::Abs, x)
    }

    fn round_even(self, x: Val) -> Val {
        self.0.typed(&format!("cvt.rni.{}", Self::FLOAT), &[x])
    }

    fn lt(self, x: Val, y: Val) -> Pred {
        self.0.compare(CompareOp::Less, x, y)
    }

    fn le(self, x: Val, y: Val) -> Pred {
        self.0.compare(CompareOp::LessEqual, x, y)
    }

    fn eq(self, x: Val, y: Val) -> Pred {
        self.0.compare(CompareOp::Equal, x, y)
    }

    fn mask_and(self, m: Pred, n: Pred) -> Pred {
        self.0.and(m, n)
    }

    fn mask_or(self, m: Pred, n: Pred) -> Pred {
        self.0.or(m, n)
    }

    fn mask_not(self, m: Pred) -> Pred {
        self.0.not(m)
    }

    fn select(self, m: Pred, yes: Val, no: Val) -> Val {
        self.0.select(m, yes, no)
    }

    fn as_int(self, x: Val) -> Val {
        x.retyped(Self::INT)
    }

    fn as_float(self, i: Val) -> Val {
        i.retyped(Self::FLOAT)
    }

    fn int_add(self, i: Val, j: Val) -> Val {
        self.0.add(i, j)
    }

    fn int_sub(self, i: Val, j: Val) -> Val {
        self.0.sub(i, j)
    }

    fn and(self, i: Val, j: Val) -> Val {
        self.0.bitwise("and", &[i, j])
    }

    fn or(self, i: Val, j: Val) -> Val {
        self.0.bitwise("or", &[i, j])
    }

    fn xor(self, i: Val, j: Val) -> Val {
        self.0.bitwise("xor", &[i, j])
    }

    fn shl(self, i: Val, bits: u32) -> Val {
        self.0.shl(i, count(bits))
    }

    fn shr(self, i: Val, bits: u32) -> Val {
        self.0.shr(i, count(bits))
    }

    fn when<const N: usize>(
        self,
        m: Pred,
        otherwise: [Val; N],
        body: impl FnOnce() -> [Val; N],
    ) -> [Val; N] {
        array(self.0.when(Some(m), &otherwise, || body().to_vec()))
    }

    fn repeat<const N: usize>(
        self,
        active: Pred,
        state: [Val; N],
        step: impl Fn([Val; N]) -> ([Val; N], Pred),
    ) -> [Val; N] {
        let step = |state| {
            let (next, again) = step(array(state));
            (next.to_vec(), again)
        };
        array(self.0.when(Some(active), &state, || self.0.iterate(&state, step)))
    }

    fn at_most(self, x: Val, limit: Val) -> Val {
        if self.0.has_nan_extremes(Self::FLOAT) {
            self.0.binary(BinaryOp::Min, x, limit)
        } else {
            self.select(self.lt(limit, x), limit, x)
        }
    }

    fn at_least(self, x: Val, limit: Val) -> Val {
        if self.0.has_nan_extremes(Self::FLOAT) {
            self.0.binary(BinaryOp::Max, x, limit)
        } else {
            self.select(self.lt(x, limit), limit, x)
        }
    }
}

fn array<const N: usize>(values: Vec<Val>) -> [Val; N] {
    values.try_into().expect("control flow gives back as many values as it takes")
}
