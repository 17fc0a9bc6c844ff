//! Turns part of a kernel's body into a [`Program`], in one pass over its values.
//!
//! Indices are split here. What is linear in the tile's axes becomes strides. Quotients,
//! remainders and values that vary inside a tile become ordinary `s64` instructions, so they are
//! hoisted like any other and reach a load as a table.

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Scalar, Store, ValueId, values_in};
use rexla_ir::{Atom, BinaryOp, Bound, CompareOp, DType, Index, Kernel, Literal, Number};
use smallvec::SmallVec;

use super::{Access, COLLIDING_BYTES, Instruction, Load, Program, Shape, Slot, SlotId, Span, Step};
use crate::simd::Operation;

/// What a program is to do for each tile.
#[derive(Default)]
pub(crate) struct Request<'a> {
    /// Values that the caller supplies, which may depend on any of the given axes. Every reduction
    /// that is needed is among them.
    pub given: Vec<(ValueId, Span, AxisSet)>,
    /// Values that the caller reads afterwards, over the whole tile.
    pub results: Vec<ValueId>,
    pub stores: Vec<&'a Store>,
    /// Buffers, each with an index of no values, that are worth prefetching during the arithmetic.
    pub hints: Vec<(usize, Index)>,
}

impl Request<'_> {
    /// The values that the results and stores need, in body order. The operands of reductions and
    /// of values that are `known` are not followed.
    pub fn needs(&self, kernel: &Kernel, known: impl Fn(ValueId) -> bool) -> Vec<ValueId> {
        let mut needed = vec![false; kernel.values.len()];
        let stored = self.stores.iter().flat_map(|store| store.operands());
        for root in self.results.iter().copied().chain(stored) {
            needed[root.index()] = true;
        }
        for id in kernel.value_ids().rev() {
            let scalar = &kernel.value(id).scalar;
            if needed[id.index()] && !scalar.is_reduction() && !known(id) {
                scalar.operands().iter().for_each(|operand| needed[operand.index()] = true);
            }
        }
        kernel.value_ids().filter(|id| needed[id.index()]).collect()
    }
}

