//! Real tensors with operators, so that a formula reads like its mathematics.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Sub};

use rexla_ir::graph::Builder;
use rexla_ir::{BinaryOp, CompareOp, DType, Literal, NodeId, Number, Op, UnaryOp};

use crate::rewrite::Result;
use crate::scope::Scope;

/// Where a formula's nodes go, and the type of its numbers: `f32` or `f64`.
#[derive(Clone, Copy)]
pub(super) struct Formula<'a> {
    scope: &'a Scope,
    dtype: DType,
}

impl<'a> Formula<'a> {
    /// Adds the nodes that `write` makes, and gives what it returns.
    pub fn write<T>(
        builder: &mut Builder,
        dtype: DType,
        write: impl FnOnce(Formula) -> T,
    ) -> Result<T> {
        Scope::write(builder, |scope| write(Formula { scope, dtype }))
    }

    pub fn real(self, id: NodeId) -> Real<'a> {
        Real { formula: self, id }
    }

    fn build(self, add: impl FnOnce(&mut Builder) -> Result<NodeId>) -> Real<'a> {
        self.real(self.scope.node_id(add))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Real<'a> {
    formula: Formula<'a>,
    pub id: NodeId,
}

/// A tensor of truth values.
#[derive(Clone, Copy)]
pub(super) struct Truth<'a>(pub Real<'a>);

/// A tensor, or a number that stands for one.
pub(super) trait Operand<'a>: Copy {
    fn beside(self, other: Real<'a>) -> Real<'a>;
}

impl<'a> Operand<'a> for Real<'a> {
    fn beside(self, _: Self) -> Self {
        self
    }
}

impl<'a> Operand<'a> for f64 {
    fn beside(self, Real { formula, .. }: Real<'a>) -> Real<'a> {
        formula.build(|b| b.splat(Literal::new(formula.dtype, Number::Float(self)), &[]))
    }
}

macro_rules! methods {
    (unary: $($name:ident = $op:ident),*) => {$(
        pub fn $name(self) -> Self {
            self.apply(Op::Unary(UnaryOp::$op), &[self.id])
        }
    )*};
    (binary: $($name:ident = $op:ident),*) => {$(
        pub fn $name(self, other: impl Operand<'a>) -> Self {
            self.with(Op::Binary(BinaryOp::$op), other)
        }
    )*};
    (compare: $($name:ident = $op:ident),*) => {$(
        pub fn $name(self, other: impl Operand<'a>) -> Truth<'a> {
            Truth(self.with(Op::Compare(CompareOp::$op), other))
        }
    )*};
}

impl<'a> Real<'a> {
    methods!(unary: abs = Abs, sign = Sign, floor = Floor, sqrt = Sqrt);
    methods!(unary: exp = Exp, expm1 = Expm1, log = Log, log1p = Log1p);
    methods!(unary: sin = Sin, cos = Cos, tan = Tan);
    methods!(unary: sinh = Sinh, cosh = Cosh, tanh = Tanh, asinh = Asinh);
    methods!(binary: min = Min, max = Max, pow = Pow, atan2 = Atan2);
    methods!(compare: eq = Equal, ne = NotEqual, lt = Less, gt = Greater, ge = GreaterEqual);

    fn apply(self, op: Op, args: &[NodeId]) -> Self {
        self.formula.build(|builder| builder.elementwise(op, args))
    }

    fn with(self, op: Op, other: impl Operand<'a>) -> Self {
        self.apply(op, &[self.id, other.beside(self).id])
    }

    pub fn constant(self, value: f64) -> Self {
        value.beside(self)
    }

    /// The bits of precision of this number's type.
    pub fn precision(self) -> i32 {
        (if self.formula.dtype == DType::F32 { f32::MANTISSA_DIGITS } else { f64::MANTISSA_DIGITS })
            as i32
    }

    /// The least power of two that overflows this number's type.
    pub fn max_exponent(self) -> i32 {
        if self.formula.dtype == DType::F32 { f32::MAX_EXP } else { f64::MAX_EXP }
    }

    pub fn is_nan(self) -> Truth<'a> {
        self.ne(self)
    }

    pub fn is_infinite(self) -> Truth<'a> {
        self.abs().eq(f64::INFINITY)
    }

    /// Whether the sign bit is set, as it is for -0.
    pub fn is_negative(self) -> Truth<'a> {
        let signed = if self.formula.dtype == DType::F32 { DType::S32 } else { DType::S64 };
        // The sign of a NaN differs between devices, so it must decide nothing.
        let number = self.is_nan().select(0.0, self);
        let bits = self.apply(Op::Bitcast(signed), &[number.id]);
        Truth(self.formula.build(|builder| builder.compare_int(CompareOp::Less, bits.id, 0)))
    }

    /// Negated where `other` is negative.
    pub fn signed_by(self, other: Self) -> Self {
        other.is_negative().select(-self, self)
    }

    /// The product, where a `weight` of 0 wins over an infinity or a NaN.
    pub fn weighted(self, weight: Self) -> Self {
        (self * weight).or_zero(weight.eq(0.0), weight)
    }

    /// `zero` in place of a NaN, where the exact value `is_zero`.
    pub fn or_zero(self, is_zero: Truth<'a>, zero: impl Operand<'a>) -> Self {
        (is_zero & self.is_nan()).select(zero, self)
    }
}

impl<'a> Truth<'a> {
    pub fn select(self, on_true: impl Operand<'a>, on_false: impl Operand<'a>) -> Real<'a> {
        self.0
            .apply(Op::Select, &[self.0.id, on_true.beside(self.0).id, on_false.beside(self.0).id])
    }
}

impl BitAnd for Truth<'_> {
    type Output = Self;
    fn bitand(self, other: Self) -> Self {
        Self(self.0.with(Op::Binary(BinaryOp::And), other.0))
    }
}

impl BitOr for Truth<'_> {
    type Output = Self;
    fn bitor(self, other: Self) -> Self {
        Self(self.0.with(Op::Binary(BinaryOp::Or), other.0))
    }
}

impl Neg for Real<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        self.apply(Op::Unary(UnaryOp::Negate), &[self.id])
    }
}

macro_rules! operators {
    ($($trait:ident $name:ident = $op:ident),*) => {$(
        impl<'a, T: Operand<'a>> $trait<T> for Real<'a> {
            type Output = Self;
            fn $name(self, other: T) -> Self {
                self.with(Op::Binary(BinaryOp::$op), other)
            }
        }

        impl<'a> $trait<Real<'a>> for f64 {
            type Output = Real<'a>;
            fn $name(self, other: Real<'a>) -> Real<'a> {
                self.beside(other).$name(other)
            }
        }
    )*};
}

operators!(Add add = Add, Sub sub = Subtract, Mul mul = Multiply, Div div = Divide);

/// 2^`exponent`, exactly, for a normal `f64`.
pub(super) fn two_to(exponent: i32) -> f64 {
    f64::from_bits(((exponent + f64::MAX_EXP - 1) as u64) << (f64::MANTISSA_DIGITS - 1))
}
