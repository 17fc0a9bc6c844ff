//! The functions of `rexla-math`, written out by one more [`Arith`]. They always work on a vector,
//! since its selects need no branch.
//!
//! A short function is inlined. A long one is compiled once for the process, and called. The first few
//! long ones have their usual path inlined too, so that a sine and a cosine share their range reduction
//! and no register is spilled around them.

use std::cell::Cell;
use std::collections::hash_map::{Entry, HashMap};
use std::sync::LazyLock;

use cranelift_codegen::ir::condcodes::FloatCC;
use cranelift_codegen::ir::types::{F32X4, F64X2};
use cranelift_codegen::ir::{InstBuilder, Type, Value};
use parking_lot::Mutex;
use rexla_ir::{BinaryOp, DType, Literal, Number, UnaryOp};
use rexla_math::{self as math, Arith};

use super::jit::{self, Assembler, Convention};
use crate::emit::Pages;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Function {
    Unary(UnaryOp),
    Binary(BinaryOp),
}

/// Each adds about a tenth of a millisecond to the compilation. Guessed.
const MAX_INLINED: usize = 8;

/// Nothing is ever removed, so their addresses stay valid.
static COMPILED: LazyLock<Mutex<HashMap<(Function, Type), Pages>>> = LazyLock::new(Mutex::default);

impl Assembler<'_> {
    /// Of floats, which are all scalars or all vectors.
    pub fn math(&self, function: Function, operands: &[Value]) -> Value {
        use UnaryOp::{Exp, Round, Rsqrt, Sigmoid, Tanh};
        let ty = self.type_of(operands[0]);
        if !ty.is_vector() {
            let ty = if ty.bits() == 64 { F64X2 } else { F32X4 };
            let spread: Vec<_> = operands.iter().map(|&it| ins!(self, splat(ty, it))).collect();
            return ins!(self, extractlane(self.math(function, &spread), 0));
        }
        if matches!(function, Function::Unary(Exp | Round | Rsqrt | Sigmoid | Tanh)) {
            return self.write_out(function, operands, None);
        }
        let call = || {
            let address = compiled(function, &vec![ty; operands.len()]);
            self.lacks_code.set(self.lacks_code.get() || address.is_none());
            self.call(Convention::Generated, address.unwrap_or_default(), operands, ty)
        };
        if self.inlined.get() == MAX_INLINED || function == Function::Binary(BinaryOp::Remainder) {
            return call();
        }
        self.inlined.update(|count| count + 1);
        let unusual = Cell::new(None);
        let result = self.variable(self.write_out(function, operands, Some(&unusual)));
        if let Some(lanes) = unusual.get() {
            self.only_if(ins!(self, vany_true(lanes)), || self.set(result, call()));
        }
        self.get(result)
    }

    fn write_out(&self, function: Function, operands: &[Value], unusual: Unusual) -> Value {
        match self.type_of(operands[0]) {
            F64X2 => apply(Vectors::<true>(self, unusual), function, operands),
            _ => apply(Vectors::<false>(self, unusual), function, operands),
        }
    }
}

fn compiled(function: Function, takes: &[Type]) -> Option<*const ()> {
    let mut all = COMPILED.lock();
    let pages = match all.entry((function, takes[0])) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(place) => {
            let pages =
                jit::compile(Convention::Generated, (takes, Some(takes[0])), |asm, operands| {
                    let result = [asm.write_out(function, operands, None)];
                    ins!(asm, return_(&result));
                });
            place.insert(pages.expect("Cranelift takes each function")?)
        }
    };
    Some(pages.start().cast())
}

fn apply<A: Arith<Float = Value>>(a: A, function: Function, operands: &[Value]) -> Value {
    let unary = match function {
        Function::Binary(BinaryOp::Pow) => return math::pow(a, operands[0], operands[1]),
        Function::Binary(BinaryOp::Atan2) => return math::atan2(a, operands[0], operands[1]),
        Function::Binary(BinaryOp::Remainder) => return math::rem(a, operands[0], operands[1]),
        Function::Binary(op) => unreachable!("{op} is an instruction"),
        Function::Unary(op) => op,
    };
    let function: fn(A, Value) -> Value = match unary {
        UnaryOp::Round => math::round,
        UnaryOp::Rsqrt => math::rsqrt,
        UnaryOp::Cbrt => math::cbrt,
        UnaryOp::Exp => math::exp,
        UnaryOp::Expm1 => math::expm1,
        UnaryOp::Log => math::log,
        UnaryOp::Log1p => math::log1p,
        UnaryOp::Sigmoid => math::sigmoid,
        UnaryOp::Sin => math::sin,
        UnaryOp::Cos => math::cos,
        UnaryOp::Tan => math::tan,
        UnaryOp::Asin => math::asin,
        UnaryOp::Acos => math::acos,
        UnaryOp::Atan => math::atan,
        UnaryOp::Sinh => math::sinh,
        UnaryOp::Cosh => math::cosh,
        UnaryOp::Tanh => math::tanh,
        UnaryOp::Asinh => math::asinh,
        UnaryOp::Acosh => math::acosh,
        UnaryOp::Atanh => math::atanh,
        UnaryOp::Erf => math::erf,
        UnaryOp::Erfc => math::erfc,
        UnaryOp::ErfInv => math::erf_inv,
        op => unreachable!("{op} is an instruction"),
    };
    function(a, operands[0])
}

