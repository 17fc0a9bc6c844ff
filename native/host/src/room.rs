//! Each thread's working memory for a sort or a Fourier transform.
//!
//! A device may lend it, so that its allocator sees it and no launch pays for fresh pages. What is
//! not lent comes from the heap, in a way that can fail.

use std::slice::ChunksExactMut;

use bytemuck::{Pod, cast_slice_mut, try_cast_slice_mut};
use parking_lot::Mutex;

use crate::lanes::Line;
use crate::{Result, zeros};

/// Below this, the heap is quicker than a device's allocator, and the amount does not matter.
const LEAST_LENT: usize = 64 << 10;

/// Keeps every share aligned for any element, and on cache lines of its own.
const SHARE_UNIT: usize = 256;

/// The working memory of a run: `bytes` for each of `threads`.
#[derive(Clone, Copy, Default)]
pub struct Need {
    pub threads: usize,
    pub bytes: usize,
}

impl Need {
    fn share(self) -> usize {
        self.bytes.max(1).next_multiple_of(SHARE_UNIT)
    }

    pub fn worth_lending(self) -> usize {
        if self.bytes < LEAST_LENT { 0 } else { self.share().saturating_mul(self.threads) }
    }

    pub fn divide(self, lent: &mut [u8]) -> Shares<'_> {
        Shares(Mutex::new(lent.chunks_exact_mut(self.share())))
    }
}

pub struct Shares<'a>(Mutex<ChunksExactMut<'a, u8>>);

impl<'a> Shares<'a> {
    pub fn next(&self) -> Room<'a> {
        Room { lent: self.0.lock().next().unwrap_or_default(), own: Vec::new() }
    }
}

/// What one thread keeps from one piece of work to the next.
pub struct Room<'a> {
    lent: &'a mut [u8],
    own: Vec<Line>,
}

impl Room<'_> {
    /// `length` elements, which hold leftovers.
    pub fn take<T: Pod>(&mut self, length: usize) -> Result<&mut [T]> {
        let bytes = length * size_of::<T>();
        if let Some(Ok(lent)) = self.lent.get_mut(..bytes).map(try_cast_slice_mut) {
            return Ok(lent);
        }
        if size_of_val(&self.own[..]) < bytes {
            self.own = Vec::new();
            self.own = zeros(bytes.div_ceil(size_of::<Line>()))?;
        }
        Ok(&mut cast_slice_mut(&mut self.own)[..length])
    }
}
