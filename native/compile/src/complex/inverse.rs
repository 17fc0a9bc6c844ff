//! The inverse circular and hyperbolic functions of `z = x + yi`, by Kahan's formulas.
//!
//! On a cut, `asin` and `atanh` take the side that Nx's binary backend takes, whichever zero `y` is:
//! below the axis right of 1, and above it left of -1. `acos` and `acosh` follow the sign of the zero.

use std::f64::consts::{FRAC_PI_2, LN_2};

use super::arithmetic::{Complex, complex};
use super::real::{Real, Truth, two_to};

/// Where 1 is lost beside `z`.
fn is_large(Complex { re: x, im: y }: Complex) -> Truth {
    let limit = two_to(x.precision());
    x.abs().gt(limit) | y.abs().gt(limit)
}

/// A number that is negative where `z` counts as below the real axis.
fn side(Complex { re: x, im: y }: Complex) -> Real {
    (y.eq(0.0) & x.abs().gt(1.0)).select(-x, y)
}

/// The real part of `sqrt(1 - z²)`, and the magnitude of the imaginary part of `asin z`.
fn root_and_height(z: Complex) -> (Real, Real) {
    let (x, y, is_large) = (z.re, z.im.abs(), is_large(z));
    let (p, q) = (complex(1.0 - x, y).sqrt(), complex(1.0 + x, y).sqrt());
    let root = is_large.select(y, p.re * q.re + p.im * q.im);
    // Far out the height is `asinh |z|`, and `|z|` itself may overflow.
    let sinh = is_large.select(z.scaled(x.constant(0.5)).abs(), p.re * q.im + p.im * q.re);
    (root, sinh.asinh() + is_large.select(LN_2, 0.0))
}

pub(super) fn asin(z: Complex) -> Complex {
    let (root, height) = root_and_height(z);
    complex(z.re.atan2(root), height.signed_by(side(z)))
}

pub(super) fn acos(z: Complex) -> Complex {
    let (root, height) = root_and_height(z);
    complex(root.atan2(z.re), -height.signed_by(z.im))
}

pub(super) fn acosh(z: Complex) -> Complex {
    let (root, height) = root_and_height(z);
    complex(height, root.atan2(z.re).signed_by(z.im))
}

pub(super) fn atanh(z: Complex) -> Complex {
    let (x, y, is_large) = (z.re.abs(), z.im.abs(), is_large(z));
    let re = 0.25 * (4.0 * x / complex(1.0 - x, y).norm()).log1p();
    // Next to the pole that norm underflows, and far out it overflows.
    let at_pole = x.eq(1.0) & y.lt(two_to(-x.precision()));
    let re = at_pole.select(0.5 * (LN_2 - y.log()), re);
    let re = is_large.select((x / z.abs() / z.abs()).or_zero(z.is_infinite(), 0.0), re);
    let im = 0.5 * (2.0 * y).atan2((1.0 - x) * (1.0 + x) - y * y);
    let im = (is_large & y.ge(0.0)).select(FRAC_PI_2, im);
    complex(re.signed_by(z.re), im.signed_by(side(z)))
}
