//! Indirect convolution (Dukhan, 2019): a table of pointers to the windows takes the place of an
//! im2col copy.
//!
//! A slice of K is runs along its last axis. Runs that follow each other in memory join into
//! segments, such as one line of a window with all of its channels. A row's segment is read
//! directly if it is inside the image, and is otherwise copied with its padding. Long runs stay apart, so
//! that each is all inside or all padding, and none is copied.

use std::ops::Range;

use rexla_host::gemm::OperandA;
use rexla_runtime::{Address, Result};

use super::affine::{AffineLoad, Offset};
use crate::arena::Arena;
use crate::simd::{BAND_ROWS, View};
use crate::skeleton::grid::{Grid, Point};

/// A run of this many bytes is worth a segment of its own. Guessed.
const LONG_RUN_BYTES: usize = 128;

/// A band of rows of A.
#[derive(Clone, Copy)]
pub(super) enum Rows<'a> {
    /// Each row's elements are contiguous.
    Strided(View),
    /// Only a packed GEMM takes these.
    Indirect(OperandA<'a>),
}

#[derive(Clone, Copy)]
struct Run {
    /// Relative to the start of a row.
    offset: Offset,
    length: usize,
}

#[derive(Clone, Copy)]
struct Segment {
    /// The first index with the minimum of each bound, and the maximum values.
    min: Offset,
    max: Offset,
    /// Where its runs end among all.
    end: usize,
}

pub(super) struct Indirection<'a> {
    windows: &'a AffineLoad,
    grids: &'a [Grid; 2],
    buffers: &'a [Address],
    /// Memory for the segments that must be copied.
    band: View,
    /// As long as a slice.
    zeros: *mut u8,
    /// The slice that the tables describe, and how many segments it has.
    slice: Range<usize>,
    count: usize,
    runs: &'a mut [Run],
    segments: &'a mut [Segment],
    lengths: &'a mut [usize],
    starts: &'a mut [[*mut u8; BAND_ROWS]],
}

/// # Safety
/// Any bits are a `T`, and the result is dropped before the scratch memory is.
pub(super) unsafe fn take<'a, T>(scratch: &mut Arena, count: usize) -> Result<&'a mut [T]> {
    let start = scratch.take(count * size_of::<T>())?;
    // SAFETY: scratch memory is initialised, aligned to a cache line, and handed out once.
    Ok(unsafe { std::slice::from_raw_parts_mut(start.cast(), count) })
}

impl<'a> Indirection<'a> {
    /// `band` has space for a band of rows by the longest slice, whose length comes with it. The
    /// depth's last axis is contiguous in memory.
    pub fn new(
        windows: &'a AffineLoad,
        grids: &'a [Grid; 2],
        buffers: &'a [Address],
        (band, slice): (View, usize),
        scratch: &mut Arena,
    ) -> Result<Self> {
        let capacity = slice / grids[1].side(usize::MAX).length + 2;
        // SAFETY: the tables hold integers and pointers, and last for one launch as the scratch does.
        let (runs, segments, lengths, starts) = unsafe {
            (
                take(scratch, capacity)?,
                take(scratch, capacity)?,
                take(scratch, capacity)?,
                take(scratch, capacity)?,
            )
        };
        let bytes = slice * band.lane_stride as usize;
        let zeros = scratch.take(bytes)?;
        // SAFETY: the memory was just taken.
        unsafe { zeros.write_bytes(0, bytes) };
        let (slice, count) = (0..0, 0);
        Ok(Self {
            windows,
            grids,
            buffers,
            band,
            zeros,
            slice,
            count,
            runs,
            segments,
            lengths,
            starts,
        })
    }

    /// Cuts a slice into runs and segments.
    fn cut(&mut self, slice: &Range<usize>, axes: usize) {
        let (depth, mut point) = (&self.grids[1], Point::from_elem(0, axes));
        let step = self.windows.step(depth.last_axis());
        (self.slice, self.count) = (slice.clone(), 0);
        let (mut next, bytes) = (None, self.band.lane_stride as usize);
        let joins =
            depth.side(usize::MAX).length * bytes < LONG_RUN_BYTES || !self.windows.is_bounded();
        for (number, run) in depth.whole_runs(slice).enumerate() {
            depth.place(run.start, &mut point);
            let (offset, length) = (self.windows.change(&point), run.len());
            self.runs[number] = Run { offset, length };
            if next != Some(offset.index) {
                self.segments[self.count] = Segment { min: offset, max: offset, end: 0 };
                self.lengths[self.count] = 0;
                self.count += 1;
            }
            let Segment { min, max, end } = &mut self.segments[self.count - 1];
            for offset in [offset, offset + step * (length - 1)] {
                for (at, bound) in offset.bounds.into_iter().enumerate() {
                    min.bounds[at] = min.bounds[at].min(bound);
                    max.bounds[at] = max.bounds[at].max(bound);
                }
            }
            *end = number + 1;
            self.lengths[self.count - 1] += length;
            next = joins.then_some(offset.index + length as i64);
        }
    }

