//! A plan's peak memory and copies, by abstract interpretation: its steps run on sizes alone.

use std::rc::Rc;

use rexla_ir::Plan;
use rexla_ir::plan::{BlockId, Slot, Step};
use rustc_hash::FxHashMap;

/// A loop's second iteration shows its steady state. Below this depth of loops one iteration has to
/// do, or the time would be exponential in the nesting. Guessed.
const MAX_STEADY_STATE_DEPTH: usize = 4;

/// The most bytes that a run of `plan` holds at once, beyond its inputs and constants. Of two
/// branches, the one that needs more counts.
pub fn peak_bytes(plan: &Plan) -> u64 {
    Model::of(plan).peak
}

/// The bytes that updates copy in a later iteration of each loop, because they cannot write in place.
pub fn bytes_copied_in_loops(plan: &Plan) -> u64 {
    Model::of(plan).copied
}

struct Model<'a> {
    plan: &'a Plan,
    /// Shares of the sizes of the run's own buffers. Inputs and constants are not among them.
    slots: FxHashMap<Slot, Rc<u64>>,
    live: u64,
    peak: u64,
    copied: u64,
    /// Whether a loop around this point is past its first iteration.
    is_steady: bool,
}

impl<'a> Model<'a> {
    fn of(plan: &'a Plan) -> Self {
        let slots = FxHashMap::default();
        let mut model = Self { plan, slots, live: 0, peak: 0, copied: 0, is_steady: false };
        model.run(plan.entry(), 0);
        model
    }

    fn iteration(&mut self, body: BlockId, iteration: u64, depth: usize) {
        let is_steady = self.is_steady;
        self.is_steady |= iteration > 0;
        self.run(body, depth + 1);
        self.is_steady = is_steady;
    }

    fn run(&mut self, block: BlockId, depth: usize) {
        let modelled_iterations = if depth < MAX_STEADY_STATE_DEPTH { 2 } else { 1 };
        for step in &self.plan.blocks[block] {
            match *step {
                Step::Allocate { slot, bytes } => self.allocate(slot, bytes),
                Step::Constant { .. } | Step::Launch { .. } | Step::Routine { .. } => {}
                Step::Compute { .. } => {}
                Step::Share { from, to } => {
                    let share = self.slots.get(&from).cloned();
                    self.slots.extend(share.map(|share| (to, share)));
                }
                Step::Release(slot) | Step::Read { slot, .. } => self.release(slot),
                Step::Unshare { slot, bytes } => {
                    if self.slots.get_mut(&slot).and_then(Rc::get_mut).is_none() {
                        self.allocate(slot, bytes);
                        self.copied = self.copied.saturating_add(bytes * u64::from(self.is_steady));
                    }
                }
                Step::While { test, body, .. } => {
                    for iteration in 0..modelled_iterations {
                        self.run(test, depth + 1);
                        self.iteration(body, iteration, depth);
                    }
                }
                Step::Repeat { iterations, body } => {
                    (0..iterations.min(modelled_iterations))
                        .for_each(|iteration| self.iteration(body, iteration, depth));
                }
                Step::Cond { then, otherwise, .. } => {
                    let mut other = self.fork();
                    self.run(then, depth);
                    other.run(otherwise, depth);
                    let most = (self.peak.max(other.peak), self.copied.max(other.copied));
                    if other.live > self.live {
                        *self = other;
                    }
                    (self.peak, self.copied) = most;
                }
                Step::HostCall { ref results, .. } => {
                    results.iter().for_each(|result| self.allocate(result.slot, result.ty.bytes()));
                }
            }
        }
    }

    fn allocate(&mut self, slot: Slot, bytes: u64) {
        self.slots.insert(slot, Rc::new(bytes));
        self.live = self.live.saturating_add(bytes);
        self.peak = self.peak.max(self.live);
    }

    fn release(&mut self, slot: Slot) {
        let freed = self.slots.remove(&slot).and_then(Rc::into_inner);
        self.live = self.live.saturating_sub(freed.unwrap_or(0));
    }

    /// A copy with buffers of its own, shared among its slots as these are.
    fn fork(&self) -> Self {
        let mut copies = FxHashMap::default();
        let mut copy = |bytes: &Rc<u64>| {
            copies.entry(Rc::as_ptr(bytes)).or_insert_with(|| Rc::new(**bytes)).clone()
        };
        Self {
            slots: self.slots.iter().map(|(&slot, bytes)| (slot, copy(bytes))).collect(),
            ..*self
        }
    }
}
