//! Cache-blocked GEMM in the style of GotoBLAS, with a fused epilogue. A convolution is an implicit
//! GEMM on the same path, and a product of few rows takes it with GEMV microkernels.
//!
//! A task is a block of one batch entry's result. For each slice of K it packs B, and passes A over
//! it in bands. After the last slice, the epilogue takes each band while it is still in cache.
//!
//! Threads share nothing. Only the slicing of K affects rounding, and it depends on the kernel alone.

use rexla_host::interrupt::Pacer;
use rexla_ir::Kernel;
use rexla_ir::index::AxisSet;
use rexla_ir::kernel::ValueId;
use rexla_runtime::{Address, Result};
use rexla_schedule::{Gemm, Operand};

use super::affine::AffineLoad;
use super::axes::GemmAxes;
use super::factors::{Multiplication, factors, for_few_columns};
use super::operand_a::{OperandA, ReaderA};
use super::operand_b::{Gemv, OperandB, ReaderB};
use super::quantized::Quantized;
use super::tiling::{Tiler, Tiling, take_rows};
use crate::arena::Arena;
use crate::pool::Tasks;
use crate::simd::{BAND_ROWS, CHUNK, MR, Prefetcher, UNIT};
use crate::skeleton::config::{Config, L2_BYTES};
use crate::skeleton::grid::{Grid, Point, divide, even_piece, piece, pieces};
use crate::skeleton::matrix::Matrix;

/// A row of A in one slice, which sets BLIS's KC. Derived: [`MR`] of them are a third of a 32 KiB L1.
const SLICE_BYTES: usize = 2048;

/// Up to this many bands, slices and panels are halved, to leave L2 space for prefetching. Guessed.
const FEW_BANDS: usize = 10;

/// These bound the partial sums that a task keeps between slices. Guessed.
const MAX_BLOCK_ROWS: usize = 44 * BAND_ROWS;
const MAX_BLOCK_COLUMNS: usize = 512;

/// A GEMV's slice of K, and the size of a band of its partial sums. Guessed: long sequential reads
/// of B matter more than sums that stay in L1.
const GEMV_SLICE: usize = 4096;
const GEMV_SUMS_BYTES: usize = 64 << 10;

/// The nanoseconds of a multiply-add, for each byte of its type. See [`crate::skeleton::estimate`].
const PRODUCT_BYTE: f64 = 0.007;

/// Another orientation must be estimated this much faster, since estimates are rough, and is not sought
/// for a product of fewer nanoseconds. Guessed.
const MIN_GAIN: f64 = 1.25;
const MIN_REORIENTED_TIME: f64 = 50_000.0;

pub(crate) struct BlockedGemm {
    axes: usize,
    dims: GemmAxes,
    /// The size of a task's block, and the depth of a slice.
    height: usize,
    width: usize,
    slice: usize,
    a: OperandA,
    b: OperandB,
    epilogue: Tiling,
    /// The output, if the sums themselves are all that is stored, along contiguous columns.
    output: Option<Matrix>,
    /// What the epilogue reads and writes for each result, which the last slice prefetches.
    streams: Vec<Matrix>,
    /// In nanoseconds.
    pub estimate: f64,
}

impl BlockedGemm {
    /// `None` for a product that is better run as a reduction.
    pub fn new(kernel: &Kernel, config: Config) -> Option<Self> {
        let quantized = |side| {
            let (dense, weights) = Quantized::recognize(kernel, config, side)?;
            let mut schedule = Self::plan(&dense, config, true)?;
            weights.suits(&dense, &schedule.dims).then(|| {
                schedule.b.dequantize(weights);
                schedule
            })
        };
        quantized(1).or_else(|| quantized(0)).or_else(|| Self::oriented(kernel, config))
    }

