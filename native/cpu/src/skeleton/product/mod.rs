//! Matrix products and convolutions, and the schedules that are built from their parts.
//!
//! Rows, columns and depth are each a group of axes, numbered as one. A task is a block of one
//! batch entry's result. For each slice of the depth it takes hold of the right operand, and passes
//! the left one over it in bands of rows. After the last slice, the epilogue takes each band while
//! it is still in cache.
//!
//! Threads share nothing. Only the way the depth is read affects rounding, and it depends on the
//! kernel alone.

mod attention;
mod batch;
mod fetch;
mod gather;
mod left;
mod phases;
mod plain;
mod planes;
mod right;
mod window;

use std::ops::Range;

use rexla_ir::Kernel;
use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Role, ValueId};
use rexla_runtime::{Address, Result};
use rexla_schedule::{Gemm, Operand};

pub(crate) use attention::Attention;
pub(crate) use batch::Batch;
pub(crate) use phases::Phases;
pub(crate) use window::Window;

use super::grid::{Grid, even_piece};
use super::layout::Traffic;
use super::{Config, Point};
use crate::scratch::Scratch;
use crate::simd::{BAND, CHUNK, STRIP_ROWS};
use fetch::{Tiler, Tiling, take_rows};
use left::{Left, LeftReader};
pub(super) use plain::Matrix;
use planes::Planes;
use right::{InPlace, Right, RightReader};

/// The length of a left row in one slice. A strip of them is a third of a small first cache.
const SLICE_BYTES: usize = 2048;

/// The packed panels of one slice: half of a small second cache.
const PANEL_BYTES: usize = 256 << 10;

const FEW_BANDS: usize = 10;

/// The most rows and columns in a packed block. They bound the sums that wait between slices.
const BLOCK: (usize, usize) = (1056, 512);

/// The slice of a product in place, and the size of a band of its sums. Long streams of
/// the right operand matter more than sums that stay in the first cache.
const STREAMED: (usize, usize) = (4096, 64 << 10);

/// How a kernel's axes and operands are taken as a matrix product.
struct Form {
    batch: Grid,
    rows: Grid,
    columns: Grid,
    depth: Grid,
    operands: [ValueId; 2],
}

impl Form {
    /// `sides` are the axes of the rows and of the columns. Other kept axes count as the batch.
    fn new(kernel: &Kernel, operands: [ValueId; 2], sides: [AxisSet; 2]) -> Self {
        let (inner, all) =
            (kernel.axes_with(Role::Inner), (0..kernel.axes.len()).collect::<AxisSet>());
        let extent = |axis: &usize| kernel.axes[*axis].extent as usize;
        let ending = |axes: AxisSet, last: Option<usize>| {
            Grid::new(kernel, axes.iter().filter(|&it| Some(it) != last).chain(last), &[])
        };
        let grid = |axes| ending(axes, None);
        // Tiles and segments run along the depth's last axis. If the left operand is adjacent along
        // an axis, that is the best one, unless its short runs would break up a padded right one.
        let has_planes = Planes::new(kernel, operands[1], &grid(inner), &grid(sides[1])).is_some();
        let adjacent = match operands.map(|operand| Operand::direct(kernel, operand)) {
            _ if has_planes => inner.iter().next_back(),
            [Some(left), Some(right)] if right.bounds.is_empty() => {
                inner.iter().find(|&axis| left.index.stride(axis) == Some(1))
            }
            _ => None,
        };
        let last = adjacent.or_else(|| Traffic::new(kernel).lane_axis(inner));
        // A panel is filled along the columns' last axis. If the right operand is turned on its way
        // there, a long axis serves as well as the output's own, which may be a window's.
        let is_turned = last.filter(|axis| extent(axis) >= CHUNK / 2).is_some_and(|axis| {
            Operand::direct(kernel, operands[1])
                .is_some_and(|right| right.index.stride(axis) == Some(1))
        });
        let is_short = sides[1].iter().next_back().is_some_and(|axis| extent(&axis) < CHUNK / 2);
        let across = sides[1].iter().max_by_key(extent).filter(|_| is_turned && is_short);
        Self {
            batch: grid(all.without(inner | sides[0] | sides[1])),
            rows: grid(sides[0]),
            columns: ending(sides[1], across),
            depth: ending(inner, last),
            operands,
        }
    }

