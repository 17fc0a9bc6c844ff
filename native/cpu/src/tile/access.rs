//! The instructions that evaluate indices: loads, stores and ramps.
//!
//! Each takes the cheapest of three forms. A strided block is a pointer or one copy. With bounds or
//! a table of rows, each row is one copy of its valid interval. Only a table of lanes makes it go
//! lane by lane. All of them rely on the promises of [`Frame::run`].

use std::ops::Range;

use smallvec::SmallVec;

use super::{Access, Frame, Load, SlotId, Span};
use crate::device::pointer;
use crate::simd::{CHUNK, View};

/// What [`rexla_ir::kernel::Scalar::Within`] loads.
static TRUE: u8 = 1;

/// What a table holds when an access has none.
static NOTHING: i64 = 0;

/// An [`Access`] in the current tile.
#[derive(Clone, Copy)]
struct Position {
    origin: i64,
    row_stride: i64,
    lane_stride: i64,
    by_row: View,
    by_lane: View,
}

impl Position {
    /// The index of a row's first lane, apart from the table of lanes.
    ///
    /// # Safety
    /// The row is in the tile.
    #[inline(always)]
    unsafe fn row_start(&self, row: usize) -> i64 {
        // SAFETY: a table has an entry for each row.
        let entry = unsafe { self.by_row.at(0, row).cast::<i64>().read() };
        self.origin + row as i64 * self.row_stride + entry
    }

    /// # Safety
    /// The lane is in the tile.
    #[inline(always)]
    unsafe fn at(&self, row: usize, lane: usize) -> i64 {
        // SAFETY: a table has an entry for each lane.
        unsafe {
            let entry = self.by_lane.at(row, lane).cast::<i64>().read();
            self.row_start(row) + lane as i64 * self.lane_stride + entry
        }
    }

    /// The least and greatest index over a block, apart from the tables.
    fn range(&self, (rows, lanes): (usize, usize)) -> (i64, i64) {
        let down = (rows as i64 - 1) * self.row_stride;
        let across = (lanes as i64 - 1) * self.lane_stride;
        (self.origin + down.min(0) + across.min(0), self.origin + down.max(0) + across.max(0))
    }

    /// The strided elements of a buffer from `index` on.
    fn view(&self, buffer: View, index: i64) -> View {
        let [offset, row, lane] =
            [index, self.row_stride, self.lane_stride].map(|count| count as isize * buffer.lane);
        View { start: buffer.start.wrapping_offset(offset), row, lane }
    }
}

