//! The operand B of a product, a slice of K by a block of columns at a time.
//!
//! If few rows of A use it, or it is small, GEMV microkernels read it directly. Otherwise it is
//! packed into contiguous panels, which stay in L2 while bands of A pass over them.

use std::ops::Range;

use rexla_host::gemm::OperandA;
use rexla_ir::Kernel;
use rexla_ir::kernel::ValueId;
use rexla_runtime::{Address, Result};

use super::factors::Multiplication;
use super::im2col::Im2col;
use super::indirection::Rows;
use super::quantized::{Quantized, ReaderQuantized};
use super::tiling::{Tiler, Tiling};
use super::zero_point::ZeroPoint;
use crate::Level;
use crate::arena::Arena;
use crate::simd::{
    BAND_ROWS, CHUNK, GemmArgs, GemmMicrokernel, GemvArgs, GemvMicrokernels, Prefetcher,
    QUANTIZED_COLUMNS, Update, View, pack_groups,
};
use crate::skeleton::grid::Grid;
use crate::skeleton::matrix::Matrix;

/// Up to this many rows, arithmetic can hide the wait for memory but not the cost of packing.
/// Guessed.
const MAX_GEMV_ROWS: usize = 16;

/// Derived: an operand of this size is half of a 32 KiB L1, and stays there as it is.
const MAX_UNPACKED_BYTES: usize = 16 << 10;

/// A B of this size is likely to be in L2, as it is in a loop. Guessed.
const MAX_SMALL_BYTES: usize = 128 << 10;

/// GEMV's sums are blocked less than packed GEMM's and so round worse, which limits K. Guessed.
const MAX_GEMV_DEPTH: usize = 1 << 15;

/// The most blocks that are prefetched for an epilogue. Guessed.
const MAX_STREAMS: usize = 3;

/// A B that is read directly, by a GEMV microkernel. The limits on M in [`Gemv::new`] are guessed.
pub(super) struct Gemv {
    matrix: Matrix,
    grids: [Grid; 2],
    run: unsafe fn(&GemvArgs),
    /// As in [`GemvArgs`].
    group: usize,
    is_small: bool,
    unit: usize,
    /// What stands in for the matrix.
    quantized: Option<Quantized>,
}

impl Gemv {
    /// `grids` are the depth and the columns, `rows` is M, and `slice`
    /// is the length of the pieces in which the depth is taken.
    pub fn new(
        kernel: &Kernel,
        level: Level,
        value: ValueId,
        grids @ [depth, columns]: [&Grid; 2],
        [rows, slice]: [usize; 2],
    ) -> Option<Self> {
        let matrix = Matrix::loaded(kernel, value, depth, columns)?;
        let microkernels = GemvMicrokernels::new(level, matrix.dtype, kernel.value(value).dtype)?;
        if !columns.is_flat() || depth.count > MAX_GEMV_DEPTH {
            return None;
        }
        let run = depth.side(usize::MAX).length;
        let reach = (matrix.row_stride.unsigned_abs() as usize)
            .saturating_mul(depth.count * matrix.dtype.bytes());
        let (run, group) = if matrix.lane_stride == 1 && (run >= 4 || depth.is_flat()) {
            let group = match rows {
                ..=64 if reach <= MAX_UNPACKED_BYTES => 256,
                ..=2 => 8,
                3..=MAX_GEMV_ROWS => 16,
                _ => return None,
            };
            (microkernels.along_n, group)
        } else {
            // Each result ends in a sum across lanes, which a short depth does not repay.
            let max = (depth.count / CHUNK).clamp(4, MAX_GEMV_ROWS);
            let is_long = depth.is_flat() && (depth.count - 1) % slice + 1 >= CHUNK;
            (matrix.row_stride == 1 && is_long && rows <= max)
                .then_some((microkernels.along_k, 0))?
        };
        let is_small = kernel.bytes_read() <= MAX_SMALL_BYTES as u64;
        Some(Self {
            matrix,
            grids: grids.map(Grid::clone),
            run,
            group,
            is_small,
            unit: microkernels.unit,
            quantized: None,
        })
    }
}

pub(super) struct Packed {
    tiling: Tiling,
    /// The operand's memory, for prefetching.
    matrix: Option<Matrix>,
    /// Whether the microkernel could read that as it is.
    is_plain: bool,
    level: Level,
    im2col: Option<Im2col>,
    microkernel: GemmMicrokernel,
    zero_point: Option<ZeroPoint>,
    /// The largest slice and block.
    size: [usize; 2],
    /// What stands in for the tile program.
    quantized: Option<Quantized>,
}

