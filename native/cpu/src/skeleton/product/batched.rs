//! Batched GEMM of matrices so small that a task for each would cost more than its arithmetic.
//!
//! A task is a run of batch entries. Their results go side by side into scratch memory, where a
//! vector may overhang, and from there to the output in one copy.

use rexla_ir::Kernel;
use rexla_ir::kernel::Role;
use rexla_runtime::{Address, Result};
use rexla_schedule::Gemm;

use super::axes::GemmAxes;
use crate::arena::Arena;
use crate::pool::Tasks;
use crate::simd::{self, BatchedGemmArgs, BatchedGemmFn, CHUNK, CopyArgs, CopyFn, View};
use crate::skeleton::config::Config;
use crate::skeleton::grid::{Grid, Point};
use crate::skeleton::matrix::Matrix;
use crate::tile::{Side, TILE_ELEMENTS};

/// The largest M, N and K. Guessed.
const MAX_EXTENT: usize = 24;

pub(crate) struct BatchedGemm {
    axes: usize,
    grid: Grid,
    entries: Side,
    /// A, B and C, each with the bytes between its entries.
    matrices: [(Matrix, isize); 3],
    m: usize,
    n: usize,
    k: usize,
    microkernel: BatchedGemmFn,
    copier: CopyFn,
}

impl BatchedGemm {
    /// `None` unless the kernel only multiplies such matrices as they lie in memory.
    pub fn new(kernel: &Kernel, config: Config) -> Option<Self> {
        let level = config.level;
        let gemm @ Gemm { dot, operands, .. } = Gemm::new(kernel);
        let (dtype, sides) = (gemm.accumulator(), Gemm::SIDES.map(|role| kernel.axes_with(role)));
        let GemmAxes { batch, rows, columns, depth, .. } = GemmAxes::new(kernel, operands, sides);
        let grids = [&rows, &columns, &depth];
        if columns.count == 1 || grids.iter().any(|it| it.count > MAX_EXTENT || !it.is_flat()) {
            return None;
        }
        let axis = batch.last_axis()?;
        let stepping = |matrix: Option<Matrix>| {
            let matrix = matrix.filter(|it| it.dtype == dtype)?;
            let step = matrix.stride(axis)? as isize * dtype.bytes() as isize;
            Some((matrix, step))
        };
        let is_dense = |it: &Matrix| {
            it.lane_stride == 1 && (rows.count == 1 || it.row_stride == columns.count as i64)
        };
        let matrices = [
            stepping(Matrix::loaded(kernel, operands[0], &rows, &depth))?,
            stepping(Matrix::loaded(kernel, operands[1], &depth, &columns))?,
            stepping(Matrix::stored(kernel, dot, &rows, &columns).filter(is_dense))?,
        ];
        let entries = batch.side(
            (config.sized(2 * TILE_ELEMENTS) / (rows.count.max(depth.count) * columns.count))
                .max(1),
        );
        Some(Self {
            axes: kernel.axes.len(),
            grid: Grid::new(kernel, kernel.axes_with(Role::Outer).iter(), &[entries]),
            entries,
            matrices,
            m: rows.count,
            n: columns.count,
            k: depth.count,
            microkernel: simd::batched_gemm_fn(level, dtype)?,
            copier: simd::copy_fn(level, dtype.bytes()),
        })
    }

    /// See [`crate::skeleton::estimate`]. These weights are from a few timings.
    pub fn estimate(&self) -> f64 {
        let (&Self { m, n, k, .. }, b) = (self, &self.matrices[1].0);
        let steps = m.div_ceil(4) * (n * b.dtype.bytes()).div_ceil(32) * k;
        let copy = if b.lane_stride == 1 { 0.0 } else { 15.0 + 0.5 * (k * n) as f64 };
        (self.grid.count * self.entries.length) as f64 * (4.0 + steps as f64 + copy)
    }

    pub fn tasks(&self) -> usize {
        self.grid.count
    }

    /// # Safety
    /// As for [`crate::skeleton::Schedule::run`].
    pub unsafe fn run(&self, buffers: &[Address], tasks: Tasks, scratch: &mut Arena) -> Result<()> {
        let (&Self { m, n, k, .. }, bytes) = (self, self.matrices[0].0.dtype.bytes());
        let mut dense = |m: usize| -> Result<(View, isize)> {
            let start = scratch.take((self.entries.length * m * n + CHUNK) * bytes)?;
            Ok((View::new(start, n * bytes, bytes), (m * n * bytes) as isize))
        };
        let (c, copies) = (dense(m)?, dense(k)?);
        let mut point = Point::from_elem(0, self.axes);
        for task in tasks {
            self.grid.place(task, &mut point);
            let count = self.grid.covered(self.entries, &point);
            let [a, mut b, output] =
                self.matrices.each_ref().map(|(matrix, step)| (matrix.at(buffers, &point), *step));
            let entry = |(view, step): (View, isize), number: usize| View {
                start: view.start.wrapping_offset(number as isize * step),
                ..view
            };
            let corners =
                [0, count - 1].map(|it| [0, k - 1].map(|row| entry(b, it).at(row, n + CHUNK)));
            let end = self.matrices[1].0.end(buffers);
            // SAFETY: the entries are this task's. B is read directly only if its
            // chunks end inside its buffer, and scratch memory has a chunk to spare.
            unsafe {
                if b.0.lane_stride != bytes as isize
                    || corners.as_flattened().iter().any(|&it| it > end)
                {
                    for number in 0..count {
                        let (to, from) = (entry(copies, number), entry(b, number));
                        (self.copier)(&CopyArgs { to, from, rows: k, lanes: n });
                    }
                    b = copies;
                }
                (self.microkernel)(&BatchedGemmArgs { a, b, c, count, m, n, k });
                let [to, from] = [output, c].map(|(view, row)| View { row_stride: row, ..view });
                (self.copier)(&CopyArgs { to, from, rows: count, lanes: m * n });
            }
        }
        Ok(())
    }
}
