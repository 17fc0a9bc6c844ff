//! Reduces a list of terms to what every order of accumulation may give.
//!
//! Floats are computed in `f64`. The result is exact where no partial result can round, and
//! otherwise a range from the usual bound: `n` roundings of unit `u` err by at most `nu / (1 - nu)`
//! times the sum of the terms' magnitudes.

use rexla_ir::{BinaryOp, DType, Literal, ReduceOp};

use super::Element;
use crate::scalar::{float, to_f64};

/// The float type in which a device accumulates.
struct Format {
    digits: i32,
    /// The exponent of the least denormal.
    least_exponent: i32,
    least_normal: f64,
    greatest: f64,
}

impl Format {
    fn of(dtype: DType) -> Self {
        if dtype.accumulator() == DType::F64 {
            let (least_normal, greatest) = (f64::MIN_POSITIVE, f64::MAX);
            Self { digits: 53, least_exponent: -1074, least_normal, greatest }
        } else {
            let (least_normal, greatest) = (f32::MIN_POSITIVE.into(), f32::MAX.into());
            Self { digits: 24, least_exponent: -149, least_normal, greatest }
        }
    }

    /// The relative error of `count` roundings on the device, and of those made here in `f64`.
    fn error(&self, count: usize) -> f64 {
        let units = count as f64 * 2f64.powi(-self.digits) + (count + 4) as f64 * f64::EPSILON;
        units / (1.0 - units).max(0.0)
    }
}

pub(super) fn reduce(op: ReduceOp, dtype: DType, terms: &[Element]) -> Element {
    match op {
        ReduceOp::Sum if dtype.is_float() => {
            let one = Element::Exact(Literal::int(dtype, 1));
            dot(dtype, &terms.iter().map(|&term| (term, one)).collect::<Vec<_>>())
        }
        ReduceOp::Product if dtype.is_float() => float_product(dtype, terms),
        // Wrapping early gives the low bits that a wider accumulator would.
        _ => {
            let identity = Element::Exact(op.identity(dtype));
            terms.iter().fold(identity, |all, &term| all.binary(op.combiner(), term))
        }
    }
}

/// The sum of each pair's product.
pub(super) fn dot(dtype: DType, pairs: &[(Element, Element)]) -> Element {
    if !dtype.is_float() {
        let products = pairs.iter().map(|(a, b)| a.binary(BinaryOp::Multiply, *b));
        return reduce(ReduceOp::Sum, dtype, &products.collect::<Vec<_>>());
    }
    let (mut low, mut high, mut magnitude, mut not_finite) = (-0.0, -0.0, 0.0, 0.0);
    // Every product is a multiple of two to this power.
    let mut quantum = f64::MAX_EXP;
    let mut exact = true;
    for &(a, b) in pairs {
        if let (Element::Exact(a), Element::Exact(b)) = (a, b) {
            let (a, b) = (to_f64(a), to_f64(b));
            if !a.is_finite() || !b.is_finite() {
                not_finite += a * b;
                continue;
            }
            (low, high, magnitude) = (low + a * b, high + a * b, magnitude + (a * b).abs());
            if a != 0.0 && b != 0.0 {
                quantum = quantum.min(factors(a).1 + factors(b).1);
            }
            continue;
        }
        let products: Vec<f64> = a.corner_pairs(b).map(|(a, b)| to_f64(a) * to_f64(b)).collect();
        if products.is_empty() || products.iter().any(|product| !product.is_finite()) {
            return Element::Unknown;
        }
        let least = products.iter().copied().fold(f64::INFINITY, f64::min);
        let greatest = products.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        (low, high, magnitude) = (low + least, high + greatest, magnitude + greatest.max(-least));
        exact = false;
    }
    let format = Format::of(dtype);
    let underflow = pairs.len() as f64 * format.least_normal * 2f64.powi(2 - format.digits);
    let error = magnitude * format.error(pairs.len()) + underflow;
    let may_overflow = magnitude + error >= format.greatest;
    exact &= quantum >= format.least_exponent && magnitude < 2f64.powi(quantum + format.digits);
    if not_finite.is_nan() || (not_finite != 0.0 && !may_overflow) {
        Element::Exact(float(dtype, not_finite))
    } else if may_overflow {
        Element::Unknown
    } else if exact {
        // If every term is -0, the sign depends on whether the identity is really added.
        Element::covering([float(dtype, low), float(dtype, low + 0.0)])
    } else {
        Element::covering([float(dtype, low - error), float(dtype, high + error)])
    }
}

fn float_product(dtype: DType, terms: &[Element]) -> Element {
    if let Some(nan) = terms.iter().find(|term| term.is_nan()) {
        return *nan;
    }
    let values: Option<Vec<f64>> = terms.iter().map(|term| term.exact().map(to_f64)).collect();
    let Some(values) = values else { return Element::Unknown };
    let format = Format::of(dtype);
    let ordinary = || values.iter().filter(|x| x.is_finite() && **x != 0.0).map(|x| x.abs());
    let greatest: f64 = ordinary().map(|x| x.max(1.0)).product();
    let least: f64 = ordinary().map(|x| x.min(1.0)).product();
    let odd: f64 = ordinary().map(|x| factors(x).0 as f64).product();
    let product: f64 = values.iter().product();
    if greatest > format.greatest / 2.0 || least < format.least_normal * 2.0 {
        Element::Unknown
    } else if odd < 2f64.powi(format.digits) || !product.is_normal() {
        Element::Exact(float(dtype, product))
    } else {
        let error = product * format.error(values.len());
        Element::covering([float(dtype, product - error), float(dtype, product + error)])
    }
}

/// Writes the magnitude of a finite float that is not zero as an odd number times a power of two.
fn factors(x: f64) -> (u64, i32) {
    let (biased, fraction) = ((x.abs().to_bits() >> 52) as i32, x.to_bits() & ((1 << 52) - 1));
    let whole = if biased == 0 { fraction } else { fraction | 1 << 52 };
    (whole >> whole.trailing_zeros(), biased.max(1) - 1075 + whole.trailing_zeros() as i32)
}
