//! The local memory of a warp's threads, which also holds the parameters of calls.
//!
//! Compilers spill registers here whether or not they are initialised, so local memory carries
//! that state along as a register does, and reading an unwritten byte is not yet a fault.

use std::ops::Range;

use super::LANES;

pub struct Local {
    frame: usize,
    bytes: Vec<u8>,
    defined: Vec<bool>,
}

impl Local {
    pub fn new(frame: usize) -> Local {
        Local { frame, bytes: vec![0; frame * LANES], defined: vec![false; frame * LANES] }
    }

    pub fn reset(&mut self) {
        self.defined.fill(false);
    }

    fn range(&self, lane: usize, at: usize, length: usize) -> Option<Range<usize>> {
        let start = lane * self.frame;
        (at.checked_add(length)? <= self.frame).then(|| start + at..start + at + length)
    }

    /// Whether any byte was initialised (a structure may have padding), or `None` out of bounds.
    pub fn load(&self, lane: usize, at: usize, value: &mut [u8]) -> Option<bool> {
        let range = self.range(lane, at, value.len())?;
        value.copy_from_slice(&self.bytes[range.clone()]);
        Some(self.defined[range].contains(&true))
    }

    /// `None` out of bounds.
    pub fn store(&mut self, lane: usize, at: usize, value: &[u8], defined: bool) -> Option<()> {
        let range = self.range(lane, at, value.len())?;
        self.bytes[range.clone()].copy_from_slice(value);
        self.defined[range].fill(defined);
        Some(())
    }
}
