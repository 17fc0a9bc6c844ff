//! Where an index points within one tile, and the rows and lanes at which its bounds hold.

use std::ops::Range;

use crate::simd::View;

/// An [`super::Access`] in the current tile.
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub origin: i64,
    pub row_stride: i64,
    pub lane_stride: i64,
    pub by_row: View,
    pub by_lane: View,
}

impl Position {
    /// The index of a row's first lane, apart from the table of lanes.
    ///
    /// # Safety
    /// The row is in the tile.
    #[inline(always)]
    pub unsafe fn row_start(&self, row: usize) -> i64 {
        // SAFETY: a table has an entry for each row.
        let entry = unsafe { self.by_row.at(0, row).cast::<i64>().read() };
        self.origin + row as i64 * self.row_stride + entry
    }

    /// The index of a lane, given its row's [`Position::row_start`].
    ///
    /// # Safety
    /// The lane is in the tile.
    #[inline(always)]
    pub unsafe fn at(&self, start: i64, row: usize, lane: usize) -> i64 {
        // SAFETY: a table has an entry for each lane.
        let entry = unsafe { self.by_lane.at(row, lane).cast::<i64>().read() };
        start + lane as i64 * self.lane_stride + entry
    }

    /// The least and greatest index over a block, apart from the tables.
    pub fn range(&self, (rows, lanes): (usize, usize)) -> (i64, i64) {
        let down = (rows as i64 - 1) * self.row_stride;
        let across = (lanes as i64 - 1) * self.lane_stride;
        (self.origin + down.min(0) + across.min(0), self.origin + down.max(0) + across.max(0))
    }

    /// The strided elements of a buffer from `index` on.
    pub fn view(&self, buffer: View, index: i64) -> View {
        let [offset, row, lane] = [index, self.row_stride, self.lane_stride]
            .map(|count| count as isize * buffer.lane_stride);
        View { start: buffer.start.wrapping_offset(offset), row_stride: row, lane_stride: lane }
    }
}

/// A kernel's buffer, whose every use is checked. An index may come from scratch memory, so a fault
/// in the tile program would otherwise reach any address in the VM.
#[derive(Clone, Copy)]
pub(super) struct Buffer {
    pub elements: View,
    pub length: i64,
}

impl Buffer {
    #[inline(always)]
    fn check(self, index: i64) {
        if index as u64 >= self.length as u64 {
            outside(index, self.length)
        }
    }

    #[inline(always)]
    pub fn element(self, index: i64) -> *mut u8 {
        self.check(index);
        self.elements.at(0, index as usize)
    }

    /// The block with the strides of `at` that starts at `index`, and is not empty.
    #[inline(always)]
    pub fn block(self, at: &Position, index: i64, extent: (usize, usize)) -> View {
        let (least, greatest) = Position { origin: index, ..*at }.range(extent);
        self.check(least);
        self.check(greatest);
        at.view(self.elements, index)
    }
}

#[cold]
fn outside(index: i64, length: i64) -> ! {
    panic!("a CPU kernel computed the index {index} for a buffer of {length} elements")
}

/// Those of `lanes` for which `start + lane * stride` is in `0..limit`.
pub(super) fn narrow(lanes: Range<usize>, start: i64, stride: i64, limit: i64) -> Range<usize> {
    // Mirroring the index about the middle of its range makes the stride positive.
    let (start, stride) = if stride < 0 { (limit - 1 - start, -stride) } else { (start, stride) };
    let first_to_reach = |target: i64| match (target - start, stride) {
        (..=0, _) => 0,
        (_, 0) => usize::MAX,
        (distance, 1) => distance as usize,
        (distance, _) => (distance as usize).div_ceil(stride as usize),
    };
    let first = first_to_reach(0).clamp(lanes.start, lanes.end);
    first..first_to_reach(limit).clamp(first, lanes.end)
}

/// A bound that may fail somewhere in the current tile.
pub(super) struct Limit {
    pub index: Position,
    pub limit: i64,
    /// Whether it must be tested lane by lane.
    pub by_lane: bool,
}

/// The rows and lanes in which strided bounds hold, unless one of them cuts the tile diagonally.
pub(super) fn rectangle(
    bounds: &[Limit],
    (rows, lanes): (usize, usize),
) -> Option<(Range<usize>, Range<usize>)> {
    bounds.iter().try_fold(
        (0..rows, 0..lanes),
        |(down, across), Limit { index, limit, .. }| match (index.row_stride, index.lane_stride) {
            (stride, 0) => Some((narrow(down, index.origin, stride, *limit), across)),
            (0, stride) => Some((down, narrow(across, index.origin, stride, *limit))),
            _ => None,
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_refused_if_any_corner_is_outside_its_buffer() {
        let (buffer, none) = (Buffer { elements: View::default(), length: 12 }, View::default());
        let is_given = |index, row_stride, lane_stride| {
            let at = Position { origin: 0, row_stride, lane_stride, by_row: none, by_lane: none };
            std::panic::catch_unwind(|| _ = buffer.block(&at, index, (3, 4))).is_ok()
        };
        assert!(is_given(0, 4, 1) && is_given(11, -4, -1) && is_given(3, 4, -1));
        assert!(!is_given(1, 4, 1) && !is_given(10, -4, -1) && !is_given(2, 4, -1));
        assert!(!is_given(i64::MAX, 4, 1) && !is_given(i64::MIN, -4, -1));
    }

    #[test]
    fn the_valid_interval_is_the_lanes_that_pass_the_test() {
        for (start, stride) in (-20..20).flat_map(|start| (-4..=4).map(move |step| (start, step))) {
            for limit in 0..8 {
                let passes = |lane: &usize| (0..limit).contains(&(start + *lane as i64 * stride));
                assert!(narrow(2..9, start, stride, limit).eq((2..9).filter(passes)));
            }
        }
    }
}
