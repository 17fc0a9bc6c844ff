//! Where a run's buffers come from and its work goes: straight to the device, or into a batch.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use rexla_ir::plan::Slot;

use crate::batch::Batch;
use crate::queue::Ticket;
use crate::segment::Segment;
use crate::{Buffer, Error, Executable, Result};

/// A segment that a run is in.
pub(crate) struct Recorder {
    arena: Option<Buffer>,
    pub batch: Batch,
    /// Shares that the run has let go of, and the batch may still use.
    held: Vec<Buffer>,
    /// If the segment is only a guess, what its slots held before it.
    pub saved: Vec<(Slot, Buffer)>,
    /// Whether it has run before, and none of it has been issued this time.
    replays: bool,
    /// Present if the batch is for the queue. Then nothing may wait.
    ticket: Option<Ticket>,
}

impl Recorder {
    /// For a segment that has run before and is worth replaying, if there is room for it.
    pub fn replaying(code: &Executable, segment: &Arc<Segment>) -> Option<Self> {
        let again = segment.sequence.is_some() && segment.has_run.load(Ordering::Relaxed);
        again.then(|| Self::new(code, segment, None))?
    }

    /// For a plan that is one segment, if its arena can be had without waiting.
    pub fn queueing(code: &Executable, segment: &Arc<Segment>, ticket: &Ticket) -> Option<Self> {
        Self::new(code, segment, Some(ticket.clone()))
    }

    fn new(code: &Executable, segment: &Arc<Segment>, ticket: Option<Ticket>) -> Option<Self> {
        let arena = match segment.arena_bytes {
            0 => None,
            bytes => Some(Buffer::arena(&code.memory, bytes, ticket.is_none())?),
        };
        let replays = segment.has_run.load(Ordering::Relaxed);
        let batch = Batch::new(segment.clone());
        Some(Self { arena, batch, held: Vec::new(), saved: Vec::new(), replays, ticket })
    }

    /// The new buffer or the scratch memory of a step.
    pub fn allocate(&self, code: &Executable, step: usize, bytes: u64) -> Result<Buffer> {
        let place = self.batch.segment.places[step].zip(self.arena.as_ref());
        match (place, &self.ticket) {
            (Some((offset, arena)), _) => Ok(arena.part(offset, bytes)),
            (None, None) => Buffer::uninitialized(&code.memory, bytes),
            (None, Some(ticket)) => Buffer::awaiting(&code.memory, bytes, ticket)
                .ok_or_else(|| Error::Device("no reserved memory is free".into())),
        }
    }

    pub fn hold(&mut self, share: Buffer) {
        if !share.is_part() {
            self.held.push(share);
        }
    }

    /// Makes `buffer` the only share of its bytes, by recording a copy if there is another.
    pub fn unshare(&mut self, code: &Executable, step: usize, buffer: &mut Buffer) -> Result<()> {
        if !self.is_sole_share(buffer) {
            let copy = self.allocate(code, step, buffer.bytes())?;
            self.batch.copy(code, buffer.address(), copy.address(), copy.bytes());
            self.hold(std::mem::replace(buffer, copy));
        }
        Ok(())
    }

    /// Whether `buffer` has no other share, but for those that are only held or saved here.
    fn is_sole_share(&mut self, buffer: &mut Buffer) -> bool {
        if buffer.is_writable() {
            return true;
        }
        // While the slot has a share, those that are only held for the batch are not needed.
        let identity = buffer.identity();
        self.held.retain(|share| share.identity() != identity);
        // Nothing is written before the guess has proved right, and then nothing stays saved.
        let saved = self.saved.extract_if(.., |(_, share)| share.identity() == identity);
        let slots: Vec<Slot> = saved.map(|(slot, _)| slot).collect();
        let is_sole = buffer.is_writable();
        self.saved.extend(slots.into_iter().map(|slot| (slot, buffer.clone())));
        is_sole
    }

    /// Takes what has been recorded. Its buffers are still held.
    pub fn take_batch(&mut self, is_complete: bool) -> Batch {
        if std::mem::take(&mut self.replays) && is_complete {
            self.batch.complete();
        }
        let segment = self.batch.segment.clone();
        segment.has_run.store(true, Ordering::Relaxed);
        std::mem::replace(&mut self.batch, Batch::new(segment))
    }

    /// Gives the device what has been recorded, and frees what was held for it.
    pub fn issue(&mut self, code: &Executable, is_complete: bool) -> Result<()> {
        // A queued job may have been reading what the batch updates in place.
        code.memory.drain();
        // SAFETY: the run or `held` has a share of each buffer, and the arena is held here.
        let issued = unsafe { self.take_batch(is_complete).issue(code) };
        self.held.clear();
        issued
    }
}
