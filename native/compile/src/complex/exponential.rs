//! The exponential, the logarithm and their relatives, for `z = x + yi`.

use std::f64::consts::LN_2;

use super::arithmetic::{Complex, complex};
use super::real::{Real, Truth};

/// Where `e^x` overflows, though its product with a sine or a cosine may not.
pub(super) fn overflows(x: Real) -> Truth {
    x.gt(f64::from(x.max_exponent()) * LN_2 - 0.001)
}

/// `e^(yi)`. Beside an infinite `x`, a `y` that is not finite spoils only the imaginary part.
pub(super) fn direction(Complex { re: x, im: y }: Complex) -> Complex {
    let cos = y.cos();
    complex((x.is_infinite() & cos.is_nan()).select(1.0, cos), y.sin())
}

pub(super) fn exp(z @ Complex { re: x, .. }: Complex) -> Complex {
    let Complex { re: cos, im: sin } = direction(z);
    let first = overflows(x).select(0.5 * x, x).exp();
    let second = overflows(x).select(first, 1.0);
    let im = second.weighted(first.weighted(sin));
    complex(first * cos * second, im.or_zero(x.eq(f64::NEG_INFINITY), 0.0))
}

pub(super) fn expm1(z @ Complex { re: x, im: y }: Complex) -> Complex {
    let (power, sine) = (exp(z), (0.5 * y).sin());
    let near = x.expm1() * y.cos() - 2.0 * sine * sine;
    complex((x.abs().lt(1.0) | y.eq(0.0)).select(near, power.re - 1.0), power.im)
}

/// `e^z / (1 + e^z)` on the left and `1 / (1 + e^-z)` on the right, so no power overflows.
pub(super) fn sigmoid(z: Complex) -> Complex {
    let is_left = z.re.lt(0.0);
    let left @ Complex { re: x, im: y } = (-z).unless(is_left, z);
    let (power, cosine) = (exp(left), (0.5 * y).cos());
    // The plain sum cancels near the poles.
    let near = x.expm1() * y.cos() + 2.0 * cosine * cosine;
    let sum = complex((x.gt(-1.0) & power.re.lt(0.0)).select(near, 1.0 + power.re), power.im);
    z.constant(1.0).unless(is_left, power) / sum
}

pub(super) fn log(z @ Complex { re: x, im: y }: Complex) -> Complex {
    let (larger, smaller, scale) = (z.extent(), x.abs().min(y.abs()), z.headroom());
    let near = 0.5 * ((larger - 1.0) * (larger + 1.0) + smaller * smaller).log1p();
    let far = z.scaled(scale).abs().log() - scale.log();
    complex((larger.gt(0.5) & larger.lt(2.0)).select(near, far), y.atan2(x))
}

pub(super) fn log1p(z @ Complex { re: x, im: y }: Complex) -> Complex {
    let far = log(z + z.constant(1.0));
    let near = 0.5 * (x * (2.0 + x) + y * y).log1p();
    complex(z.extent().lt(0.5).select(near, far.re), far.im)
}
