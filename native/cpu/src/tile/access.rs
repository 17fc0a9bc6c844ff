//! The instructions that evaluate indices: loads, stores and ramps.
//!
//! Each takes the cheapest of three forms. A strided block is a pointer into the buffer, or one
//! copy. With diagonal bounds or an index for each row, each row is one copy of its valid interval.
//! Only an index for each lane needs a gather or a scatter. All of them rely on the promises of
//! [`Frame::run`].

use rexla_host::vectorized;
use smallvec::SmallVec;

use super::gather::{copy_lanes, gather, gather_narrow, gather_short_rows};
use super::position::{Buffer, Limit, Position, narrow, rectangle};
use super::{Access, Frame, Load, SlotId, Span};
use crate::address::pointer;
use crate::simd::{CACHE_LINE, CHUNK, CopyArgs, TransposeArgs, View, prefetch_to_l1};

/// What [`rexla_ir::kernel::Scalar::Within`] loads.
static TRUE: u8 = 1;

/// What a table holds when an access has none.
static ZERO: i64 = 0;

/// How much of a gathered row is prefetched before the hardware prefetcher takes over. Guessed.
const PREFETCHED_LANES: usize = 512;

/// How far ahead rows are prefetched. Guessed, to cover the latency of memory.
const PREFETCH_BYTES: usize = 2048;

