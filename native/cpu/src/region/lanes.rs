//! A value at one point of a kernel, or at four neighbouring ones.
//!
//! Any operation can fall back on one scalar for each lane. So vectors never limit what a kernel may
//! hold, and only the operations that have no vector instruction are slow.

use cranelift_codegen::ir::types::{I8X16, I32X4, I64X2};
use cranelift_codegen::ir::{ConstantData, Endianness, InstBuilder, MemFlagsData, Type, Value};
use rexla_ir::DType;
use smallvec::{SmallVec, smallvec};

use super::jit::Assembler;
use super::ops::scalar_type;

/// Derived: Cranelift's vectors have 128 bits.
pub(super) const LANES: usize = 4;

pub(super) type Parts = SmallVec<[Value; LANES]>;

#[derive(Clone)]
pub(super) enum Lanes {
    /// One scalar for all lanes.
    Uniform(Value),
    /// A scalar for each.
    Each(Parts),
    /// One vector, or two of `f64`.
    Packed(Parts),
    /// A packed `u8` of 0 or 1, as lanes of all zeros or all ones: one vector of 32-bit lanes, or two of
    /// 64-bit ones.
    Mask(Parts),
}

/// Integers of 64 bits are mostly indices, which are used one by one.
pub(super) fn is_packable(dtype: DType) -> bool {
    !matches!(dtype, DType::S64 | DType::U64)
}

pub(super) fn vector_type(dtype: DType) -> Type {
    let lane = scalar_type(dtype);
    lane.by(16 / lane.bytes()).expect("a vector has whole lanes")
}

impl Assembler<'_> {
    pub fn reinterpret(&self, value: Value, ty: Type) -> Value {
        let flags = MemFlagsData::new().with_endianness(Endianness::Little);
        if self.type_of(value) == ty { value } else { ins!(self, bitcast(ty, flags, value)) }
    }

    pub fn integers(&self, lanes: [i32; LANES]) -> Value {
        let bytes: Vec<u8> = lanes.iter().flat_map(|lane| lane.to_le_bytes()).collect();
        let constant = self.builder().func.dfg.constants.insert(bytes.into());
        ins!(self, vconst(I32X4, constant))
    }

    /// The bytes of two vectors that `source` picks for each position.
    pub fn shuffle(&self, parts: [Value; 2], ty: Type, source: impl Fn(u8) -> u8) -> Value {
        let [a, b] = parts.map(|part| self.reinterpret(part, I8X16));
        let order = ConstantData::from((0..16).map(source).collect::<Vec<u8>>());
        let order = self.builder().func.dfg.immediates.push(order);
        self.reinterpret(ins!(self, shuffle(a, b, order)), ty)
    }

    /// The vectors of a mask, with lanes as wide as those of `dtype`.
    pub fn mask_for(&self, mask: &[Value], dtype: DType) -> Parts {
        match (mask, dtype.bytes() == 8) {
            (&[narrow], true) => {
                let doubled = |first: u8| move |byte: u8| first + byte / 8 * 4 + byte % 4;
                [0, 8].map(|first| self.shuffle([narrow; 2], I64X2, doubled(first)))[..].into()
            }
            (&[low, high], false) => {
                smallvec![self.shuffle([low, high], I32X4, |byte| byte / 4 * 8 + byte % 4)]
            }
            _ => mask.into(),
        }
    }

    pub fn packed(&self, lanes: &Lanes, dtype: DType) -> Parts {
        let ty = vector_type(dtype);
        let per_vector = ty.lane_count() as usize;
        match lanes {
            Lanes::Uniform(value) => smallvec![ins!(self, splat(ty, *value)); LANES / per_vector],
            Lanes::Each(values) => {
                let insert =
                    |vector, (&value, at): (&Value, u8)| ins!(self, insertlane(vector, value, at));
                let vector = |own: &[Value]| {
                    own[1..].iter().zip(1..).fold(ins!(self, splat(ty, own[0])), insert)
                };
                values.chunks(per_vector).map(vector).collect()
            }
            Lanes::Packed(parts) => parts.clone(),
            Lanes::Mask(mask) => smallvec![ins!(self, ineg(self.mask_for(mask, DType::U8)[0]))],
        }
    }

    pub fn lane(&self, lanes: &Lanes, at: usize) -> Value {
        match lanes {
            Lanes::Uniform(value) => *value,
            Lanes::Each(values) => values[at],
            Lanes::Packed(parts) => {
                let per_vector = LANES / parts.len();
                ins!(self, extractlane(parts[at / per_vector], (at % per_vector) as u8))
            }
            Lanes::Mask(_) => ins!(self, extractlane(self.packed(lanes, DType::U8)[0], at as u8)),
        }
    }

    /// Applies `function` to operands of the type `dtype`: to their vectors if it `has_vectors`, and
    /// else to each lane.
    pub fn zip(
        &self,
        operands: &[&Lanes],
        dtype: DType,
        has_vectors: bool,
        function: impl Fn(&[Value]) -> Value,
    ) -> Lanes {
        let at_lane =
            |at| function(&operands.iter().map(|it| self.lane(it, at)).collect::<Parts>());
        if operands.iter().all(|lanes| matches!(lanes, Lanes::Uniform(_))) {
            return Lanes::Uniform(at_lane(0));
        }
        if !(has_vectors && is_packable(dtype)) {
            return Lanes::Each((0..LANES).map(at_lane).collect());
        }
        let all: Vec<Parts> = operands.iter().map(|lanes| self.packed(lanes, dtype)).collect();
        let part = |at: usize| function(&all.iter().map(|parts| parts[at]).collect::<Parts>());
        Lanes::Packed((0..all[0].len()).map(part).collect())
    }
}
