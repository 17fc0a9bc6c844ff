//! Conversions between element types, as `rexla_ir::Literal::new` defines them.

use rexla_ir::DType;

use crate::builder::{Builder, Val, count, suffix};
use crate::gpu::Isa;

impl Builder {
    /// A 16-bit float converts only from and to `f32`.
    pub fn convert(&self, x: Val, to: DType) -> Val {
        match (x.dtype, to) {
            (from, _) if from == to => x,
            (DType::F16, _) => self.widen_f16(x),
            (DType::BF16, _) => self.widen_bf16(x),
            (_, DType::BF16) if !self.enable(Isa::AMPERE) => self.round_to_bf16(x),
            (_, DType::F16 | DType::BF16) => self.narrow_float(x, to),
            (DType::F32, DType::F64) => self.op("cvt.f64.f32", to, &[&x]),
            (from, DType::F32) if from.bytes() < 4 => self.widen_small_int(x),
            (DType::U32 | DType::U64, DType::F32 | DType::F64) => self.unsigned_to_float(x, to),
            (from, DType::F32 | DType::F64) => {
                self.op(&format!("cvt.rn.{to}.{}", suffix(from)), to, &[&x])
            }
            (DType::F32 | DType::F64, _) => self.truncate(x, to),
            _ => self.wrap(self.resize(x, to)),
        }
    }

    /// The same bits as another type of the same width.
    pub fn bitcast(&self, x: Val, to: DType) -> Val {
        let same_extension = x.dtype.is_signed_int() == to.is_signed_int();
        if same_extension { x.retyped(to) } else { self.wrap(x.retyped(to)) }
    }

    /// Added to the bits of 1.5 * 2^23, a small integer lands in the last digits. The instruction
    /// that converts has an eighth of the rate of these two.
    pub fn widen_small_int(&self, x: Val) -> Val {
        let bias = Val::float(DType::F32, 12_582_912.0);
        let biased = self.add(x.retyped(DType::S32), bias.retyped(DType::S32));
        self.sub(biased.retyped(DType::F32), bias)
    }

    fn truncate(&self, x: Val, to: DType) -> Val {
        let mut whole = self.op(&format!("cvt.rzi.{}.{}", suffix(to), x.dtype), to, &[&x]);
        if to.bytes() < 4 {
            let (least, greatest) = to.int_range();
            whole = self.extreme("max", whole, whole.like(least as i64));
            whole = self.extreme("min", whole, whole.like(greatest as i64));
        }
        // The instruction saturates, but makes NaN the sign bit if either type has 64 bits.
        self.select(self.either_is_nan(x, x), whole.like(0), whole)
    }

    /// To nearest even: adds just under half a unit, and one more if the kept part is odd.
    fn round_to_bf16(&self, x: Val) -> Val {
        let bits = x.unsigned();
        let odd = self.bitwise("and", &[self.shr(bits, count(16)), bits.like(1)]);
        let rounded = self.shr(self.add(self.add(bits, bits.like(0x7fff)), odd), count(16));
        self.select(self.either_is_nan(x, x), bits.like(0x7fff), rounded).retyped(DType::BF16)
    }
}