impl Frame<'_> {
    #[inline(always)]
    unsafe fn locate(&self, access: &Access) -> Position {
        // SAFETY: the values of the fixed part are `s64` slots that have been computed.
        let value_of =
            |value| unsafe { self.places[self.slot_of(value)].view.start.cast::<i64>().read() };
        let zero = View::new((&raw const ZERO).cast_mut().cast(), 0, 0);
        let table = |slot: Option<SlotId>| slot.map_or(zero, |slot| self.places[slot].view);
        let fixed = &access.fixed;
        let is_constant = fixed.terms().is_empty();
        let fixed =
            if is_constant { fixed.offset() } else { fixed.evaluate(&self.point, &value_of) };
        let strides = access.strides.iter();
        Position {
            origin: strides.fold(fixed, |sum, &(axis, stride)| sum + self.point[axis] * stride),
            row_stride: access.row_stride,
            lane_stride: access.lane_stride,
            by_row: table(access.by_row),
            by_lane: table(access.by_lane),
        }
    }

    /// A whole buffer, with elements of the slot's size.
    fn buffer(&self, slot: SlotId, buffer: usize) -> Buffer {
        let elements = View::new(pointer(self.buffers[buffer]), 0, self.program.slots[slot].bytes);
        Buffer { elements, length: self.program.lengths[buffer] }
    }

    /// Whether a strided block of a buffer is laid out as arithmetic needs the slot to be.
    fn can_alias(&self, slot: SlotId, at: &Position) -> bool {
        let is_dense = self.program.shape.dense && self.program.slots[slot].span == Span::Full;
        at.lane_stride == 1 && (!is_dense || at.row_stride == self.columns as i64)
    }

    pub(super) unsafe fn ramp(&mut self, slot: SlotId, at: &Access) {
        let (to, (rows, lanes)) = (self.claim(slot), self.extent(slot));
        // SAFETY: the slot has these rows of contiguous lanes, and nothing else refers to them.
        unsafe {
            let at = self.locate(at);
            for_type!(to.lane_stride, T => vectorized!(self.code.level, _ => for row in 0..rows {
                let (mut index, stride) = (at.row_start(row) as T, at.lane_stride as T);
                for lane in std::slice::from_raw_parts_mut(to.at(row, 0).cast::<T>(), lanes) {
                    *lane = index;
                    index = index.wrapping_add(stride);
                }
            }), 4 => u32, 8 => u64)
        }
    }

    #[inline(always)]
    pub(super) unsafe fn load(&mut self, slot: SlotId, load: &Load) {
        // SAFETY: the element is checked to be inside its buffer.
        unsafe {
            match (load.buffer, self.program.slots[slot].span) {
                (Some(buffer), Span::Scalar) if load.bounds.is_empty() => {
                    let index = self.locate(&load.at).origin;
                    self.fill(slot, self.buffer(slot, buffer).element(index))
                }
                _ => self.load_block(slot, load),
            }
        }
    }

    #[inline(never)]
    unsafe fn load_block(&mut self, slot: SlotId, load: &Load) {
        let (to, extent @ (rows, lanes)) = (self.claim(slot), self.extent(slot));
        let buffer = match load.buffer {
            Some(buffer) => self.buffer(slot, buffer),
            None => Buffer { elements: View::new((&raw const TRUE).cast_mut(), 0, 0), length: 1 },
        };
        // SAFETY: each element that is read is checked to be inside its buffer. A pointer is kept
        // only if the lanes that pad it are inside too.
        unsafe {
            let at = self.locate(&load.at);
            // Bounds that hold all over this tile, as most do, need no more thought.
            let mut bounds: SmallVec<[Limit; 4]> = SmallVec::new();
            for (bound, limit) in &load.bounds {
                let position = self.locate(bound);
                let (least, greatest) = position.range(extent);
                if !bound.is_strided() || least < 0 || greatest >= *limit {
                    bounds.push(Limit {
                        index: position,
                        limit: *limit,
                        by_lane: bound.by_lane.is_some(),
                    });
                }
            }
            if bounds.is_empty() && load.at.is_strided() {
                let flat = self.flat_extent(slot).1;
                let padding = (flat.next_multiple_of(CHUNK) - flat) as i64;
                let from = buffer.block(&at, at.origin, extent);
                if self.can_alias(slot, &at) && at.range(extent).1 + padding < buffer.length {
                    self.places[slot].view = from;
                } else if !self.prefetchers.is_empty()
                    && [to.lane_stride, from.row_stride] == [4; 2]
                    && rows.min(lanes) >= CHUNK
                {
                    let block = CopyArgs { to, from, rows, lanes };
                    (self.code.transpose)(&TransposeArgs { block, prefetchers: self.prefetchers });
                } else {
                    self.copy(slot, to, from, extent);
                }
                return;
            }
            let bytes = to.lane_stride as usize;
            let bounds = &bounds[..];
            if load.at.is_strided()
                && load.bounds.iter().all(|(bound, _)| bound.is_strided())
                && let Some((down, across)) = rectangle(bounds, extent)
            {
                let cleared = if across.len() < lanes {
                    [0..rows, 0..0]
                } else {
                    [0..down.start, down.end..rows]
                };
                for gap in cleared.into_iter().filter(|gap| !gap.is_empty()) {
                    let zero = View::new((&raw const ZERO).cast_mut().cast(), 0, 0);
                    self.copy(slot, to.from(gap.start, 0), zero, (gap.len(), lanes));
                }
                if !down.is_empty() && !across.is_empty() {
                    let first = at.at(at.row_start(down.start), down.start, across.start);
                    let size = (down.len(), across.len());
                    let from = buffer.block(&at, first, size);
                    self.copy(slot, to.from(down.start, across.start), from, size);
                }
                return;
            }
            if bounds.is_empty() && load.at.by_lane.is_none() {
                if at.lane_stride == 1 && lanes * bytes <= 2 * CACHE_LINE {
                    return gather_short_rows(to, buffer, at, rows, lanes);
                }
                if at.lane_stride != 1 && lanes < CHUNK {
                    return for_width!(bytes, T => gather_narrow::<T>(to, buffer, at, extent));
                }
                let ahead = PREFETCH_BYTES.div_ceil(lanes * bytes).min(rows.max(2) - 1);
                for row in 0..rows {
                    // The hardware prefetcher cannot guess where the next row is.
                    if row + ahead < rows && at.lane_stride == 1 {
                        let next = at.view(buffer.elements, at.row_start(row + ahead));
                        for line in (0..lanes.min(PREFETCHED_LANES) * bytes).step_by(CACHE_LINE) {
                            prefetch_to_l1(next.start.wrapping_add(line));
                        }
                    }
                    let from = buffer.block(&at, at.row_start(row), (1, lanes));
                    self.copy(slot, to.from(row, 0), from, (1, lanes));
                }
                return;
            }
            if bounds.is_empty() && lanes < CHUNK {
                return for_width!(bytes, T => gather_narrow::<T>(to, buffer, at, extent));
            }
            let tests_lanes = bounds.iter().any(|bound| bound.by_lane);
            for row in 0..rows {
                let valid = bounds.iter().filter(|it| !it.by_lane).fold(0..lanes, |valid, it| {
                    narrow(valid, it.index.row_start(row), it.index.lane_stride, it.limit)
                });
                let gaps =
                    if tests_lanes { [0..lanes, 0..0] } else { [0..valid.start, valid.end..lanes] };
                for gap in gaps.into_iter().filter(|gap| !gap.is_empty()) {
                    to.at(row, gap.start).write_bytes(0, gap.len() * bytes);
                }
                let start = at.row_start(row);
                if !tests_lanes && load.at.by_lane.is_some() {
                    let (to, table) = (to.from(row, 0), at.by_lane.from(row, 0));
                    let (level, ramp) = (self.code.level, (start, at.lane_stride));
                    for_width!(bytes, T => gather::<T>(level, to, buffer, table, ramp, valid));
                } else if tests_lanes {
                    copy_lanes(bytes, valid, |lane| {
                        let holds = |Limit { index, limit, .. }: &Limit| {
                            (0..*limit).contains(&index.at(index.row_start(row), row, lane))
                        };
                        let from = || buffer.element(at.at(start, row, lane));
                        bounds.iter().all(holds).then(|| (to.at(row, lane), from()))
                    });
                } else if !valid.is_empty() {
                    let from = buffer.block(&at, at.at(start, row, valid.start), (1, valid.len()));
                    self.copy(slot, to.from(row, valid.start), from, (1, valid.len()));
                }
            }
        }
    }

    pub(super) unsafe fn set_destination(
        &mut self,
        slot: SlotId,
        buffer: usize,
        at: &Access,
        is_exact: bool,
    ) {
        // SAFETY: the access of a destination uses no slot.
        let at = unsafe { self.locate(at) };
        let lanes = self.flat_extent(slot).1;
        let fits =
            self.can_alias(slot, &at) && (lanes.is_multiple_of(CHUNK) || is_exact && lanes > CHUNK);
        self.places[slot].home = if fits {
            self.buffer(slot, buffer).block(&at, at.origin, self.extent(slot))
        } else {
            self.register(slot)
        };
    }

    pub(super) unsafe fn point_at(&mut self, slot: SlotId, buffer: usize, at: &Access) {
        // SAFETY: the access of a prefetch uses no slot.
        let at = unsafe { self.locate(at) };
        self.places[slot].view = at.view(self.buffer(slot, buffer).elements, at.origin);
    }

    pub(super) unsafe fn store(&mut self, slot: SlotId, buffer: usize, access: &Access) {
        let (from, buffer) = (self.places[slot].view, self.buffer(slot, buffer));
        // SAFETY: the stores are checked to be inside their buffer, a kernel promises that they are
        // apart from each other, and the slot covers the tile.
        unsafe {
            let at = self.locate(access);
            if access.is_strided() {
                let to = buffer.block(&at, at.origin, (self.rows, self.columns));
                if self.rows * self.columns == 1 {
                    copy_lanes(buffer.elements.lane_stride as usize, 0..1, |_| {
                        Some((to.start, from.start))
                    });
                } else if to.start != from.start {
                    self.copy(slot, to, from, (self.rows, self.columns));
                }
                return;
            }
            for row in 0..self.rows {
                let start = at.row_start(row);
                if access.by_lane.is_none() {
                    let to = buffer.block(&at, start, (1, self.columns));
                    self.copy(slot, to, from.from(row, 0), (1, self.columns));
                } else {
                    copy_lanes(buffer.elements.lane_stride as usize, 0..self.columns, |lane| {
                        Some((buffer.element(at.at(start, row, lane)), from.at(row, lane)))
                    });
                }
            }
        }
    }
}
