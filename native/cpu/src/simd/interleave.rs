//! Packs narrow elements for the dot-product instructions, which take two or four consecutive rows of a
//! column as one lane of 32 bits. Wider groups take the general path.

use std::ops::Range;

use rexla_host::vectorized;

use super::{CHUNK, CopyArgs, View, copy_fn, load, store};
use crate::Level;

/// Copies `rows` by `lanes` from the start of `from`, to those rows of a panel whose own rows are groups.
///
/// # Safety
/// The processor has the level. The views cover the block and are apart, and `to` has contiguous lanes.
pub(crate) unsafe fn pack_groups(
    level: Level,
    group: usize,
    to: View,
    from: View,
    rows: Range<usize>,
    lanes: usize,
) {
    let bytes = to.lane_stride as usize / group;
    let is_contiguous = [from.lane_stride, from.row_stride].map(|it| it == bytes as isize);
    let first = rows.start.next_multiple_of(group).min(rows.end);
    let groups = if to.lane_stride == 4 && is_contiguous.contains(&true) {
        (rows.end - first) / group
    } else {
        0
    };
    let source = from.from(first - rows.start, 0);
    let target = to.from(first / group, 0);
    // SAFETY: the whole groups and the other rows together are the block.
    unsafe {
        match (is_contiguous, group) {
            ([false, _], _) if groups > 0 => {
                let from = View { row_stride: 4, ..source };
                copy_fn(level, 4)(&CopyArgs { to: target, from, rows: groups, lanes });
            }
            (_, 2) => vectorized!(level, _ => interleave::<u16, 2>(target, source, groups, lanes)),
            _ => vectorized!(level, _ => interleave::<u8, 4>(target, source, groups, lanes)),
        }
        for row in (rows.start..first).chain(first + groups * group..rows.end) {
            let to = View { start: to.at(row / group, 0).add(row % group * bytes), ..to };
            copy_fn(level, bytes)(&CopyArgs {
                to,
                from: from.from(row - rows.start, 0),
                rows: 1,
                lanes,
            });
        }
    }
}

/// # Safety
/// Both views have contiguous lanes, and `from` has `GROUP` rows for each of `to`.
#[inline(always)]
unsafe fn interleave<T: Copy + Into<u32>, const GROUP: usize>(
    to: View,
    from: View,
    groups: usize,
    lanes: usize,
) {
    /// # Safety
    /// The views have `N` lanes.
    #[inline(always)]
    unsafe fn piece<T: Copy + Into<u32>, const GROUP: usize, const N: usize>(to: View, from: View) {
        let mut joined = [0u32; N];
        for row in 0..GROUP {
            // SAFETY: the caller's promise.
            let elements = unsafe { load::<[T; N]>(from.at(row, 0), 0) };
            for (joined, element) in joined.iter_mut().zip(elements) {
                *joined |= element.into() << (row * 32 / GROUP);
            }
        }
        // SAFETY: the caller's promise.
        unsafe { store(to.start, 0, joined) }
    }
    for group in 0..groups {
        let (to, from) = (to.from(group, 0), from.from(group * GROUP, 0));
        // SAFETY: each piece is inside the rows.
        unsafe {
            for lane in (0..lanes / CHUNK).map(|at| at * CHUNK) {
                piece::<T, GROUP, CHUNK>(to.from(0, lane), from.from(0, lane));
            }
            for lane in lanes - lanes % CHUNK..lanes {
                piece::<T, GROUP, 1>(to.from(0, lane), from.from(0, lane));
            }
        }
    }
}
