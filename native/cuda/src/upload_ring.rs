//! A ring buffer on the card, so that an upload overlaps with earlier kernels.
//!
//! An upload cannot go early to its own buffer: the allocator hands out a block while queued kernels
//! may still use it. So each chunk goes, on a second stream, to a slot of a ring that no kernel sees.
//! The main stream copies it on in its turn, which within the card takes a small part of the time.

use cudarc::driver::sys::CUstream;
use rexla_runtime::Address;

use crate::cause::Problem;
use crate::context::{Context, Handle};
use crate::fence::Event;
use crate::headroom::Headroom;

/// The unit of a large transfer. Guessed.
pub(crate) const CHUNK_BYTES: usize = 4 << 20;

/// The ring is this part of the card, within a bound. Guessed: a large batch of images fits.
const CARD_DIVISOR: u64 = 64;
const MAX_SLOTS: u64 = 64;

const SLOT_BYTES: u64 = CHUNK_BYTES as u64;

pub(crate) struct UploadRing {
    start: Address,
    slots: u64,
    /// For each slot that has been used, the end of the last copy out of it.
    emptied: Vec<Event>,
    next: u64,
    /// Whether no upload has used it since someone set this.
    pub is_stale: bool,
}

impl UploadRing {
    /// `None` if the card has no room for it.
    pub fn new(context: &Context) -> Result<Option<Self>, Problem> {
        let slots = (context.card.total_memory / CARD_DIVISOR / SLOT_BYTES).clamp(1, MAX_SLOTS);
        let start = context.try_reserve(slots * SLOT_BYTES, Headroom::Left)?;
        Ok(start.map(|start| Self { start, slots, emptied: Vec::new(), next: 0, is_stale: false }))
    }

    /// Queues a chunk's way to `to`. `send` queues on `stream` its copy to the address given, and
    /// gives the event that ends that copy. After a failure both streams must be waited for.
    ///
    /// # Safety
    /// `bytes` at `to` are reserved, and are no more than a chunk. `context` made `self`.
    pub unsafe fn relay(
        &mut self,
        context: &Context,
        stream: Handle<CUstream>,
        (to, bytes): (Address, u64),
        send: impl FnOnce(Address) -> Result<Event, Problem>,
    ) -> Result<(), Problem> {
        if self.next == self.emptied.len() as u64 {
            self.emptied.push(Event::new(context)?);
        }
        let (slot, emptied) =
            (self.start + self.next * SLOT_BYTES, self.emptied[self.next as usize]);
        (self.next, self.is_stale) = ((self.next + 1) % self.slots, false);
        emptied.hold_up(context, stream)?;
        send(slot)?.hold_up(context, context.stream)?;
        // SAFETY: the slot has the chunk by then, and the caller vouches for the target.
        unsafe { context.copy(slot, to, bytes) }?;
        emptied.record(context, context.stream)
    }

    /// # Safety
    /// `context` made `self`, and the main stream waits for every copy into it.
    pub unsafe fn free(self, context: &Context) {
        // SAFETY: the memory and the events are this ring's, and releasing waits for the main stream.
        unsafe {
            context.release(self.start, self.slots * SLOT_BYTES);
            self.emptied.into_iter().for_each(|event| event.destroy(context));
        }
    }
}