    /// The form with only the last of its column axes, if its right operand can be read in place.
    fn in_place(
        kernel: &Kernel,
        config: Config,
        operands: [ValueId; 2],
        [rows, columns]: [AxisSet; 2],
    ) -> Option<(Self, InPlace)> {
        let last = columns.iter().next_back()?;
        let form = Self::new(kernel, operands, [rows, AxisSet::of(last)]);
        let grids = [&form.depth, &form.columns];
        let is_wide = form.columns.count >= if columns == AxisSet::of(last) { 4 } else { CHUNK };
        let slice = even_piece(form.depth.count, config.sized(STREAMED.0), CHUNK);
        let right =
            InPlace::new(kernel, config.level, operands[1], grids, [form.rows.count, slice])?;
        is_wide.then_some((form, right))
    }
}

pub(crate) struct Product {
    axes: usize,
    form: Form,
    /// The size of a task's block, and the depth of a slice.
    height: usize,
    width: usize,
    slice: usize,
    left: Left,
    right: Right,
    epilogue: Tiling,
    /// The output, if the sums themselves are all that is stored, along adjacent columns.
    output: Option<Matrix>,
}

impl Product {
    /// `None` for a product that is better run as a reduction.
    pub fn new(kernel: &Kernel, config: Config) -> Option<Self> {
        let Config { level, threads, .. } = config;
        let gemm @ Gemm { dot, operands: [a, b], sides: [rows, columns], depth, .. } =
            Gemm::new(kernel);
        let (dtype, [m, n]) = (gemm.accumulator(), Gemm::SIDES.map(|role| kernel.axes_with(role)));
        let bytes = dtype.bytes();
        if depth == 1 {
            return None;
        }
        // With too few columns to fill a vector, the left operand is the one to stream.
        let is_narrow = columns < rows && columns <= 4;
        let in_place = is_narrow.then(|| Form::in_place(kernel, config, [b, a], [n, m])).flatten();
        let (form, right, [height, width, slice]) = match in_place
            .or_else(|| Form::in_place(kernel, config, [a, b], [m, n]))
        {
            Some((form, right)) => {
                let Form { batch, rows, columns, depth, .. } = &form;
                let widest = config.sized(STREAMED.1) / bytes / rows.count.min(BAND);
                // Wide blocks make long streams, so there are no more than threads can share.
                let cuts = columns.count.div_ceil(widest);
                let cuts = cuts.next_multiple_of(threads.div_ceil(batch.count));
                let width = columns.count.div_ceil(cuts).next_multiple_of(2 * CHUNK);
                let slice = even_piece(depth.count, config.sized(STREAMED.0), CHUNK);
                let size = [rows.count, width.min(columns.count), slice];
                (form, Right::InPlace(right), size)
            }
            // Packing pays when each packed element is used several times.
            None if rows == 1 || columns == 1 || rows.saturating_mul(columns) <= 32 => return None,
            None => {
                let form = Form::new(kernel, [a, b], [m, n]);
                let Form { batch, rows, columns, depth, .. } = &form;
                // A few rows are soon done with their panels, which then share the cache with the next ones.
                let share = if rows.count <= FEW_BANDS * BAND { 2 } else { 1 };
                // A left operand that must be turned is turned for each block, so those are wider.
                let is_turned =
                    Matrix::loaded(kernel, a, rows, depth).is_some_and(|it| it.lane > 1);
                let most = config.sized(SLICE_BYTES) / if is_turned { 2 } else { share };
                let slice = even_piece(depth.count, most / bytes, CHUNK);
                let widest = config.sized((PANEL_BYTES / share / bytes / slice).min(BLOCK.1));
                let unit = crate::simd::gemm_microkernel(level, dtype).panel.max(CHUNK);
                let (height, width) =
                    block(batch.count, (rows.count, columns.count), widest, unit, config);
                let right = Right::packed(kernel, level, b, [depth, columns], [slice, width]);
                (form, right, [height, width, slice])
            }
        };
        let Form { rows, columns, depth, operands, .. } = &form;
        let is_packed = matches!(right, Right::Packed(_));
        Some(Self {
            axes: kernel.axes.len(),
            left: Left::new(kernel, config, operands[0], [rows, depth], slice, is_packed),
            epilogue: Tiling::after(kernel, config, (dot, None), [rows, columns], [BAND, width]),
            output: Matrix::stored(kernel, dot, rows, columns)
                .filter(|it| it.lane == 1 && (rows.count == 1 || !right.revisits_sums())),
            form,
            height,
            width,
            slice,
            right,
        })
    }

