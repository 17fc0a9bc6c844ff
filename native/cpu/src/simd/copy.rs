//! Copies a block of elements between any two strided layouts, with a fast path for contiguous
//! and reversed rows, broadcasts, a stride of 2 and transposes. Unlike arithmetic, it writes exactly
//! the elements that it is asked to, and reads nothing past the ends of a row.

use super::transpose::{TransposeArgs, by_lines, transpose};
use super::{CACHE_LINE, CHUNK, CopyArgs, View, load, store};
use crate::Level;
use rexla_host::level::Isa;

/// Needs both views to be valid for the block, and apart.
pub(crate) type CopyFn = unsafe fn(&CopyArgs);

/// The loop for elements of a size.
pub(crate) fn copy_fn(level: Level, bytes: usize) -> CopyFn {
    at_level!(level, S => for_width!(bytes, T => {
        compiled!(S, |_, args| copy::<S, T>(args))
    }))
}

/// # Safety
/// As for [`CopyFn`].
#[inline(always)]
unsafe fn copy<S: Isa, T: Copy>(args: &CopyArgs) {
    let CopyArgs { mut to, mut from, mut rows, mut lanes } = *args;
    let size = size_of::<T>() as isize;
    if rows > 1 && to.lane_stride != size && to.row_stride == size {
        (to, from, rows, lanes) = (to.transposed(), from.transposed(), lanes, rows);
    }
    if to.row_stride == to.lane_stride * lanes as isize
        && from.row_stride == from.lane_stride * lanes as isize
    {
        (rows, lanes) = (1, rows * lanes);
    }
    // SAFETY: each branch visits the elements of the block and no others.
    unsafe {
        if to.lane_stride == size
            && (from.lane_stride == size || from.lane_stride == 0)
            && lanes >= 4
        {
            if lanes >= CHUNK {
                copy_rows::<T, CHUNK>(to, from, rows, lanes);
            } else {
                copy_rows::<T, 4>(to, from, rows, lanes);
            }
        } else if to.lane_stride == size && from.lane_stride == -size && lanes >= CHUNK {
            copy_reversed::<T>(to, from, rows, lanes);
        } else if to.lane_stride == size
            && from.lane_stride == 2 * size
            && from.row_stride != size
            && lanes >= 8
        {
            copy_stride_2::<T>(to, from, rows, lanes);
        } else if size == 4 && to.lane_stride == size && from.row_stride == size {
            let (whole_rows, whole_lanes) = (rows & !3, lanes & !3);
            // Tiles advance along the lanes, so the next one's source is a new set of rows.
            if from.lane_stride > CACHE_LINE as isize {
                from.from(0, lanes).transposed().prefetch(lanes, rows);
            }
            if size_of::<S::u32s>() == CACHE_LINE && rows.min(lanes) >= CHUNK {
                let block = CopyArgs { to, from, rows, lanes };
                return by_lines::<S>(&TransposeArgs { block, prefetchers: &mut [] });
            }
            transpose::<S>(to, from, whole_rows, whole_lanes);
            let (right, below) = (lanes - whole_lanes, rows - whole_rows);
            copy_elements::<T>(
                to.from(0, whole_lanes),
                from.from(0, whole_lanes),
                whole_rows,
                right,
            );
            copy_elements::<T>(to.from(whole_rows, 0), from.from(whole_rows, 0), below, lanes);
        } else {
            copy_elements::<T>(to, from, rows, lanes);
        }
    }
}

/// Copies or fills rows of at least `N` lanes. The last piece overlaps the one before it.
///
/// # Safety
/// As for [`CopyFn`]; the lanes of `to` are contiguous, and those of `from` contiguous or broadcast.
#[inline(always)]
unsafe fn copy_rows<T: Copy, const N: usize>(to: View, from: View, rows: usize, lanes: usize) {
    let last = (lanes - N) * size_of::<T>();
    for row in 0..rows {
        let (to, source) = (to.at(row, 0), from.at(row, 0));
        // SAFETY: no piece starts after `last`, so each ends inside the row.
        unsafe {
            if from.lane_stride == 0 {
                let piece = [load::<T>(source, 0); N];
                for at in 0..(lanes - 1) / N {
                    store(to, at, piece);
                }
                store(to.add(last), 0, piece);
            } else {
                for at in 0..(lanes - 1) / N {
                    store(to, at, load::<[T; N]>(source, at));
                }
                store(to.add(last), 0, load::<[T; N]>(source.add(last), 0));
            }
        }
    }
}

/// Copies rows of at least a chunk. The last piece overlaps the one before it.
///
/// # Safety
/// As for [`CopyFn`]; the lanes of `to` are contiguous, and those of `from` contiguous backwards.
#[inline(always)]
unsafe fn copy_reversed<T: Copy>(to: View, from: View, rows: usize, lanes: usize) {
    for row in 0..rows {
        for piece in 0..lanes.div_ceil(CHUNK) {
            let lane = (piece * CHUNK).min(lanes - CHUNK);
            // SAFETY: the piece lies inside the row, and its last lane has the lowest address.
            unsafe {
                let mut elements = load::<[T; CHUNK]>(from.at(row, lane + CHUNK - 1), 0);
                elements.reverse();
                store(to.at(row, lane), 0, elements);
            }
        }
    }
}

/// Copies rows of at least eight lanes, eight at a time. The last piece overlaps the one before it.
///
/// # Safety
/// As for [`CopyFn`]; the lanes of `to` are contiguous, and those of `from` two elements apart.
#[inline(always)]
unsafe fn copy_stride_2<T: Copy>(to: View, from: View, rows: usize, lanes: usize) {
    for row in 0..rows {
        for piece in 0..lanes.div_ceil(8) {
            let lane = (piece * 8).min(lanes - 8);
            // SAFETY: both halves lie between the piece's first element and its last.
            unsafe {
                let from = from.at(row, lane);
                let [a, b] = [from, from.add(7 * size_of::<T>())].map(|at| load::<[T; 8]>(at, 0));
                store(to.at(row, lane), 0, [a[0], a[2], a[4], a[6], b[1], b[3], b[5], b[7]]);
            }
        }
    }
}

/// # Safety
/// As for [`CopyFn`].
#[inline(never)]
unsafe fn copy_elements<T: Copy>(mut to: View, mut from: View, mut rows: usize, mut lanes: usize) {
    if lanes < 8 && rows > lanes {
        (to, from, rows, lanes) = (to.transposed(), from.transposed(), lanes, rows);
    }
    for row in 0..rows {
        for lane in 0..lanes {
            // SAFETY: the element lies inside the block.
            unsafe { store(to.at(row, lane), 0, load::<T>(from.at(row, lane), 0)) };
        }
    }
}
