//! Straight-line segments: steps that a run does without waiting, which a device can take as one
//! piece of work.
//!
//! A buffer that is made and freed within a segment is a temporary. Each has a fixed place in one
//! block, the segment's arena, so it has the same address each time if the arena does.

use std::sync::atomic::AtomicBool;

use rexla_ir::plan::{Slot, Step};
use rustc_hash::FxHashMap;

use crate::bfc::Bfc;
use crate::cursor::Position;
use crate::{ALIGNMENT, Executable, Program};

/// Fewer launches cost no more one by one. Guessed.
const MIN_SEQUENCE: usize = 4;

/// A segment frees nothing until its end, so it is cut where it would hold more than this. Kernels
/// that fill so much take far longer than their launches. Guessed.
const MAX_BYTES: u64 = 128 << 20;

pub(crate) struct Segment {
    steps: Vec<Position>,
    /// The slots that it fills or empties.
    pub changed_slots: Vec<Slot>,
    pub arena_bytes: u64,
    /// For each step, the offset in the arena of its new buffer or scratch memory, if it is there.
    pub places: Vec<Option<u64>>,
    /// All of its launches as one program.
    pub sequence: Option<Box<dyn Program>>,
    pub has_run: AtomicBool,
}

/// Whether a step can be part of a segment.
pub(crate) fn can_hold(code: &Executable, step: &Step) -> bool {
    changed_slot(step).is_some() || code.program(step).is_some_and(Program::is_queued)
}

fn changed_slot(step: &Step) -> Option<Slot> {
    match *step {
        Step::Allocate { slot, .. }
        | Step::Constant { slot, .. }
        | Step::Share { to: slot, .. }
        | Step::Release(slot)
        | Step::Unshare { slot, .. } => Some(slot),
        _ => None,
    }
}

impl Segment {
    /// The segment that `trace` starts with, which has at least one step.
    ///
    /// A copy between two launches keeps a segment from being replayed. With `ends_at_copy` it starts
    /// the next segment instead, where it can go ahead of the sequence.
    pub fn new(
        code: &Executable,
        trace: impl Iterator<Item = Position>,
        ends_at_copy: bool,
    ) -> Self {
        let (steps, lives) = scan(code, trace, ends_at_copy);
        let all = || steps.iter().map(|at| &code.plan.blocks[at.block][at.step]);
        let member = |step| {
            let program = code.program(step)?;
            let (Step::Launch { slots, .. } | Step::Routine { slots, .. }) = step else {
                return None;
            };
            Some((program, slots.len() + usize::from(program.scratch_bytes() > 0)))
        };
        let programs: Vec<_> = all().filter_map(member).collect();
        let sequence = (programs.len() >= MIN_SEQUENCE)
            .then(|| code.memory.device.sequence(&programs))
            .flatten();
        let mut changed_slots: Vec<Slot> = all().filter_map(changed_slot).collect();
        changed_slots.sort_unstable();
        changed_slots.dedup();
        let (places, arena_bytes) = lay_out(steps.len(), &lives);
        Self { steps, changed_slots, arena_bytes, places, sequence, has_run: false.into() }
    }

    pub fn len(&self) -> usize {
        self.steps.len()
    }

    pub fn step<'c>(&self, code: &'c Executable, at: usize) -> &'c Step {
        let Position { block, step } = self.steps[at];
        &code.plan.blocks[block][step]
    }
}

/// A temporary's size, and the steps that make and free it.
struct Life {
    bytes: u64,
    first: usize,
    last: usize,
}

/// Follows the shares of the buffers that a segment makes.
#[derive(Default)]
struct Shares {
    /// The step that made a slot's buffer.
    makers: FxHashMap<Slot, usize>,
    /// By that step, the buffer's size and number of shares. The size is 0 for a buffer from outside
    /// that the segment updates.
    live: FxHashMap<usize, (u64, usize)>,
    bytes: u64,
    ended: Vec<Life>,
}

impl Shares {
    fn fill(&mut self, slot: Slot, maker: Option<usize>, now: usize) {
        let emptied = match maker {
            Some(maker) => {
                self.live.entry(maker).and_modify(|(_, shares)| *shares += 1);
                self.makers.insert(slot, maker)
            }
            None => self.makers.remove(&slot),
        };
        let Some(first) = emptied else { return };
        let Some((bytes, shares)) = self.live.get_mut(&first) else { return };
        *shares -= 1;
        if *shares == 0 && *bytes > 0 {
            self.bytes -= *bytes;
            self.ended.push(Life { bytes: *bytes, first, last: now });
        }
    }
}

/// The steps of `trace` that make a segment, and its temporaries.
fn scan(
    code: &Executable,
    trace: impl Iterator<Item = Position>,
    ends_at_copy: bool,
) -> (Vec<Position>, Vec<Life>) {
    let (mut steps, mut shares, mut launched) = (Vec::new(), Shares::default(), false);
    for (at, position) in trace.enumerate() {
        let step = &code.plan.blocks[position.block][position.step];
        match *step {
            Step::Allocate { slot, bytes }
                if !launched || shares.bytes.saturating_add(bytes) <= MAX_BYTES =>
            {
                shares.live.insert(at, (bytes, 0));
                shares.bytes += bytes;
                shares.fill(slot, Some(at), at);
            }
            Step::Share { from, to } => shares.fill(to, shares.makers.get(&from).copied(), at),
            Step::Release(slot) | Step::Constant { slot, .. } => shares.fill(slot, None, at),
            Step::Unshare { slot, .. } => match shares.makers.get(&slot) {
                Some(maker) if ends_at_copy && launched && shares.live[maker].1 > 1 => break,
                // If this copies, the old buffer only ends sooner than is assumed here.
                Some(_) => {}
                None => {
                    shares.live.insert(at, (0, 0));
                    shares.fill(slot, Some(at), at);
                }
            },
            _ => {
                let Some(program) = code.program(step) else { break };
                launched = true;
                if let bytes @ 1.. = program.scratch_bytes() {
                    shares.ended.push(Life { bytes, first: at, last: at });
                }
            }
        }
        steps.push(position);
    }
    (steps, shares.ended)
}

/// The place of each step's temporary, and the size of the arena.
fn lay_out(steps: usize, lives: &[Life]) -> (Vec<Option<u64>>, u64) {
    let events = lives.iter().flat_map(|life| [(life.first, false, life), (life.last, true, life)]);
    let mut events: Vec<_> = events.collect();
    events.sort_by_key(|&(step, frees, _)| (step, frees));
    let (mut arena, mut places, mut end) = (Bfc::default(), vec![None; steps], 0);
    arena.add_region(0, 1 << 62, 0);
    for (_, frees, life) in events {
        let bytes = life.bytes.max(1).next_multiple_of(ALIGNMENT);
        match places[life.first] {
            Some(place) if frees => arena.free(place),
            None if frees => {}
            _ => {
                places[life.first] = arena.allocate(bytes);
                end = end.max(places[life.first].map_or(0, |place| place + bytes));
            }
        }
    }
    (places, end)
}
