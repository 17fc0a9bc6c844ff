//! Reduces a list of terms to what every order of accumulation may give.
//!
//! Floats are computed in `f64`. The result is exact where no partial result can round, and
//! otherwise a range from the usual bound: `n` roundings of unit `u` err by at most `nu / (1 - nu)`
//! times the sum of the terms' magnitudes.

use rexla_ir::{BinaryOp, DType, ReduceOp};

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

pub(super) fn reduce(op: ReduceOp, dtype: DType, terms: impl Iterator<Item = Element>) -> Element {
    let mut all = Accumulator::new(op, dtype);
    terms.for_each(|term| all.push(term));
    all.value()
}

/// The sum of each pair's product.
pub(super) fn dot(dtype: DType, pairs: impl Iterator<Item = (Element, Element)>) -> Element {
    if !dtype.is_float() {
        return reduce(ReduceOp::Sum, dtype, pairs.map(|(a, b)| a.binary(BinaryOp::Multiply, b)));
    }
    let mut sum = Sum::new(dtype);
    pairs.for_each(|(a, b)| sum.push(a, b));
    sum.value()
}

/// A reduction of the terms so far.
pub(super) enum Accumulator {
    Sum(Sum),
    Product(Product),
    /// Every order gives the same. Wrapping early gives the low bits that a wider type would.
    Fold(BinaryOp, Element),
}

impl Accumulator {
    pub fn new(op: ReduceOp, dtype: DType) -> Self {
        match op {
            ReduceOp::Sum if dtype.is_float() => Self::Sum(Sum::new(dtype)),
            ReduceOp::Product if dtype.is_float() => Self::Product(Product::new(dtype)),
            _ => Self::Fold(op.combiner(), Element::Exact(op.identity(dtype))),
        }
    }

    pub fn push(&mut self, term: Element) {
        match self {
            Self::Sum(sum) => sum.push(term, Element::Exact(float(DType::F64, 1.0))),
            Self::Product(product) => product.push(term),
            Self::Fold(op, all) => *all = all.binary(*op, term),
        }
    }

    pub fn value(&self) -> Element {
        match self {
            Self::Sum(sum) => sum.value(),
            Self::Product(product) => product.value(),
            Self::Fold(_, all) => *all,
        }
    }
}

pub(super) struct Sum {
    dtype: DType,
    count: usize,
    low: f64,
    high: f64,
    magnitude: f64,
    not_finite: f64,
    /// Every product is a multiple of two to this power.
    quantum: i32,
    has_range: bool,
    has_unknown: bool,
}

impl Sum {
    fn new(dtype: DType) -> Self {
        let (low, high, magnitude, not_finite) = (-0.0, -0.0, 0.0, 0.0);
        let (count, quantum, has_range, has_unknown) = (0, f64::MAX_EXP, false, false);
        Self { dtype, count, low, high, magnitude, not_finite, quantum, has_range, has_unknown }
    }

    fn push(&mut self, a: Element, b: Element) {
        self.count += 1;
        let (mut least, mut greatest) = (f64::INFINITY, f64::NEG_INFINITY);
        if let (Element::Exact(a), Element::Exact(b)) = (a, b) {
            let (a, b) = (to_f64(a), to_f64(b));
            if !a.is_finite() || !b.is_finite() {
                self.not_finite += a * b;
                return;
            } else if a != 0.0 && b != 0.0 {
                self.quantum = self.quantum.min(factors(a).1 + factors(b).1);
            }
            (least, greatest) = (a * b, a * b);
        } else {
            for product in a.corner_pairs(b).map(|(a, b)| to_f64(a) * to_f64(b)) {
                self.has_unknown |= !product.is_finite();
                (least, greatest) = (least.min(product), greatest.max(product));
            }
            self.has_unknown |= least > greatest;
            self.has_range |= least != 0.0 || greatest != 0.0;
            least = if least == 0.0 { -0.0 } else { least };
        }
        self.low += least;
        self.high += greatest;
        self.magnitude += greatest.max(-least);
    }

    fn value(&self) -> Element {
        let Self { dtype, count, low, high, magnitude, not_finite, quantum, .. } = *self;
        let format = Format::of(dtype);
        let error = || {
            let underflow = count as f64 * format.least_normal * 2f64.powi(2 - format.digits);
            magnitude * format.error(count) + underflow
        };
        let exact = !self.has_range
            && quantum >= format.least_exponent
            && magnitude < 2f64.powi(quantum + format.digits);
        let may_overflow = magnitude + error() >= format.greatest;
        if self.has_unknown {
            Element::Unknown
        } else if not_finite.is_nan() || (not_finite != 0.0 && !may_overflow) {
            Element::Exact(float(dtype, not_finite))
        } else if may_overflow {
            Element::Unknown
        } else if exact {
            // If every term is -0, the sign depends on whether the identity is really added.
            Element::covering([float(dtype, low), float(dtype, low + 0.0)])
        } else {
            Element::covering([float(dtype, low - error()), float(dtype, high + error())])
        }
    }
}

pub(super) struct Product {
    dtype: DType,
    count: usize,
    product: f64,
    /// The least and the greatest that the finite factors other than 0 give, in any order.
    least: f64,
    greatest: f64,
    /// The product of their odd parts.
    odd: f64,
    has_nan: bool,
    has_unknown: bool,
}

impl Product {
    fn new(dtype: DType) -> Self {
        let ([product, least, greatest, odd], count) = ([1.0; 4], 0);
        Self { dtype, count, product, least, greatest, odd, has_nan: false, has_unknown: false }
    }

    fn push(&mut self, term: Element) {
        self.has_nan |= term.is_nan();
        self.has_unknown |= term.exact().is_none();
        let x = term.exact().map_or(1.0, to_f64);
        (self.count, self.product) = (self.count + 1, self.product * x);
        if x.is_finite() && x != 0.0 {
            self.least *= x.abs().min(1.0);
            self.greatest *= x.abs().max(1.0);
            self.odd *= factors(x).0 as f64;
        }
    }

    fn value(&self) -> Element {
        let Self { dtype, count, product, least, greatest, odd, .. } = *self;
        let format = Format::of(dtype);
        let may_leave = greatest > format.greatest / 2.0 || least < format.least_normal * 2.0;
        if self.has_nan {
            Element::Exact(float(dtype, f64::NAN))
        } else if self.has_unknown || may_leave {
            Element::Unknown
        } else if odd < 2f64.powi(format.digits) || !product.is_normal() {
            Element::Exact(float(dtype, product))
        } else {
            let error = product * format.error(count);
            Element::covering([float(dtype, product - error), float(dtype, product + error)])
        }
    }
}

/// Writes the magnitude of a finite float that is not zero as an odd number times a power of two.
fn factors(x: f64) -> (u64, i32) {
    let (biased, fraction) = ((x.abs().to_bits() >> 52) as i32, x.to_bits() & ((1 << 52) - 1));
    let whole = if biased == 0 { fraction } else { fraction | 1 << 52 };
    (whole >> whole.trailing_zeros(), biased.max(1) - 1075 + whole.trailing_zeros() as i32)
}