#[expect(clippy::large_enum_variant, reason = "it lies in a schedule, which is boxed")]
pub(super) enum OperandB {
    Gemv(Gemv),
    Packed(Packed),
}

impl OperandB {
    /// `grids` are the depth and the columns, of which it holds at most `size` at once.
    pub fn packed(
        kernel: &Kernel,
        level: Level,
        (value, Multiplication { microkernel, zero_point }): (ValueId, Multiplication),
        grids @ [depth, columns]: [&Grid; 2],
        size: [usize; 2],
    ) -> Self {
        let sizes = [[CHUNK, size[1]], [size[0].min(256), microkernel.panel]];
        let tiling = Tiling::operand(kernel, level, value, grids, sizes);
        let matrix = Matrix::loaded(kernel, value, depth, columns);
        let matrix = matrix.filter(|it| it.lane_stride == 1 || it.row_stride == 1);
        let im2col = Im2col::new(kernel, value, depth, columns).filter(|_| microkernel.group == 1);
        let is_plain = matrix
            .as_ref()
            .is_some_and(|it| it.lane_stride == 1 && it.dtype == kernel.value(value).dtype)
            && microkernel.can_pack;
        Self::Packed(Packed {
            level,
            is_plain,
            tiling,
            matrix,
            im2col,
            microkernel,
            zero_point,
            size,
            quantized: None,
        })
    }

    /// Takes the elements from `weights`, and never from the dense matrix that it was planned for.
    pub fn dequantize(&mut self, weights: Quantized) {
        match self {
            Self::Gemv(gemv) => gemv.quantized = Some(weights),
            Self::Packed(packed) => {
                (packed.matrix, packed.im2col, packed.quantized) = (None, None, Some(weights))
            }
        }
    }

    /// Whether it returns to each sum many times. Those should then not lie in an output whose rows
    /// may cause conflict misses.
    pub fn revisits_sums(&self) -> bool {
        matches!(self, Self::Gemv(it) if (1..it.grids[0].count).contains(&it.group))
    }

    /// Columns are written in multiples of this.
    pub fn unit(&self) -> usize {
        match self {
            Self::Gemv(it) => it.unit,
            Self::Packed(packed) => packed.microkernel.lanes,
        }
    }
}

/// One thread's memory for an [`OperandB`].
pub(super) struct ReaderB<'a> {
    b: &'a OperandB,
    buffers: &'a [Address],
    packer: Option<(Tiler<'a>, *mut u8)>,
    quantized: Option<ReaderQuantized<'a>>,
    /// The batch entry, slice and block that are current.
    current: (usize, Range<usize>, Range<usize>),
    /// The current part, if the next product is to pack it.
    unpacked: Option<View>,
    /// For a band's epilogue, and then for the next part.
    prefetchers: [Prefetcher; MAX_STREAMS + 1],
}

impl<'a> ReaderB<'a> {
    pub fn new(b: &'a OperandB, buffers: &'a [Address], scratch: &mut Arena) -> Result<Self> {
        let packer = match b {
            OperandB::Gemv(_) => None,
            OperandB::Packed(Packed { tiling, microkernel, size: [slice, width], .. }) => {
                let bytes = slice.next_multiple_of(microkernel.group)
                    * width.next_multiple_of(microkernel.panel)
                    * tiling.bytes;
                Some((Tiler::new(tiling, buffers, scratch)?, scratch.take(bytes)?))
            }
        };
        let (weights, tile) = match b {
            OperandB::Gemv(it) => {
                (&it.quantized, [it.grids[0].count, it.matrix.dtype.bytes(), QUANTIZED_COLUMNS])
            }
            OperandB::Packed(it) => (&it.quantized, [it.size[0], it.tiling.bytes, CHUNK]),
        };
        let quantized = weights.as_ref().map(|it| ReaderQuantized::new(it, tile, buffers, scratch));
        Ok(Self {
            b,
            buffers,
            packer,
            quantized: quantized.transpose()?,
            current: (0, 0..0, 0..0),
            unpacked: None,
            prefetchers: Default::default(),
        })
    }

