//! Memory of its own on the card, in which a kernel is tried before any program uses it.
//!
//! It is one allocation, outside the allocator and its statistics, with a gap before, between and
//! after the kernel's buffers. The scratch memory is the last of those.

use std::ops::Range;

use rexla_ir::Kernel;
use rexla_runtime::{ALIGNMENT, Address, Program, Result};

use crate::context::Context;
use crate::launch::Launches;

/// An overrun that starts at a buffer's edge lands here. Guessed.
const GAP_BYTES: usize = 4096;

pub(super) struct Layout {
    /// The bytes of each buffer, and then of the scratch memory.
    pub buffers: Vec<Range<usize>>,
    pub bytes: usize,
}

impl Layout {
    /// Room for any of `programs`, which run `kernel`.
    pub fn new(kernel: &Kernel, programs: &[&Launches]) -> Self {
        let sizes =
            kernel.buffers.iter().map(|buffer| buffer.elements as usize * buffer.dtype.bytes());
        Self::of_sizes(sizes, programs)
    }

    /// Room for any of `programs`, whose buffers have these sizes in bytes.
    pub fn of_sizes(sizes: impl Iterator<Item = usize>, programs: &[&Launches]) -> Self {
        let scratch = programs.iter().map(|program| program.scratch_bytes() as usize).max();
        let mut bytes = GAP_BYTES;
        let place = |size: usize| {
            let start = bytes;
            bytes = (start + size + GAP_BYTES).next_multiple_of(ALIGNMENT as usize);
            start..start + size
        };
        Self { buffers: sizes.chain(scratch).map(place).collect(), bytes }
    }
}

/// Memory straight from the driver. Dropping it waits for the card.
pub(super) struct Allocation<'a> {
    context: &'a Context,
    pub start: Address,
    bytes: u64,
}

impl<'a> Allocation<'a> {
    pub fn new(context: &'a Context, bytes: u64) -> Result<Self> {
        Ok(Self { context, start: context.reserve(bytes)?, bytes })
    }
}

impl Drop for Allocation<'_> {
    fn drop(&mut self) {
        // SAFETY: the memory is this allocation's.
        unsafe { self.context.release(self.start, self.bytes) }
    }
}

pub(super) struct Trial<'a> {
    layout: &'a Layout,
    memory: Allocation<'a>,
}

impl<'a> Trial<'a> {
    pub fn new(context: &'a Context, layout: &'a Layout) -> Result<Self> {
        Ok(Self { layout, memory: Allocation::new(context, layout.bytes as u64)? })
    }

    /// Fills all of the memory by repeating `pattern`.
    pub fn fill(&self, pattern: &[u8]) -> Result<()> {
        let (context, bytes) = (self.memory.context, self.layout.bytes);
        let mut done = pattern.len().min(bytes);
        // SAFETY: the ranges are inside the allocation, and each copy reads only what is filled.
        unsafe {
            context.staging.write(context, self.memory.start, &pattern[..done])?;
            while done < bytes {
                let (to, more) = (self.memory.start + done as u64, done.min(bytes - done));
                context.copy(self.memory.start, to, more as u64)?;
                done += more;
            }
        }
        Ok(())
    }

    /// Launches one of the layout's programs so many times. The memory has been filled.
    pub fn launch(&self, program: &Launches, times: u32) -> Result<()> {
        let count = self.layout.buffers.len() - usize::from(program.scratch_bytes() == 0);
        let places = self.layout.buffers[..count].iter();
        let addresses: Vec<Address> =
            places.map(|place| self.memory.start + place.start as u64).collect();
        // SAFETY: the layout has each buffer at its size, and nothing else uses this memory.
        (0..times).try_for_each(|_| unsafe { program.launch(&addresses) })
    }

    pub fn contents(&self) -> Result<Vec<u8>> {
        let mut contents = vec![0; self.layout.bytes];
        // SAFETY: the range is the allocation, which has been filled.
        unsafe { self.memory.context.read(self.memory.start, &mut contents) }.map(|()| contents)
    }
}
