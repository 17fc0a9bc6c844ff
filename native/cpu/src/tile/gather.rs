//! Gathers of single elements and of short rows, as scalar loops so that each index can be checked.

use std::ops::{BitOr, Range};

use super::position::{Buffer, Position};
use crate::simd::{CACHE_LINE, View, prefetch};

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
#[inline(always)]
pub(super) unsafe fn gather<T: Copy>(
    to: View,
    from: Buffer,
    table: View,
    (start, stride): (i64, i64),
    lanes: Range<usize>,
) {
    let (to, table) = (to.start.cast::<T>(), table.start.cast::<i64>());
    // With a constant step, an address needs no multiplication.
    let from = Buffer { elements: View::new(from.elements.start, 0, size_of::<T>()), ..from };
    // SAFETY: the caller's promise.
    let index = |lane: usize| start + lane as i64 * stride + unsafe { table.add(lane).read() };
    // SAFETY: the caller's promise.
    let fetch = |lane| unsafe { to.add(lane).write(from.element(index(lane)).cast::<T>().read()) };
    let whole = lanes.end - lanes.len() % BLOCK;
    for first in (lanes.start..whole).step_by(BLOCK) {
        // Consecutive indices, as in a shift or a delay line, are one copy.
        let origin = index(first);
        // SAFETY: the caller's promise.
        let entries = unsafe { &*table.add(first).cast::<[i64; BLOCK]>() };
        let deviations = entries.iter().zip(0..).map(|(entry, step)| (entry - step) ^ entries[0]);
        if stride == 0
            && index(first + BLOCK - 1) - origin == BLOCK as i64 - 1
            && deviations.fold(0, i64::bitor) == 0
        {
            from.element(origin + BLOCK as i64 - 1);
            // SAFETY: the run's first and last element are inside the buffer.
            unsafe { to.add(first).copy_from_nonoverlapping(from.element(origin).cast(), BLOCK) }
        } else {
            // The compiler does not unroll a loop that a check can leave.
            for first in (first..first + BLOCK).step_by(UNROLL) {
                (0..UNROLL).for_each(|step| fetch(first + step));
            }
        }
    }
    (whole..lanes.end).for_each(fetch);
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
        prefetch(source(row));
    }
    for_type!(bytes.ilog2(), Piece => for row in 0..rows {
        let (from, ahead) = (source(row), source((row + PREFETCH_DISTANCE).min(rows - 1)));
        prefetch(ahead);
        if size_of::<Piece>() >= CACHE_LINE / 2 {
            prefetch(ahead.wrapping_add(bytes - 1));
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
