//! Allocation and copies, with the driver's rules for when a copy has finished.
//!
//! A copy from pageable memory reads it at once, but reaches the device only in stream order, even
//! in the synchronous form. A copy to pageable memory always waits, and no thread can queue work
//! meanwhile. Asynchronous copies touch pinned memory only when they run. A synchronous form is one
//! whose `stream` is `None`.

use super::Handle;
use super::context::Context;
use super::stream::NULL_STREAM;
use super::work::Work;
use crate::heap::{Allocation, Origin};
use crate::status::{Outcome, Status, require};

impl Context {
    pub fn free_bytes(&self) -> u64 {
        self.config.available().saturating_sub(self.heap.used() + self.driver_bytes())
    }

    pub(super) fn require_room(&self, bytes: u64) -> Outcome {
        if bytes > self.free_bytes() {
            require(self.config.overcommits, Status::OUT_OF_MEMORY)?;
            self.config.monitor.lock().totals.overcommitted_allocations += 1;
        }
        Ok(())
    }

    pub fn allocate(&mut self, size: u64, origin: Origin) -> Outcome<u64> {
        require(size > 0, Status::INVALID_VALUE)?;
        self.require_room(if origin == Origin::Pinned { 0 } else { size })?;
        Ok(self.heap.insert(Allocation::new(size, origin).ok_or(Status::OUT_OF_MEMORY)?))
    }

    /// Waits for all work first, as the real calls do.
    pub fn free(&mut self, address: u64, origin: Origin) -> Outcome {
        if address != 0 {
            require(self.heap.origin(address) == Some(origin), Status::INVALID_VALUE)?;
            self.synchronise()?;
            self.heap.remove(address);
        }
        Ok(())
    }

    fn check(&self, address: u64, length: usize) -> Outcome {
        require(length == 0 || self.heap.span(address, length).is_some(), Status::INVALID_VALUE)
    }

    pub fn is_pinned(&self, host: u64) -> bool {
        self.heap.span(host, 1).is_some_and(|span| span.allocation.origin == Origin::Pinned)
    }

    pub fn upload(&mut self, target: u64, bytes: &[u8], stream: Option<Handle>) -> Outcome {
        self.check(target, bytes.len())?;
        if stream.is_none() {
            self.synchronise_stream(NULL_STREAM)?;
        }
        self.enqueue(stream.unwrap_or(NULL_STREAM), Work::Write { target, bytes: bytes.to_vec() })
    }

    pub fn download(&mut self, bytes: &mut [u8], source: u64, stream: Option<Handle>) -> Outcome {
        self.check(source, bytes.len())?;
        let waited = self.synchronise_stream(stream.unwrap_or(NULL_STREAM));
        let thread = std::thread::current().id();
        match waited {
            Err(Status::BLOCKED) => self.pageable_readers.insert(thread),
            _ => self.pageable_readers.remove(&thread),
        };
        waited?;
        self.heap.span(source, bytes.len()).ok_or(Status::INVALID_VALUE)?.read(bytes);
        Ok(())
    }

    /// A copy within device and pinned memory. Between two device addresses it never waits.
    pub fn copy(
        &mut self,
        target: u64,
        source: u64,
        length: usize,
        stream: Option<Handle>,
    ) -> Outcome {
        self.check(target, length)?;
        self.check(source, length)?;
        if length > 0 {
            self.enqueue(stream.unwrap_or(NULL_STREAM), Work::Copy { target, source, length })?;
        }
        if stream.is_none() && (self.is_pinned(target) || self.is_pinned(source)) {
            self.synchronise_stream(NULL_STREAM)?;
        }
        Ok(())
    }

    /// Writes `count` elements of `size` bytes, which `pattern` repeats.
    pub fn fill(
        &mut self,
        target: u64,
        pattern: [u8; 4],
        size: usize,
        count: usize,
        stream: Handle,
    ) -> Outcome {
        let length = count.checked_mul(size).ok_or(Status::INVALID_VALUE)?;
        require(target.is_multiple_of(size as u64), Status::INVALID_VALUE)?;
        self.check(target, length)?;
        if length == 0 {
            Ok(())
        } else {
            self.enqueue(stream, Work::Fill { target, pattern, length })
        }
    }
}
