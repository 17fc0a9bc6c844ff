//! Reads a scalar from the device, and uses the wait to record a loop's next iteration.
//!
//! The guess is that the loop goes on. Recording gives the device nothing, so a wrong guess only has
//! to put the slots back.

use std::sync::Arc;

use rexla_ir::formula::Register;
use rexla_ir::plan::Slot;
use rexla_ir::{DType, Literal};

use super::{FILLED, Run};
use crate::recorder::Recorder;
use crate::segment::Segment;
use crate::{Executable, Result};

impl Run {
    /// Does a `Read` step. Says whether it also gave the device the segment that follows.
    pub(super) fn read(
        &mut self,
        code: &Executable,
        slot: Slot,
        dtype: DType,
        to: Register,
    ) -> Result<bool> {
        let buffer = self.slots[slot.index()].take().expect(FILLED);
        let guess = self.record_ahead(code);
        let mut bytes = [0; 8];
        if let Err(error) = buffer.read(0, &mut bytes[..dtype.bytes()]) {
            guess.inspect(|guess| self.roll_back(guess));
            self.fill(slot, buffer);
            return Err(error);
        }
        self.cursor.set(to, Literal::from_bytes(dtype, &bytes));
        self.cursor.skip(1);
        self.cursor.run_ahead = 0;

        let Some((guess, traces)) = guess.zip(self.traces(code)) else { return Ok(false) };
        let mut cursor = self.cursor.clone();
        if !traces.next(code, &mut cursor).is_some_and(|next| Arc::ptr_eq(&next, &guess)) {
            self.roll_back(&guess);
            return Ok(false);
        }
        self.cursor = cursor;
        self.issue(code, true).map(|()| true)
    }

    /// Records the segment that follows if the read that is due gives what it gave last time.
    fn record_ahead(&mut self, code: &Executable) -> Option<Arc<Segment>> {
        let traces = self.traces(code).filter(|_| self.cursor.is_in_repeated_test(&code.plan))?;
        let mut cursor = self.cursor.clone();
        cursor.skip(1);
        let segment = traces.next(code, &mut cursor)?;
        let filled = |&slot: &Slot| Some((slot, self.slots[slot.index()].clone()?));
        let mut recorder = Recorder::replaying(code, &segment)?;
        recorder.saved = segment.changed_slots.iter().filter_map(filled).collect();
        self.recorder = Some(recorder);
        // What finds no room now is tried again in its turn, if that comes.
        if (0..segment.len()).any(|at| self.perform(code, segment.step(code, at), at).is_err()) {
            self.roll_back(&segment);
            return None;
        }
        self.recorder.as_ref()?.batch.prepare();
        Some(segment)
    }

    fn roll_back(&mut self, segment: &Segment) {
        segment.changed_slots.iter().for_each(|slot| self.slots[slot.index()] = None);
        let saved = self.recorder.take().map(|recorder| recorder.saved);
        saved.into_iter().flatten().for_each(|(slot, buffer)| self.fill(slot, buffer));
    }
}
