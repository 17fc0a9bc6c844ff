//! Turns part of a kernel's body into a [`TileProgram`], in one pass over its values.

mod index;

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Scalar, Store, ValueId, values_in};
use rexla_ir::{BinaryOp, Bound, DType, Index, Kernel, Literal, Number};
use smallvec::SmallVec;

use super::{
    COLLIDING_BYTES, Instruction, Load, Request, Shape, Slot, SlotId, Span, Step, TileProgram,
};
use crate::simd::Operation;

pub(super) fn lower(kernel: &Kernel, shape: Shape, request: &Request) -> TileProgram {
    let (slots, instructions, results) = Default::default();
    let values = vec![None; kernel.values.len()];
    let lengths = kernel.buffers.iter().map(|buffer| buffer.elements).collect();
    let program = TileProgram { shape, lengths, slots, instructions, values, results, bytes: 0 };
    let mut lowering = Lowering { kernel, program, broadcasts: Vec::new() };
    for &(id, span, axes) in &request.given {
        let slot = lowering.slot(kernel.value(id).dtype.bytes(), span, axes);
        lowering.program.values[id.index()] = Some(slot);
    }
    request.prefetches.iter().for_each(|(buffer, index)| lowering.prefetch(*buffer, index));
    for id in request.needs(kernel, |id| lowering.program.values[id.index()].is_some()) {
        if lowering.program.values[id.index()].is_none() {
            lowering.program.values[id.index()] = Some(lowering.value(id));
        }
    }
    for &id in &request.results {
        let slot = lowering.fit(lowering.of(id), Span::Full);
        lowering.program.results.push(slot);
    }
    request.stores.iter().for_each(|store| lowering.store(store));
    // No value needs one of a wider span.
    let mut program = lowering.program;
    program
        .instructions
        .sort_by_key(|it| (!it.hoisted, it.hoisted && program.slots[it.slot].span != Span::Scalar));
    program
}

/// The reciprocal of a constant power of two, multiplying by which gives the bits of a division.
fn exact_reciprocal(divisor: &Scalar) -> Option<Literal> {
    let Scalar::Const(literal) = divisor else { return None };
    let Number::Float(value) = literal.number() else { return None };
    let is_power_of_two = value.is_normal() && value.to_bits().trailing_zeros() >= 52;
    let exact = Number::Float(value.recip());
    let reciprocal = Literal::new(literal.dtype, exact);
    (is_power_of_two && reciprocal.number() == exact).then_some(reciprocal)
}

struct Lowering<'a> {
    kernel: &'a Kernel,
    program: TileProgram,
    /// Slots that have been broadcast, each with the result.
    broadcasts: Vec<(SlotId, SlotId)>,
}

