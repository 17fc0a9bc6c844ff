//! Element types, tensor types and single values.

use std::fmt;

use half::{bf16, f16};
use smallvec::SmallVec;

use crate::error::{Result, ensure};
use crate::limits::{MAX_ELEMENTS, MAX_RANK};
use crate::ops::named_enum;

named_enum! {
    /// An element type. Truth values are `U8`, as in Nx.
    DType {
        S8 = "s8",
        S16 = "s16",
        S32 = "s32",
        S64 = "s64",
        U8 = "u8",
        U16 = "u16",
        U32 = "u32",
        U64 = "u64",
        F16 = "f16",
        BF16 = "bf16",
        F32 = "f32",
        F64 = "f64",
    }
}

impl DType {
    pub const fn bytes(self) -> usize {
        match self {
            Self::S8 | Self::U8 => 1,
            Self::S16 | Self::U16 | Self::F16 | Self::BF16 => 2,
            Self::S32 | Self::U32 | Self::F32 => 4,
            Self::S64 | Self::U64 | Self::F64 => 8,
        }
    }

    pub const fn bits(self) -> u32 {
        self.bytes() as u32 * 8
    }

    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// Whether this is a float that kernels store but never compute in.
    pub const fn is_narrow_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    pub const fn is_signed_int(self) -> bool {
        matches!(self, Self::S8 | Self::S16 | Self::S32 | Self::S64)
    }

    /// The type in which sums and products of this type accumulate.
    pub const fn accumulator(self) -> Self {
        match self {
            Self::F16 | Self::BF16 => Self::F32,
            Self::S8 | Self::S16 => Self::S32,
            Self::U8 | Self::U16 => Self::U32,
            wide => wide,
        }
    }

    /// The least and greatest value of an integer type.
    pub const fn int_range(self) -> (i128, i128) {
        let span = 1i128 << self.bits();
        if self.is_signed_int() { (-span / 2, span / 2 - 1) } else { (0, span - 1) }
    }
}

/// The extents of a tensor's axes, or any other list with one entry for each axis.
pub type Dims = SmallVec<[i64; 4]>;

/// A dense row-major tensor's element type and extents. Every extent is at least 1.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorType {
    pub dtype: DType,
    pub dims: Dims,
}

impl TensorType {
    pub fn new(dtype: DType, dims: &[i64]) -> Self {
        Self { dtype, dims: Dims::from_slice(dims) }
    }

    pub fn scalar(dtype: DType) -> Self {
        Self::new(dtype, &[])
    }

    /// The same extents with another element type.
    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self::new(dtype, &self.dims)
    }

    pub fn rank(&self) -> usize {
        self.dims.len()
    }

    pub fn elements(&self) -> i64 {
        self.dims.iter().product()
    }

    /// The number of elements that these axes span.
    pub fn elements_along(&self, axes: &[usize]) -> i64 {
        axes.iter().map(|&axis| self.dims[axis]).product()
    }

    pub fn bytes(&self) -> u64 {
        self.elements() as u64 * self.dtype.bytes() as u64
    }

    /// Refuses a type from outside whose size is not positive or is past the limits.
    pub fn verify(&self) -> Result<()> {
        ensure!(self.rank() <= MAX_RANK, "rank {} is past the limit of {MAX_RANK}", self.rank());
        ensure!(self.dims.iter().all(|&dim| dim > 0), "{self} has an axis with no elements");
        let elements = self.dims.iter().fold(1i64, |count, &dim| count.saturating_mul(dim));
        ensure!(elements <= MAX_ELEMENTS, "{self} is past the limit of {MAX_ELEMENTS} elements");
        Ok(())
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dims: Vec<String> = self.dims.iter().map(i64::to_string).collect();
        write!(f, "{}[{}]", self.dtype, dims.join(","))
    }
}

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

/// One element: its type and its stored bits, zero-extended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Literal {
    pub dtype: DType,
    pub bits: u64,
}

impl Literal {
    /// Converts a number as every device's `convert` does. To a float: one rounding, to nearest
    /// even. Float to integer: truncates and saturates, and NaN gives 0. Integer to integer: wraps.
    pub fn new(dtype: DType, number: Number) -> Self {
        let bits = match (dtype, number) {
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
        Self { dtype, bits: u64::from_le_bytes(word) }
    }

    pub fn to_bytes(self) -> SmallVec<[u8; 8]> {
        SmallVec::from_slice(&self.bits.to_le_bytes()[..self.dtype.bytes()])
    }

    /// The exact value.
    pub fn number(self) -> Number {
        match self.dtype {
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
