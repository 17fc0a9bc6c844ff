//! An A that is contiguous along M, as in the gradient of a layer's weights. A table with a pointer for
//! each step of K takes the place of a transposed copy, and padding points at zeros.

use std::ops::Range;

use rexla_host::gemm::OperandA;
use rexla_runtime::{Address, Result};

use super::affine::{AffineLoad, Offset};
use super::indirection::{Rows, take};
use crate::arena::Arena;
use crate::simd::{BAND_ROWS, CHUNK};
use crate::skeleton::grid::Grid;

/// One table serves this many rows, which share its cost. Guessed.
const TABLE_ROWS: usize = 40 * BAND_ROWS;

pub(super) struct Columns<'a> {
    load: &'a AffineLoad,
    grids: &'a [Grid; 2],
    buffers: &'a [Address],
    /// Where the table's first row and first step of K are, and how many steps it has.
    described: Option<(Offset, usize, usize)>,
    starts: &'a mut [*mut u8],
    zeros: *mut u8,
}

impl<'a> Columns<'a> {
    /// Whether the rows are long runs in memory, which padding takes whole or not at all.
    pub fn suits(load: &AffineLoad, rows: &Grid) -> bool {
        load.step(rows.last_axis()) == Offset { index: 1, ..Offset::default() }
            && rows.side(CHUNK).length == CHUNK
    }

    pub fn new(
        load: &'a AffineLoad,
        grids: &'a [Grid; 2],
        buffers: &'a [Address],
        slice: usize,
        scratch: &mut Arena,
    ) -> Result<Self> {
        let bytes = (TABLE_ROWS + BAND_ROWS) * load.dtype.bytes();
        let zeros = scratch.take(bytes)?;
        // SAFETY: the memory was just taken, and the table holds pointers and lasts for one launch.
        let starts = unsafe {
            zeros.write_bytes(0, bytes);
            take(scratch, slice)?
        };
        Ok(Self { load, grids, buffers, described: None, starts, zeros })
    }

    /// The band is one run of the rows, and the slice fits the table.
    pub fn rows(
        &mut self,
        band: &Range<usize>,
        slice: &Range<usize>,
        point: &mut [i64],
    ) -> Rows<'_> {
        let (load, [rows, depth]) = (self.load, self.grids);
        let skipped = band.start % rows.side(usize::MAX).length % TABLE_ROWS;
        rows.place(band.start - skipped, point);
        depth.place(0, point);
        let wanted = Some((load.at(point), slice.start, slice.len()));
        if std::mem::replace(&mut self.described, wanted) != wanted {
            let step = load.step(depth.last_axis());
            for run in depth.whole_runs(slice) {
                depth.place(run.start, point);
                let mut place = load.at(point);
                for start in &mut self.starts[run.start - slice.start..run.end - slice.start] {
                    *start = if load.is_in_bounds(place) {
                        load.address(self.buffers, place)
                    } else {
                        self.zeros
                    };
                    place = place + step;
                }
            }
        }
        Rows::Indirect(OperandA::Columns {
            starts: &self.starts[..slice.len()],
            offset: skipped * load.dtype.bytes(),
        })
    }
}
