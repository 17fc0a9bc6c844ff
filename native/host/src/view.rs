//! Raw strided views of memory, and software prefetching over them.
//!
//! Inner loops use these in place of slices, because they read and write whole vectors past the
//! ends of rows, and because a stride may be negative or 0. Making a view or an address is safe;
//! only [`load`] and [`store`] touch memory.

/// The size of a cache line on x86-64 and on most Arm cores.
pub const CACHE_LINE: usize = 64;

/// A 2-D block in memory. Strides are in bytes, and a stride of 0 broadcasts.
///
/// SIMD lanes run along a row, so a position in a row is called a lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct View {
    pub start: *mut u8,
    pub row_stride: isize,
    pub lane_stride: isize,
}

impl View {
    #[inline(always)]
    pub fn new(start: *mut u8, row_stride: usize, lane_stride: usize) -> Self {
        Self { start, row_stride: row_stride as isize, lane_stride: lane_stride as isize }
    }

    #[inline(always)]
    pub fn at(self, row: usize, lane: usize) -> *mut u8 {
        self.start
            .wrapping_offset(row as isize * self.row_stride + lane as isize * self.lane_stride)
    }

    /// The part that starts at a row and a lane.
    #[inline(always)]
    pub fn from(self, row: usize, lane: usize) -> Self {
        Self { start: self.at(row, lane), ..self }
    }

    /// Prefetches contiguous rows, in memory order.
    #[inline]
    pub fn prefetch(self, rows: usize, lanes: usize) {
        for row in 0..rows {
            for line in 0..(lanes * self.lane_stride as usize).div_ceil(CACHE_LINE) {
                prefetch(self.at(row, 0).wrapping_add(line * CACHE_LINE));
            }
        }
    }

    #[inline(always)]
    pub fn transposed(self) -> Self {
        Self { row_stride: self.lane_stride, lane_stride: self.row_stride, ..self }
    }
}

/// Prefetches a cache line into L2, on x86-64. Any address will do.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
}

/// As [`prefetch`], into L1. For a stream that is read at once, a Zen 5 gets half as much again from memory.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn prefetch_to_l1(address: *const u8) {
    // SAFETY: as above.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
}

/// Reads the `index`th vector from `start`.
///
/// # Safety
/// Those bytes are readable, and the processor has the level of `V`.
#[inline(always)]
pub unsafe fn load<V: Copy>(start: *mut u8, index: usize) -> V {
    // SAFETY: the caller's promise. A vector is plain lanes and a token of no size.
    unsafe { start.cast::<V>().add(index).read_unaligned() }
}

/// Writes the `index`th vector from `start`.
///
/// # Safety
/// Those bytes are writable.
#[inline(always)]
pub unsafe fn store<V: Copy>(start: *mut u8, index: usize, vector: V) {
    // SAFETY: the caller's promise.
    unsafe { start.cast::<V>().add(index).write_unaligned(vector) }
}

/// Prefetches a block one cache line at a time, in memory order. A microkernel advances it between
/// multiply-adds, so that memory and arithmetic overlap.
#[derive(Clone, Copy, Default)]
pub struct Prefetcher {
    at: *mut u8,
    /// Where the current row ends.
    end: *mut u8,
    bytes: usize,
    step: isize,
    rows_left: usize,
}

impl Prefetcher {
    /// For a block that is contiguous along either axis. It reads nothing, so any block is safe.
    #[inline(always)]
    pub fn new(block: View, rows: usize, lanes: usize) -> Self {
        let (block, rows, lanes) = if block.lane_stride.abs() > block.row_stride.abs() {
            (block.transposed(), lanes, rows)
        } else {
            (block, rows, lanes)
        };
        let bytes = lanes * block.lane_stride.unsigned_abs();
        let (rows, bytes) =
            if block.row_stride == bytes as isize { (1, rows * bytes) } else { (rows, bytes) };
        let (at, end) = (block.start, block.start.wrapping_add(bytes));
        Self { at, end, bytes, step: block.row_stride, rows_left: rows }
    }

    #[inline(always)]
    pub fn is_done(&self) -> bool {
        self.rows_left == 0
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        prefetch(self.at);
        self.skip();
    }

    /// As [`Prefetcher::advance`], by [`prefetch_to_l1`].
    #[inline(always)]
    pub fn advance_to_l1(&mut self) {
        prefetch_to_l1(self.at);
        self.skip();
    }

    #[inline(always)]
    fn skip(&mut self) {
        self.at = self.at.wrapping_add(CACHE_LINE);
        if self.at >= self.end {
            self.end = self.end.wrapping_offset(self.step);
            self.at = self.end.wrapping_sub(self.bytes).map_addr(|at| at & !(CACHE_LINE - 1));
            self.rows_left = self.rows_left.saturating_sub(1);
        }
    }
}
