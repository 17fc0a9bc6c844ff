//! A device's memory: regions taken on demand for its [`Pools`], and given back.
//!
//! Nothing is reserved before the first allocation, unless the user asks for it. Freeing never calls
//! the device, so it is safe in a destructor that must not block.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::bfc::{Bfc, Span};
use crate::loans::Loans;
use crate::pools::{Block, MemoryStatistics, Pool, Pools, block_size};
use crate::queue::Queue;
use crate::{ALIGNMENT, Address, Device, Error, MemoryInfo, Result, heap};

/// A pool keeps up to this many stale bytes inside regions that are in use, so that a light load is
/// left alone. Guessed.
const MAX_STALE_BYTES: u64 = 8 << 20;

pub(crate) struct Memory {
    pub device: Arc<dyn Device>,
    pub loans: Loans,
    pub queue: Arc<Queue>,
    /// Never held during a call to the device.
    state: Mutex<Pools>,
    /// Held while regions are on their way back, so that nobody gives up for want of them. Never
    /// held while the queue is drained, since a job that finds no room takes it.
    releasing: Mutex<()>,
}

impl Memory {
    pub fn new(device: Arc<dyn Device>) -> Self {
        let (loans, queue, releasing) = Default::default();
        let state = Mutex::new(Pools::new(device.page_bytes().is_some()));
        Self { device, loans, queue, state, releasing }
    }

    /// A block that the caller may give the device work on at once.
    #[inline]
    pub fn allocate(&self, bytes: u64) -> Result<Block> {
        let block = self.find(bytes, Pool::of(bytes))?;
        self.drain();
        Ok(block)
    }

    /// A block for queued work, if one is free already. Never calls the device.
    pub fn allocate_now(&self, bytes: u64) -> Option<Block> {
        self.state.lock().take_for(bytes, Pool::of(bytes))
    }

    /// A block for a batch, which is queued or drains the queue before it is issued.
    pub fn allocate_arena(&self, bytes: u64, may_wait: bool) -> Option<Block> {
        match may_wait {
            true => self.find(bytes, Pool::Arenas).ok(),
            false => self.state.lock().take_for(bytes, Pool::Arenas),
        }
    }

    /// Gives the device all work that has been queued. May wait for it.
    pub fn drain(&self) {
        self.queue.drain(self);
    }

    #[inline]
    fn find(&self, bytes: u64, pool: Pool) -> Result<Block> {
        if self.device.wants_exact_regions() {
            return self.allocate_apart(bytes);
        }
        let block = self.state.lock().take_for(bytes, pool);
        block.map_or_else(|| self.make_room(bytes, pool), Ok)
    }

    /// A block for which `pool` has just had no room.
    #[cold]
    fn make_room(&self, bytes: u64, pool: Pool) -> Result<Block> {
        let (size, mut state) = (block_size(bytes), self.state.lock());
        let (roomy, outgrown) = (state.next_region(pool, size), state.is_outgrown(pool, size));
        drop(state);
        if outgrown {
            self.release(&[pool], |pool| pool.take_idle_regions_below(size));
        }
        for region in (roomy > size).then_some(roomy).into_iter().chain([size]) {
            if let Some(block) = self.grow(pool, region, bytes)? {
                return Ok(block);
            }
        }
        if let Some(block) = self.state.lock().take_anywhere(bytes) {
            return Ok(block);
        }
        self.release_idle_regions();
        self.grow(pool, size, bytes)?.ok_or_else(|| self.shortage(bytes))
    }

    /// A block that is a new region of exactly its size.
    pub fn allocate_apart(&self, bytes: u64) -> Result<Block> {
        self.release_idle_regions();
        self.grow(Pool::Apart, bytes, bytes)?.ok_or_else(|| self.shortage(bytes))
    }

    /// Whether a region has any of these addresses.
    pub fn has_any_of(&self, span: std::ops::Range<Address>) -> bool {
        self.state.lock().overlaps(&span)
    }

    /// Waits for all earlier work.
    pub fn finish(&self) -> Result<()> {
        self.drain();
        self.device.synchronize()
    }

    pub fn free(&self, block: Block) {
        self.state.lock().free(block);
    }

    pub fn statistics(&self) -> MemoryStatistics {
        self.state.lock().statistics()
    }

    pub fn regions(&self) -> Vec<(Pool, Vec<Span>)> {
        self.state.lock().regions()
    }

    pub fn reset_peak(&self) {
        self.state.lock().reset_peak();
    }

    /// Adds `bytes` to the limit, which the first call creates, and takes them now if asked to.
    pub fn grant(&self, bytes: u64, preallocate: bool) -> Result<()> {
        let bytes = (bytes / ALIGNMENT).max(1) * ALIGNMENT;
        if preallocate && !self.device.wants_exact_regions() {
            let start = self.device.preallocate(bytes)?.ok_or_else(|| self.shortage(bytes))?;
            let mut state = self.state.lock();
            state.pool(Pool::Kept).add_region(start, bytes, 0);
            state.reserved += bytes;
        }
        *self.state.lock().limit.get_or_insert(0) += bytes;
        Ok(())
    }