    /// Blocks down and across one batch entry.
    fn blocks(&self) -> (usize, usize) {
        (self.form.rows.count.div_ceil(self.height), self.form.columns.count.div_ceil(self.width))
    }

    pub fn tasks(&self) -> usize {
        self.form.batch.count * self.blocks().0 * self.blocks().1
    }

    /// # Safety
    /// As for [`super::Schedule::run`].
    pub unsafe fn run(
        &self,
        buffers: &[Address],
        tasks: &mut dyn Iterator<Item = usize>,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let (Form { batch, rows, columns, depth, .. }, unit) = (&self.form, self.right.unit());
        let waits = self.slice < depth.count;
        let kept = if waits { self.height } else { self.height.min(BAND) };
        let sums =
            take_rows(scratch, kept, self.width.next_multiple_of(unit), self.epilogue.bytes)?;
        let mut left = LeftReader::new(&self.left, buffers, scratch)?;
        let mut right = RightReader::new(&self.right, buffers, scratch)?;
        let mut epilogue = Tiler::new(&self.epilogue, buffers, scratch)?;
        let point = &mut Point::from_elem(0, self.axes)[..];
        let (down, across) = self.blocks();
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
                    right.hold(entry, &slice, &block, point);
                    if !is_last {
                        right.expect(
                            &(slice.end..depth.count.min(slice.end + self.slice)),
                            &block,
                            point,
                        );
                    } else if block.end < columns.count {
                        let next = piece(column + 1, self.width, columns.count);
                        right.expect(&(0..self.slice), &next, point);
                    }
                    for band in pieces(rows.clone(), BAND) {
                        let stored = output.and_then(|it| {
                            self.epilogue.locate(it, buffers, [&band, &block], point)
                        });
                        let row = if waits { band.start - rows.start } else { 0 };
                        let out = stored.unwrap_or(sums.from(row, 0));
                        let factors = (left.read(&band, &slice, point), band.len());
                        right.multiply(factors, out, slice.start > 0, point);
                        if is_last && stored.is_none() {
                            epilogue.finish([&band, &block], out, point);
                        }
                    }
                }
            }
        }
        Ok(())
    }
}

/// The quotient and the remainder. A batch of tiny products would feel a division by 1.
fn divide(number: usize, divisor: usize) -> (usize, usize) {
    if divisor == 1 { (number, 0) } else { (number / divisor, number % divisor) }
}

fn piece(number: usize, length: usize, total: usize) -> Range<usize> {
    number * length..total.min((number + 1) * length)
}

fn pieces(range: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    let mut rest = range;
    std::iter::from_fn(move || {
        let start = rest.start;
        rest.start = rest.end.min(start + length);
        (start < rest.end).then_some(start..rest.start)
    })
}

/// The height and width of a block, with the least estimated time until the last thread is done.
/// Low blocks pack the right operand more often, and narrow ones fetch the left more often.
fn block(
    batch: usize,
    (rows, columns): (usize, usize),
    widest: usize,
    unit: usize,
    config: Config,
) -> (usize, usize) {
    // What fetching an element costs, in multiply-adds.
    const LEFT: f64 = 3.0;
    const RIGHT: f64 = 12.0;
    let threads = config.threads;
    let sizes = |total: usize, most: usize, unit: usize| {
        let fewest = total.div_ceil(most);
        let cuts = fewest..fewest + 2 * threads.min(16);
        cuts.map(move |cuts| even_piece(total, total.div_ceil(cuts).next_multiple_of(unit), unit))
    };
    let time = |&(height, width): &(usize, usize)| {
        let tasks = batch * rows.div_ceil(height) * columns.div_ceil(width);
        // Threads do not run at one speed, so some wait for part of the last task.
        let rounds = tasks.div_ceil(threads) as f64 + if threads > 1 { 0.25 } else { 0.0 };
        rounds * (height as f64 + RIGHT) * (width as f64 + LEFT)
    };
    let widths = sizes(columns, (widest / unit).max(1) * unit, unit);
    sizes(rows, config.sized(BLOCK.0), STRIP_ROWS)
        .flat_map(|height| widths.clone().map(move |width| (height, width)))
        .min_by(|a, b| time(a).total_cmp(&time(b)))
        .expect("there is a size")
}
