//! The general schedule of a kernel with no reduction: each tile is a task, and one tile program
//! does all.

use rexla_ir::Kernel;
use rexla_ir::kernel::Role;
use rexla_runtime::{Address, Result};
use smallvec::SmallVec;

use super::config::Config;
use super::grid::{Grid, Point};
use super::layout::Traffic;
use super::map_axes::{merge_short_axes, split_phases};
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

/// One phase of the kernel, which is usually all of it.
struct Phase {
    axes: usize,
    grid: Grid,
    code: Code,
}

impl Phase {
    fn new(mut kernel: Kernel, config: Config) -> Self {
        merge_short_axes(&mut kernel, config);
        let (level, kernel) = (config.level, &kernel);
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

    /// # Safety
    /// The frame is of this code, and the tile is this thread's.
    #[inline(always)]
    unsafe fn run(&self, frame: &mut Frame, tile: usize, point: &mut [i64]) {
        let (grid, shape, point) = (&self.grid, self.code.shape(), &mut point[..self.axes]);
        grid.place(tile, point);
        let [rows, columns] = [shape.rows, shape.columns].map(|side| grid.covered(side, point));
        // SAFETY: the caller's promise, and the grid's tiles partition the domain.
        unsafe { frame.run(point, rows, columns) };
    }
}

pub(crate) struct Map {
    phases: Vec<Phase>,
}

impl Map {
    pub fn new(kernel: &Kernel, config: Config) -> Self {
        let phases = split_phases(kernel, config).into_iter();
        Self { phases: phases.map(|phase| Phase::new(phase, config)).collect() }
    }

    /// A task is a tile of each phase, since those share cache lines.
    pub fn tasks(&self) -> usize {
        self.phases.iter().fold(0, |most, phase| phase.grid.count.max(most))
    }

    /// # Safety
    /// As for [`super::Schedule::run`].
    pub unsafe fn run(&self, buffers: &[Address], tasks: Tasks, scratch: &mut Arena) -> Result<()> {
        if let [whole] = &self.phases[..] {
            let mut frame = Frame::new(&whole.code, buffers, scratch)?;
            if whole.axes == 0 {
                // SAFETY: the one point is the only task.
                tasks.for_each(|_| unsafe { frame.run(&[], 1, 1) });
                return Ok(());
            }
            let mut point = Point::from_elem(0, whole.axes);
            // SAFETY: each task is this thread's.
            tasks.for_each(|tile| unsafe { whole.run(&mut frame, tile, &mut point) });
            return Ok(());
        }
        let mut frames = SmallVec::<[Frame; 4]>::new();
        let mut point = Point::new();
        for phase in &self.phases {
            frames.push(Frame::new(&phase.code, buffers, scratch)?);
            point.resize(point.len().max(phase.axes), 0);
        }
        for tile in tasks {
            for (phase, frame) in self.phases.iter().zip(&mut frames) {
                if tile < phase.grid.count {
                    // SAFETY: the task is this thread's, and no two phases have a point in common.
                    unsafe { phase.run(frame, tile, &mut point) };
                }
            }
        }
        Ok(())
    }
}
