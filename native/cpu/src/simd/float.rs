//! Elementwise arithmetic on `f32` and `f64`.

use fearless_simd::f32x16;
use fearless_simd::prelude::*;
use rexla_ir::{BinaryOp, DType, UnaryOp};

use super::arith::{Real, Vectors, lesser};
use super::{CHUNK, ElementwiseFn, each_chunk, load, store};
use rexla_host::level::Isa;

/// An [`ElementwiseFn`] that applies an expression to each vector of type `V`.
macro_rules! vectorwise {
    (|$simd:pat_param, $($name:ident),+| $body:expr) => {
        compiled!(S, |$simd, call| each_chunk(
            call,
            #[inline(always)]
            |out, [$($name),+]| {
                for at in 0..CHUNK / V::LEN {
                    $(let $name: V = load($name, at);)+
                    store::<V>(out, at, $body);
                }
            }
        ))
    };
}

/// An [`ElementwiseFn`] for a function of `rexla-math`.
macro_rules! math {
    ($function:ident($($name:ident),+)) => {
        vectorwise!(|simd, $($name),+| rexla_math::$function(Vectors::<S, V>::new(simd), $($name),+))
    };
}

/// NaN propagates, and -0 is below +0. The two orders of [`lesser`] differ only in those cases,
/// and joining their bits keeps a NaN or a sign.
#[inline(always)]
pub(super) fn minimum<S: Isa, V: SimdFloat<S>>(x: V, y: V) -> V {
    (lesser(x, y).bitcast::<V::Bits>() | lesser(y, x).bitcast::<V::Bits>()).bitcast()
}

#[inline(always)]
pub(super) fn maximum<S: Isa, V: SimdFloat<S>>(x: V, y: V) -> V {
    -minimum(-x, -y)
}

pub(super) fn unary<S: Isa>(op: UnaryOp, dtype: DType) -> ElementwiseFn {
    if dtype == DType::F32 {
        unary_on::<S, S::f32s, f32x16<S>>(op)
    } else {
        unary_on::<S, S::f64s, S::f64s>(op)
    }
}

pub(super) fn binary<S: Isa>(op: BinaryOp, dtype: DType) -> ElementwiseFn {
    if dtype == DType::F32 { binary_on::<S, S::f32s>(op) } else { binary_on::<S, S::f64s>(op) }
}

/// The functions that models spend their time in are one long chain of multiply-adds, and so run on
/// `Several` registers at once, whose chains overlap.
fn unary_on<S, V, Several>(op: UnaryOp) -> ElementwiseFn
where
    S: Isa,
    V: SimdFloat<S, Element: Real>,
    Several: SimdFloat<S, Element: Real>,
{
    match op {
        UnaryOp::Exp
        | UnaryOp::Log
        | UnaryOp::Sigmoid
        | UnaryOp::Tanh
        | UnaryOp::Erf
        | UnaryOp::ErfInv => {
            if const { S::HAS_FMA } {
                in_chains::<S, Several>(op)
            } else {
                in_chains::<S, V>(op)
            }
        }
        UnaryOp::Negate => vectorwise!(|_, x| -x),
        UnaryOp::Abs => vectorwise!(|_, x| x.abs()),
        UnaryOp::Floor => vectorwise!(|_, x| x.floor()),
        UnaryOp::Ceil => vectorwise!(|_, x| x.ceil()),
        UnaryOp::Sqrt => vectorwise!(|_, x| x.sqrt()),
        UnaryOp::Round => math!(round(x)),
        UnaryOp::Rsqrt => math!(rsqrt(x)),
        UnaryOp::Cbrt => math!(cbrt(x)),
        UnaryOp::Expm1 => math!(expm1(x)),
        UnaryOp::Log1p => math!(log1p(x)),
        UnaryOp::Sin => math!(sin(x)),
        UnaryOp::Cos => math!(cos(x)),
        UnaryOp::Tan => math!(tan(x)),
        UnaryOp::Asin => math!(asin(x)),
        UnaryOp::Acos => math!(acos(x)),
        UnaryOp::Atan => math!(atan(x)),
        UnaryOp::Sinh => math!(sinh(x)),
        UnaryOp::Cosh => math!(cosh(x)),
        UnaryOp::Asinh => math!(asinh(x)),
        UnaryOp::Acosh => math!(acosh(x)),
        UnaryOp::Atanh => math!(atanh(x)),
        UnaryOp::Erfc => math!(erfc(x)),
        UnaryOp::Sign | UnaryOp::Not | UnaryOp::PopulationCount | UnaryOp::CountLeadingZeros => {
            unreachable!("no kernel holds {op} of a float")
        }
    }
}

fn in_chains<S: Isa, V: SimdFloat<S, Element: Real>>(op: UnaryOp) -> ElementwiseFn {
    match op {
        UnaryOp::Exp => math!(exp(x)),
        UnaryOp::Sigmoid => math!(sigmoid(x)),
        UnaryOp::Tanh => math!(tanh(x)),
        UnaryOp::Erf => math!(erf(x)),
        UnaryOp::Log => math!(log(x)),
        UnaryOp::ErfInv => math!(erf_inv(x)),
        _ => unreachable!("{op} runs on one register"),
    }
}

fn binary_on<S: Isa, V: SimdFloat<S, Element: Real>>(op: BinaryOp) -> ElementwiseFn {
    match op {
        BinaryOp::Add => vectorwise!(|_, x, y| x + y),
        BinaryOp::Subtract => vectorwise!(|_, x, y| x - y),
        BinaryOp::Multiply => vectorwise!(|_, x, y| x * y),
        BinaryOp::Divide => vectorwise!(|_, x, y| x / y),
        BinaryOp::Min => vectorwise!(|_, x, y| minimum(x, y)),
        BinaryOp::Max => vectorwise!(|_, x, y| maximum(x, y)),
        BinaryOp::Remainder => math!(rem(x, y)),
        BinaryOp::Pow => math!(pow(x, y)),
        BinaryOp::Atan2 => math!(atan2(x, y)),
        BinaryOp::And
        | BinaryOp::Or
        | BinaryOp::Xor
        | BinaryOp::ShiftLeft
        | BinaryOp::ShiftRight => {
            unreachable!("no kernel holds {op} of floats")
        }
    }
}