pub(super) fn lower(kernel: &Kernel, shape: Shape, request: &Request) -> Program {
    let (slots, instructions, results) = Default::default();
    let values = vec![None; kernel.values.len()];
    let program = Program { shape, slots, instructions, values, results, bytes: 0 };
    let mut lowering = Lowering { kernel, program, spreads: Vec::new() };
    for &(id, span, axes) in &request.given {
        let slot = lowering.slot(kernel.value(id).dtype.bytes(), span, axes);
        lowering.program.values[id.index()] = Some(slot);
    }
    request.hints.iter().for_each(|(buffer, index)| lowering.hint(*buffer, index));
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
        .sort_by_key(|it| (!it.hoisted, it.hoisted && program.slots[it.slot].span != Span::One));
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

/// A factor and a shift with `n * factor >> shift == n / divisor` for every `n` below 2^31. The factor
/// is too large by less than 1, which moves the quotient by less than `1 / divisor`.
fn reciprocal(divisor: i64) -> Option<(i64, i64)> {
    let divisor = u64::from(u32::try_from(divisor).ok()?);
    let shift = 31 + divisor.next_power_of_two().ilog2();
    Some(((1u64 << shift).div_ceil(divisor) as i64, shift.into()))
}

struct Lowering<'a> {
    kernel: &'a Kernel,
    program: Program,
    /// Slots that have been spread, each with the result.
    spreads: Vec<(SlotId, SlotId)>,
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
        let hoisted = span != Span::Full || matches!(step, Step::Spread(_));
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
        let type_of = |id: ValueId| kernel.value(id).dtype;
        let (operation, operands): (_, &[ValueId]) = match kernel.value(id).scalar {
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
            Scalar::Unary(op, a) => (Operation::Unary(op, dtype), &[a]),
            Scalar::Binary(BinaryOp::Divide, a, b) => {
                match exact_reciprocal(&kernel.value(b).scalar) {
                    Some(reciprocal) => {
                        let operands = [self.of(a), self.constant(dtype, reciprocal.bits)];
                        return self.apply(
                            Operation::Binary(BinaryOp::Multiply, dtype),
                            dtype,
                            operands,
                        );
                    }
                    None => (Operation::Binary(BinaryOp::Divide, dtype), &[a, b]),
                }
            }
            Scalar::Binary(op, a, b) => (Operation::Binary(op, dtype), &[a, b]),
            Scalar::Compare(CompareOp::Greater, a, b) => {
                (Operation::Compare(CompareOp::Less, type_of(a)), &[b, a])
            }
            Scalar::Compare(CompareOp::GreaterEqual, a, b) => {
                (Operation::Compare(CompareOp::LessEqual, type_of(a)), &[b, a])
            }
            Scalar::Compare(op, a, b) => (Operation::Compare(op, type_of(a)), &[a, b]),
            Scalar::Select(a, b, c) => (Operation::Select(dtype), &[a, b, c]),
            Scalar::Convert(a) => (Operation::Convert { from: type_of(a), to: dtype }, &[a]),
            Scalar::Reduce(..)
            | Scalar::Dot { .. }
            | Scalar::Score { .. }
            | Scalar::Attend { .. } => unreachable!("{id} was not given"),
        };
        let operands: SmallVec<[SlotId; 3]> = operands.iter().map(|&id| self.of(id)).collect();
        self.apply(operation, dtype, operands)
    }

    fn constant(&mut self, dtype: DType, bits: u64) -> SlotId {
        self.emit(dtype.bytes(), (Span::One, AxisSet::EMPTY), Step::Const(bits))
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
        let spread = match (reader, span, self.program.shape.dense) {
            (Span::Full, Span::Rows, false) => Span::RowChunks,
            (Span::Full, Span::Rows | Span::Columns, true) => Span::Full,
            _ => return slot,
        };
        if let Some(&(_, done)) = self.spreads.iter().find(|(source, _)| *source == slot) {
            return done;
        }
        let done = self.emit(bytes, (spread, axes), Step::Spread(slot));
        self.spreads.push((slot, done));
        done
    }

    fn load(&mut self, id: ValueId, buffer: Option<usize>, at: &Index, bounds: &[Bound]) -> SlotId {
        let value = self.kernel.value(id);
        let axes = value.scalar.indices().fold(AxisSet::EMPTY, |axes, index| axes | index.axes());
        let (span, axes) =
            self.variation(axes, value.scalar.operands().iter().map(|&a| self.of(a)));
        let load = Load {
            buffer: buffer.map(|buffer| (buffer, self.kernel.buffers[buffer].elements)),
            at: self.access(at, span),
            bounds: bounds.iter().map(|it| (self.access(&it.index, span), it.limit)).collect(),
        };
        self.emit(value.dtype.bytes(), (span, axes), Step::Load(load))
    }

    fn hint(&mut self, buffer: usize, index: &Index) {
        let (at, bytes) =
            (self.access(index, Span::Full), self.kernel.buffers[buffer].dtype.bytes());
        self.emit(bytes, (Span::Full, index.axes()), Step::Hint { buffer, at });
    }

    fn store(&mut self, store: &Store) {
        let (buffer, slot) = (store.buffer, self.fit(self.of(store.value), Span::Full));
        let at = self.access(&store.index, Span::Full);
        let rows_collide =
            at.row_stride * self.program.slots[slot].bytes as i64 % COLLIDING_BYTES == 0;
        let instructions = &mut self.program.instructions;
        // The first instruction to name a slot computes it, unless it has been aimed or is given.
        let can_aim = instructions.iter().find(|it| it.slot == slot).is_some_and(|first| {
            match &first.step {
                Step::Aim { .. } | Step::Store { .. } => false,
                // A transpose fills many rows bit by bit, and these would evict each other.
                Step::Load(load) if load.at.row_stride == 1 && rows_collide => false,
                _ => !first.hoisted,
            }
        });
        if can_aim && at.is_strided() && at.lane_stride == 1 && values_in(&at.fixed).is_empty() {
            let step = Step::Aim { buffer, at: at.clone(), is_exact: false };
            instructions.insert(0, Instruction { step, slot, hoisted: false });
        }
        instructions.push(Instruction { step: Step::Store { buffer, at }, slot, hoisted: false });
    }

    /// Splits an index for an instruction of the given span.
    fn access(&mut self, index: &Index, span: Span) -> Access {
        let Shape { rows, columns, .. } = self.program.shape;
        let mut access = Access { fixed: index.offset().into(), ..Access::default() };
        for (atom, scale) in index.terms() {
            let term = Index::from(atom.clone());
            let varies = self.index_variation(&term).0;
            if let Atom::Axis { axis, .. } = *atom {
                if Some(axis) == if span == Span::Rows { rows.axis } else { columns.axis } {
                    access.lane_stride = *scale;
                } else if Some(axis) == rows.axis {
                    access.row_stride = *scale;
                }
                access.strides.push((axis, *scale));
            } else if varies == Span::One {
                access.fixed = access.fixed + term * *scale;
            } else {
                let by_row = varies == Span::Rows && span != Span::Rows;
                let table = if by_row { &mut access.by_row } else { &mut access.by_lane };
                let mut sum = self.atom(atom);
                if *scale != 1 {
                    sum = self.with_constant(BinaryOp::Multiply, sum, *scale);
                }
                *table = Some(table.map_or(sum, |before| self.add(before, sum)));
            }
        }
        access
    }

    fn atom(&mut self, atom: &Atom) -> SlotId {
        let (op, dividend, divisor) = match atom {
            Atom::Axis { .. } => return self.index(&atom.clone().into()),
            Atom::Value { value, .. } => return self.of(*value),
            Atom::Div(dividend, divisor) => (BinaryOp::Divide, dividend, *divisor),
            Atom::Mod(dividend, divisor) => (BinaryOp::Remainder, dividend, *divisor),
        };
        let (is_narrow, dividend) = (dividend.fits_i32(), self.index(dividend));
        // A dividend is never negative, so a power of two needs no division.
        match (op, (divisor as u64).is_power_of_two()) {
            (BinaryOp::Divide, true) => {
                self.with_constant(BinaryOp::ShiftRight, dividend, divisor.ilog2().into())
            }
            (_, true) => self.with_constant(BinaryOp::And, dividend, divisor - 1),
            _ if is_narrow && let Some((factor, shift)) = reciprocal(divisor) => {
                let product = self.with_constant(BinaryOp::Multiply, dividend, factor);
                let quotient = self.with_constant(BinaryOp::ShiftRight, product, shift);
                if op == BinaryOp::Divide {
                    return quotient;
                }
                let taken = self.with_constant(BinaryOp::Multiply, quotient, -divisor);
                self.add(dividend, taken)
            }
            _ => self.with_constant(op, dividend, divisor),
        }
    }

    /// The index as an `s64` slot.
    fn index(&mut self, index: &Index) -> SlotId {
        let split = self.access(index, Span::Full);
        let linear = split.strides.iter().fold(split.fixed.clone(), |sum, &(axis, stride)| {
            sum + Index::axis(axis, self.kernel.axes[axis].extent) * stride
        });
        let (span, axes) = self.index_variation(&linear);
        let strided = self.access(&linear, span);
        let ramp = self.emit(DType::S64.bytes(), (span, axes), Step::Ramp(strided));
        split.tables().fold(ramp, |sum, table| self.add(sum, table))
    }

    fn add(&mut self, a: SlotId, b: SlotId) -> SlotId {
        self.apply(Operation::Binary(BinaryOp::Add, DType::S64), DType::S64, [a, b])
    }

    /// Unsigned arithmetic serves, and is the faster: only a multiplier can be negative.
    fn with_constant(&mut self, op: BinaryOp, a: SlotId, constant: i64) -> SlotId {
        let b = self.constant(DType::U64, constant as u64);
        self.apply(Operation::Binary(op, DType::U64), DType::U64, [a, b])
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_reciprocal_divides_exactly_on_both_sides_of_the_last_multiples() {
        let (mut rng, top) = (fastrand::Rng::with_seed(1), i64::from(i32::MAX));
        for divisor in (3..2000).chain([top, top + 2]).chain((0..2000).map(|_| rng.i64(3..top))) {
            let (factor, shift) = super::reciprocal(divisor).unwrap();
            let last = top - top % divisor;
            for n in [0, divisor - 1, divisor, last - 1, last, top].map(|n| n.clamp(0, top)) {
                assert_eq!((n * factor) >> shift, n / divisor, "{n} / {divisor}");
            }
        }
    }
}
