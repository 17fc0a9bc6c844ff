//! An inlined kernel's loads and stores: whole vectors where the lanes are neighbours in memory, and
//! else one element at a time.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{I8X16, I32, I32X4, I64X2};
use cranelift_codegen::ir::{InstBuilder, MemFlagsData, Value};
use cranelift_frontend::Variable;
use rexla_ir::kernel::{Store, ValueId};
use rexla_ir::{Bound, DType, Index, Literal};
use smallvec::smallvec;

use super::evaluate::{Body, Point, Sum};
use super::jit::Assembler;
use super::lanes::{LANES, Lanes, Parts, is_packable, vector_type};
use super::ops::scalar_type;

const VECTOR_BYTES: i32 = 16;

const ANY: MemFlagsData = MemFlagsData::new().with_notrap();

#[derive(Clone, Copy)]
pub(super) enum Storage<'a> {
    Registers(DType, &'a [Variable]),
    Memory {
        start: Value,
        offset: i64,
        /// Whether nothing writes it during the launch.
        is_constant: bool,
    },
}

/// A word and a displacement.
type Address = (Value, i32);

impl Body<'_, '_> {
    fn start(&self, buffer: usize) -> Sum {
        let Storage::Memory { start, offset, .. } = self.buffers[buffer] else {
            unreachable!("registers have no address")
        };
        Sum { varying: Some(start), constant: offset }
    }

    fn address(&self, point: &Point, buffer: usize, index: &Index, lane: usize) -> Address {
        let bytes = self.kernel.buffers[buffer].dtype.bytes() as i64;
        self.asm.address(self.sum(point, index, lane, bytes, self.start(buffer)))
    }

    pub fn load(
        &self,
        point: &Point,
        id: ValueId,
        buffer: usize,
        index: &Index,
        bounds: &[Bound],
    ) -> Lanes {
        let (asm, declared) = (self.asm, self.kernel.buffers[buffer]);
        let (dtype, last) = (declared.dtype, declared.elements - 1);
        let flags = match self.buffers[buffer] {
            Storage::Registers(held, variables) => {
                let value = asm.get(variables[index.offset() as usize]);
                return Lanes::Uniform(asm.bitcast(value, held, dtype));
            }
            // Such a load can leave every loop.
            Storage::Memory { is_constant: true, .. } if index.as_constant().is_some() => {
                ANY.with_readonly().with_can_move()
            }
            Storage::Memory { .. } => ANY,
        };
        let is_inside = index.range().0 >= 0 && index.range().1 <= last;
        let element = |lane| {
            let address = if is_inside {
                self.address(point, buffer, index, lane)
            } else {
                let clamped = ins!(asm, umin(self.index(point, index, lane), asm.word(last)));
                let (start, offset) = asm.address(self.start(buffer));
                let bytes = ins!(asm, imul(clamped, asm.word(dtype.bytes() as i64)));
                (ins!(asm, iadd(start, bytes)), offset)
            };
            let value = asm.load(dtype, flags, address);
            let zero = || asm.constant(Literal { dtype, bits: 0 });
            if bounds.is_empty() {
                value
            } else {
                asm.select(self.within(point, bounds, lane), value, zero())
            }
        };
        let is_contiguous = self.stride(index) == Some(1)
            && bounds.iter().all(|bound| self.stride(&bound.index).is_some())
            && is_packable(dtype)
            && declared.elements >= LANES as i64;
        if !is_contiguous {
            return self.each(id, element);
        }
        let whole = || asm.load_vectors(dtype, self.address(point, buffer, index, 0));
        if is_inside && bounds.is_empty() {
            return Lanes::Packed(whole());
        }

        // A bound with a stride holds between two lanes at which it holds.
        let room = asm.word(declared.elements - LANES as i64);
        let fits =
            ins!(asm, icmp(IntCC::UnsignedLessThanOrEqual, self.index(point, index, 0), room));
        let ends = [0, LANES - 1].map(|lane| self.within(point, bounds, lane));
        let is_whole = ins!(asm, band(fits, ins!(asm, band(ends[0], ends[1]))));
        let ty = vector_type(dtype);
        let count = LANES / ty.lane_count() as usize;
        let results: Vec<Variable> = (0..count).map(|_| asm.builder().declare_var(ty)).collect();
        let give = |parts: Parts| results.iter().zip(parts).for_each(|(&to, it)| asm.set(to, it));
        asm.either(is_whole, || give(whole()), || give(asm.packed(&self.each(id, element), dtype)));
        Lanes::Packed(results.iter().map(|&result| asm.get(result)).collect())
    }

