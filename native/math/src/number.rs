//! Operator syntax over [`Arith`], so that a function reads like its formula.
//!
//! Nothing here rounds more than the one operation it names, and an `f64` operand is a constant
//! that takes the lanes' width.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};

use crate::Arith;

/// A list of constants for each width.
#[derive(Clone, Copy)]
pub(crate) struct Table {
    pub single: &'static [f64],
    pub double: &'static [f64],
}

impl Table {
    #[inline(always)]
    pub fn of<A: Arith>(self) -> &'static [f64] {
        by_width::<A, _>(self.single, self.double)
    }
}

#[inline(always)]
pub(crate) fn by_width<A: Arith, T>(single: T, double: T) -> T {
    if A::DOUBLE { double } else { single }
}

/// Floating-point lanes together with the arithmetic that operates on them.
#[derive(Clone, Copy)]
pub(crate) struct Num<A: Arith> {
    pub a: A,
    pub raw: A::Float,
}

/// A truth value in each lane.
#[derive(Clone, Copy)]
pub(crate) struct Cond<A: Arith> {
    a: A,
    raw: A::Mask,
}

/// Lanes or a constant.
pub(crate) trait Operand<A: Arith>: Copy {
    fn lanes(self, a: A) -> A::Float;
}

impl<A: Arith> Operand<A> for Num<A> {
    #[inline(always)]
    fn lanes(self, _: A) -> A::Float {
        self.raw
    }
}

impl<A: Arith> Operand<A> for f64 {
    #[inline(always)]
    fn lanes(self, a: A) -> A::Float {
        a.float(self)
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident),*) => {$(
        impl<A: Arith, T: Operand<A>> $trait<T> for Num<A> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: T) -> Self {
                self.with(self.a.$method(self.raw, other.lanes(self.a)))
            }
        }

        impl<A: Arith> $trait<Num<A>> for f64 {
            type Output = Num<A>;
            #[inline(always)]
            fn $method(self, other: Num<A>) -> Num<A> {
                other.constant(self).$method(other)
            }
        }
    )*};
}
operators!(Add add, Sub sub, Mul mul, Div div);

macro_rules! comparisons {
    ($($name:ident($x:ident, $y:ident) = $method:ident($left:ident, $right:ident);)*) => {$(
        #[inline(always)]
        pub fn $name(self, other: impl Operand<A>) -> Cond<A> {
            let ($x, $y) = (self.raw, other.lanes(self.a));
            Cond { a: self.a, raw: self.a.$method($left, $right) }
        }
    )*};
}

impl<A: Arith> Neg for Num<A> {
    type Output = Self;
    #[inline(always)]
    fn neg(self) -> Self {
        self.with(self.a.neg(self.raw))
    }
}

impl<A: Arith> Num<A> {
    comparisons! {
        lt(x, y) = lt(x, y);
        eq(x, y) = eq(x, y);
        gt(x, y) = lt(y, x);
        ge(x, y) = le(y, x);
    }

    /// Other lanes under the same arithmetic.
    #[inline(always)]
    pub fn with(self, raw: A::Float) -> Self {
        Num { a: self.a, raw }
    }

    #[inline(always)]
    pub fn constant(self, value: f64) -> Self {
        self.with(self.a.float(value))
    }

    /// `self * y + z`, rounded once.
    #[inline(always)]
    pub fn fma(self, y: impl Operand<A>, z: impl Operand<A>) -> Self {
        self.with(self.a.fma(self.raw, y.lanes(self.a), z.lanes(self.a)))
    }

    #[inline(always)]
    pub fn sqrt(self) -> Self {
        self.with(self.a.sqrt(self.raw))
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        self.with(self.a.abs(self.raw))
    }

    #[inline(always)]
    pub fn round_even(self) -> Self {
        self.with(self.a.round_even(self.raw))
    }

    #[inline(always)]
    pub fn at_most(self, limit: f64) -> Self {
        self.with(self.a.at_most(self.raw, self.a.float(limit)))
    }

    #[inline(always)]
    pub fn at_least(self, limit: f64) -> Self {
        self.with(self.a.at_least(self.raw, self.a.float(limit)))
    }

    /// The table's polynomial at `self`, by Horner's rule.
    #[inline(always)]
    pub fn polynomial(self, table: Table) -> Self {
        let coefficients = table.of::<A>();
        let mut index = coefficients.len() - 1;
        let mut sum = self.constant(coefficients[index]);
        while index > 0 {
            index -= 1;
            sum = sum.fma(self, coefficients[index]);
        }
        sum
    }
}

impl<A: Arith> Cond<A> {
    #[inline(always)]
    pub fn select(self, yes: impl Operand<A>, no: impl Operand<A>) -> Num<A> {
        let a = self.a;
        Num { a, raw: a.select(self.raw, yes.lanes(a), no.lanes(a)) }
    }

    /// The mask itself, for [`Arith::when`] and [`Arith::repeat`].
    #[inline(always)]
    pub fn mask(self) -> A::Mask {
        self.raw
    }
}

impl<A: Arith> BitAnd for Cond<A> {
    type Output = Self;
    #[inline(always)]
    fn bitand(self, other: Self) -> Self {
        Cond { a: self.a, raw: self.a.mask_and(self.raw, other.raw) }
    }
}

impl<A: Arith> BitOr for Cond<A> {
    type Output = Self;
    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Cond { a: self.a, raw: self.a.mask_or(self.raw, other.raw) }
    }
}

impl<A: Arith> Not for Cond<A> {
    type Output = Self;
    #[inline(always)]
    fn not(self) -> Self {
        Cond { a: self.a, raw: self.a.mask_not(self.raw) }
    }
}