/// Those of `lanes` for which `start + lane * stride` is in `0..limit`.
fn narrow(lanes: Range<usize>, start: i64, stride: i64, limit: i64) -> Range<usize> {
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

/// Copies one element of a size known only at run time.
///
/// # Safety
/// Both addresses are valid and aligned for an element of that size.
#[inline(always)]
unsafe fn copy_element(bytes: usize, to: *mut u8, from: *const u8) {
    // SAFETY: the caller's promise.
    unsafe {
        match bytes {
            1 => to.write(from.read()),
            2 => to.cast::<u16>().write(from.cast::<u16>().read()),
            4 => to.cast::<u32>().write(from.cast::<u32>().read()),
            _ => to.cast::<u64>().write(from.cast::<u64>().read()),
        }
    }
}

impl Frame<'_> {
    #[inline(always)]
    unsafe fn locate(&self, access: &Access) -> Position {
        // SAFETY: the values of an origin are `s64` slots that have been computed.
        let value_of =
            |value| unsafe { self.places[self.slot_of(value)].view.start.cast::<i64>().read() };
        let nothing = View::new((&raw const NOTHING).cast_mut().cast(), 0, 0);
        let table = |slot: Option<SlotId>| slot.map_or(nothing, |slot| self.places[slot].view);
        Position {
            origin: access.origin.evaluate(&self.point, &value_of),
            row_stride: access.row_stride,
            lane_stride: access.lane_stride,
            by_row: table(access.by_row),
            by_lane: table(access.by_lane),
        }
    }

    /// A whole buffer, with elements of the slot's size.
    fn elements(&self, slot: SlotId, buffer: usize) -> View {
        View::new(pointer(self.buffers[buffer]), 0, self.program.slots[slot].bytes)
    }

    /// Whether a strided block of a buffer is laid out as arithmetic needs the slot to be.
    fn can_stand_for(&self, slot: SlotId, at: &Position) -> bool {
        let is_dense = self.program.shape.dense && self.program.slots[slot].span == Span::Full;
        at.lane_stride == 1 && (!is_dense || at.row_stride == self.columns as i64)
    }

    pub(super) unsafe fn ramp(&mut self, slot: SlotId, at: &Access) {
        let (to, (rows, lanes)) = (self.claim(slot), self.extent(slot));
        // SAFETY: the slot has these rows of adjacent `s64` lanes, and nothing else refers to them.
        unsafe {
            let at = self.locate(at);
            for row in 0..rows {
                let mut index = at.row_start(row);
                for lane in std::slice::from_raw_parts_mut(to.at(row, 0).cast::<i64>(), lanes) {
                    *lane = index;
                    index += at.lane_stride;
                }
            }
        }
    }

    pub(super) unsafe fn load(&mut self, slot: SlotId, load: &Load) {
        let (to, extent @ (rows, lanes)) = (self.claim(slot), self.extent(slot));
        let (buffer, elements) = match load.buffer {
            Some((buffer, elements)) => (self.elements(slot, buffer), elements),
            None => (View::new((&raw const TRUE).cast_mut(), 0, 0), 0),
        };
        // SAFETY: only elements whose bounds hold are read, and a kernel promises that those are
        // inside their buffer. A pointer is kept only if the lanes that pad it are inside too.
        unsafe {
            let at = self.locate(&load.at);
            // Bounds that hold all over this tile, as most do, need no more thought.
            let mut bounds: SmallVec<[(Position, i64, bool); 4]> = SmallVec::new();
            for (bound, limit) in &load.bounds {
                let position = self.locate(bound);
                let (least, greatest) = position.range(extent);
                if !bound.is_strided() || least < 0 || greatest >= *limit {
                    bounds.push((position, *limit, bound.by_lane.is_some()));
                }
            }
            if bounds.is_empty() && load.at.is_strided() {
                let swept = self.swept_extent(slot).1;
                let padding = (swept.next_multiple_of(CHUNK) - swept) as i64;
                if self.can_stand_for(slot, &at) && at.range(extent).1 + padding < elements {
                    self.places[slot].view = at.view(buffer, at.origin);
                } else {
                    self.copy(slot, to, at.view(buffer, at.origin), extent);
                }
                return;
            }
            let bytes = to.lane as usize;
            let by_lane = load.at.by_lane.is_some() || bounds.iter().any(|bound| bound.2);
            for row in 0..rows {
                let valid =
                    bounds.iter().filter(|bound| !bound.2).fold(0..lanes, |valid, bound| {
                        narrow(valid, bound.0.row_start(row), bound.0.lane_stride, bound.1)
                    });
                if by_lane || valid.len() < lanes {
                    to.at(row, 0).write_bytes(0, lanes * bytes);
                }
                if by_lane {
                    for lane in valid {
                        if bounds.iter().all(|bound| (0..bound.1).contains(&bound.0.at(row, lane)))
                        {
                            let from = buffer.at(0, at.at(row, lane) as usize);
                            copy_element(bytes, to.at(row, lane), from);
                        }
                    }
                } else if !valid.is_empty() {
                    let from = at.view(buffer, at.at(row, valid.start));
                    self.copy(slot, to.from(row, valid.start), from, (1, valid.len()));
                }
            }
        }
    }

    pub(super) unsafe fn aim(&mut self, slot: SlotId, buffer: usize, at: &Access) {
        // SAFETY: an aimed access uses no slot.
        let at = unsafe { self.locate(at) };
        let fits = self.can_stand_for(slot, &at) && self.swept_extent(slot).1.is_multiple_of(CHUNK);
        self.places[slot].home = if fits {
            at.view(self.elements(slot, buffer), at.origin)
        } else {
            self.register(slot)
        };
    }

    pub(super) unsafe fn store(&mut self, slot: SlotId, buffer: usize, access: &Access) {
        let (from, buffer) = (self.places[slot].view, self.elements(slot, buffer));
        // SAFETY: a kernel promises that its stores are inside their buffer and apart from each
        // other, and the slot covers the tile.
        unsafe {
            let at = self.locate(access);
            if access.is_strided() {
                let to = at.view(buffer, at.origin);
                if to.start != from.start {
                    self.copy(slot, to, from, (self.rows, self.columns));
                }
                return;
            }
            for row in 0..self.rows {
                if access.by_lane.is_none() {
                    let to = at.view(buffer, at.row_start(row));
                    self.copy(slot, to, from.from(row, 0), (1, self.columns));
                    continue;
                }
                for lane in 0..self.columns {
                    let to = buffer.at(0, at.at(row, lane) as usize);
                    copy_element(buffer.lane as usize, to, from.at(row, lane));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::narrow;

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