    pub fn store(&self, point: &Point, Store { buffer, index, value }: &Store) {
        let (asm, dtype, lanes) =
            (self.asm, self.kernel.buffers[*buffer].dtype, point.value(*value));
        if let Storage::Registers(held, variables) = self.buffers[*buffer] {
            return asm.set(
                variables[index.offset() as usize],
                asm.bitcast(asm.lane(lanes, 0), dtype, held),
            );
        }
        let address = |lane| self.address(point, *buffer, index, lane);
        let count = match self.stride(index) {
            Some(1) if is_packable(dtype) && !matches!(lanes, Lanes::Each(_)) => {
                return asm.store_vectors(dtype, &asm.packed(lanes, dtype), address(0));
            }
            Some(0) => 1,
            _ => LANES,
        };
        (0..count).for_each(|lane| asm.store(dtype, asm.lane(lanes, lane), address(lane)));
    }
}

impl Assembler<'_> {
    fn address(&self, sum: Sum) -> Address {
        match (sum.varying, i32::try_from(sum.constant)) {
            (Some(word), Ok(offset)) if offset < i32::MAX - VECTOR_BYTES => (word, offset),
            _ => (self.total(sum), 0),
        }
    }

    fn load(&self, dtype: DType, flags: MemFlagsData, (word, offset): Address) -> Value {
        match (dtype.bytes(), dtype.is_signed_int()) {
            (1, true) => ins!(self, sload8(I32, flags, word, offset)),
            (1, false) => ins!(self, uload8(I32, flags, word, offset)),
            (2, true) => ins!(self, sload16(I32, flags, word, offset)),
            (2, false) => ins!(self, uload16(I32, flags, word, offset)),
            _ => ins!(self, load(scalar_type(dtype), flags, word, offset)),
        }
    }

    fn store(&self, dtype: DType, value: Value, (word, offset): Address) {
        match dtype.bytes() {
            1 => ins!(self, istore8(ANY, value, word, offset)),
            2 => ins!(self, istore16(ANY, value, word, offset)),
            _ => ins!(self, store(ANY, value, word, offset)),
        };
    }

    fn load_vectors(&self, dtype: DType, (word, offset): Address) -> Parts {
        let vector =
            |at| ins!(self, load(vector_type(dtype), ANY, word, offset + at * VECTOR_BYTES));
        let bytes = || {
            let all = ins!(self, scalar_to_vector(I32X4, ins!(self, load(I32, ANY, word, offset))));
            self.reinterpret(all, I8X16)
        };
        smallvec![match (dtype.bytes(), dtype.is_signed_int()) {
            (1, true) => ins!(self, swiden_low(ins!(self, swiden_low(bytes())))),
            (1, false) => ins!(self, uwiden_low(ins!(self, uwiden_low(bytes())))),
            (2, true) => ins!(self, sload16x4(ANY, word, offset)),
            (2, false) => ins!(self, uload16x4(ANY, word, offset)),
            (4, _) => vector(0),
            _ => return smallvec![vector(0), vector(1)],
        }]
    }

    fn store_vectors(&self, dtype: DType, parts: &[Value], (word, offset): Address) {
        let width = dtype.bytes() as u8;
        for (&part, offset) in parts.iter().zip((offset..).step_by(VECTOR_BYTES as usize)) {
            let low_bytes = |byte: u8| (byte / width * 4 + byte % width) % 16;
            let value = match width {
                1 => ins!(self, extractlane(self.shuffle([part; 2], I32X4, low_bytes), 0)),
                2 => ins!(self, extractlane(self.shuffle([part; 2], I64X2, low_bytes), 0)),
                _ => part,
            };
            ins!(self, store(ANY, value, word, offset));
        }
    }
}
