//! Works out a plan's peak memory by running its steps on sizes alone.

use std::rc::Rc;

use rexla_ir::Plan;
use rexla_ir::plan::{BlockId, Slot, Step};

/// A loop's second trip shows its steady state. Below this depth of loops one trip has to do, or the
/// time would be exponential in the nesting.
const DEEPEST_SECOND_TRIP: usize = 4;

/// The most bytes that a run of `plan` holds at once, beyond its inputs and constants. Of two
/// branches, the one that needs more counts.
pub fn peak_bytes(plan: &Plan) -> u64 {
    let mut model = Model { plan, slots: vec![None; plan.slots], live: 0, peak: 0 };
    model.run(plan.entry(), 0);
    model.peak
}

struct Model<'a> {
    plan: &'a Plan,
    /// Shares of the sizes of the run's own buffers. Inputs and constants are not among them.
    slots: Vec<Option<Rc<u64>>>,
    live: u64,
    peak: u64,
}

impl Model<'_> {
    fn run(&mut self, block: BlockId, depth: usize) {
        let modelled_trips = if depth < DEEPEST_SECOND_TRIP { 2 } else { 1 };
        for step in &self.plan.blocks[block] {
            match *step {
                Step::Allocate { slot, bytes } => self.allocate(slot, bytes),
                Step::Constant { .. } | Step::Launch { .. } | Step::Routine { .. } => {}
                Step::Share { from, to } => {
                    self.slots[to.index()] = self.slots[from.index()].clone()
                }
                Step::Release(slot) => self.release(slot),
                Step::Unshare { slot, bytes } => {
                    if self.slots[slot.index()].as_mut().and_then(Rc::get_mut).is_none() {
                        self.allocate(slot, bytes);
                    }
                }
                Step::While { test, flag, body } => {
                    for _ in 0..modelled_trips {
                        self.run(test, depth + 1);
                        self.release(flag);
                        self.run(body, depth + 1);
                    }
                }
                Step::Repeat { trips, body } => {
                    (0..trips.min(modelled_trips)).for_each(|_| self.run(body, depth + 1));
                }
                Step::Cond { flag, then, otherwise } => {
                    self.release(flag);
                    let mut other = self.fork();
                    self.run(then, depth);
                    other.run(otherwise, depth);
                    let peak = self.peak.max(other.peak);
                    if other.live > self.live {
                        *self = other;
                    }
                    self.peak = peak;
                }
                Step::HostCall { ref results, .. } => {
                    results.iter().for_each(|result| self.allocate(result.slot, result.ty.bytes()));
                }
            }
        }
    }

    fn allocate(&mut self, slot: Slot, bytes: u64) {
        self.slots[slot.index()] = Some(Rc::new(bytes));
        self.live = self.live.saturating_add(bytes);
        self.peak = self.peak.max(self.live);
    }

    fn release(&mut self, slot: Slot) {
        let freed = self.slots[slot.index()].take().and_then(Rc::into_inner);
        self.live = self.live.saturating_sub(freed.unwrap_or(0));
    }

    /// A copy with buffers of its own, shared among its slots as these are.
    fn fork(&self) -> Self {
        let mut copies = rustc_hash::FxHashMap::default();
        let mut copy = |bytes: &Rc<u64>| {
            copies.entry(Rc::as_ptr(bytes)).or_insert_with(|| Rc::new(**bytes)).clone()
        };
        Self {
            slots: self.slots.iter().map(|slot| slot.as_ref().map(&mut copy)).collect(),
            ..*self
        }
    }
}
