//! The general schedule of a kernel with no reduction: each tile is a task, and one tile program
//! does all.

use rexla_ir::Kernel;
use rexla_ir::kernel::Role;
use rexla_runtime::{Address, Result};

use super::config::Config;
use super::grid::{Grid, Point};
use super::layout::Traffic;
use crate::arena::Arena;
use crate::pool::Tasks;
use crate::tile::{Code, Frame, Request, SingleOp, TILE_ELEMENTS};

/// Elements in a tile that needs no registers, so that L1 does not limit it. Guessed.
const STREAMED_TILE_ELEMENTS: usize = 8 * TILE_ELEMENTS;

/// The fast path for a map that is one operation, and one such tile.
pub(super) fn single_op(kernel: &Kernel, config: Config) -> Option<SingleOp> {
    let is_one_tile = kernel.extent(Role::Outer) as usize <= config.sized(STREAMED_TILE_ELEMENTS);
    is_one_tile.then(|| SingleOp::new(kernel, config.level))?
}

pub(crate) struct Map {
    axes: usize,
    grid: Grid,
    code: Code,
}

impl Map {
    pub fn new(kernel: &Kernel, config: Config) -> Self {
        let level = config.level;
        let (axes, traffic) = (kernel.axes.len(), Traffic::new(kernel));
        let request = Request { stores: kernel.stores.iter().collect(), ..Request::default() };
        let mut shape = traffic.map_shape(config.sized(TILE_ELEMENTS));
        let has_many_tiles = kernel.extent(Role::Outer) as usize > config.sized(TILE_ELEMENTS);
        if has_many_tiles && Code::would_stream(kernel, level, shape, &request) {
            shape = traffic.map_shape(config.sized(STREAMED_TILE_ELEMENTS));
        }
        Self {
            axes,
            grid: Grid::new(kernel, 0..axes, &[shape.rows, shape.columns]),
            code: Code::new(kernel, level, shape, &request),
        }
    }

    pub fn tasks(&self) -> usize {
        self.grid.count
    }

    /// # Safety
    /// As for [`super::Schedule::run`].
    pub unsafe fn run(&self, buffers: &[Address], tasks: Tasks, scratch: &mut Arena) -> Result<()> {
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
