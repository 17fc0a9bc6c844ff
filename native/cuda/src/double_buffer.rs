//! Double buffering: large transfers go in chunks through two pieces of page-locked memory. The
//! card copies one piece while the host copies the other, on a stream that kernels do not hold up.

use std::ptr::null_mut;

use cudarc::driver::sys::CUstream;
use rexla_runtime::Address;

use crate::cause::Problem;
use crate::context::{Context, Handle};
use crate::fence::{Event, Fence};
use crate::upload_ring::{CHUNK_BYTES, UploadRing};

/// For one direction. Every method takes the context that made it.
pub(crate) struct DoubleBuffer {
    memory: Handle<*mut u8>,
    stream: Handle<CUstream>,
    /// For each piece, the end of the last copy that used it.
    events: Vec<Event>,
    /// The piece that the next write starts with.
    turn: usize,
    /// Set during a write. After one that failed, a copy may be queued with no event behind it.
    unsettled: bool,
    /// Taken when a write finds the card busy.
    ring: Option<UploadRing>,
}

impl DoubleBuffer {
    pub fn new(context: &Context) -> Result<Self, Problem> {
        let mut memory = null_mut();
        // SAFETY: the pointer is valid for a write.
        unsafe { context.enter()?.cuMemHostAlloc(&mut memory, 2 * CHUNK_BYTES, 0) }?;
        let (memory, stream, events) = (Handle(memory.cast()), Handle(null_mut()), Vec::new());
        let mut buffer = Self { memory, stream, events, turn: 0, unsettled: false, ring: None };
        let made = context.new_stream().and_then(|stream| {
            buffer.stream = stream;
            (0..2).try_for_each(|_| Event::new(context).map(|event| buffer.events.push(event)))
        });
        // SAFETY: nothing has used it.
        made.inspect_err(|_| unsafe { buffer.free(context) }).map(|()| buffer)
    }

    /// # Safety
    /// No copy is queued, and none follows.
    pub unsafe fn free(&mut self, context: &Context) {
        self.trim(context, false);
        // SAFETY: each came from the driver, and the caller vouches for the rest.
        unsafe {
            self.events.iter().for_each(|event| event.destroy(context));
            if !self.stream.0.is_null() {
                context.clean_up(|api| api.cuStreamDestroy_v2(self.stream.0));
            }
            context.clean_up(|api| api.cuMemFreeHost(self.memory.0.cast()));
        }
    }

    /// As [`Device::trim`](rexla_runtime::Device::trim).
    pub fn trim(&mut self, context: &Context, only_stale: bool) {
        let Some(ring) = &mut self.ring else { return };
        let goes = std::mem::replace(&mut ring.is_stale, true) || !only_stale;
        if goes && self.settle(context).is_ok() {
            // SAFETY: after a write that succeeded, the main stream waits for each of its copies.
            self.ring.take().into_iter().for_each(|ring| unsafe { ring.free(context) });
        }
    }

    /// Returns once `data` is no longer needed. The last chunks may still be queued.
    ///
    /// # Safety
    /// The bytes at `to` are reserved.
    pub unsafe fn write(
        &mut self,
        context: &Context,
        to: Address,
        data: &[u8],
    ) -> Result<(), Problem> {
        self.settle(context)?;
        let (api, main, side) = (context.enter()?, context.stream, self.stream);
        // SAFETY: the stream lives as long as the context.
        let is_busy = !unsafe { api.is_idle(main.0) }?;
        if is_busy && self.ring.is_none() {
            self.ring = UploadRing::new(context)?;
        }
        self.unsettled = true;
        for (at, chunk) in data.chunks(CHUNK_BYTES).enumerate() {
            let ((piece, event), to) = (self.piece(self.turn), to + (at * CHUNK_BYTES) as u64);
            self.turn ^= 1;
            event.wait(context)?;
            // SAFETY: no copy uses the piece now, and it holds a chunk. So does each target.
            unsafe {
                piece.copy_from_nonoverlapping(chunk.as_ptr(), chunk.len());
                let send = |to, stream: Handle<CUstream>| {
                    api.cuMemcpyHtoDAsync_v2(to, piece.cast(), chunk.len(), stream.0)?;
                    event.record(context, stream).map(|()| event)
                };
                let target = (to, chunk.len() as u64);
                match self.ring.as_mut().filter(|_| is_busy) {
                    Some(ring) => ring.relay(context, side, target, |slot| send(slot, side))?,
                    None => drop(send(to, main)?),
                }
            }
        }
        self.unsettled = false;
        Ok(())
    }

    /// Waits for no work of the main stream.
    ///
    /// # Safety
    /// The bytes at `from` are reserved, and the work that wrote them has finished.
    pub unsafe fn read(
        &mut self,
        context: &Context,
        from: Address,
        data: &mut [u8],
    ) -> Result<(), Problem> {
        let (api, bytes) = (context.enter()?, data.len());
        let request = |at: usize| {
            let ((piece, event), offset) = (self.piece(at), at * CHUNK_BYTES);
            let Some(left @ 1..) = bytes.checked_sub(offset) else { return Ok(()) };
            let (from, length) = (from + offset as u64, left.min(CHUNK_BYTES));
            // SAFETY: the host is done with the piece, and the stream orders the card's uses of it,
            // those of a read that failed included.
            unsafe { api.cuMemcpyDtoHAsync_v2(piece.cast(), from, length, self.stream.0) }?;
            event.record(context, self.stream)
        };
        request(0)?;
        for (at, chunk) in data.chunks_mut(CHUNK_BYTES).enumerate() {
            request(at + 1)?;
            let (piece, event) = self.piece(at);
            event.wait(context)?;
            // SAFETY: after the wait the piece holds this chunk.
            unsafe { piece.copy_to_nonoverlapping(chunk.as_mut_ptr(), chunk.len()) };
        }
        Ok(())
    }

    fn settle(&mut self, context: &Context) -> Result<(), Problem> {
        if self.unsettled {
            Fence::after(context, self.stream)?.wait()?;
            context.synchronize()?;
        }
        self.unsettled = false;
        Ok(())
    }

    fn piece(&self, turn: usize) -> (*mut u8, Event) {
        (self.memory.0.wrapping_add(turn % 2 * CHUNK_BYTES), self.events[turn % 2])
    }
}