impl Lowering<'_> {
    fn of(&self, id: ValueId) -> SlotId {
        self.program.values[id.index()].expect("operands are lowered first")
    }

    fn slot(&mut self, bytes: usize, span: Span, axes: AxisSet) -> SlotId {
        self.program.slots.push(Slot { bytes, span, axes, offset: 0 });
        self.program.slots.len() - 1
    }

    fn emit(&mut self, bytes: usize, (span, axes): (Span, AxisSet), step: Step) -> SlotId {
        let slot = self.slot(bytes, span, axes);
        let hoisted = span != Span::Full || matches!(step, Step::Broadcast(_));
        self.program.instructions.push(Instruction { step, slot, hoisted });
        slot
    }

    /// The span and the axes of something that depends on `axes` and on `slots`.
    fn variation(&self, axes: AxisSet, slots: impl IntoIterator<Item = SlotId>) -> (Span, AxisSet) {
        slots.into_iter().fold((self.program.shape.span(axes), axes), |(span, axes), slot| {
            let slot = self.program.slots[slot];
            (span.join(slot.span), axes | slot.axes)
        })
    }

    fn index_variation(&self, index: &Index) -> (Span, AxisSet) {
        self.variation(index.axes(), values_in(index).into_iter().map(|id| self.of(id)))
    }

    fn value(&mut self, id: ValueId) -> SlotId {
        let kernel = self.kernel;
        let dtype = kernel.value(id).dtype;
        let (operation, operands) = match kernel.value(id).scalar {
            Scalar::Const(literal) => return self.constant(dtype, literal.bits),
            Scalar::Index(ref index) => {
                let wide = self.index(index);
                // A plain ramp can be written in the type that is wanted.
                if let Some(Instruction { step: Step::Ramp(_), .. }) =
                    self.program.instructions.last()
                {
                    self.program.slots[wide].bytes = dtype.bytes();
                    return wide;
                }
                let narrow = Operation::Convert { from: DType::S64, to: dtype };
                return if dtype == DType::S64 { wide } else { self.apply(narrow, dtype, [wide]) };
            }
            Scalar::Within(ref bounds) => return self.load(id, None, &Index::default(), bounds),
            Scalar::Load { buffer, ref index, ref bounds } => {
                return self.load(id, Some(buffer), index, bounds);
            }
            Scalar::Bitcast(a) => return self.of(a),
            Scalar::Binary(BinaryOp::Divide, a, b)
                if let Some(reciprocal) = exact_reciprocal(&kernel.value(b).scalar) =>
            {
                let operands = [self.of(a), self.constant(dtype, reciprocal.bits)];
                return self.apply(Operation::Binary(BinaryOp::Multiply, dtype), dtype, operands);
            }
            _ => Operation::of(kernel, id).expect("a reduction is given"),
        };
        let operands: SmallVec<[SlotId; 3]> = operands.iter().map(|&id| self.of(id)).collect();
        self.apply(operation, dtype, operands)
    }

    fn constant(&mut self, dtype: DType, bits: u64) -> SlotId {
        self.emit(dtype.bytes(), (Span::Scalar, AxisSet::EMPTY), Step::Const(bits))
    }

    fn apply(
        &mut self,
        operation: Operation,
        dtype: DType,
        operands: impl IntoIterator<Item = SlotId> + Clone,
    ) -> SlotId {
        let (span, axes) = self.variation(AxisSet::EMPTY, operands.clone());
        let operands = operands.into_iter().map(|operand| self.fit(operand, span)).collect();
        self.emit(dtype.bytes(), (span, axes), Step::Apply(operation, operands))
    }

    /// The slot in a form that an instruction of the given span can read.
    fn fit(&mut self, slot: SlotId, reader: Span) -> SlotId {
        let Slot { bytes, span, axes, .. } = self.program.slots[slot];
        let broadcast = match (reader, span, self.program.shape.dense) {
            (Span::Full, Span::Rows, false) => Span::RowChunks,
            (Span::Full, Span::Rows | Span::Columns, true) => Span::Full,
            _ => return slot,
        };
        if let Some(&(_, done)) = self.broadcasts.iter().find(|(source, _)| *source == slot) {
            return done;
        }
        let done = self.emit(bytes, (broadcast, axes), Step::Broadcast(slot));
        self.broadcasts.push((slot, done));
        done
    }

    fn load(&mut self, id: ValueId, buffer: Option<usize>, at: &Index, bounds: &[Bound]) -> SlotId {
        let value = self.kernel.value(id);
        let axes = value.scalar.indices().fold(AxisSet::EMPTY, |axes, index| axes | index.axes());
        let (span, axes) =
            self.variation(axes, value.scalar.operands().iter().map(|&a| self.of(a)));
        let load = Load {
            buffer,
            at: self.access(at, span),
            bounds: bounds.iter().map(|it| (self.access(&it.index, span), it.limit)).collect(),
        };
        self.emit(value.dtype.bytes(), (span, axes), Step::Load(load))
    }

    fn prefetch(&mut self, buffer: usize, index: &Index) {
        let (at, bytes) =
            (self.access(index, Span::Full), self.kernel.buffers[buffer].dtype.bytes());
        self.emit(bytes, (Span::Full, index.axes()), Step::Prefetch { buffer, at });
    }

    fn store(&mut self, store: &Store) {
        let (buffer, slot) = (store.buffer, self.fit(self.of(store.value), Span::Full));
        let at = self.access(&store.index, Span::Full);
        let rows_collide =
            at.row_stride * self.program.slots[slot].bytes as i64 % COLLIDING_BYTES == 0;
        let instructions = &mut self.program.instructions;
        // The first instruction to name a slot computes it, unless it has a destination or is given.
        let can_write_in_place =
            instructions.iter().find(|it| it.slot == slot).is_some_and(|first| {
                match &first.step {
                    Step::Destination { .. } | Step::Store { .. } => false,
                    // A transpose fills many rows bit by bit, and these would evict each other.
                    Step::Load(load) if load.at.row_stride == 1 && rows_collide => false,
                    _ => !first.hoisted,
                }
            });
        if can_write_in_place
            && at.is_strided()
            && at.lane_stride == 1
            && values_in(&at.fixed).is_empty()
        {
            let step = Step::Destination { buffer, at: at.clone(), is_exact: false };
            instructions.insert(0, Instruction { step, slot, hoisted: false });
        }
        instructions.push(Instruction { step: Step::Store { buffer, at }, slot, hoisted: false });
    }
}
