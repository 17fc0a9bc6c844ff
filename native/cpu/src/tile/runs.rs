//! Groups a tile program's arithmetic into runs, each of which the JIT may compile to one loop.
//!
//! A run is consecutive operations of one span and one lane width. Loads and other instructions that
//! need nothing of a run are moved ahead of it, so that they do not cut it.

use super::{Instruction, Shape, SlotId, Span, Step, TileProgram};
use crate::simd::CHUNK;
use crate::{Level, emit};

#[derive(Default)]
pub(super) struct Run {
    pub instructions: Vec<Instruction>,
    /// `None` for the instructions between runs of arithmetic, which are interpreted.
    pub lane_bytes: Option<usize>,
    /// The slots whose memory its loop prefetches.
    pub prefetches: Vec<SlotId>,
    /// As in [`Step::Jit`].
    pub is_exact: bool,
}

impl Run {
    /// The interpreter's loop for one plain operation is as good as a generated one.
    pub fn is_worth_compiling(&self) -> bool {
        match self.instructions[..] {
            [Instruction { step: Step::Apply(operation, _), .. }] => {
                emit::is_transcendental(operation) || self.is_exact || !self.prefetches.is_empty()
            }
            _ => self.instructions.len() > 1,
        }
    }
}

/// The instructions in their new order, as runs of arithmetic that alternate with the others.
pub(super) fn find(
    instructions: Vec<Instruction>,
    program: &TileProgram,
    level: Level,
) -> Vec<Run> {
    let (mut runs, mut others, mut run) = (Vec::new(), Vec::new(), Vec::<Instruction>::new());
    let (mut open, mut is_in_run) = (None, vec![false; program.slots.len()]);
    for instruction in instructions {
        let slot = program.slots[instruction.slot];
        let key = match instruction.step {
            Step::Apply(operation, _) => emit::lane_bytes(level, operation),
            _ => None,
        };
        // What is hoisted runs again when its own axes move.
        let key =
            key.map(|bytes| (bytes, slot.span, (slot.span != Span::Full).then_some(slot.axes)));
        let ends_run = match key {
            Some(_) => key != open,
            None => {
                run.first().is_some_and(|first| first.hoisted != instruction.hoisted)
                    || instruction.needs(program).iter().any(|&slot| is_in_run[slot])
            }
        };
        if ends_run {
            run.iter().for_each(|done| is_in_run[done.slot] = false);
            runs.push((std::mem::take(&mut others), None));
            runs.push((std::mem::take(&mut run), open.map(|(bytes, ..)| bytes)));
            open = key;
        }
        if key.is_some() {
            is_in_run[instruction.slot] = true;
            run.push(instruction);
        } else {
            others.push(instruction);
        }
    }
    runs.extend([(others, None), (run, open.map(|(bytes, ..)| bytes))]);
    let run = |(instructions, lane_bytes)| Run { instructions, lane_bytes, ..Run::default() };
    runs.into_iter().map(run).collect()
}

fn slots_where(runs: &[Run], is_wanted: fn(&Step) -> bool) -> Vec<SlotId> {
    let instructions = runs.iter().flat_map(|run| &run.instructions);
    instructions.filter(|it| is_wanted(&it.step)).map(|it| it.slot).collect()
}

/// Gives all prefetches to the longest run over the whole tile, which has the most time to hide them.
pub(super) fn place_prefetches(runs: &mut [Run]) {
    let prefetches = slots_where(runs, |step| matches!(step, Step::Prefetch { .. }));
    let over_tile =
        runs.iter_mut().filter(|it| it.lane_bytes.is_some() && !it.instructions[0].hoisted);
    if let Some(longest) = over_tile.max_by_key(|run| run.instructions.len()) {
        longest.prefetches = prefetches;
    }
}

/// Where rows are not whole chunks, lets a run write its result straight to the output if only the
/// store reads it. Marks both the run and the result's [`Step::Destination`].
pub(super) fn mark_exact(runs: &mut [Run], shape: Shape, readers: &[usize]) {
    let (rows, columns) = (shape.rows.length, shape.columns.length);
    if rows == 1 || columns <= CHUNK || columns.is_multiple_of(CHUNK) {
        return;
    }
    let outputs = slots_where(runs, |step| matches!(step, Step::Destination { .. }));
    let mut exact = Vec::new();
    for run in runs.iter_mut().filter(|run| run.lane_bytes.is_some()) {
        let before = exact.len();
        let slots = run.instructions.iter().map(|it| it.slot);
        exact.extend(slots.filter(|slot| outputs.contains(slot) && readers[*slot] == 1));
        run.is_exact = exact.len() > before;
    }
    for Instruction { step, slot, .. } in runs.iter_mut().flat_map(|run| &mut run.instructions) {
        if let Step::Destination { is_exact, .. } = step {
            *is_exact = exact.contains(slot);
        }
    }
}
