//! Converts a few bits of a word to `f32` in two instructions, as dequantisation does for every weight.
//!
//! The bits stay where they are, under the exponent for which their lowest one counts 1. Subtracting the
//! number that has only that exponent is then exact. A shift, a mask and `cvt` take four times as long.

use rexla_ir::kernel::{Scalar, ValueId};
use rexla_ir::{BinaryOp, DType, Index, Kernel};

use crate::builder::{Builder, Val, count};
use crate::gpu::Isa;

const MAX_BITS: u32 = 8;
const MAX_OFFSET: i64 = 1 << 16;
const FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;

/// The truth table of `a & b | c`, for `lop3`.
const MASK_AND_SET: u32 = 0xf0 & 0xcc | 0xaa;

/// The integer `((word >> shift) & (2^bits - 1)) + offset`.
pub struct BitField {
    pub word: ValueId,
    shift: Option<ValueId>,
    bits: u32,
    offset: i64,
}

impl BitField {
    pub fn of(kernel: &Kernel, id: ValueId) -> Option<Self> {
        let dtype = kernel.value(id).dtype;
        if !dtype.is_int() || dtype.bits() > 32 {
            return None;
        }
        let with_constant = |id: ValueId, wanted: BinaryOp| match kernel.value(id).scalar {
            Scalar::Binary(op, a, b) if op == wanted => {
                let in_order = integer(kernel, b).map(|constant| (a, constant));
                let commutes = op != BinaryOp::Subtract;
                in_order.or(integer(kernel, a).filter(|_| commutes).map(|constant| (b, constant)))
            }
            _ => None,
        };
        let lowered = with_constant(id, BinaryOp::Subtract).map(|(a, constant)| (a, -constant));
        let (field, offset) = lowered.or(with_constant(id, BinaryOp::Add)).unwrap_or((id, 0));
        let (shifted, mask) = with_constant(field, BinaryOp::And)?;
        let bits = (1..=MAX_BITS).find(|bits| mask == (1 << bits) - 1)?;
        let (word, shift) = match kernel.value(shifted).scalar {
            Scalar::Binary(BinaryOp::ShiftRight, word, shift) => (word, Some(shift)),
            _ => (shifted, None),
        };
        let (least, greatest) = dtype.int_range();
        let never_wraps = least <= offset.into() && i128::from(mask + offset) <= greatest;
        (never_wraps && offset.abs() <= MAX_OFFSET).then_some(Self { word, shift, bits, offset })
    }

    /// The field's lowest bit, if that is known at a point where `locate` evaluates indices, and the whole
    /// field is inside the word.
    pub fn position(&self, kernel: &Kernel, locate: &dyn Fn(&Index) -> Option<i64>) -> Option<u32> {
        let shift = self.shift.map_or(Some(0), |shift| small_constant(kernel, shift, locate, 4))?;
        (shift + self.bits <= kernel.value(self.word).dtype.bits()).then_some(shift)
    }

    pub fn to_f32(&self, b: &Builder, word: Val, position: u32) -> Val {
        let (word, position) = match position + self.bits > FRACTION_BITS {
            true => (b.shr(word.unsigned(), count(16)), position - 16),
            false => (word.unsigned(), position),
        };
        let base = f64::from(1 << (FRACTION_BITS - position));
        let exponent = b.materialize(Val::float(DType::F32, base)).unsigned();
        let mask = word.like(((1 << self.bits) - 1) << position);
        b.enable(Isa::LOOKUP_LOGIC);
        let biased = b.bitwise("lop3", &[word, mask, exponent, count(MASK_AND_SET)]);
        b.sub(biased.retyped(DType::F32), Val::float(DType::F32, base - self.offset as f64))
    }
}

fn integer(kernel: &Kernel, id: ValueId) -> Option<i64> {
    let Scalar::Const(literal) = kernel.value(id).scalar else { return None };
    literal.as_int()?.try_into().ok()
}

/// The value of up to `depth` levels of integer arithmetic, if no step leaves `0..128`, where every type
/// agrees.
fn small_constant(
    kernel: &Kernel,
    id: ValueId,
    locate: &dyn Fn(&Index) -> Option<i64>,
    depth: u32,
) -> Option<u32> {
    let of = |id| small_constant(kernel, id, locate, depth.checked_sub(1)?).map(i64::from);
    let value = match kernel.value(id).scalar {
        _ if !kernel.value(id).dtype.is_int() => return None,
        Scalar::Index(ref index) => locate(index)?,
        Scalar::Convert(a) => of(a)?,
        Scalar::Binary(BinaryOp::Add, a, b) => of(a)? + of(b)?,
        Scalar::Binary(BinaryOp::Subtract, a, b) => of(a)? - of(b)?,
        Scalar::Binary(BinaryOp::Multiply, a, b) => of(a)? * of(b)?,
        _ => integer(kernel, id)?,
    };
    (0..128).contains(&value).then_some(value as u32)
}
