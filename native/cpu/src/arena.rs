//! A bump allocator over the thread's [scratch memory](rexla_host::Scratch), for tile registers,
//! packed operands and partial results. A launch needs dozens of those, and frees them all at once.
//!
//! The memory is always initialised, though with leftovers, so loops may read the lanes that pad a
//! tile. Tile sizes bound how much a kernel takes, whatever the size of its tensors.

use std::ptr;

use rexla_runtime::{Result, host};
use smallvec::SmallVec;

use crate::simd::CACHE_LINE;

/// Blocks are multiples of this. Guessed: one suits nearly every kernel, and its pages cost nothing
/// until they are touched.
const BLOCK_BYTES: usize = 1 << 20;

/// What it hands out lasts as long as it does.
#[derive(Default)]
pub(crate) struct Arena {
    blocks: SmallVec<[rexla_host::Scratch<'static>; 1]>,
    /// The unused end of the last block.
    next: *mut u8,
    free: usize,
    poison: Option<u8>,
}

impl Arena {
    /// For stress mode: gives each request a block of its own, filled with `byte`.
    pub fn poisoned(byte: u8) -> Self {
        Self { poison: Some(byte), ..Self::default() }
    }

    /// Memory that starts on a cache line.
    #[inline]
    pub fn take(&mut self, bytes: usize) -> Result<*mut u8> {
        if bytes >= self.free {
            self.grow(bytes)?;
        }
        let taken = bytes.next_multiple_of(CACHE_LINE).min(self.free);
        self.free -= taken;
        let next = self.next.wrapping_add(taken);
        Ok(std::mem::replace(&mut self.next, next))
    }

    fn grow(&mut self, bytes: usize) -> Result<()> {
        let block = match self.poison {
            Some(byte) => rexla_host::Scratch::poisoned(bytes, byte),
            None => rexla_host::Scratch::new::<u8>(bytes.max(1).next_multiple_of(BLOCK_BYTES)),
        };
        let mut block = block.map_err(|_| host::shortage(bytes as u64))?;
        let memory = ptr::from_mut(block.elements_mut::<u8>());
        (self.next, self.free) = (memory.cast(), memory.len());
        self.blocks.push(block);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lack_of_memory_is_an_error_and_the_thread_keeps_its_block() {
        let first = Arena::default().take(1).unwrap();
        let error = Arena::default().take(1 << 60).unwrap_err();
        assert!(matches!(error, rexla_runtime::Error::OutOfMemory { .. }), "{error}");
        assert_eq!(Arena::default().take(BLOCK_BYTES).unwrap(), first);
    }
}
