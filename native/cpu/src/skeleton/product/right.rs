//! The right operand of a product, a slice of the depth by a block of columns at a time.
//!
//! If few rows use it, or it is small, it is read where it lies. Otherwise it is packed into panels
//! that stay in the second cache while bands of left rows pass over them.

use std::ops::Range;

use rexla_ir::Kernel;
use rexla_ir::kernel::ValueId;
use rexla_runtime::{Address, Result};

use super::fetch::{Tiler, Tiling};
use super::left::Rows;
use super::plain::Matrix;
use super::planes::Planes;
use crate::Level;
use crate::scratch::Scratch;
use crate::simd::{BAND, CHUNK, GemmArgs, Lookahead, Multiplier, Stream, Streamer, Update, View};
use crate::skeleton::grid::Grid;

/// Up to this many rows, arithmetic can hide the wait for memory but not a copy.
const FEW_ROWS: usize = 16;

/// An operand of this size stays in the first cache as it is.
const SMALL_BYTES: usize = 16 << 10;

/// Sums in place are blocked less than packed ones, so longer ones are left to those.
const DEEPEST: usize = 1 << 15;

/// How a right operand is read where it lies.
pub(super) struct InPlace {
    matrix: Matrix,
    grids: [Grid; 2],
    run: unsafe fn(&Stream),
    /// As in [`Stream`].
    group: usize,
    unit: usize,
}

impl InPlace {
    /// `grids` are the depth and the columns, `rows` is how many left rows there are, and `slice`
    /// is the length of the pieces in which the depth is taken.
    pub fn new(
        kernel: &Kernel,
        level: Level,
        value: ValueId,
        grids @ [depth, columns]: [&Grid; 2],
        [rows, slice]: [usize; 2],
    ) -> Option<Self> {
        let matrix = Matrix::loaded(kernel, value, depth, columns)?;
        let streamer = Streamer::new(level, matrix.dtype, kernel.value(value).dtype)?;
        if !columns.is_flat() || depth.count > DEEPEST {
            return None;
        }
        let run = depth.side(usize::MAX).length;
        let reach =
            (matrix.row.unsigned_abs() as usize).saturating_mul(depth.count * matrix.dtype.bytes());
        let (run, group) = if matrix.lane == 1 && (run >= 4 || depth.is_flat()) {
            let group = match rows {
                ..=64 if reach <= SMALL_BYTES => 256,
                ..=2 => 8,
                3..=FEW_ROWS => 16,
                _ => return None,
            };
            (streamer.along_columns, group)
        } else {
            // Each result ends in a sum across lanes, which a short depth does not repay.
            let most = (depth.count / CHUNK).clamp(4, FEW_ROWS);
            let is_long = depth.is_flat() && (depth.count - 1) % slice + 1 >= CHUNK;
            (matrix.row == 1 && is_long && rows <= most).then_some((streamer.along_depth, 0))?
        };
        Some(Self { matrix, grids: grids.map(Grid::clone), run, group, unit: streamer.unit })
    }
}

pub(super) struct Packed {
    tiling: Tiling,
    /// The operand's memory, for prefetching.
    matrix: Option<Matrix>,
    planes: Option<Planes>,
    multiplier: Multiplier,
    /// The largest slice and block.
    size: [usize; 2],
}

#[expect(clippy::large_enum_variant, reason = "it lies in a schedule, which is boxed")]
pub(super) enum Right {
    InPlace(InPlace),
    Packed(Packed),
}

impl Right {
    /// `grids` are the depth and the columns, of which it holds at most `size` at once.
    pub fn packed(
        kernel: &Kernel,
        level: Level,
        value: ValueId,
        grids @ [depth, columns]: [&Grid; 2],
        size: [usize; 2],
    ) -> Self {
        let multiplier = crate::simd::gemm_microkernel(level, kernel.value(value).dtype);
        let sizes = [[CHUNK, size[1]], [size[0].min(256), multiplier.panel]];
        let tiling = Tiling::operand(kernel, level, value, grids, sizes);
        let matrix = Matrix::loaded(kernel, value, depth, columns);
        let matrix = matrix.filter(|it| it.lane == 1 || it.row == 1);
        let planes = Planes::new(kernel, value, depth, columns);
        Self::Packed(Packed { tiling, matrix, planes, multiplier, size })
    }

    /// Whether it returns to each sum many times, so that those had better not lie in an output whose
    /// rows may compete for the same sets of the cache.
    pub fn revisits_sums(&self) -> bool {
        matches!(self, Self::InPlace(it) if (1..it.grids[0].count).contains(&it.group))
    }

    /// Columns are written in multiples of this.
    pub fn unit(&self) -> usize {
        match self {
            Self::InPlace(it) => it.unit,
            Self::Packed(packed) => packed.multiplier.panel / 2,
        }
    }
}

/// One thread's memory for a [`Right`].
pub(super) struct RightReader<'a> {
    right: &'a Right,
    buffers: &'a [Address],
    packer: Option<(Tiler<'a>, *mut u8)>,
    /// The batch entry, slice and block that are held.
    held: (usize, Range<usize>, Range<usize>),
    ahead: Lookahead,
}

