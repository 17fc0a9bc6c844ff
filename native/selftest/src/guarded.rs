//! A device whose every buffer, working memory included, lies between guard bytes.
//!
//! Guards and new buffers are poisoned. A kernel that reads either spoils its results, and one that
//! writes a guard is caught when the buffer is released or [`Guarded::take_overrun`] looks.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rexla_ir::Kernel;
use rexla_ir::routine::Call;
use rexla_runtime::{Address, CodeCache, Device, Program, Result, Target};

/// A multiple of the alignment. An overrun that starts at a buffer's edge lands here.
const GUARD_BYTES: u64 = 4096;

/// All bits set is a NaN in every float type.
const POISON: u8 = 0xFF;

pub struct Guarded {
    device: Arc<dyn Device>,
    /// The size of each buffer that is reserved now.
    live: Mutex<HashMap<Address, u64>>,
    overrun: Mutex<Option<String>>,
}

impl Guarded {
    pub fn new(device: Arc<dyn Device>) -> Self {
        Self { device, live: Mutex::default(), overrun: Mutex::default() }
    }

    /// The first write to a guard since the call before.
    pub fn take_overrun(&self) -> Result<Option<String>> {
        self.live.lock().iter().try_for_each(|(&buffer, &bytes)| self.inspect(buffer, bytes))?;
        Ok(self.overrun.lock().take())
    }

    /// Notes and repairs a damaged guard of a live buffer, so that the next case is not blamed.
    fn inspect(&self, buffer: Address, bytes: u64) -> Result<()> {
        for (side, guard) in [("before", buffer - GUARD_BYTES), ("after", buffer + bytes)] {
            let mut found = [0; GUARD_BYTES as usize];
            // SAFETY: both guards are part of the buffer's allocation, and `reserve` wrote them.
            unsafe { self.device.read(guard, &mut found) }?;
            if let count @ 1.. = found.iter().filter(|&&byte| byte != POISON).count() {
                let text = format!("{count} bytes were written {side} a buffer of {bytes} bytes");
                self.overrun.lock().get_or_insert(text);
                // SAFETY: as above.
                unsafe { self.device.write(guard, &[POISON; GUARD_BYTES as usize]) }?;
            }
        }
        Ok(())
    }
}

impl Device for Guarded {
    fn target(&self) -> Target {
        self.device.target()
    }

    fn is_host(&self) -> bool {
        false
    }

    fn wants_exact_regions(&self) -> bool {
        true
    }

    fn reserve(&self, bytes: u64) -> Result<Option<Address>> {
        let whole = bytes + 2 * GUARD_BYTES;
        let Some(start) = self.device.reserve(whole)? else { return Ok(None) };
        // SAFETY: the range is the new allocation, which nothing else knows of.
        unsafe {
            let poisoned = self.device.write(start, &vec![POISON; whole as usize]);
            poisoned.inspect_err(|_| self.device.release(start, whole))?;
        }
        self.live.lock().insert(start + GUARD_BYTES, bytes);
        Ok(Some(start + GUARD_BYTES))
    }

    unsafe fn release(&self, region: Address, bytes: u64) {
        self.live.lock().remove(&region);
        // A card that cannot be read fails the case at its next call.
        let _ = self.inspect(region, bytes);
        // SAFETY: this is the allocation that `reserve` made for the region.
        unsafe { self.device.release(region - GUARD_BYTES, bytes + 2 * GUARD_BYTES) }
    }

    unsafe fn write(&self, to: Address, data: &[u8]) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { self.device.write(to, data) }
    }

    unsafe fn read(&self, from: Address, data: &mut [u8]) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { self.device.read(from, data) }
    }

    unsafe fn copy(&self, from: Address, to: Address, bytes: u64) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { self.device.copy(from, to, bytes) }
    }

    fn synchronize(&self) -> Result<()> {
        self.device.synchronize()
    }

    fn load(&self, kernels: &[Arc<Kernel>], cache: &CodeCache) -> Result<Vec<Box<dyn Program>>> {
        self.device.load(kernels, cache)
    }

    fn load_routine(&self, call: &Call, cache: &CodeCache) -> Result<Box<dyn Program>> {
        self.device.load_routine(call, cache)
    }
}
