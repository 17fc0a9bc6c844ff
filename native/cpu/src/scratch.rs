//! Each thread's working memory: tile registers, packed operands and partial results.
//!
//! It is always initialised, though with leftovers, so loops may read the lanes that pad a tile.
//! Tile sizes bound how much a kernel takes, whatever the size of its tensors.

use std::cell::Cell;
use std::ptr::NonNull;

use rexla_runtime::{Result, host};

use crate::simd::CACHE_LINE;
use crate::{region, stress};

/// Pages cost nothing until they are touched, so the first block suits nearly every kernel.
const FIRST_BLOCK: usize = 1 << 20;

/// The most that a thread keeps between kernels. It holds the largest block of a product.
const LARGEST_SPARE: usize = 8 << 20;

struct Block {
    start: NonNull<u8>,
    bytes: usize,
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the block owns its region.
        unsafe { region::unmap(self.start.as_ptr(), self.bytes) }
    }
}

struct PoisonedBlock(NonNull<u8>, usize);

impl Drop for PoisonedBlock {
    fn drop(&mut self) {
        // SAFETY: the block owns its memory.
        unsafe { stress::free(self.0.as_ptr(), self.1) }
    }
}

/// A bump allocator. What it hands out lasts as long as it does.
#[derive(Default)]
pub(crate) struct Scratch {
    current: Option<Block>,
    used: usize,
    outgrown: Vec<Block>,
    /// In stress mode, the byte that fills each request, and the blocks that it has filled.
    poison: Option<(u8, Vec<PoisonedBlock>)>,
}

thread_local! {
    static SPARE: Cell<Option<Block>> = const { Cell::new(None) };
}

impl Scratch {
    #[inline]
    pub fn with(body: impl FnOnce(&mut Scratch) -> Result<()>) -> Result<()> {
        let mut scratch = Scratch { current: SPARE.take(), ..Scratch::default() };
        let outcome = body(&mut scratch);
        SPARE.set(scratch.current.filter(|block| block.bytes <= LARGEST_SPARE));
        outcome
    }

    /// Gives each request a block of its own, filled with `byte`.
    pub fn poisoned(byte: u8) -> Self {
        Self { poison: Some((byte, Vec::new())), ..Self::default() }
    }

    /// Memory that starts on a cache line.
    #[inline]
    pub fn take(&mut self, bytes: usize) -> Result<*mut u8> {
        let end = self.used + bytes.next_multiple_of(CACHE_LINE);
        match &self.current {
            Some(block) if end <= block.bytes => {
                Ok(block.start.as_ptr().wrapping_add(std::mem::replace(&mut self.used, end)))
            }
            _ => self.take_from_new_block(bytes, end),
        }
    }

    #[cold]
    fn take_from_new_block(&mut self, bytes: usize, end: usize) -> Result<*mut u8> {
        if let Some((byte, blocks)) = &mut self.poison {
            let start =
                stress::allocate(bytes, *byte).ok_or_else(|| host::shortage(bytes as u64))?;
            blocks.push(PoisonedBlock(start, bytes));
            return Ok(start.as_ptr());
        }
        let bytes = end.next_power_of_two().max(FIRST_BLOCK);
        let start = region::map(bytes).ok_or_else(|| host::shortage(bytes as u64))?;
        self.outgrown.extend(self.current.replace(Block { start, bytes }));
        // A new block is entered at the old offset, so next time everything fits in it.
        Ok(start.as_ptr().wrapping_add(std::mem::replace(&mut self.used, end)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spare_after(bytes: usize) -> Option<usize> {
        Scratch::with(|scratch| scratch.take(bytes).map(drop)).unwrap();
        SPARE.take().map(|block| block.bytes)
    }

    #[test]
    fn a_thread_keeps_only_a_modest_block() {
        assert_eq!(spare_after(LARGEST_SPARE), Some(LARGEST_SPARE));
        assert_eq!(spare_after(LARGEST_SPARE + 1), None);
    }

    #[test]
    fn a_lack_of_room_is_an_error() {
        let error = Scratch::with(|scratch| scratch.take(1 << 60).map(drop)).unwrap_err();
        assert!(matches!(error, rexla_runtime::Error::OutOfMemory { .. }), "{error}");
        assert_eq!(spare_after(1), Some(FIRST_BLOCK));
    }
}
