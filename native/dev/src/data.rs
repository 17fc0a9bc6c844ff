//! Seeded test data, and the edge values of each type.

use fastrand::Rng;
use rexla_ir::{DType, Literal, Number, TensorType};

use crate::Tensor;
use crate::scalar::float;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Values {
    /// Integers from -3 to 3, whose sums and products are exact in any order.
    Small,
    /// Floats from -2 to 2 with all their digits, and integers from -100 to 100.
    Ordinary,
    /// Ordinary values mixed with edge values and random bits.
    Special,
}

pub fn tensor(rng: &mut Rng, ty: &TensorType, values: Values) -> Tensor {
    let dtype = ty.dtype.real();
    let edges = if values == Values::Special { edges(dtype) } else { Vec::new() };
    let signed = dtype.is_float() || dtype.is_signed_int();
    let int =
        |rng: &mut Rng, most: i64| Literal::int(dtype, rng.i64(-most * i64::from(signed)..=most));
    Tensor::from_fn(ty, |_| match (values, rng.u8(..4)) {
        (Values::Small, _) => int(rng, 3),
        (Values::Special, 0) => edges[rng.usize(..edges.len())],
        (Values::Special, 1) => Literal::from_bytes(dtype, &rng.u64(..).to_le_bytes()),
        _ if dtype.is_float() => float(dtype, rng.f64() * 4.0 - 2.0),
        _ => int(rng, 100),
    })
}

/// Reads one or more numbers with spaces between them.
pub fn parse(dtype: DType, text: &str) -> Option<Vec<Literal>> {
    let literal = |word: &str| {
        let number = word.parse().map(Number::Int).or_else(|_| word.parse().map(Number::Float));
        Some(Literal::new(dtype, number.ok()?))
    };
    let literals: Vec<_> = text.split_whitespace().map(literal).collect::<Option<_>>()?;
    (!literals.is_empty()).then_some(literals)
}

/// The values at which operations on `dtype`, and conversions from it, tend to go wrong.
pub fn edges(dtype: DType) -> Vec<Literal> {
    let dtype = dtype.real();
    let mut edges = if dtype.is_float() { float_edges(dtype) } else { int_edges(dtype) };
    edges.sort_by_key(|edge| edge.bits);
    edges.dedup();
    edges
}

fn int_edges(dtype: DType) -> Vec<Literal> {
    if dtype.bits() < 8 {
        return (0..1 << dtype.bits()).map(|bits| Literal { dtype, bits }).collect();
    }
    let limits = [7, 8, 15, 16, 31, 32, 63].into_iter().flat_map(|bit| [(1 << bit) - 1, 1 << bit]);
    // Just past a tie of f16, bf16, f32 or f64, where rounding twice gives another result.
    let ties = [2049, 2051, 65519, 65520, (1 << 24) + 1, (1 << 30) + (1 << 22) + 1];
    let wide_ties = [(1 << 53) + 1, (1 << 60) + (1 << 36) + 1, (1 << 63) + (1 << 55) + 1];
    let counts = [0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 33, 63, 64, 65];
    let values = limits.chain(ties).chain(wide_ties).chain(counts).chain([-1, -2, -3, -128, -129]);
    let (least, _) = dtype.int_range();
    values.chain([least + 1]).map(|value| Literal::new(dtype, Number::Int(value))).collect()
}

fn float_edges(dtype: DType) -> Vec<Literal> {
    let two = |power| 2f64.powi(power);
    let plain = [0.0, 0.1, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 89.0, 104.0, 710.0, 1e22];
    let limits = [127.5, 256.0, 32768.0, 65520.0, two(31), two(32), two(63), two(64)];
    // As for integers: near ties of f16 and bf16, normal and denormal.
    let ties = [1.0 + two(-11) + two(-40), 1.0 + two(-8) + two(-40), two(-25) + two(-60)];
    let rest = [two(23) + 1.0, two(-140), std::f64::consts::FRAC_PI_2, f64::INFINITY, f64::NAN];
    let values = plain.into_iter().chain(limits).chain(ties).chain(rest);
    let below = |value| float(dtype, value).bits - 1;
    let neighbours = [1, below(0.5), below(1.0), below(two(31)), below(f64::INFINITY)];
    let magnitudes = values.map(|value| float(dtype, value).bits).chain(neighbours);
    let sign = 1 << (dtype.bits() - 1);
    magnitudes.flat_map(|bits| [bits, bits | sign]).map(|bits| Literal { dtype, bits }).collect()
}
