//! Memory of its own on the card, in which a kernel is tried before any program uses it.
//!
//! It is one allocation, outside the allocator and its statistics, with a gap before, between and
//! after the kernel's buffers. The working memory is the last of those.

use std::ops::Range;

use rexla_ir::Kernel;
use rexla_runtime::{ALIGNMENT, Address, Program, Result};

use crate::context::Context;

/// An overrun that starts at a buffer's edge lands here.
const GAP_BYTES: usize = 4096;

pub(super) struct Layout {
    /// The bytes of each buffer, and then of the working memory.
    pub buffers: Vec<Range<usize>>,
    pub bytes: usize,
}

impl Layout {
    /// Room for any of `programs`, which run `kernel`.
    pub fn new(kernel: &Kernel, programs: &[&dyn Program]) -> Self {
        let sizes =
            kernel.buffers.iter().map(|buffer| buffer.elements as usize * buffer.dtype.bytes());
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

pub(super) struct Trial<'a> {
    context: &'a Context,
    layout: &'a Layout,
    start: Address,
}

impl<'a> Trial<'a> {
    pub fn new(context: &'a Context, layout: &'a Layout) -> Result<Self> {
        Ok(Self { context, layout, start: context.reserve(layout.bytes as u64)? })
    }

    /// Fills all of the memory by repeating `pattern`.
    pub fn fill(&self, pattern: &[u8]) -> Result<()> {
        let (context, bytes) = (self.context, self.layout.bytes);
        let mut done = pattern.len().min(bytes);
        // SAFETY: the ranges are inside the allocation, and each copy reads only what is filled.
        unsafe {
            context.staging.write(context, self.start, &pattern[..done])?;
            while done < bytes {
                let (to, more) = (self.start + done as u64, done.min(bytes - done));
                context.copy(self.start, to, more as u64)?;
                done += more;
            }
        }
        Ok(())
    }

    /// Launches one of the layout's programs so many times, and waits. The memory has been filled.
    pub fn run(&self, program: &dyn Program, times: u32) -> Result<()> {
        let count = self.layout.buffers.len() - usize::from(program.scratch_bytes() == 0);
        let places = self.layout.buffers[..count].iter();
        let addresses: Vec<Address> = places.map(|place| self.start + place.start as u64).collect();
        // SAFETY: the layout has each buffer at its size, and nothing else uses this memory.
        (0..times).try_for_each(|_| unsafe { program.launch(&addresses) })?;
        Ok(self.context.synchronize()?)
    }

    pub fn contents(&self) -> Result<Vec<u8>> {
        let mut contents = vec![0; self.layout.bytes];
        // SAFETY: the range is the allocation, which has been filled.
        unsafe { self.context.read(self.start, &mut contents) }.map(|()| contents)
    }
}

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        // SAFETY: the allocation is this trial's.
        unsafe { self.context.release(self.start, self.layout.bytes as u64) }
    }
}
