//! Integers with operators, so that the position arithmetic of a routine reads as its formulas.
//!
//! A result has the type of its left operand, or of the right one if that is wider.

use rexla_ir::limits::MAX_ELEMENTS;
use rexla_ir::{CompareOp, DType, Index};

use crate::builder::{Array, Builder, Guard, Place, Pred, Val, count};

#[derive(Clone, Copy)]
pub struct Int<'a> {
    b: &'a Builder,
    pub value: Val,
}

/// The right operand of an operator.
pub trait Beside: Copy {
    fn beside(self, left: Val) -> Val;
}

impl Beside for i64 {
    fn beside(self, left: Val) -> Val {
        left.like(self)
    }
}

impl Beside for Int<'_> {
    fn beside(self, _: Val) -> Val {
        self.value
    }
}

impl<'a> Int<'a> {
    pub fn new(b: &'a Builder, value: Val) -> Self {
        Self { b, value }
    }

    pub fn dtype(self) -> DType {
        self.value.dtype
    }

    pub fn to(self, dtype: DType) -> Self {
        self.with(self.b.resize(self.value, dtype))
    }

    /// A constant of the same type.
    pub fn like(self, value: i64) -> Self {
        self.with(self.b.materialize(self.value.like(value)))
    }

    pub fn with(self, value: Val) -> Self {
        Self { value, ..self }
    }

    pub fn min(self, other: impl Beside) -> Self {
        self.with(self.b.typed("min", &self.pair(other)))
    }

    /// This where `condition` holds, and `other` elsewhere.
    pub fn or_unless(self, condition: Pred, other: impl Beside) -> Self {
        let [own, other] = self.pair(other);
        self.with(self.b.select(condition, own, other))
    }

    /// The quotient and the remainder by a positive divisor, of a number that is not negative.
    pub fn div_rem(self, divisor: Self) -> (Self, Self) {
        let [x, y] = self.pair(divisor);
        let quotient =
            self.with(self.b.typed("div", &[x.unsigned(), y.unsigned()]).retyped(x.dtype));
        (quotient, self - quotient * divisor)
    }

    /// The same by a power of two.
    pub fn split(self, divisor: i64) -> (Self, Self) {
        (self.with(self.b.shr(self.value, count(divisor.ilog2()))), self & (divisor - 1))
    }

    /// Shifts right by a 32-bit count.
    pub fn shifted(self, bits: Self) -> Self {
        self.with(self.b.shr(self.value, bits.value))
    }

    /// The number of set bits of 32, as an `s32`.
    pub fn ones(self) -> Self {
        self.with(self.b.op("popc.b32", DType::S32, &[&self.value]))
    }

    /// As a position in an array.
    pub fn index(self) -> Index {
        self.vector(1)
    }

    /// The position of the first element of the vector that has this number.
    pub fn vector(self, width: i64) -> Index {
        let limit = if self.dtype().bytes() == 8 { MAX_ELEMENTS } else { i32::MAX.into() };
        self.b.variable(self.b.materialize(self.value), limit / width) * width
    }

    /// The places of the elements of the vector that has this number.
    pub fn places(self, width: i64, guard: impl Into<Guard>) -> Vec<Place> {
        let (first, guard) = (self.vector(width), guard.into());
        (0..width).map(|elem| (first.clone() + elem, guard)).collect()
    }

    /// The element of `array` at this position, or 0 where `guard` fails.
    pub fn read(self, array: Array, guard: impl Into<Guard>) -> Self {
        self.with(self.b.load(array, &self.places(1, guard))[0])
    }

    pub fn write(self, array: Array, guard: impl Into<Guard>, element: Self) {
        self.b.store(array, &self.places(1, guard), &[element.to(array.dtype).value]);
    }

    /// Applies `step` to the state for this number, and for every `stride`th after it below `end`.
    pub fn count_to(
        self,
        end: impl Beside,
        stride: i64,
        start: &[Val],
        step: impl FnOnce(Self, Vec<Val>) -> Vec<Val>,
    ) -> Vec<Val> {
        let mut state = self.b.iterate(&[&[self.value], start].concat(), |mut state| {
            let counter = self.with(state.remove(0));
            let state = step(counter, state);
            let next = counter + stride;
            ([&[next.value], &state[..]].concat(), next.lt(end))
        });
        state.split_off(1)
    }

    fn pair(self, other: impl Beside) -> [Val; 2] {
        let (x, y) = (self.value, other.beside(self.value));
        let dtype = if y.dtype.bytes() > x.dtype.bytes() { y.dtype } else { x.dtype };
        [x, y].map(|value| self.b.resize(value, dtype))
    }
}

macro_rules! operators {
    ($($operator:ident::$method:ident = $kind:ident $name:literal,)*) => {$(
        impl<T: Beside> std::ops::$operator<T> for Int<'_> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.with(self.b.$kind($name, &self.pair(other)))
            }
        }
    )*};
}

operators! {
    Add::add = typed "add",
    Sub::sub = typed "sub",
    Mul::mul = typed "mul.lo",
    BitAnd::bitand = bitwise "and",
    BitXor::bitxor = bitwise "xor",
}

macro_rules! comparisons {
    ($($method:ident = $op:ident,)*) => {
        impl Int<'_> {$(
            pub fn $method(self, other: impl Beside) -> Pred {
                let [x, y] = self.pair(other);
                self.b.compare(CompareOp::$op, x, y)
            }
        )*}
    };
}

comparisons! {
    eq = Equal,
    ne = NotEqual,
    lt = Less,
    le = LessEqual,
    ge = GreaterEqual,
}
