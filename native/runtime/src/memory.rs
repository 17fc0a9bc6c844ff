//! A device's memory: regions taken on demand, and carved up by [`Bfc`].
//!
//! Nothing is reserved before the first allocation. Freeing never calls the device, so it is safe
//! in a destructor that must not block. Idle regions go back when a request fits none of them.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::bfc::Bfc;
use crate::{ALIGNMENT, Address, Device, Error, Result};

/// A new region is as large as all the others together, within these bounds, or as the request.
const SMALLEST_REGION: u64 = 2 << 20;
const LARGEST_SPECULATIVE_REGION: u64 = 256 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryStatistics {
    pub in_use: u64,
    pub peak_in_use: u64,
    /// Bytes taken from the system, in use or not.
    pub reserved: u64,
    pub largest_free_block: u64,
}

#[derive(Default)]
struct State {
    blocks: Bfc,
    in_use: u64,
    peak_in_use: u64,
    reserved: u64,
}

impl State {
    fn count_in_use(&mut self, bytes: u64) {
        self.in_use += bytes;
        self.peak_in_use = self.peak_in_use.max(self.in_use);
    }
}

pub(crate) struct Memory {
    pub device: Arc<dyn Device>,
    state: Mutex<State>,
}

impl Memory {
    pub fn new(device: Arc<dyn Device>) -> Self {
        Self { device, state: Mutex::default() }
    }

    pub fn allocate(&self, bytes: u64) -> Result<Address> {
        let block = block_size(bytes);
        if self.device.wants_exact_regions() {
            return self.grow(bytes, &[bytes]);
        }
        let mut state = self.state.lock();
        if let Some(address) = state.blocks.allocate(block) {
            state.count_in_use(block);
            return Ok(address);
        }
        let roomy = state.reserved.clamp(SMALLEST_REGION, LARGEST_SPECULATIVE_REGION);
        drop(state);
        if roomy > block { self.grow(block, &[roomy, block]) } else { self.grow(block, &[block]) }
    }

    pub fn free(&self, address: Address, bytes: u64) {
        let mut state = self.state.lock();
        state.blocks.free(address);
        state.in_use -= block_size(bytes);
    }

    pub fn statistics(&self) -> MemoryStatistics {
        let state = self.state.lock();
        let State { in_use, peak_in_use, reserved, .. } = *state;
        let largest_free_block = state.blocks.largest_free_block();
        MemoryStatistics { in_use, peak_in_use, reserved, largest_free_block }
    }

    /// Takes a region of the first of `sizes` that the device has room for, with `used` bytes in use.
    fn grow(&self, used: u64, sizes: &[u64]) -> Result<Address> {
        self.release_idle_regions();
        for &bytes in sizes {
            if let Some(start) = self.device.reserve(bytes)? {
                let mut state = self.state.lock();
                state.blocks.add_region(start, bytes, used);
                state.reserved += bytes;
                state.count_in_use(block_size(used));
                return Ok(start);
            }
        }
        let MemoryStatistics { in_use, reserved, .. } = self.statistics();
        Err(Error::OutOfMemory { requested: used, in_use, reserved })
    }

    fn release_idle_regions(&self) {
        let mut state = self.state.lock();
        let idle = state.blocks.take_idle_regions();
        state.reserved -= idle.iter().map(|(_, bytes)| bytes).sum::<u64>();
        drop(state);
        for (start, bytes) in idle {
            // SAFETY: the region came from `reserve`, and with no block in use it has been forgotten.
            unsafe { self.device.release(start, bytes) };
        }
    }
}

impl Drop for Memory {
    /// Every buffer holds its `Memory`, so all regions are idle by now.
    fn drop(&mut self) {
        self.release_idle_regions();
    }
}

fn block_size(bytes: u64) -> u64 {
    bytes.next_multiple_of(ALIGNMENT)
}
