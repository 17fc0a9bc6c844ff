//! Lets a region return between two iterations of any loop, and go on from there.
//!
//! Each iteration burns *fuel* by its estimated cost. When none is left, the loop saves its live
//! registers and returns its number as the resume point. The next launch goes down to that loop
//! through the heads of those around it, so that every loop keeps a single entry.

use rexla_ir::region::{Label, PlaceId, Terminator};
use rexla_ir::{BinaryOp, CompareOp, DType};

use super::draft::{Action, Draft, Origin};

/// A loop that can be suspended.
pub(super) struct Resumable {
    /// Loops are numbered from 1 in preorder, so those inside follow its own.
    pub number: i64,
    pub last_inside: i64,
    pub head: Label,
    /// The places that hold something at its head.
    pub live: Vec<PlaceId>,
}

pub(super) struct Suspension {
    fuel: PlaceId,
    /// The loop to be resumed, and 0 from then on.
    pub wanted: PlaceId,
    resume_point: PlaceId,
}

impl Suspension {
    pub fn new(draft: &mut Draft, fuel: u64) -> Self {
        let registers = [(); 2].map(|()| draft.register(DType::S64));
        draft.set(registers[0], fuel as i64);
        let resume_point = draft.place(Origin::ResumePoint, size_of::<u64>() as u64);
        Self { fuel: registers[0], wanted: registers[1], resume_point }
    }

    /// Ends an iteration of this cost, and goes on writing in `next`.
    pub fn back_edge(&self, draft: &mut Draft, own: &Resumable, cost: u64, next: Label) {
        let burn = |body: &mut crate::kernel::Body, fuel: &[_]| {
            body.with_int(BinaryOp::Subtract, fuel[0], cost as i64)
        };
        draft.compute(self.fuel, &[self.fuel], burn);
        let (flag, stop) = (test(draft, self.fuel, CompareOp::Greater, 0), draft.cold_label());
        draft.end(Terminator::Branch { flag, then: own.head, otherwise: stop }, stop);
        draft.push(Action::Save(own.live.clone()));
        self.leave(draft, own.number, next);
    }

    /// Returns with a resume point, and goes on writing in `next`.
    pub fn leave(&self, draft: &mut Draft, resume_point: i64, next: Label) {
        let from = draft.register(DType::S64);
        draft.set(from, resume_point);
        draft.push(Action::Copy { from, to: self.resume_point });
        draft.end(Terminator::Return, next);
    }

    /// Ends the block `head` with a jump to `top`, or on towards one of `loops` if that is wanted.
    pub fn dispatch(&self, draft: &mut Draft, head: Label, top: Label, loops: &[Resumable]) {
        let after = std::mem::replace(&mut draft.current, head);
        let Some(last) = loops.last() else { return draft.end(Terminator::Jump(top), after) };
        let first = draft.cold_label();
        draft.end(Terminator::Branch { flag: self.wanted, then: first, otherwise: top }, first);
        for own in loops {
            let mut next = after;
            if own.number != last.number {
                let flag = test(draft, self.wanted, CompareOp::LessEqual, own.last_inside);
                let then;
                (then, next) = (draft.cold_label(), draft.cold_label());
                draft.end(Terminator::Branch { flag, then, otherwise: next }, then);
            }
            if own.last_inside != own.number {
                let flag = test(draft, self.wanted, CompareOp::Equal, own.number);
                let then = draft.cold_label();
                draft.end(Terminator::Branch { flag, then, otherwise: own.head }, then);
            }
            draft.push(Action::Restore(own.live.clone()));
            draft.set(self.wanted, 0);
            draft.end(Terminator::Jump(own.head), next);
        }
    }
}

fn test(draft: &mut Draft, register: PlaceId, op: CompareOp, other: i64) -> PlaceId {
    let flag = draft.register(DType::U8);
    draft.compute(flag, &[register], |body, operands| {
        let other = body.int(DType::S64, other);
        body.compare(op, operands[0], other)
    });
    flag
}
