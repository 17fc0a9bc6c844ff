//! Register allocation for tile programs, by linear scan. A register is a place in the frame's
//! scratch memory.
//!
//! A hoisted slot owns its register, since it outlives the tile. The others share registers by
//! liveness, most recently freed first, so that few cache lines are in use.

use rexla_ir::kernel::values_in;
use smallvec::SmallVec;

use super::{Instruction, Shape, Slot, SlotId, Span, Step, TileProgram};
use crate::simd::{CACHE_LINE, CHUNK, View};

impl Slot {
    fn elements(self, shape: Shape) -> usize {
        match self.span {
            Span::Scalar => CHUNK,
            Span::Rows => shape.rows.length.next_multiple_of(CHUNK),
            Span::Columns => shape.columns.length.next_multiple_of(CHUNK),
            Span::RowChunks | Span::PartialSums => shape.rows.length * CHUNK,
            Span::Full => shape.elements(),
        }
    }

    /// Whether each row is a chunk of equal lanes.
    pub(super) fn repeats(self) -> bool {
        matches!(self.span, Span::Scalar | Span::RowChunks)
    }

    /// The layout of a register for this slot.
    pub(super) fn view(self, shape: Shape, start: *mut u8) -> View {
        let (row, lane) = match self.span {
            Span::Scalar => (0, 0),
            Span::Rows | Span::Columns => (0, 1),
            Span::RowChunks => (CHUNK, 0),
            Span::PartialSums => (CHUNK, 1),
            Span::Full => (shape.pitch(), 1),
        };
        View::new(start, row * self.bytes, lane * self.bytes)
    }
}

impl Instruction {
    pub(super) fn writes(&self) -> SmallVec<[SlotId; 4]> {
        match &self.step {
            Step::Destination { .. } | Step::Prefetch { .. } | Step::Store { .. } => {
                SmallVec::new()
            }
            Step::Jit { streams, .. } => {
                streams.iter().filter(|it| it.is_written).map(|it| it.slot).collect()
            }
            _ => SmallVec::from_slice(&[self.slot]),
        }
    }

    /// All the slots that it reads.
    pub(super) fn needs(&self, program: &TileProgram) -> SmallVec<[SlotId; 4]> {
        let (at, bounds) = match &self.step {
            Step::Ramp(at) | Step::Destination { at, .. } | Step::Store { at, .. } => (at, &[][..]),
            Step::Load(load) => (&load.at, &load.bounds[..]),
            _ => return self.reads(),
        };
        let accesses = bounds.iter().map(|(bound, _)| bound).chain([at]);
        let fixed = accesses.flat_map(|access| values_in(&access.fixed));
        fixed.filter_map(|value| program.values[value.index()]).chain(self.reads()).collect()
    }

    /// The slots that it reads, but for those in an access's fixed part, which are all hoisted.
    pub(super) fn reads(&self) -> SmallVec<[SlotId; 4]> {
        match &self.step {
            Step::Const(_) | Step::Ramp(_) | Step::Destination { .. } | Step::Prefetch { .. } => {
                SmallVec::new()
            }
            Step::Load(load) => {
                let bounds = load.bounds.iter().flat_map(|(bound, _)| bound.tables());
                load.at.tables().chain(bounds).collect()
            }
            Step::Apply(_, operands) => SmallVec::from_slice(operands),
            Step::Jit { streams, .. } => {
                streams.iter().filter(|it| !it.is_written).map(|it| it.slot).collect()
            }
            Step::Broadcast(source) => SmallVec::from_slice(&[*source]),
            Step::Store { at, .. } => at.tables().chain([self.slot]).collect(),
        }
    }
}

pub(super) fn assign(program: &mut TileProgram) {
    let TileProgram { shape, slots, instructions, results, bytes, .. } = program;
    // The last reader of each slot whose register can be used again.
    let mut last_read: Vec<Option<usize>> = vec![None; slots.len()];
    for (at, instruction) in instructions.iter().enumerate().filter(|(_, it)| !it.hoisted) {
        for slot in instruction.reads() {
            last_read[slot] = last_read[slot].and(Some(at));
        }
        for slot in instruction.writes().into_iter().filter(|slot| !results.contains(slot)) {
            last_read[slot] = Some(at);
        }
    }
    let mut free: Vec<Slot> = Vec::new();
    for (at, instruction) in instructions.iter().enumerate() {
        let dying = instruction
            .reads()
            .into_iter()
            .filter(|&slot| last_read[slot].take_if(|reader| *reader == at).is_some());
        let mut dead: SmallVec<[Slot; 4]> = dying.map(|slot| slots[slot]).collect();
        // Only one operation may overwrite its operand: it reads each chunk before it writes it.
        if matches!(instruction.step, Step::Apply(..)) {
            free.extend(dead.drain(..));
        }
        for written in instruction.writes() {
            let slot = &mut slots[written];
            let fits = |other: &Slot| !instruction.hoisted && other.bytes == slot.bytes;
            slot.offset = match free.iter().rposition(fits) {
                Some(found) => free.remove(found).offset,
                None => {
                    let size = (slot.elements(*shape) * slot.bytes).next_multiple_of(CACHE_LINE);
                    std::mem::replace(bytes, *bytes + size)
                }
            };
        }
        free.extend(dead);
    }
}
