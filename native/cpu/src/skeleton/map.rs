//! Kernels with no reduction: each tile is a task.

use rexla_ir::Kernel;
use rexla_ir::kernel::Role;
use rexla_runtime::{Address, Result};

use super::grid::Grid;
use super::layout::Traffic;
use super::{Config, Point};
use crate::pool::Tasks;
use crate::scratch::Scratch;
use crate::tile::{Code, Frame, LANES, Request, Single};

/// Lanes in a tile that needs no registers, and so is only a share of the work.
const STREAMED_LANES: usize = 8 * LANES;

pub(crate) struct Map {
    axes: usize,
    grid: Grid,
    code: Code,
    single: Option<Single>,
}

impl Map {
    pub fn new(kernel: &Kernel, config: Config) -> Self {
        let level = config.level;
        let (axes, traffic) = (kernel.axes.len(), Traffic::new(kernel));
        let request = Request { stores: kernel.stores.iter().collect(), ..Request::default() };
        let mut shape = traffic.map_shape(config.sized(LANES));
        let has_many_tiles = kernel.extent(Role::Outer) as usize > config.sized(LANES);
        if has_many_tiles && Code::would_stream(kernel, level, shape, &request) {
            shape = traffic.map_shape(config.sized(STREAMED_LANES));
        }
        Self {
            axes,
            grid: Grid::new(kernel, 0..axes, &[shape.rows, shape.columns]),
            code: Code::new(kernel, level, shape, &request),
            single: Single::new(kernel, level, shape, &request),
        }
    }

    pub fn tasks(&self) -> usize {
        self.grid.count
    }

    /// # Safety
    /// As for [`super::Schedule::run`].
    pub unsafe fn run(
        &self,
        buffers: &[Address],
        tasks: Tasks,
        scratch: &mut Scratch,
    ) -> Result<()> {
        if let Some(single) = &self.single {
            // SAFETY: the caller's promise, and the whole kernel is the only task.
            tasks.for_each(|_| unsafe { single.run(buffers) });
            return Ok(());
        }
        let (grid, shape) = (&self.grid, self.code.shape());
        let mut frame = Frame::new(&self.code, buffers, scratch)?;
        if self.axes == 0 {
            // SAFETY: the one point is the only task.
            tasks.for_each(|_| unsafe { frame.run(&[], 1, 1) });
            return Ok(());
        }
        let mut point = Point::from_elem(0, self.axes);
        for tile in tasks {
            grid.place(tile, &mut point);
            let [rows, columns] =
                [shape.rows, shape.columns].map(|side| grid.covered(side, &point));
            // SAFETY: the grid's tiles partition the domain, and this one is this thread's.
            unsafe { frame.run(&point, rows, columns) };
        }
        Ok(())
    }
}