    /// A convolution whose operands or results would move in short runs may be faster in another
    /// orientation, as the gradient of its weights is when those are laid out by window.
    fn oriented(kernel: &Kernel, config: Config) -> Option<Self> {
        let (own, gemm) = (Self::plan(kernel, config, false)?, Gemm::new(kernel));
        let arithmetic =
            PRODUCT_BYTE * gemm.multiplications() as f64 * gemm.accumulator().bytes() as f64;
        let limit = own.estimate / MIN_GAIN;
        // Measured: with less than a vector of columns, the estimate is several times too long.
        let is_narrow = own.dims.columns.count < own.b.unit();
        if own.dims.depth.is_flat() || is_narrow || limit < arithmetic.max(MIN_REORIENTED_TIME) {
            return Some(own);
        }
        let others =
            gemm.reorientations().into_iter().filter_map(|it| Self::plan(&it, config, false));
        let best = others
            .filter(|it| it.estimate < limit)
            .min_by(|a, b| a.estimate.total_cmp(&b.estimate));
        best.or(Some(own))
    }

    fn plan(kernel: &Kernel, config: Config, is_quantized: bool) -> Option<Self> {
        let Config { level, threads, .. } = config;
        let gemm @ Gemm { dot, operands: [a_value, b_value], sides: [rows, columns], depth, .. } =
            Gemm::new(kernel);
        let (dtype, [m, n]) = (gemm.accumulator(), Gemm::SIDES.map(|role| kernel.axes_with(role)));
        let bytes = dtype.bytes();
        if depth == 1 {
            return None;
        }
        // With too few columns to fill a vector, the operands swap places for GEMV.
        let is_narrow = columns < rows && columns <= 4;
        let swapped =
            is_narrow.then(|| as_gemv(kernel, config, [b_value, a_value], [n, m])).flatten();
        let (dims, b, [height, width, slice]) = match swapped
            .or_else(|| as_gemv(kernel, config, [a_value, b_value], [m, n]))
        {
            Some((dims, b)) => {
                let GemmAxes { batch, rows, columns, depth, .. } = &dims;
                let widest = config.sized(GEMV_SUMS_BYTES) / bytes / rows.count.min(BAND_ROWS);
                // Wide blocks make long streams, so there are no more than threads can share.
                let cuts = columns.count.div_ceil(widest);
                let cuts = cuts.next_multiple_of(threads.div_ceil(batch.count));
                let width = columns.count.div_ceil(cuts).next_multiple_of(2 * CHUNK);
                let slice = if is_quantized {
                    depth.count
                } else {
                    even_piece(depth.count, config.sized(GEMV_SLICE), CHUNK)
                };
                let size = [rows.count, width.min(columns.count), slice];
                (dims, OperandB::Gemv(b), size)
            }
            // Packing pays when each packed element is used several times.
            None if rows == 1 || columns == 1 || rows.saturating_mul(columns) <= 32 => return None,
            None => {
                let (narrow, mut multiplication) =
                    factors(kernel, level, [a_value, b_value], gemm.precision);
                let mut dims = GemmAxes::new(kernel, narrow, [m, n]);
                // Short runs of K are packed into groups element by element, which only many rows repay.
                let is_broken_up = !dims.depth.is_flat() && dims.depth.side(CHUNK).length < CHUNK;
                if is_broken_up && dims.rows.count <= FEW_BANDS * BAND_ROWS {
                    (dims, multiplication) = (
                        GemmAxes::new(kernel, [a_value, b_value], [m, n]),
                        Multiplication::plain(level, dtype),
                    );
                }
                if let Some(microkernel) = for_few_columns(kernel, level, &dims) {
                    multiplication = Multiplication { microkernel, zero_point: None };
                }
                let [a_value, b_value] = dims.operands;
                let bytes = kernel.value(a_value).dtype.bytes();
                let GemmAxes { batch, rows, columns, depth, .. } = &dims;
                // A few rows are soon done with their panels, which then share the cache with the
                // next ones.
                let share = if rows.count <= FEW_BANDS * BAND_ROWS { 2 } else { 1 };
                // A transposed A takes a cache line for each step of K, so its slices are thinner.
                let is_transposed = AffineLoad::of(kernel, a_value).is_some_and(|it| {
                    it.step(rows.last_axis()).index == 1 && it.step(depth.last_axis()).index > 1
                });
                let max = config.sized(SLICE_BYTES) / if is_transposed { 4 } else { share };
                let slice =
                    even_piece(depth.count, max / bytes, if is_quantized { UNIT } else { CHUNK });
                // The panels take half of L2.
                let widest =
                    config.sized((*L2_BYTES / 2 / share / bytes / slice).min(MAX_BLOCK_COLUMNS));
                let unit = multiplication.microkernel.panel.max(CHUNK);
                let (height, width) =
                    block_size(batch.count, (rows.count, columns.count), widest, unit, config);
                let b = OperandB::packed(
                    kernel,
                    level,
                    (b_value, multiplication),
                    [depth, columns],
                    [slice, width],
                );
                (dims, b, [height, width, slice])
            }
        };
        let GemmAxes { rows, columns, depth, operands, .. } = &dims;
        let is_packed = matches!(b, OperandB::Packed(_));
        let schedule = Self {
            axes: kernel.axes.len(),
            a: OperandA::new(kernel, config, operands[0], [rows, depth], slice, is_packed),
            epilogue: Tiling::after(
                kernel,
                config,
                (dot, None),
                [rows, columns],
                [BAND_ROWS, width],
            ),
            output: Matrix::stored(kernel, dot, rows, columns)
                .filter(|it| it.lane_stride == 1 && (rows.count == 1 || !b.revisits_sums())),
            streams: Matrix::streams(kernel, rows, columns),
            dims,
            height,
            width,
            slice,
            b,
            estimate: 0.0,
        };
        Some(Self { estimate: schedule.time(kernel), ..schedule })
    }

