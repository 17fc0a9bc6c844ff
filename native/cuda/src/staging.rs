//! Transfers through page-locked host memory: a ring for small writes, a piece for each small read
//! in progress, and a [`DoubleBuffer`] for each direction.
//!
//! The driver does not promise to have read ordinary memory when an asynchronous copy returns, so
//! a write from it must wait for the stream. A read into it waits inside the driver, where it can
//! hold up other threads' launches. Here a read waits for kernels with no lock held.

use std::ptr::null_mut;

use once_cell::sync::OnceCell;
use parking_lot::Mutex;
use rexla_runtime::Address;

use crate::api::Api;
use crate::cause::Problem;
use crate::context::{Context, Handle};
use crate::double_buffer::DoubleBuffer;

/// Guessed.
const RING_BYTES: usize = 4 << 20;
const MAX_SMALL_BYTES: usize = RING_BYTES / 8;
const CACHE_LINE: usize = 64;

#[derive(Default)]
pub(crate) struct Staging {
    /// Absent if the system would not lock the pages.
    ring: Option<Handle<*mut u8>>,
    /// Queued copies read only the bytes before this offset.
    used: Mutex<usize>,
    /// Those of [`MAX_SMALL_BYTES`] that no read is using.
    pieces: Mutex<Vec<Handle<*mut u8>>>,
    /// Each is made for the first large transfer.
    uploads: OnceCell<Mutex<DoubleBuffer>>,
    downloads: OnceCell<Mutex<DoubleBuffer>>,
}

impl Staging {
    /// Allocates in the calling thread's context.
    pub fn new(api: &Api) -> Self {
        Self { ring: pin(api, RING_BYTES), ..Self::default() }
    }

    /// # Safety
    /// `context` is the one that owns `self`, no copy is queued, and none follows.
    pub unsafe fn free(&self, context: &Context) {
        for memory in self.pieces.lock().iter().chain(&self.ring) {
            // SAFETY: it came from `cuMemHostAlloc`, and the caller vouches for the rest.
            context.clean_up(|api| unsafe { api.cuMemFreeHost(memory.0.cast()) });
        }
        for buffer in [&self.uploads, &self.downloads].into_iter().filter_map(OnceCell::get) {
            // SAFETY: the caller vouches for it.
            unsafe { buffer.lock().free(context) };
        }
    }

    /// As [`Device::trim`](rexla_runtime::Device::trim).
    pub fn trim(&self, context: &Context, only_stale: bool) {
        let Some(uploads) = self.uploads.get() else { return };
        // What an upload is using is not stale.
        let uploads = if only_stale { uploads.try_lock() } else { Some(uploads.lock()) };
        uploads.into_iter().for_each(|mut uploads| uploads.trim(context, only_stale));
    }

    /// Waits for the work that has been queued so far and for no other, and fills `data`.
    ///
    /// # Safety
    /// The bytes at `from` are reserved and written, and `context` is the one that owns `self`.
    pub unsafe fn read(
        &self,
        context: &Context,
        from: Address,
        data: &mut [u8],
    ) -> Result<(), Problem> {
        if let Some(buffer) = double_buffer(&self.downloads, context, data.len()) {
            context.synchronize()?;
            // SAFETY: the caller vouches for the range, and the wait ended the work that wrote it.
            return unsafe { buffer.lock().read(context, from, data) };
        }
        let (api, bytes) = (context.enter()?, data.len());
        let fetch = |to: *mut u8| {
            // SAFETY: the caller vouches for the source, and both paths below have room at `to`.
            unsafe { api.cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, context.stream.0) }?;
            context.synchronize()
        };
        let Some(piece) = (bytes <= MAX_SMALL_BYTES).then(|| self.take_piece(api)).flatten() else {
            // Such a copy has ended when its call returns, so `data` is safe even if the wait fails.
            return context.synchronize().and_then(|()| fetch(data.as_mut_ptr()));
        };
        // SAFETY: the copy to the piece has ended, and the piece is this read's.
        let outcome = fetch(piece.0).map(|()| unsafe { piece.0.copy_to(data.as_mut_ptr(), bytes) });
        // After a failure the copy may still be queued, but the next one is behind it in the stream.
        self.pieces.lock().push(piece);
        outcome
    }

    fn take_piece(&self, api: &Api) -> Option<Handle<*mut u8>> {
        let spare = self.pieces.lock().pop();
        spare.or_else(|| pin(api, MAX_SMALL_BYTES))
    }

    /// Queues a copy to the card, and returns once `data` is no longer needed.
    ///
    /// # Safety
    /// The bytes at `to` are reserved, and `context` is the one that owns `self`.
    pub unsafe fn write(
        &self,
        context: &Context,
        to: Address,
        data: &[u8],
    ) -> rexla_runtime::Result<()> {
        if let Some(buffer) = double_buffer(&self.uploads, context, data.len()) {
            // SAFETY: the contract is the same.
            return Ok(unsafe { buffer.lock().write(context, to, data) }?);
        }
        let api = context.enter()?;
        let enqueue = |from: *const u8| {
            // SAFETY: both paths below keep the bytes at `from` unchanged until the stream is done.
            unsafe { api.cuMemcpyHtoDAsync_v2(to, from.cast(), data.len(), context.stream.0) }
        };
        let Some(ring) = self.ring.filter(|_| data.len() <= MAX_SMALL_BYTES) else {
            enqueue(data.as_ptr())?;
            return Ok(context.synchronize()?);
        };
        let mut used = self.used.lock();
        if *used + data.len() > RING_BYTES {
            context.synchronize()?;
            *used = 0;
        }
        // SAFETY: the range is inside the ring, no queued copy reads it, and the lock is held.
        let slot = unsafe {
            let slot = ring.0.add(*used);
            slot.copy_from_nonoverlapping(data.as_ptr(), data.len());
            slot
        };
        *used += data.len().next_multiple_of(CACHE_LINE);
        Ok(enqueue(slot)?)
    }
}

/// `None` if the system will not lock the pages.
fn pin(api: &Api, bytes: usize) -> Option<Handle<*mut u8>> {
    let mut memory = null_mut();
    // SAFETY: the pointer is valid for a write.
    let pinned = unsafe { api.cuMemHostAlloc(&mut memory, bytes, 0) };
    pinned.inspect_err(unstaged).ok().map(|()| Handle(memory.cast()))
}

/// `None` for a small transfer, or if the system will not lock the pages.
fn double_buffer<'a>(
    cell: &'a OnceCell<Mutex<DoubleBuffer>>,
    context: &Context,
    bytes: usize,
) -> Option<&'a Mutex<DoubleBuffer>> {
    let made = || cell.get_or_try_init(|| DoubleBuffer::new(context).map(Mutex::new));
    (bytes > MAX_SMALL_BYTES).then(made)?.inspect_err(unstaged).ok()
}

fn unstaged(problem: &Problem) {
    tracing::debug!("a transfer will use ordinary memory and wait: {problem}");
}
