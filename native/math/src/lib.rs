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
mod scalar;

pub use arith::Arith;
pub use scalar::{Scalar32, Scalar64};
