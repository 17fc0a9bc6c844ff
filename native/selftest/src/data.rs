//! Seeded inputs.

use fastrand::Rng;
use rexla_ir::{DType, Literal, Number, TensorType};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fill {
    /// Random bits, ordinary numbers and edge values, mixed.
    Any,
    /// So many binary digits: floats in `-1..=1` are multiples of `2^-n`, and integers are under `2^n`.
    /// Rounding to a narrower type keeps both properties.
    Digits(u32),
    /// Positions along an axis of this extent, and a few just outside it.
    Positions(i64),
}

/// Half of the 29 digits that `f64` has over `f32`, so a sum of products stays exact only in `f64`.
const MORE_F64_DIGITS: u32 = 14;

/// Each also occurs negated, and saturates in a type that is too narrow for it.
const EDGES: [f64; 12] = [
    0.0,
    0.5,
    1.0,
    2.5,
    31.0,
    65_520.0,
    2_147_483_648.0,
    1e-7,
    1e-40,
    1e-310,
    f64::INFINITY,
    f64::NAN,
];

pub fn tensor(rng: &mut Rng, ty: &TensorType, fill: Fill) -> Vec<u8> {
    let dtype = ty.dtype.real();
    let count = ty.bytes() as usize / dtype.bytes();
    (0..count).flat_map(|_| element(rng, dtype, fill).to_bytes()).collect()
}

fn element(rng: &mut Rng, dtype: DType, fill: Fill) -> Literal {
    let float = |value| Literal::new(dtype, Number::Float(value));
    match fill {
        Fill::Any => match rng.u8(..8) {
            0 => float(EDGES[rng.usize(..EDGES.len())] * if rng.bool() { 1.0 } else { -1.0 }),
            1..4 => Literal::from_bytes(dtype, &rng.u64(..).to_le_bytes()),
            _ if dtype.is_float() => float(rng.f64() * 4.0 - 2.0),
            _ => Literal::int(dtype, rng.i64(-9..=9)),
        },
        Fill::Digits(digits) => {
            let limit = 1 << if dtype == DType::F64 { digits + MORE_F64_DIGITS } else { digits };
            let whole = rng.i64(1 - limit..limit);
            match dtype.is_float() {
                true => float(whole as f64 / limit as f64),
                false => Literal::int(dtype, whole),
            }
        }
        Fill::Positions(extent) => Literal::int(dtype, rng.i64(-1..=extent)),
    }
}