    /// See [`crate::skeleton::estimate`]. Short runs along the last axes cost the most.
    fn time(&self, kernel: &Kernel) -> f64 {
        let GemmAxes { batch, rows, columns, depth, operands } = &self.dims;
        let [entries, m, n, k] = [batch, rows, columns, depth].map(|it| it.count as f64);
        let run = |grid: &Grid| grid.side(usize::MAX).length as f64;
        let fetch = |side: usize, [down, across]: [&Grid; 2]| {
            let load = Operand::direct(kernel, operands[side]).filter(Operand::is_affine);
            let (element, block) = match load.map(|it| it.index.stride(across.last_axis()?)) {
                Some(Some(1)) => (0.08, 20.0),
                Some(_) => (0.4, 20.0),
                None => (1.1, 600.0),
            };
            let line = [2.4, 7.8][side] + block / run(down).min(64.0);
            down.count as f64 * across.count as f64 * (element + line / run(across))
        };
        let (height, packing) = match self.b {
            OperandB::Packed(_) => {
                (rows.count.next_multiple_of(MR) as f64, fetch(1, [depth, columns]))
            }
            OperandB::Gemv(_) => (m, 0.0),
        };
        let width = columns.count.next_multiple_of(self.b.unit()) as f64;
        let bytes = kernel.value(operands[0]).dtype.bytes() as f64;
        let sums = width * (PRODUCT_BYTE * bytes * height * k + 0.07 * m);
        let blocks = m / run(rows).min(BAND_ROWS as f64) * n / run(columns);
        let epilogue = 130.0 * blocks + if self.output.is_none() { 0.37 * m * n } else { 0.0 };
        entries * (20.0 + fetch(0, [rows, depth]) + packing + sums + epilogue)
    }

    /// Blocks down and across one batch entry.
    fn blocks(&self) -> (usize, usize) {
        (self.dims.rows.count.div_ceil(self.height), self.dims.columns.count.div_ceil(self.width))
    }

    pub fn tasks(&self) -> usize {
        self.dims.batch.count * self.blocks().0 * self.blocks().1
    }

