//! Gathers of single elements and of short rows, as scalar loops so that each index can be checked.

use std::ops::Range;

use rexla_host::{Level, vectorized};

use super::position::{Buffer, Position};
use crate::simd::{CACHE_LINE, View, prefetch_to_l1};

/// How many short rows ahead a gather prefetches. Guessed: about the misses that a core can have
/// outstanding.
const PREFETCH_DISTANCE: usize = 24;

/// Elements in one iteration of a gather. Measured: without unrolling it loses a quarter of its
/// speed. The factor is guessed.
const UNROLL: usize = 8;

/// Indices that are tested together for being consecutive. Guessed.
const BLOCK: usize = 32;

/// For each of `lanes`, copies an element between the addresses `(to, from)` that `pair` gives.
///
/// # Safety
/// Those addresses are valid and aligned for an element of `bytes`.
#[inline(always)]
pub(super) unsafe fn copy_lanes(
    bytes: usize,
    lanes: Range<usize>,
    pair: impl Fn(usize) -> Option<(*mut u8, *mut u8)>,
) {
    for_width!(bytes, T => for lane in lanes {
        if let Some((to, from)) = pair(lane) {
            // SAFETY: the caller's promise.
            unsafe { to.cast::<T>().write(from.cast::<T>().read()) }
        }
    })
}

/// Fetches each of `lanes` from `from`, at `start` plus its entry in `table` plus `stride` for each
/// lane.
///
/// # Safety
/// The buffer is readable and of `T`, and the lanes of `to` and `table` are contiguous and valid.
#[inline(never)]
pub(super) unsafe fn gather<T: Copy>(
    level: Level,
    to: View,
    from: Buffer,
    table: View,
    (start, stride): (i64, i64),
    lanes: Range<usize>,
) {
    // SAFETY: the caller's promise.
    let table = unsafe { std::slice::from_raw_parts(table.start.cast::<i64>(), lanes.end) };
    let (to, mut done, mut next) = (to.start.cast::<T>(), lanes.start, lanes.start);
    // Consecutive indices, as in a shift or a delay line, are one copy.
    while let (0, Some(&last)) = (stride, table.get(next + BLOCK - 1)) {
        let run = match last - table[next] == BLOCK as i64 - 1 {
            true => vectorized!(level, _ => consecutive(&table[next..])),
            false => 0,
        };
        if run > 0 {
            let first = start + table[next];
            from.element(first + run as i64 - 1);
            // SAFETY: the caller's promise, and the run's first and last element are inside the buffer.
            unsafe {
                fetch(to, from, table, (start, 0), done..next);
                to.add(next).copy_from_nonoverlapping(from.element(first).cast(), run);
            }
            done = next + run;
        }
        next += run.max(BLOCK);
    }
    // SAFETY: the caller's promise.
    unsafe { fetch(to, from, table, (start, stride), done..lanes.end) }
}

/// How many of the first entries each exceed the one before by 1, in whole blocks.
#[inline(always)]
fn consecutive(table: &[i64]) -> usize {
    let mut count = 0;
    for block in table.as_chunks::<BLOCK>().0 {
        let mut deviations = 0;
        for (step, entry) in block.iter().enumerate() {
            deviations |= (entry - step as i64) ^ (table[0] + count as i64);
        }
        if deviations != 0 {
            break;
        }
        count += BLOCK;
    }
    count
}

/// # Safety
/// As for [`gather`].
#[inline(never)]
unsafe fn fetch<T: Copy>(
    to: *mut T,
    from: Buffer,
    table: &[i64],
    (start, stride): (i64, i64),
    lanes: Range<usize>,
) {
    // With a constant step, an address needs no multiplication.
    let from = Buffer { elements: View::new(from.elements.start, 0, size_of::<T>()), ..from };
    let (mut lane, mut origin) = (lanes.start, start + lanes.start as i64 * stride);
    let mut next = |lane: usize| {
        // SAFETY: the caller's promise.
        unsafe {
            to.add(lane).write(from.element(origin + table.get_unchecked(lane)).cast::<T>().read())
        };
        origin += stride;
    };
    // The compiler does not unroll a loop that a check can leave.
    while lane + UNROLL <= lanes.end {
        for step in 0..UNROLL {
            next(lane + step);
        }
        lane += UNROLL;
    }
    for last in lane..lanes.end {
        next(last);
    }
}

/// Fetches a block whose rows are too short to pay for a call of [`gather`] each.
///
/// # Safety
/// The buffer is readable and of `T`, the block is in the tile, and `to` can hold it.
#[inline(never)]
pub(super) unsafe fn gather_narrow<T: Copy>(
    to: View,
    from: Buffer,
    at: Position,
    (rows, lanes): (usize, usize),
) {
    let from = Buffer { elements: View::new(from.elements.start, 0, size_of::<T>()), ..from };
    for lane in 0..lanes {
        for row in 0..rows {
            // SAFETY: the caller's promise.
            unsafe {
                let element = from.element(at.at(at.row_start(row), row, lane));
                to.at(row, lane).cast::<T>().write(element.cast::<T>().read());
            }
        }
    }
}

/// Copies `rows` rows of up to two cache lines, each as two pieces that may overlap. The loop is
/// so short that many misses are outstanding at once.
///
/// # Safety
/// The rows are in the tile, their lanes are contiguous, and `to` can hold them.
#[inline(never)]
pub(super) unsafe fn gather_short_rows(
    to: View,
    buffer: Buffer,
    at: Position,
    rows: usize,
    lanes: usize,
) {
    let bytes = lanes * buffer.elements.lane_stride as usize;
    // A row is inside if it starts early enough, which takes one comparison.
    let starts = Buffer { length: (buffer.length + 1 - lanes as i64).max(0), ..buffer };
    // SAFETY: the caller's promise.
    let source = move |row| starts.element(unsafe { at.row_start(row) });
    for row in 0..rows.min(PREFETCH_DISTANCE) {
        prefetch_to_l1(source(row));
    }
    for_type!(bytes.ilog2(), Piece => for row in 0..rows {
        let (from, ahead) = (source(row), source((row + PREFETCH_DISTANCE).min(rows - 1)));
        prefetch_to_l1(ahead);
        if size_of::<Piece>() >= CACHE_LINE / 2 {
            prefetch_to_l1(ahead.wrapping_add(bytes - 1));
        }
        for offset in [0, bytes - size_of::<Piece>()] {
            // SAFETY: each piece lies inside the row.
            unsafe {
                let piece = from.add(offset).cast::<Piece>().read_unaligned();
                to.at(row, 0).add(offset).cast::<Piece>().write_unaligned(piece);
            }
        }
    }, 0 => u8, 1 => u16, 2 => u32, 3 => u64, 4 => [u64; 2], 5 => [u64; 4], 6 | 7 => [u64; 8])
}
