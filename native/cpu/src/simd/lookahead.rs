//! Prefetching that keeps pace with other work.

use super::{CACHE_LINE, View, prefetch};

/// Walks some rows in the order of memory, and asks for each cache line before it is needed. A
/// kernel advances it as it works, so that memory and arithmetic overlap.
#[derive(Clone, Copy, Default)]
pub(crate) struct Lookahead {
    at: *mut u8,
    /// Where the current row ends.
    end: *mut u8,
    bytes: usize,
    step: isize,
    rows_left: usize,
}

impl Lookahead {
    /// Over a block whose rows or lanes are adjacent. It reads nothing, so any block will do.
    #[inline(always)]
    pub fn new(block: View, rows: usize, lanes: usize) -> Self {
        let (block, rows, lanes) = if block.lane.abs() > block.row.abs() {
            (block.transposed(), lanes, rows)
        } else {
            (block, rows, lanes)
        };
        let bytes = lanes * block.lane.unsigned_abs();
        let (rows, bytes) =
            if block.row == bytes as isize { (1, rows * bytes) } else { (rows, bytes) };
        let (at, end) = (block.start, block.start.wrapping_add(bytes));
        Self { at, end, bytes, step: block.row, rows_left: rows }
    }

    #[inline(always)]
    pub fn is_done(&self) -> bool {
        self.rows_left == 0
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        prefetch(self.at);
        self.at = self.at.wrapping_add(CACHE_LINE);
        if self.at >= self.end {
            self.end = self.end.wrapping_offset(self.step);
            self.at = self.end.wrapping_sub(self.bytes).map_addr(|at| at & !(CACHE_LINE - 1));
            self.rows_left = self.rows_left.saturating_sub(1);
        }
    }
}
