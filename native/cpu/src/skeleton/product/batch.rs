//! Batches of products so small that taking up each as a task would cost more than its arithmetic.
//!
//! A task is a run of entries. Their results go side by side into scratch memory, where a vector may
//! overhang, and from there to the output in one copy.

use rexla_ir::Kernel;
use rexla_ir::kernel::Role;
use rexla_runtime::{Address, Result};
use rexla_schedule::Gemm;

use super::Form;
use super::plain::Matrix;
use crate::pool::Tasks;
use crate::scratch::Scratch;
use crate::simd::{self, CHUNK, Copier, Entries, Smalls, Transfer, View};
use crate::skeleton::grid::Grid;
use crate::skeleton::{Config, Point};
use crate::tile::{LANES, Side};

/// The most rows, columns and depth of an entry.
const LARGEST: usize = 24;

pub(crate) struct Batch {
    axes: usize,
    grid: Grid,
    entries: Side,
    /// The left operand, the right one and the output, each with the bytes between its entries.
    matrices: [(Matrix, isize); 3],
    /// Rows, columns and depth.
    size: [usize; 3],
    smalls: Smalls,
    copier: Copier,
}

impl Batch {
    /// `None` unless the kernel only multiplies such matrices as they lie in memory.
    pub fn new(kernel: &Kernel, config: Config) -> Option<Self> {
        let level = config.level;
        let gemm @ Gemm { dot, operands, .. } = Gemm::new(kernel);
        let (dtype, sides) = (gemm.accumulator(), Gemm::SIDES.map(|role| kernel.axes_with(role)));
        let Form { batch, rows, columns, depth, .. } = Form::new(kernel, operands, sides);
        let grids = [&rows, &columns, &depth];
        if columns.count == 1 || grids.iter().any(|it| it.count > LARGEST || !it.is_flat()) {
            return None;
        }
        let axis = batch.last_axis()?;
        let stepping = |matrix: Option<Matrix>| {
            let matrix = matrix.filter(|it| it.dtype == dtype)?;
            let step = matrix.stride(axis)? as isize * dtype.bytes() as isize;
            Some((matrix, step))
        };
        let is_dense =
            |it: &Matrix| it.lane == 1 && (rows.count == 1 || it.row == columns.count as i64);
        let matrices = [
            stepping(Matrix::loaded(kernel, operands[0], &rows, &depth))?,
            stepping(Matrix::loaded(kernel, operands[1], &depth, &columns))?,
            stepping(Matrix::stored(kernel, dot, &rows, &columns).filter(is_dense))?,
        ];
        let entries = batch
            .side((config.sized(2 * LANES) / (rows.count.max(depth.count) * columns.count)).max(1));
        Some(Self {
            axes: kernel.axes.len(),
            grid: Grid::new(kernel, kernel.axes_with(Role::Outer).iter(), &[entries]),
            entries,
            matrices,
            size: grids.map(|it| it.count),
            smalls: simd::smalls(level, dtype)?,
            copier: simd::copier(level, dtype.bytes()),
        })
    }

    pub fn tasks(&self) -> usize {
        self.grid.count
    }

    /// # Safety
    /// As for [`crate::skeleton::Schedule::run`].
    pub unsafe fn run(
        &self,
        buffers: &[Address],
        tasks: Tasks,
        scratch: &mut Scratch,
    ) -> Result<()> {
        let ([rows, columns, depth], bytes) = (self.size, self.matrices[0].0.dtype.bytes());
        let mut dense = |rows: usize| -> Result<(View, isize)> {
            let start = scratch.take((self.entries.length * rows * columns + CHUNK) * bytes)?;
            Ok((View::new(start, columns * bytes, bytes), (rows * columns * bytes) as isize))
        };
        let (out, copies) = (dense(rows)?, dense(depth)?);
        let mut point = Point::from_elem(0, self.axes);
        for task in tasks {
            self.grid.place(task, &mut point);
            let count = self.grid.covered(self.entries, &point);
            let [left, mut right, output] =
                self.matrices.each_ref().map(|(matrix, step)| (matrix.at(buffers, &point), *step));
            let entry = |(view, step): (View, isize), number: usize| View {
                start: view.start.wrapping_offset(number as isize * step),
                ..view
            };
            let corners = [0, count - 1]
                .map(|it| [0, depth - 1].map(|row| entry(right, it).at(row, columns + CHUNK)));
            let end = self.matrices[1].0.end(buffers);
            // SAFETY: the entries are this task's. The right operand is read in place only if its
            // chunks end inside its buffer, and scratch memory has a chunk to spare.
            unsafe {
                if right.0.lane_stride != bytes as isize
                    || corners.as_flattened().iter().any(|&it| it > end)
                {
                    for number in 0..count {
                        let (to, from) = (entry(copies, number), entry(right, number));
                        (self.copier)(&Transfer { to, from, rows: depth, lanes: columns });
                    }
                    right = copies;
                }
                (self.smalls)(&Entries { left, right, out, count, rows, columns, depth });
                let [to, from] = [output, out].map(|(view, row)| View { row_stride: row, ..view });
                (self.copier)(&Transfer { to, from, rows: count, lanes: rows * columns });
            }
        }
        Ok(())
    }
}