    /// Fills the table for a band.
    ///
    /// # Safety
    /// The band and the slice are in the domain, and fit the memory that `new` was given.
    pub unsafe fn locate(&mut self, band: &Range<usize>, slice: &Range<usize>, point: &mut [i64]) {
        if self.slice != *slice {
            self.cut(slice, point.len());
        }
        let (windows, [rows, depth]) = (self.windows, self.grids);
        let down = windows.step(rows.last_axis());
        let step = down.index as isize * self.band.lane_stride;
        depth.place(0, point);
        for run in rows.whole_runs(band) {
            rows.place(run.start, point);
            let (origin, first) = (windows.at(point), run.start - band.start);
            let (mut runs, mut lane) = (0..0, 0);
            for number in 0..self.count {
                let Segment { min, max, end } = self.segments[number];
                runs = runs.end..end;
                let is_inside = |row: &usize| {
                    let offset = origin + down * *row;
                    windows.is_in_bounds(offset + min) && windows.is_in_bounds(offset + max)
                };
                // Bounds are linear, so the rows that are inside lie together.
                let start = (0..run.len()).find(is_inside).unwrap_or(run.len());
                let end = (start..run.len()).rfind(is_inside).map_or(start, |last| last + 1);
                let address = windows.address(self.buffers, origin + min);
                for row in start..end {
                    self.starts[number][first + row] = address.wrapping_offset(row as isize * step);
                }
                for row in (0..start).chain(end..run.len()) {
                    if min.bounds == max.bounds {
                        self.starts[number][first + row] = self.zeros;
                        continue;
                    }
                    let to = self.band.at(first + row, lane);
                    // SAFETY: the band has space for the segment at its place in the slice.
                    unsafe { self.pad(origin + down * row, runs.clone(), to) };
                    self.starts[number][first + row] = to;
                }
                lane += self.lengths[number];
            }
        }
    }

    pub fn rows(&self) -> Rows<'_> {
        let step =
            self.windows.step(self.grids[0].last_axis()).index as isize * self.band.lane_stride;
        let (starts, segments) = (&self.starts[..self.count], &self.lengths[..self.count]);
        Rows::Indirect(OperandA::Rows { starts, segments, row_stride: step })
    }

    /// Copies the segments of the last [`Indirection::locate`] to the band, side by side.
    ///
    /// # Safety
    /// It had that many rows.
    pub unsafe fn gather(&self, rows: usize) {
        let mut lane = 0;
        for (starts, &length) in self.starts.iter().zip(&self.lengths[..self.count]) {
            for (row, start) in starts[..rows].iter().enumerate() {
                // SAFETY: the band has space for the segment, which may be there already.
                unsafe {
                    start.copy_to(self.band.at(row, lane), length * self.band.lane_stride as usize)
                };
            }
            lane += length;
        }
    }

    /// Copies some runs of the row at `origin`, with zeros where a bound fails.
    ///
    /// # Safety
    /// The row is in the domain, and `to` has space for the runs.
    unsafe fn pad(&self, origin: Offset, runs: Range<usize>, mut to: *mut u8) {
        let (windows, bytes) = (self.windows, self.band.lane_stride as usize);
        let step = windows.step(self.grids[1].last_axis());
        for &Run { offset, length } in &self.runs[runs] {
            let valid = windows.valid(origin + offset, step, length);
            let first = origin + offset + step * valid.start;
            let count = if windows.is_in_bounds(first) { valid.len() } else { 0 };
            // SAFETY: elements whose bounds hold are inside their buffer.
            unsafe {
                if count < length {
                    to.write_bytes(0, length * bytes);
                }
                if count > 0 {
                    let from = windows.address(self.buffers, first);
                    from.copy_to_nonoverlapping(to.add(valid.start * bytes), count * bytes);
                }
                to = to.add(length * bytes);
            }
        }
    }
}