    /// As [`ReaderB::pack`], but leaves what it can to the next [`ReaderB::multiply`], whose arithmetic
    /// hides the copy.
    ///
    /// # Safety
    /// As for [`ReaderB::pack`].
    pub unsafe fn pack_lazily(
        &mut self,
        entry: usize,
        slice: &Range<usize>,
        block: &Range<usize>,
        point: &mut [i64],
    ) {
        let wanted = (entry, slice.clone(), block.clone());
        if let OperandB::Packed(Packed {
            tiling,
            matrix: Some(matrix),
            is_plain: true,
            microkernel,
            ..
        }) = self.b
            && self.current != wanted
            && slice.len().is_multiple_of(microkernel.group)
            && block.len().is_multiple_of(microkernel.panel)
            && let Some(view) = tiling.locate(matrix, self.buffers, [slice, block], point)
        {
            (self.current, self.unpacked) = (wanted, Some(view));
        }
        // SAFETY: the caller's promise.
        unsafe { self.pack(entry, slice, block, point) }
    }

    /// Makes a slice by a block of the batch entry at `point` the current part of B, and packs it
    /// unless GEMV reads it or it is packed already.
    ///
    /// # Safety
    /// They are in the domain, and no larger than the operand's size.
    pub unsafe fn pack(
        &mut self,
        entry: usize,
        slice: &Range<usize>,
        block: &Range<usize>,
        point: &mut [i64],
    ) {
        let wanted = (entry, slice.clone(), block.clone());
        if self.current == wanted {
            return;
        }
        self.current = wanted;
        let (OperandB::Packed(packed), Some((tiler, panels))) = (self.b, &mut self.packer) else {
            return;
        };
        let GemmMicrokernel { panel: width, group, .. } = packed.microkernel;
        // From here on, an element is a group.
        let (groups, bytes) = (slice.len().div_ceil(group), packed.tiling.bytes * group);
        let panel = |column: usize| {
            let within = column & (width - 1);
            let start = panels.wrapping_add((column - within) * groups * bytes);
            (View::new(start, width * bytes, bytes).from(0, within), width - within)
        };
        // SAFETY: the scratch area holds whole panels, and each piece is inside a tile and a panel.
        unsafe {
            if !block.len().is_multiple_of(width) {
                // Leftovers in the padding could be denormal, which slows some processors.
                let (last, _) = panel(block.len() - block.len() % width);
                last.start.write_bytes(0, groups * width * bytes);
            }
            for column in (0..block.len()).step_by(width).filter(|_| groups * group > slice.len()) {
                panel(column).0.at(groups - 1, 0).write_bytes(0, width * bytes);
            }
            if let Some(im2col) = &packed.im2col {
                return im2col.pack(&packed.tiling, self.buffers, [slice, block], point, panel);
            }
            let put = |tile: View, [rows, lanes]: [Range<usize>; 2]| {
                // Panels cut across the rows, in an order that the hardware prefetcher cannot follow.
                if packed.matrix.as_ref().is_some_and(|it| {
                    it.lane_stride == 1 && it.dtype.bytes() == packed.tiling.bytes
                }) {
                    tile.from(rows.len(), 0).prefetch(rows.len(), lanes.len());
                }
                let mut column = lanes.start;
                while column < lanes.end {
                    let (to, remaining) = panel(column);
                    let (from, count) =
                        (tile.from(0, column - lanes.start), remaining.min(lanes.end - column));
                    match group {
                        1 => packed.tiling.copy(to.from(rows.start, 0), from, rows.len(), count),
                        _ => pack_groups(packed.level, group, to, from, rows.clone(), count),
                    }
                    column += count;
                }
            };
            if let Some(quantized) = &mut self.quantized {
                for run in packed.tiling.grids[1].whole_runs(block) {
                    packed.tiling.place([slice, &run], point);
                    let first = run.start - block.start;
                    quantized.each(point, [run.len(), slice.len()], |tile, lanes| {
                        put(tile, [0..slice.len(), first + lanes.start..first + lanes.end])
                    });
                }
            } else {
                tiler.each([slice, block], View::default(), point, put);
            }
            if let Some(zero_point) = packed.zero_point {
                let size = groups * block.len().next_multiple_of(width) * bytes;
                zero_point.shift(std::slice::from_raw_parts_mut(*panels, size));
            }
        }
    }