/// If given, rare paths are left out, and this collects the mask of the lanes that need one.
type Unusual<'a> = Option<&'a Cell<Option<Value>>>;

#[derive(Clone, Copy)]
struct Vectors<'a, 'f, const DOUBLE: bool>(&'a Assembler<'f>, Unusual<'a>);

impl<const DOUBLE: bool> Vectors<'_, '_, DOUBLE> {
    const FLOATS: Type = if DOUBLE { F64X2 } else { F32X4 };
}

macro_rules! instructions {
    ($($method:ident($($operand:ident),*) = $op:ident($($first:expr)?);)*) => {$(
        fn $method(self, $($operand: Value),*) -> Value {
            ins!(self.0, $op($($first,)? $($operand),*))
        }
    )*};
}

impl<const DOUBLE: bool> Arith for Vectors<'_, '_, DOUBLE> {
    const DOUBLE: bool = DOUBLE;

    type Float = Value;
    type Int = Value;
    type Mask = Value;

    instructions! {
        add(x, y) = fadd();
        sub(x, y) = fsub();
        mul(x, y) = fmul();
        div(x, y) = fdiv();
        fma(x, y, z) = fma();
        sqrt(x) = sqrt();
        neg(x) = fneg();
        abs(x) = fabs();
        round_even(x) = nearest();
        lt(x, y) = fcmp(FloatCC::LessThan);
        le(x, y) = fcmp(FloatCC::LessThanOrEqual);
        eq(x, y) = fcmp(FloatCC::Equal);
        mask_and(m, n) = band();
        mask_or(m, n) = bor();
        mask_not(m) = bnot();
        int_add(i, j) = iadd();
        int_sub(i, j) = isub();
        and(i, j) = band();
        or(i, j) = bor();
        xor(i, j) = bxor();
    }

    fn float(self, value: f64) -> Value {
        let dtype = if DOUBLE { DType::F64 } else { DType::F32 };
        let literal = Literal::new(dtype, Number::Float(value));
        ins!(self.0, splat(Self::FLOATS, self.0.constant(literal)))
    }

    fn int(self, value: u64) -> Value {
        let literal = Literal::int(if DOUBLE { DType::U64 } else { DType::U32 }, value as i64);
        ins!(self.0, splat(Self::FLOATS.as_int(), self.0.constant(literal)))
    }

    fn select(self, m: Value, yes: Value, no: Value) -> Value {
        self.0.select(m, yes, no)
    }

    fn as_int(self, x: Value) -> Value {
        self.0.reinterpret(x, Self::FLOATS.as_int())
    }

    fn as_float(self, i: Value) -> Value {
        self.0.reinterpret(i, Self::FLOATS)
    }

    fn shl(self, i: Value, count: u32) -> Value {
        ins!(self.0, ishl(i, self.0.word(count.into())))
    }

    fn shr(self, i: Value, count: u32) -> Value {
        ins!(self.0, ushr(i, self.0.word(count.into())))
    }

    fn when<const N: usize>(
        self,
        m: Value,
        otherwise: [Value; N],
        body: impl FnOnce() -> [Value; N],
    ) -> [Value; N] {
        if let Some(unusual) = self.1 {
            unusual.update(|before| Some(before.map_or(m, |before| self.mask_or(before, m))));
            return otherwise;
        }
        let (asm, results) = (self.0, otherwise.map(|value| self.0.variable(value)));
        asm.only_if(ins!(asm, vany_true(m)), || {
            for (at, value) in body().into_iter().enumerate() {
                asm.set(results[at], asm.select(m, value, otherwise[at]));
            }
        });
        results.map(|result| asm.get(result))
    }

    fn repeat<const N: usize>(
        self,
        active: Value,
        state: [Value; N],
        step: impl Fn([Value; N]) -> ([Value; N], Value),
    ) -> [Value; N] {
        let asm = self.0;
        let (going, state) = (asm.variable(active), state.map(|value| asm.variable(value)));
        asm.only_if(ins!(asm, vany_true(active)), || {
            asm.repeat(|| {
                let (active, before) = (asm.get(going), state.map(|it| asm.get(it)));
                let (after, again) = step(before);
                (0..N).for_each(|at| asm.set(state[at], asm.select(active, after[at], before[at])));
                let again = ins!(asm, band(active, again));
                asm.set(going, again);
                ins!(asm, vany_true(again))
            });
        });
        state.map(|it| asm.get(it))
    }
}
