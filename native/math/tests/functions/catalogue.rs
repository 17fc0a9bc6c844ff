//! The list of functions under test, each with a reference in f64, and the inputs to feed them.
//!
//! Every entry takes two operands so that one loop serves all; unary functions ignore the second.

use fastrand::Rng;
use rexla_math::{Scalar32, Scalar64};

use crate::lanes::{Lanes, WIDTH};

pub struct Function {
    pub name: &'static str,
    pub binary: bool,
    pub single: fn(f32, f32) -> f32,
    pub double: fn(f64, f64) -> f64,
    pub single_lanes: fn([f32; WIDTH], [f32; WIDTH]) -> [f32; WIDTH],
    pub double_lanes: fn([f64; WIDTH], [f64; WIDTH]) -> [f64; WIDTH],
    /// Within a few f64 ULP, which is exact for the purposes of f32.
    pub reference: fn(f64, f64) -> f64,
}

impl Function {
    pub fn is_exact(&self) -> bool {
        matches!(self.name, "round" | "rem")
    }
}

macro_rules! unary {
    ($name:ident, $reference:expr) => {
        Function {
            name: stringify!($name),
            binary: false,
            single: |x, _| rexla_math::$name(Scalar32, x),
            double: |x, _| rexla_math::$name(Scalar64, x),
            single_lanes: |x, _| rexla_math::$name(Lanes(Scalar32), x),
            double_lanes: |x, _| rexla_math::$name(Lanes(Scalar64), x),
            reference: |x, _| $reference(x),
        }
    };
}

macro_rules! binary {
    ($name:ident, $reference:expr) => {
        Function {
            name: stringify!($name),
            binary: true,
            single: |x, y| rexla_math::$name(Scalar32, x, y),
            double: |x, y| rexla_math::$name(Scalar64, x, y),
            single_lanes: |x, y| rexla_math::$name(Lanes(Scalar32), x, y),
            double_lanes: |x, y| rexla_math::$name(Lanes(Scalar64), x, y),
            reference: $reference,
        }
    };
}

pub const FUNCTIONS: &[Function] = &[
    unary!(exp, libm::exp),
    unary!(expm1, libm::expm1),
    unary!(log, libm::log),
    unary!(log1p, libm::log1p),
    unary!(sigmoid, sigmoid),
    unary!(sin, libm::sin),
    unary!(cos, libm::cos),
    unary!(tan, libm::tan),
    unary!(asin, libm::asin),
    unary!(acos, libm::acos),
    unary!(atan, libm::atan),
    unary!(sinh, libm::sinh),
    unary!(cosh, libm::cosh),
    unary!(tanh, libm::tanh),
    unary!(asinh, libm::asinh),
    unary!(acosh, acosh),
    unary!(atanh, libm::atanh),
    unary!(erf, libm::erf),
    unary!(erfc, libm::erfc),
    unary!(erf_inv, erf_inv),
    unary!(cbrt, libm::cbrt),
    unary!(rsqrt, rsqrt),
    unary!(round, f64::round),
    binary!(pow, f64::powf),
    binary!(atan2, libm::atan2),
    binary!(rem, |x, y| x % y),
];

fn sigmoid(x: f64) -> f64 {
    if x < 0.0 { x.exp() / (1.0 + x.exp()) } else { 1.0 / (1.0 + (-x).exp()) }
}

fn acosh(x: f64) -> f64 {
    if x < 1.0 { f64::NAN } else { libm::acosh(x) }
}

fn rsqrt(x: f64) -> f64 {
    1.0 / x.sqrt()
}

/// Newton's method on `erf`, or on `erfc` where `erf` is too flat to resolve the root.
fn erf_inv(x: f64) -> f64 {
    let v = x.abs();
    if v >= 1.0 {
        return if v == 1.0 { x * f64::INFINITY } else { f64::NAN };
    }
    let mut y = if v < 0.5 { v } else { 0.9 * (-((1.0 - v) * (1.0 + v)).ln()).sqrt() };
    for _ in 0..24 {
        let excess = if v < 0.5 { libm::erf(y) - v } else { (1.0 - v) - libm::erfc(y) };
        let step = excess * (y * y).exp() / std::f64::consts::FRAC_2_SQRT_PI;
        y -= step;
        if step.abs() <= y * 1e-12 {
            break;
        }
    }
    y.copysign(x)
}

/// What the tests need to know about f32 or f64.
#[derive(Clone, Copy)]
pub struct Width {
    pub precision: i32,
    pub max_exponent: i32,
    pub round: fn(f64) -> f64,
    pub evaluate: fn(&Function, f64, f64) -> f64,
}

pub const SINGLE: Width = Width {
    precision: 24,
    max_exponent: 127,
    round: |x| f64::from(x as f32),
    evaluate: |f, x, y| f64::from((f.single)(x as f32, y as f32)),
};

pub const DOUBLE: Width =
    Width { precision: 53, max_exponent: 1023, round: |x| x, evaluate: |f, x, y| (f.double)(x, y) };

impl Width {
    /// The spacing of floats at a finite `x`.
    pub fn ulp(self, x: f64) -> f64 {
        let exponent = (x.abs().to_bits() >> 52) as i32 - 1023;
        libm::ldexp(1.0, exponent.max(1 - self.max_exponent) + 1 - self.precision)
    }

    /// The error in ULP of `exact`; infinite for a wrong NaN, infinity or sign, that of zero too.
    pub fn error(self, got: f64, exact: f64) -> f64 {
        let nearest = (self.round)(exact);
        if !got.is_finite() || !nearest.is_finite() {
            return if same(got, nearest) { 0.0 } else { f64::INFINITY };
        }
        if got.is_sign_negative() != exact.is_sign_negative() {
            return f64::INFINITY;
        }
        (got - exact).abs() / self.ulp(exact)
    }

    /// A float from a mix of every binade, ordinary sizes, and the neighbourhood of 1.
    fn sample(self, rng: &mut Rng) -> f64 {
        let top = self.max_exponent;
        let significand = 1.0 + rng.f64();
        let magnitude = match rng.u8(..5) {
            0 => libm::ldexp(significand, rng.i32(-top - self.precision..=top)),
            1 => libm::ldexp(significand, rng.i32(-60..60)),
            2 => 1.0 + libm::ldexp(significand - 1.5, rng.i32(-self.precision..=0)),
            _ => libm::ldexp(significand, rng.i32(-4..10)),
        };
        (self.round)(if rng.bool() { magnitude } else { -magnitude })
    }

    pub fn operands(self, function: &Function, rng: &mut Rng) -> (f64, f64) {
        let (x, y) = (self.sample(rng), self.sample(rng));
        if function.name != "pow" {
            return (x, y);
        }
        // Independent operands seldom give a power that is in range, or real.
        let aimed = (rng.f64() * 2.3 - 1.2) * f64::from(self.max_exponent) / x.abs().log2();
        match rng.u8(..4) {
            0 => (x, y),
            1 => (x, (self.round)(aimed.round())),
            _ => (x.abs(), (self.round)(aimed)),
        }
    }
}

/// Equal bits, or both NaN.
pub fn same(x: f64, y: f64) -> bool {
    x.to_bits() == y.to_bits() || (x.is_nan() && y.is_nan())
}