    /// Gives back all that is free now.
    pub fn release_idle_regions(&self) {
        self.loans.close_retired(self);
        self.device.trim(false);
        self.release(&Pool::GIVEN_BACK, Bfc::take_idle_regions);
        if let Some(page) = self.device.page_bytes() {
            self.release(&Pool::ON_DEMAND, |pool| pool.take_free_pages(page, false));
        }
    }

    /// Gives back what has been free ever since the call before.
    pub fn release_stale_regions(&self) {
        self.loans.close_retired(self);
        self.device.trim(true);
        let page = self.device.page_bytes();
        self.release_unqueued(&Pool::GIVEN_BACK, |pool| {
            let mut stale = pool.take_stale_regions();
            if let Some(page) = page.filter(|_| pool.stale_bytes() > MAX_STALE_BYTES) {
                stale.extend(pool.take_free_pages(page, true));
            }
            pool.mark_stale();
            stale
        });
        heap::trim();
    }

    pub fn explain(&self, error: Error) -> Error {
        if error == Error::DRIVER_OUT_OF_MEMORY { self.shortage(0) } else { error }
    }

    /// Takes a region whose start is a block of `bytes`, if there is room for it.
    fn grow(&self, pool: Pool, region: u64, bytes: u64) -> Result<Option<Block>> {
        // A host grants more than it has. Pages that are reserved but untouched still look free.
        let info = self.device.is_host().then(|| self.device.memory_info()).flatten();
        let MemoryInfo { total, free } =
            info.unwrap_or(MemoryInfo { total: u64::MAX, free: u64::MAX });
        let mut state = self.state.lock();
        let most = state.limit.map_or(total, |limit| limit.min(total));
        if region > free.min(most.saturating_sub(state.reserved)) {
            return Ok(None);
        }
        state.reserved += region;
        drop(state);
        let start = self.device.reserve(region);
        let mut state = self.state.lock();
        let Ok(Some(address)) = start else {
            state.reserved -= region;
            return start.map(|_| None);
        };
        state.pool(pool).add_region(address, region, block_size(bytes).min(region));
        Ok(Some(state.count(Block { address, bytes, pool })))
    }

    /// Gives back all that `take` picks.
    fn release(&self, pools: &[Pool], take: impl Fn(&mut Bfc) -> Vec<(Address, u64)>) {
        if !self.release_unqueued(pools, &take) {
            self.drain();
            self.release_unqueued(pools, &take);
        }
    }

    /// Gives back what `take` picks, but for regions that a queued job will use, and says whether
    /// there were none of those. It never drains the queue, so a job can call it.
    pub fn release_unqueued(
        &self,
        pools: &[Pool],
        take: impl Fn(&mut Bfc) -> Vec<(Address, u64)>,
    ) -> bool {
        let (_releasing, mut all) = (self.releasing.lock(), true);
        for &pool in pools {
            let regions = take(self.state.lock().pool(pool));
            // A run holds its buffers until its job is posted, so no later job has these regions.
            let queued = if regions.is_empty() { Vec::new() } else { self.queue.addresses() };
            for (start, bytes) in regions {
                let first = queued.get(queued.partition_point(|&address| address < start));
                if first.is_some_and(|address| address - start < bytes) {
                    self.state.lock().pool(pool).add_region(start, bytes, 0);
                    all = false;
                    continue;
                }
                // SAFETY: the range came from `reserve`, whole or as pages that the device takes
                // back. It has no block in use and has been forgotten.
                unsafe { self.device.release(start, bytes) };
                self.state.lock().reserved -= bytes;
                // The records of its buffers were on the heap.
                heap::note_use();
            }
        }
        all
    }

    /// The most that it could ever hold.
    pub(crate) fn capacity(&self) -> u64 {
        let bounds = [self.device.memory_info().map(|info| info.total), self.state.lock().limit];
        bounds.into_iter().flatten().min().unwrap_or(u64::MAX)
    }

    fn shortage(&self, requested: u64) -> Error {
        let info = self.device.memory_info();
        let MemoryStatistics { in_use, reserved, largest_free_block, .. } = self.statistics();
        let bounds = [info.map(|info| info.total), self.state.lock().limit];
        let allowed = bounds.into_iter().flatten().map(|most| most.saturating_sub(reserved));
        let unreserved = allowed.chain(info.map(|info| info.free)).min().unwrap_or(0);
        Error::OutOfMemory {
            requested,
            in_use,
            reserved,
            free: reserved.saturating_sub(in_use) + unreserved,
            largest_free_block: largest_free_block.max(unreserved),
        }
    }
}

impl Drop for Memory {
    /// Every buffer holds its `Memory`, so all regions are idle by now.
    fn drop(&mut self) {
        self.queue.stop(Duration::ZERO);
        self.drain();
        self.release_idle_regions();
        self.release(&[Pool::Kept], Bfc::take_idle_regions);
    }
}
