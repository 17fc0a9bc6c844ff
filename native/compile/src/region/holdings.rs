//! Static buffer assignment: follows a plan's shares at compile time, so that each slot has a known
//! place at each step.
//!
//! Within straight-line code that is exact. Where two paths meet, at the end of a branch or at the
//! head of a loop, one is made to agree with the other by a parallel move, as when leaving SSA form.

use std::collections::BTreeMap;

use rexla_ir::plan::Slot;
use rexla_ir::region::PlaceId;

use super::FILLED;
use super::draft::{Action, Draft, Origin};

/// A place of up to this size is never used for a second tensor, since it may become registers.
pub(super) const MAX_TINY_BYTES: u64 = 128;

#[derive(Clone, Default)]
pub(super) struct Holdings(BTreeMap<Slot, PlaceId>);

impl Holdings {
    pub fn of(&self, slot: Slot) -> PlaceId {
        *self.0.get(&slot).expect(FILLED)
    }

    pub fn has(&self, slot: Slot) -> bool {
        self.0.contains_key(&slot)
    }

    pub fn fill(&mut self, slot: Slot, place: PlaceId) {
        self.0.insert(slot, place);
    }

    pub fn empty(&mut self, slot: Slot) -> PlaceId {
        self.0.remove(&slot).expect(FILLED)
    }

    pub fn places(&self) -> impl Iterator<Item = PlaceId> {
        self.0.values().copied()
    }

    /// The slots whose places differ in `other`, which has the same slots.
    pub fn differences(&self, other: &Self) -> Vec<Slot> {
        self.0.keys().copied().filter(|&slot| self.of(slot) != other.of(slot)).collect()
    }

    fn holders(&self, place: PlaceId) -> usize {
        self.places().filter(|&held| held == place).count()
    }

    /// A place that no slot holds. Using one again keeps the frame small and in cache.
    pub fn vacant(&self, draft: &mut Draft, bytes: u64) -> PlaceId {
        let suits = |&place: &PlaceId| {
            let cell = draft.cell(place);
            cell.bytes == bytes
                && matches!(cell.origin, Origin::Temporary | Origin::State(_))
                && self.holders(place) == 0
        };
        let candidates = if bytes > MAX_TINY_BYTES { draft.cells.len() as u32 } else { 0 };
        let known = (0..candidates).map(PlaceId).find(suits);
        known.unwrap_or_else(|| draft.place(Origin::Temporary, bytes))
    }

    /// Gives the slot a place that it alone holds and may write. Returns the bytes that this copies.
    pub fn unshare(&mut self, draft: &mut Draft, slot: Slot) -> u64 {
        let from = self.of(slot);
        let cell = draft.cell(from);
        if self.holders(from) == 1 && !matches!(cell.origin, Origin::Argument { .. }) {
            return 0;
        }
        let to = self.vacant(draft, cell.bytes);
        draft.push(Action::Copy { from, to });
        self.fill(slot, to);
        cell.bytes
    }

    /// Moves each slot's tensor to its place in `wanted`, where no slot that differs shares one.
    /// Returns the bytes that this copies.
    pub fn conform(&mut self, draft: &mut Draft, wanted: &Self) -> u64 {
        let copied = self.differences(wanted).into_iter().map(|it| self.unshare(draft, it)).sum();
        let mut pending = self.differences(wanted);
        while let Some(&first) = pending.first() {
            let (slot, to) = match pending.iter().position(|&it| self.holders(wanted.of(it)) == 0) {
                Some(at) => (pending[at], wanted.of(pending.remove(at))),
                // What remains are cycles, and a spare place breaks one.
                None => {
                    let bytes = draft.cell(self.of(first)).bytes;
                    (first, self.vacant(draft, bytes))
                }
            };
            draft.push(Action::Move { from: self.of(slot), to });
            self.fill(slot, to);
        }
        copied
    }
}
