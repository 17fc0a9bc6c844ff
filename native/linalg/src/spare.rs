//! Working memory that a thread keeps from one factorisation to the next.
//!
//! The heap gives freed pages back to the system, and fresh ones can cost a matrix of some hundred
//! rows half as much again as its arithmetic.

use std::cell::RefCell;

use arrayvec::ArrayVec;
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use rexla_host::lanes::Line;
use rexla_host::{Error, Result};

/// The most lines that a thread keeps, which is 8 MiB.
const KEPT: usize = (8 << 20) / size_of::<Line>();

thread_local! {
    /// The oldest first.
    static SPARE: RefCell<ArrayVec<Vec<Line>, 32>> = const { RefCell::new(ArrayVec::new_const()) };
}

/// Memory that starts on a cache line.
pub(crate) struct Buffer {
    lines: Vec<Line>,
    bytes: usize,
}

impl Buffer {
    pub fn zeros<T>(length: usize) -> Result<Self> {
        let bytes = length.saturating_mul(size_of::<T>());
        let count = bytes.div_ceil(size_of::<Line>());
        let mut lines = SPARE.with_borrow_mut(|spare| {
            let fit =
                spare.iter().rposition(|lines| (count..=2 * count).contains(&lines.capacity()));
            fit.map(|at| spare.remove(at)).unwrap_or_default()
        });
        lines.clear();
        lines.try_reserve_exact(count).map_err(|_| Error::OutOfMemory { bytes })?;
        lines.resize(count, Line::ZERO);
        Ok(Self { lines, bytes })
    }

    pub fn elements<T: Pod>(&self) -> &[T] {
        cast_slice(&cast_slice::<_, u8>(&self.lines)[..self.bytes])
    }

    pub fn elements_mut<T: Pod>(&mut self) -> &mut [T] {
        cast_slice_mut(&mut cast_slice_mut::<_, u8>(&mut self.lines)[..self.bytes])
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let Some(room) = KEPT.checked_sub(self.lines.capacity()) else { return };
        SPARE.with_borrow_mut(|spare| {
            while spare.is_full() || spare.iter().map(Vec::capacity).sum::<usize>() > room {
                spare.remove(0);
            }
            spare.push(std::mem::take(&mut self.lines));
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_keeps_a_modest_amount_and_clears_what_it_reuses() {
        for lines in [KEPT / 2, KEPT / 2 - 1, KEPT / 2 + 1, KEPT + 1, 3] {
            let mut buffer = Buffer::zeros::<Line>(lines).unwrap();
            assert!(buffer.elements::<u64>().iter().all(|&word| word == 0));
            buffer.elements_mut().fill(u64::MAX);
        }
        let kept = SPARE.with_borrow(|spare| Vec::from_iter(spare.iter().map(Vec::capacity)));
        assert_eq!(kept, [KEPT / 2 + 1, 3]);
    }
}