    /// The current part of a packed operand as one row, with the zeros that pad it, and its length.
    pub fn panels(&self) -> (Rows<'_>, [usize; 2]) {
        let (OperandB::Packed(packed), &Some((_, panels))) = (self.b, &self.packer) else {
            unreachable!("only a packed operand has panels")
        };
        let (_, slice, block) = &self.current;
        let GemmMicrokernel { panel, group, .. } = packed.microkernel;
        let count = slice.len().next_multiple_of(group) * block.len().next_multiple_of(panel);
        (Rows::Strided(View::new(panels, 0, packed.tiling.bytes)), [1, count])
    }

    /// Makes the microkernel calls that follow prefetch the part that is likely to be packed next.
    pub fn prefetch(&mut self, slice: &Range<usize>, block: &Range<usize>, point: &mut [i64]) {
        if let OperandB::Packed(Packed { tiling, matrix: Some(matrix), .. }) = self.b {
            tiling.place([slice, block], point);
            self.prefetchers[MAX_STREAMS] =
                Prefetcher::new(matrix.at(self.buffers, point), slice.len(), block.len());
        }
    }

    /// Makes the next product prefetch these blocks first.
    pub fn prefetch_first(&mut self, blocks: impl Iterator<Item = Prefetcher>) {
        self.prefetchers[..MAX_STREAMS]
            .iter_mut()
            .zip(blocks)
            .for_each(|(own, block)| *own = block);
    }

    /// Writes to `c`, or adds to it, the product of some rows of A with the current part of B.
    ///
    /// # Safety
    /// `a` is at most [`BAND_ROWS`] `rows` by the slice, and indirect only if this operand is packed.
    /// `c` is `rows` by the block, padded to [`OperandB::unit`].
    pub unsafe fn multiply(
        &mut self,
        (a, rows): (Rows, usize),
        c: View,
        adds: bool,
        point: &mut [i64],
    ) {
        let (_, slice, block) = &self.current;
        let (depth, columns) = (slice.len(), block.len());
        match (self.b, a, &self.packer) {
            (OperandB::Gemv(Gemv { grids, run, .. }), Rows::Strided(a), _)
                if let Some(quantized) = &mut self.quantized =>
            {
                grids[0].place(0, point);
                grids[1].place(block.start, point);
                // SAFETY: the one slice is all of K; the rest is the caller's promise.
                unsafe {
                    if rows == 1 {
                        return quantized.dot(point, columns, a.start, c);
                    }
                    quantized.each(point, [columns, depth], |b, lanes| {
                        let (b_end, c) = (b.at(0, lanes.len()), c.from(0, lanes.start));
                        let (m, n, k) = (rows, lanes.len(), depth);
                        run(&GemvArgs { a, b, b_end, c, m, n, k, group: 0, is_small: true, adds })
                    });
                }
            }
            (
                OperandB::Gemv(Gemv { matrix, grids, run, group, is_small, .. }),
                Rows::Strided(a),
                _,
            ) => {
                grids[1].place(block.start, point);
                for part in grids[0].whole_runs(slice) {
                    grids[0].place(part.start, point);
                    let args = GemvArgs {
                        a: a.from(0, part.start - slice.start),
                        b: matrix.at(self.buffers, point),
                        b_end: matrix.end(self.buffers),
                        c,
                        m: rows,
                        n: columns,
                        k: part.len(),
                        group: *group,
                        is_small: *is_small,
                        adds: adds || part.start > slice.start,
                    };
                    // SAFETY: the run is strided and in the domain; the rest is the caller's promise.
                    unsafe { run(&args) };
                }
            }
            (OperandB::Packed(packed), _, &Some((_, b))) => {
                let whole;
                let a = match a {
                    Rows::Indirect(a) => a,
                    Rows::Strided(view) => {
                        whole = (
                            [std::array::from_fn::<_, BAND_ROWS, _>(|row| view.at(row, 0))],
                            [depth],
                        );
                        OperandA::Rows {
                            starts: &whole.0,
                            segments: &whole.1,
                            row_stride: view.row_stride,
                        }
                    }
                };
                let prefetchers = &raw mut self.prefetchers[..];
                let args = GemmArgs {
                    a,
                    unpacked: self.unpacked.take(),
                    b,
                    c,
                    m: rows,
                    n: columns,
                    k: depth,
                    update: Update::add_if(adds),
                    prefetchers,
                };
                // SAFETY: the panels hold the slice by the block; the rest is the caller's promise.
                unsafe {
                    (packed.microkernel.run)(&args);
                    packed.zero_point.inspect(|it| it.correct(&args));
                }
            }
            _ => unreachable!("only a packed GEMM has indirect rows"),
        }
    }
}
