//! The operand A of a product, a band of rows by a slice of K at a time.
//!
//! It is not packed. Contiguous rows are read directly, and so are a convolution's windows in a
//! packed GEMM, and an A that is transposed, through an indirection buffer. Anything else is copied, or computed by a tile
//! program.

use std::ops::Range;

use rexla_ir::Kernel;
use rexla_ir::kernel::ValueId;
use rexla_runtime::{Address, Result};

use super::affine::{AffineLoad, Offset};
use super::columns::Columns;
use super::indirection::{Indirection, Rows};
use super::tiling::{Block, Tiler, Tiling, take_rows};
use crate::arena::Arena;
use crate::simd::{BAND_ROWS, View};
use crate::skeleton::config::Config;
use crate::skeleton::grid::Grid;
use crate::skeleton::matrix::Matrix;
use crate::tile::TILE_ELEMENTS;

pub(super) struct OperandA {
    tiling: Tiling,
    matrix: Option<Matrix>,
    windows: Option<AffineLoad>,
    columns: Option<AffineLoad>,
    /// The terms that the microkernel takes at once. Zeros fill the last group.
    group: usize,
    /// Whether no group lies across two runs, or past the end of one.
    has_whole_groups: bool,
    /// The operand with its steps, if it can be copied without a tile program.
    rectangles: Option<(AffineLoad, [Offset; 2])>,
    slice: usize,
}

impl OperandA {
    /// `grids` are the rows and the depth. Only if it `may_be_indirect` does it give
    /// [`Rows::Indirect`]. A type of under 32 bits is multiplied in groups of that size.
    pub fn new(
        kernel: &Kernel,
        config: Config,
        value: ValueId,
        grids @ [rows, depth]: [&Grid; 2],
        slice: usize,
        may_be_indirect: bool,
    ) -> Self {
        let dtype = kernel.value(value).dtype;
        let matrix = Matrix::loaded(kernel, value, rows, depth);
        let group = (4 / dtype.bytes()).max(1);
        let has_whole_groups = depth.side(usize::MAX).length.is_multiple_of(group);
        let matrix =
            matrix.filter(|it| it.dtype == dtype && it.lane_stride == 1 && has_whole_groups);
        let is_whole = matrix.is_some() && rows.is_flat() && depth.is_flat();
        let load = AffineLoad::of(kernel, value).filter(|it| it.dtype == dtype);
        let windows = load
            .clone()
            .filter(|it| may_be_indirect && !is_whole && it.step(depth.last_axis()).index == 1);
        let columns = load.clone().filter(|it| {
            let is_transposed = it.step(depth.last_axis()).index != 1 && Columns::suits(it, rows);
            may_be_indirect && group == 1 && is_transposed
        });
        let rectangles =
            load.and_then(|it| it.steps(grids.map(Grid::last_axis)).map(|steps| (it, steps)));
        let lanes = depth.side(slice.min(config.sized(TILE_ELEMENTS))).length;
        let sizes =
            [[(config.sized(2 * TILE_ELEMENTS) / lanes).min(BAND_ROWS), lanes], [BAND_ROWS, 64]];
        Self {
            tiling: Tiling::operand(kernel, config.level, value, grids, sizes),
            matrix,
            windows,
            columns,
            group,
            has_whole_groups,
            rectangles,
            slice,
        }
    }

    /// Cuts rows into the bands that a reader takes.
    pub fn bands(&self, mut rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let run = self
            .columns
            .as_ref()
            .map_or(usize::MAX, |_| self.tiling.grids[0].side(usize::MAX).length);
        std::iter::from_fn(move || {
            let start = rows.start;
            rows.start +=
                rows.len().min(BAND_ROWS).min(run - if start < run { start } else { start % run });
            (start < rows.start).then_some(start..rows.start)
        })
    }
}

/// One thread's memory for an [`OperandA`].
pub(super) struct ReaderA<'a> {
    operand: &'a OperandA,
    buffers: &'a [Address],
    tiler: Tiler<'a>,
    indirection: Option<Indirection<'a>>,
    columns: Option<Columns<'a>>,
    band: View,
}

impl<'a> ReaderA<'a> {
    pub fn new(operand: &'a OperandA, buffers: &'a [Address], scratch: &mut Arena) -> Result<Self> {
        let OperandA { tiling, windows, columns, slice, .. } = operand;
        let band = take_rows(scratch, BAND_ROWS.min(tiling.grids[0].count), *slice, tiling.bytes)?;
        let indirection =
            |windows| Indirection::new(windows, &tiling.grids, buffers, (band, *slice), scratch);
        let indirection = windows.as_ref().map(indirection).transpose()?;
        Ok(Self {
            operand,
            buffers,
            tiler: Tiler::new(tiling, buffers, scratch)?,
            indirection,
            columns: columns
                .as_ref()
                .map(|it| Columns::new(it, &tiling.grids, buffers, *slice, scratch))
                .transpose()?,
            band,
        })
    }

    /// # Safety
    /// The band is one of [`OperandA::bands`], and the slice is in the domain and no longer than the
    /// operand's.
    pub unsafe fn read(
        &mut self,
        band: &Range<usize>,
        slice: &Range<usize>,
        point: &mut [i64],
    ) -> Rows<'_> {
        let (OperandA { tiling, matrix, rectangles, group, has_whole_groups, .. }, block): (
            _,
            Block,
        ) = (self.operand, [band, slice]);
        // SAFETY: the caller's promise, and the band's memory covers any such block.
        unsafe {
            if let Some(columns) = &mut self.columns {
                return columns.rows(band, slice, point);
            }
            let direct = matrix
                .as_ref()
                .filter(|_| self.indirection.is_none())
                .and_then(|it| tiling.locate(it, self.buffers, block, point));
            match (&mut self.indirection, direct, rectangles) {
                (Some(indirection), ..) => {
                    indirection.locate(band, slice, point);
                    if *has_whole_groups {
                        return indirection.rows();
                    }
                    indirection.gather(band.len());
                }
                (None, Some(view), _) => return Rows::Strided(view),
                (None, None, None) => self.tiler.fill(block, self.band, point),
                (None, None, Some((affine, steps))) => {
                    for rows in tiling.grids[0].whole_runs(band) {
                        for lanes in tiling.grids[1].whole_runs(slice) {
                            tiling.place([&rows, &lanes], point);
                            let to =
                                self.band.from(rows.start - band.start, lanes.start - slice.start);
                            let (from, size) =
                                ((affine.at(point), *steps), [rows.len(), lanes.len()]);
                            affine.copy(tiling.copier, self.buffers, from, to, size);
                        }
                    }
                }
            }
            let padding = (slice.len().next_multiple_of(*group) - slice.len()) * tiling.bytes;
            for row in (0..band.len()).filter(|_| padding > 0) {
                self.band.at(row, slice.len()).write_bytes(0, padding);
            }
        }
        Rows::Strided(self.band)
    }
}
