//! Each transcendental function once, generic over the arithmetic that evaluates it.
//!
//! The functions use only the exactly specified operations of [`Arith`], so plain scalars
//! ([`Scalar32`], [`Scalar64`]), SIMD lanes and generated PTX give the same bits, the sign and
//! payload of a NaN aside. Results are within 2 ULP in f32 and 4 in f64 over the whole range, with
//! the special values of C99, signed zeros and denormals.
//!
//! | signature | functions |
//! | --- | --- |
//! | `fn f<A: Arith>(a: A, x: A::Float) -> A::Float` | `exp`, `expm1`, `log`, `log1p`, `sigmoid`, `sin`, `cos`, `tan`, `asin`, `acos`, `atan`, `sinh`, `cosh`, `tanh`, `asinh`, `acosh`, `atanh`, `erf`, `erfc`, `erf_inv`, `cbrt`, `rsqrt`, `round` |
//! | `fn f<A: Arith>(a: A, x: A::Float, y: A::Float) -> A::Float` | `pow`, `atan2`, `rem`, with their operands in C's order |
//!
//! Everything is `#[inline(always)]`, so that a caller compiled with wider target features lends
//! them to the whole function.

#![forbid(unsafe_code)]

mod arith;
mod circular;
mod error_function;
mod exact;
mod exponential;
mod format;
mod hyperbolic;
mod logarithm;
mod number;
mod pair;
mod power;
mod quadrant;
mod scalar;
mod tables;

pub use arith::Arith;
pub use circular::{acos, asin, atan, atan2, cos, sin, tan};
pub use error_function::{erf, erf_inv, erfc};
pub use exact::{rem, round};
pub use exponential::{exp, expm1, sigmoid};
pub use hyperbolic::{acosh, asinh, atanh, cosh, sinh, tanh};
pub use logarithm::{log, log1p};
pub use power::{cbrt, pow, rsqrt};
pub use scalar::{Scalar32, Scalar64};