impl<'a> RightReader<'a> {
    pub fn new(right: &'a Right, buffers: &'a [Address], scratch: &mut Scratch) -> Result<Self> {
        let packer = match right {
            Right::InPlace(_) => None,
            Right::Packed(Packed { tiling, multiplier, size: [slice, width], .. }) => {
                let bytes = slice * width.next_multiple_of(multiplier.panel) * tiling.bytes;
                Some((Tiler::new(tiling, buffers, scratch)?, scratch.take(bytes)?))
            }
        };
        Ok(Self { right, buffers, packer, held: (0, 0..0, 0..0), ahead: Lookahead::default() })
    }

    /// Makes a slice by a block of the batch entry at `point` the one that is multiplied.
    ///
    /// # Safety
    /// They are in the domain, and no larger than the operand's size.
    pub unsafe fn hold(
        &mut self,
        entry: usize,
        slice: &Range<usize>,
        block: &Range<usize>,
        point: &mut [i64],
    ) {
        let wanted = (entry, slice.clone(), block.clone());
        if self.held == wanted {
            return;
        }
        self.held = wanted;
        let (Right::Packed(packed), Some((tiler, panels))) = (self.right, &mut self.packer) else {
            return;
        };
        let (width, bytes) = (packed.multiplier.panel, packed.tiling.bytes);
        let panel = |column: usize| {
            let within = column & (width - 1);
            let start = panels.wrapping_add((column - within) * slice.len() * bytes);
            (View::new(start, width * bytes, bytes).from(0, within), width - within)
        };
        // SAFETY: the scratch area holds whole panels, and each piece is inside a tile and a panel.
        unsafe {
            if !block.len().is_multiple_of(width) {
                // Leftovers in the padding could be denormal, which slows some processors.
                let (last, _) = panel(block.len() - block.len() % width);
                last.start.write_bytes(0, slice.len() * width * bytes);
            }
            if let Some(planes) = &packed.planes {
                return planes.pack(&packed.tiling, self.buffers, [slice, block], point, panel);
            }
            tiler.each([slice, block], View::default(), point, |tile, [rows, lanes]| {
                // Panels cut across the rows, in an order that the hardware cannot foresee.
                if packed
                    .matrix
                    .as_ref()
                    .is_some_and(|it| it.lane == 1 && it.dtype.bytes() == bytes)
                {
                    tile.from(rows.len(), 0).prefetch(rows.len(), lanes.len());
                }
                let mut column = lanes.start;
                while column < lanes.end {
                    let (to, room) = panel(column);
                    let (from, count) =
                        (tile.from(0, column - lanes.start), room.min(lanes.end - column));
                    packed.tiling.copy(to.from(rows.start, 0), from, rows.len(), count);
                    column += count;
                }
            });
        }
    }

    /// Has the multiplications that follow prefetch what is likely to be held next.
    pub fn expect(&mut self, slice: &Range<usize>, block: &Range<usize>, point: &mut [i64]) {
        if let Right::Packed(Packed { tiling, matrix: Some(matrix), .. }) = self.right {
            tiling.place([slice, block], point);
            self.ahead = Lookahead::new(matrix.at(self.buffers, point), slice.len(), block.len());
        }
    }

    /// Writes to `out`, or adds to it, the product of some left rows with what is held.
    ///
    /// # Safety
    /// `left` is at most [`BAND`] `rows` by the slice, and gathered only if this operand is packed.
    /// `out` is `rows` by the block, padded to [`Right::unit`].
    pub unsafe fn multiply(
        &mut self,
        (left, rows): (Rows, usize),
        out: View,
        adds: bool,
        point: &mut [i64],
    ) {
        let (_, slice, block) = &self.held;
        let (depth, columns) = (slice.len(), block.len());
        match (self.right, left, &self.packer) {
            (Right::InPlace(InPlace { matrix, grids, run, group, .. }), Rows::Strided(left), _) => {
                grids[1].place(block.start, point);
                for part in grids[0].whole_runs(slice) {
                    grids[0].place(part.start, point);
                    let stream = Stream {
                        left: left.from(0, part.start - slice.start),
                        right: matrix.at(self.buffers, point),
                        end: matrix.end(self.buffers),
                        depth: part.len(),
                        group: *group,
                        adds: adds || part.start > slice.start,
                        out,
                        rows,
                        columns,
                    };
                    // SAFETY: the run is strided and in the domain; the rest is the caller's promise.
                    unsafe { run(&stream) };
                }
            }
            (Right::Packed(packed), _, &Some((_, right))) => {
                let whole;
                let (left, segments, left_step) = match left {
                    Rows::Gathered { starts, segments, step } => (starts, segments, step),
                    Rows::Strided(view) => {
                        whole =
                            ([std::array::from_fn::<_, BAND, _>(|row| view.at(row, 0))], [depth]);
                        (&whole.0[..], &whole.1[..], view.row_stride)
                    }
                };
                let ahead = &raw mut self.ahead;
                let args = GemmArgs {
                    a: left,
                    segments,
                    a_row_stride: left_step,
                    b: right,
                    c: out,
                    m: rows,
                    n: columns,
                    k: depth,
                    update: Update::add_if(adds),
                    prefetcher: ahead,
                };
                // SAFETY: the panels hold the slice by the block; the rest is the caller's promise.
                unsafe { (packed.multiplier.run)(&args) };
            }
            _ => unreachable!("only a packed product gathers its rows"),
        }
    }
}
