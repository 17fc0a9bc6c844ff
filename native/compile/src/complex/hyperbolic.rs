//! The hyperbolic functions of `z = x + yi`. The circular ones are these, turned by a right angle.

use super::arithmetic::{Complex, complex};
use super::exponential::{direction, overflows};
use super::real::Real;

/// `sinh x` and `cosh x`, both divided by the third number, so that they overflow only when they must.
fn factors(x: Real) -> [Real; 3] {
    let is_large = overflows(x.abs());
    let x = is_large.select(0.5 * x, x);
    [x.sinh(), x.cosh(), is_large.select(2.0 * x.cosh(), 1.0)]
}

pub(super) fn sinh(z: Complex) -> Complex {
    let ([sinh, cosh, rest], Complex { re: cos, im: sin }) = (factors(z.re), direction(z));
    complex(cos.weighted(sinh) * rest, rest.weighted(cosh.weighted(sin)))
}

pub(super) fn cosh(z: Complex) -> Complex {
    let ([sinh, cosh, rest], Complex { re: cos, im: sin }) = (factors(z.re), direction(z));
    complex(cosh * cos * rest, rest.weighted(sinh.weighted(sin)).or_zero(z.re.eq(0.0), 0.0))
}

/// `(tanh x + i tan y) / (1 + i tanh x tan y)`, multiplied out so that nothing cancels.
pub(super) fn tanh(Complex { re: x, im: y }: Complex) -> Complex {
    let (tanh, sech, tan) = (x.tanh(), 1.0 / x.cosh(), y.tan().or_zero(x.is_infinite(), 0.0));
    let both = tanh * tan;
    let divisor = 1.0 + both * both;
    let re = tanh * (1.0 + tan * tan) / divisor;
    let im = tan / divisor * sech * sech;
    complex(re.or_zero(x.eq(0.0), x), im.or_zero(y.eq(0.0), y))
}
