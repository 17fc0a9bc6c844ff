//! The left operand of a product, a band of rows by a slice of the depth at a time.
//!
//! It is read where it lies if it is rows of memory or, for a packed product, a convolution's
//! windows. Anything else is copied, or put together by a tile program.

use std::ops::Range;

use rexla_ir::Kernel;
use rexla_ir::kernel::ValueId;
use rexla_runtime::{Address, Result};

use super::fetch::{Block, Tiler, Tiling, take_rows};
use super::gather::Gather;
use super::plain::{Linear, Matrix, Place};
use crate::scratch::Scratch;
use crate::simd::{BAND, View};
use crate::skeleton::Config;
use crate::skeleton::grid::Grid;
use crate::tile::LANES;

/// A band of left rows, whose elements are adjacent.
#[derive(Clone, Copy)]
pub(super) enum Rows<'a> {
    Strided(View),
    /// As in [`crate::simd::GemmArgs`].
    Gathered {
        starts: &'a [[*mut u8; BAND]],
        segments: &'a [usize],
        step: isize,
    },
}

pub(super) struct Left {
    tiling: Tiling,
    matrix: Option<Matrix>,
    windows: Option<Linear>,
    /// The operand with its steps, if it can be copied without a tile program.
    rectangles: Option<(Linear, [Place; 2])>,
    slice: usize,
}

impl Left {
    /// `grids` are the rows and the depth. Only if it `may_gather` does it give [`Rows::Gathered`].
    pub fn new(
        kernel: &Kernel,
        config: Config,
        value: ValueId,
        grids @ [rows, depth]: [&Grid; 2],
        slice: usize,
        may_gather: bool,
    ) -> Self {
        let dtype = kernel.value(value).dtype;
        let matrix = Matrix::loaded(kernel, value, rows, depth);
        let matrix = matrix.filter(|it| it.dtype == dtype && it.lane == 1);
        let is_whole = matrix.is_some() && rows.is_flat() && depth.is_flat();
        let windows = Linear::of(kernel, value).filter(|it| {
            may_gather && !is_whole && it.dtype == dtype && it.step(depth.last_axis()).index == 1
        });
        let rectangles = Linear::of(kernel, value)
            .filter(|it| it.dtype == dtype)
            .and_then(|it| it.steps(grids.map(Grid::last_axis)).map(|steps| (it, steps)));
        let lanes = depth.side(slice.min(config.sized(LANES))).length;
        let sizes = [[(config.sized(2 * LANES) / lanes).min(BAND), lanes], [BAND, 64]];
        Self {
            tiling: Tiling::operand(kernel, config.level, value, grids, sizes),
            matrix,
            windows,
            rectangles,
            slice,
        }
    }
}

/// One thread's memory for a [`Left`].
pub(super) struct LeftReader<'a> {
    left: &'a Left,
    buffers: &'a [Address],
    tiler: Tiler<'a>,
    gather: Option<Gather<'a>>,
    band: View,
}

impl<'a> LeftReader<'a> {
    pub fn new(left: &'a Left, buffers: &'a [Address], scratch: &mut Scratch) -> Result<Self> {
        let Left { tiling, windows, slice, .. } = left;
        let band = take_rows(scratch, BAND.min(tiling.grids[0].count), *slice, tiling.bytes)?;
        let gather =
            |windows| Gather::new(windows, &tiling.grids, buffers, (band, *slice), scratch);
        let gather = windows.as_ref().map(gather).transpose()?;
        Ok(Self { left, buffers, tiler: Tiler::new(tiling, buffers, scratch)?, gather, band })
    }

    /// # Safety
    /// The band and the slice are in the domain, and no longer than [`BAND`] and the left's slice.
    pub unsafe fn read(
        &mut self,
        band: &Range<usize>,
        slice: &Range<usize>,
        point: &mut [i64],
    ) -> Rows<'_> {
        let (Left { tiling, matrix, rectangles, .. }, block): (_, Block) =
            (self.left, [band, slice]);
        // SAFETY: the caller's promise, and the band's memory covers any such block.
        unsafe {
            if let Some(gather) = &mut self.gather {
                return gather.rows(band, slice, point);
            }
            let in_place =
                matrix.as_ref().and_then(|it| tiling.locate(it, self.buffers, block, point));
            match (in_place, rectangles) {
                (Some(view), _) => return Rows::Strided(view),
                (None, None) => self.tiler.fill(block, self.band, point),
                (None, Some((operand, steps))) => {
                    for rows in tiling.grids[0].whole_runs(band) {
                        for lanes in tiling.grids[1].whole_runs(slice) {
                            tiling.place([&rows, &lanes], point);
                            let to =
                                self.band.from(rows.start - band.start, lanes.start - slice.start);
                            let (from, size) =
                                ((operand.at(point), *steps), [rows.len(), lanes.len()]);
                            operand.copy(tiling.copier, self.buffers, from, to, size);
                        }
                    }
                }
            }
        }
        Rows::Strided(self.band)
    }
}
