//! Single values, and the conversion between types that every device follows.

use std::fmt;

use half::{bf16, f16};
use smallvec::SmallVec;

use crate::{DType, Minifloat};

/// A number that has no element type yet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Int(i128),
    Float(f64),
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(value) => write!(f, "{value}"),
            Self::Float(value) if value.is_nan() => f.write_str("nan"),
            Self::Float(value) => write!(f, "{value:?}"),
        }
    }
}

/// One real element: its type and its stored bits, zero-extended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Literal {
    pub dtype: DType,
    pub bits: u64,
}

impl Literal {
    /// Converts a number as every device's `convert` does. To a float: one rounding, to nearest
    /// even. Float to integer: truncates and saturates, and NaN gives 0. Integer to integer: wraps.
    /// For a complex type it gives the real part.
    pub fn new(dtype: DType, number: Number) -> Self {
        let dtype = dtype.real();
        let bits = match (dtype, number) {
            _ if let Some(format) = Minifloat::of(dtype) => {
                format.encode(round_to_odd(number)).into()
            }
            (DType::F64, Number::Int(value)) => (value as f64).to_bits(),
            (DType::F64, Number::Float(value)) => value.to_bits(),
            (DType::F32, Number::Int(value)) => (value as f32).to_bits().into(),
            (DType::F32, Number::Float(value)) => (value as f32).to_bits().into(),
            (DType::F16, _) => f16::from_f32(round_to_odd(number)).to_bits().into(),
            (DType::BF16, _) => bf16::from_f32(round_to_odd(number)).to_bits().into(),
            (_, Number::Int(value)) => value as u64,
            (_, Number::Float(value)) => {
                let (least, greatest) = dtype.int_range();
                (value as i128).clamp(least, greatest) as u64
            }
        };
        Self { dtype, bits: bits & (u64::MAX >> (64 - dtype.bits())) }
    }

    pub fn int(dtype: DType, value: i64) -> Self {
        Self::new(dtype, Number::Int(value.into()))
    }

    /// Reads one little-endian element from the start of `bytes`.
    pub fn from_bytes(dtype: DType, bytes: &[u8]) -> Self {
        let mut word = [0; 8];
        word[..dtype.bytes()].copy_from_slice(&bytes[..dtype.bytes()]);
        Self { dtype, bits: u64::from_le_bytes(word) & (u64::MAX >> (64 - dtype.bits())) }
    }

    pub fn to_bytes(self) -> SmallVec<[u8; 8]> {
        SmallVec::from_slice(&self.bits.to_le_bytes()[..self.dtype.bytes()])
    }

    /// The exact value.
    pub fn number(self) -> Number {
        match self.dtype {
            small if let Some(format) = Minifloat::of(small) => {
                Number::Float(format.decode(self.bits as u8).into())
            }
            DType::F16 => Number::Float(f16::from_bits(self.bits as u16).to_f64()),
            DType::BF16 => Number::Float(bf16::from_bits(self.bits as u16).to_f64()),
            DType::F32 => Number::Float(f32::from_bits(self.bits as u32).into()),
            DType::F64 => Number::Float(f64::from_bits(self.bits)),
            signed if signed.is_signed_int() => {
                let spare = 64 - signed.bits();
                Number::Int((((self.bits << spare) as i64) >> spare).into())
            }
            _ => Number::Int(self.bits.into()),
        }
    }

    pub fn as_int(self) -> Option<i128> {
        match self.number() {
            Number::Int(value) => Some(value),
            Number::Float(_) => None,
        }
    }

    pub fn convert(self, dtype: DType) -> Self {
        if dtype == self.dtype { self } else { Self::new(dtype, self.number()) }
    }
}

/// Truncates to f32 and sets the last bit if anything was lost. Rounding that to a narrower float
/// gives what one direct rounding would; rounding to nearest twice does not.
fn round_to_odd(number: Number) -> f32 {
    let (nearest, excess) = match number {
        Number::Int(value) => {
            let nearest = value as f32;
            (nearest, (nearest.abs() as u128).partial_cmp(&value.unsigned_abs()))
        }
        Number::Float(value) => {
            let nearest = value as f32;
            (nearest, f64::from(nearest.abs()).partial_cmp(&value.abs()))
        }
    };
    match excess {
        Some(order) if order.is_ne() => {
            f32::from_bits((nearest.to_bits() - u32::from(order.is_gt())) | 1)
        }
        _ => nearest,
    }
}