    /// # Safety
    /// As for [`crate::skeleton::Schedule::run`].
    pub unsafe fn run(&self, buffers: &[Address], tasks: Tasks, scratch: &mut Arena) -> Result<()> {
        let (GemmAxes { batch, rows, columns, depth, .. }, unit) = (&self.dims, self.b.unit());
        let has_many_slices = self.slice < depth.count;
        let kept = if has_many_slices { self.height } else { self.height.min(BAND_ROWS) };
        let sums =
            take_rows(scratch, kept, self.width.next_multiple_of(unit), self.epilogue.bytes)?;
        let mut a = ReaderA::new(&self.a, buffers, scratch)?;
        let mut b = ReaderB::new(&self.b, buffers, scratch)?;
        let mut epilogue = Tiler::new(&self.epilogue, buffers, scratch)?;
        let point = &mut Point::from_elem(0, self.axes)[..];
        let (down, across) = self.blocks();
        let mut pacer = Pacer::default();
        for task in tasks {
            let (entry, number) = divide(task, down * across);
            let (column, row) = divide(number, down);
            batch.place(entry, point);
            let rows = piece(row, self.height, rows.count);
            let block = piece(column, self.width, columns.count);
            let output = self.output.as_ref().filter(|_| block.len().is_multiple_of(unit));
            for slice in pieces(0..depth.count, self.slice) {
                let is_last = slice.end == depth.count;
                // SAFETY: the block is this task's, and the pieces are within the product's sizes.
                unsafe {
                    b.pack_lazily(entry, &slice, &block, point);
                    if !is_last {
                        b.prefetch(
                            &(slice.end..depth.count.min(slice.end + self.slice)),
                            &block,
                            point,
                        );
                    } else if block.end < columns.count {
                        let next = piece(column + 1, self.width, columns.count);
                        b.prefetch(&(0..self.slice), &next, point);
                    }
                    for band in self.a.bands(rows.clone()) {
                        pacer.step(block.len() * slice.len());
                        let stored = output.and_then(|it| {
                            self.epilogue.locate(it, buffers, [&band, &block], point)
                        });
                        let row = if has_many_slices { band.start - rows.start } else { 0 };
                        let c = stored.unwrap_or(sums.from(row, 0));
                        if is_last && stored.is_none() {
                            let views = self.streams.iter().filter_map(|it| {
                                self.epilogue.locate(it, buffers, [&band, &block], point)
                            });
                            b.prefetch_first(
                                views.map(|view| Prefetcher::new(view, band.len(), block.len())),
                            );
                        }
                        let factors = (a.read(&band, &slice, point), band.len());
                        b.multiply(factors, c, slice.start > 0, point);
                        if is_last && stored.is_none() {
                            epilogue.finish([&band, &block], c, point);
                        }
                    }
                }
            }
        }
        Ok(())
    }
}

/// The height and width of a block, with the least estimated time until the last thread is done.
/// Low blocks pack B more often, and narrow ones fetch A more often.
fn block_size(
    batch: usize,
    (rows, columns): (usize, usize),
    widest: usize,
    unit: usize,
    config: Config,
) -> (usize, usize) {
    // What fetching an element costs, in multiply-adds. Guessed.
    const A_COST: f64 = 3.0;
    const B_COST: f64 = 12.0;
    let threads = config.threads;
    let sizes = |total: usize, max: usize, unit: usize| {
        let fewest = total.div_ceil(max);
        let size = |cuts| even_piece(total, total.div_ceil(cuts).next_multiple_of(unit), unit);
        let mut sizes = Vec::from_iter((fewest..fewest + 2 * threads).map(size));
        sizes.dedup();
        sizes
    };
    let time = |&(height, width): &(usize, usize)| {
        let tasks = batch * rows.div_ceil(height) * columns.div_ceil(width);
        // Threads do not run at one speed, so some wait for part of the last task.
        let rounds = tasks.div_ceil(threads) as f64 + if threads > 1 { 0.25 } else { 0.0 };
        rounds * (height as f64 + B_COST) * (width as f64 + A_COST)
    };
    let widths = sizes(columns, (widest / unit).max(1) * unit, unit);
    sizes(rows, config.sized(MAX_BLOCK_ROWS), MR)
        .into_iter()
        .flat_map(|height| widths.iter().map(move |&width| (height, width)))
        .min_by(|x, y| time(x).total_cmp(&time(y)))
        .expect("there is a size")
}

/// The axes with only the last column axis as N, if B then suits GEMV.
fn as_gemv(
    kernel: &Kernel,
    config: Config,
    operands: [ValueId; 2],
    [rows, columns]: [AxisSet; 2],
) -> Option<(GemmAxes, Gemv)> {
    let last = columns.iter().next_back()?;
    let dims = GemmAxes::new(kernel, operands, [rows, AxisSet::of(last)]);
    let grids = [&dims.depth, &dims.columns];
    let is_wide = dims.columns.count >= if columns == AxisSet::of(last) { 4 } else { CHUNK };
    let slice = even_piece(dims.depth.count, config.sized(GEMV_SLICE), CHUNK);
    let b = Gemv::new(kernel, config.level, operands[1], grids, [dims.rows.count, slice])?;
    is_wide.then_some((dims, b))
}
