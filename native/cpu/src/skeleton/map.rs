//! The general schedule of a kernel with no reduction: each tile is a task, and one tile program
//! does all.

use rexla_ir::Kernel;
use rexla_ir::kernel::Role;
use rexla_runtime::{Address, Result};
use rexla_schedule::Transpose;
use smallvec::SmallVec;

use super::config::Config;
use super::grid::{Grid, Point, even_piece};
use super::layout::Traffic;
use super::map_axes::{merge_short_axes, split_phases};
use super::matrix::Matrix;
use crate::arena::Arena;
use crate::pool::Tasks;
use crate::simd::{CHUNK, Prefetcher};
use crate::tile::{COLLIDING_BYTES, Code, Frame, Request, Shape, Side, SingleOp, TILE_ELEMENTS};

/// Elements in a tile that needs no registers, so that L1 does not limit it. Guessed.
const STREAMED_TILE_ELEMENTS: usize = 8 * TILE_ELEMENTS;

/// The side of a large transpose's tile. It has half the rows if those share cache sets. Measured on Zen 5.
const TRANSPOSED_SIDE: usize = 128;

/// The fast path for a map that is one operation, and one such tile.
pub(super) fn single_op(kernel: &Kernel, config: Config) -> Option<SingleOp> {
    let is_one_tile = kernel.extent(Role::Outer) as usize <= config.sized(STREAMED_TILE_ELEMENTS);
    is_one_tile.then(|| SingleOp::new(kernel, config.level))?
}

/// The tile and the streams of a map that transposes four-byte elements, and is not in L2.
fn large_transpose(kernel: &Kernel, config: Config) -> Option<([Side; 2], Vec<Matrix>)> {
    let Transpose { axes, loads } = Transpose::of(kernel)?;
    let grids @ [down, across] = &axes.map(|axis| Grid::new(kernel, [axis], &[]));
    let fits = config.overflows_cache(kernel, 1)
        && down.count.min(across.count) >= CHUNK
        && loads.iter().all(|&id| kernel.value(id).dtype.bytes() == 4);
    if !fits {
        return None;
    }
    let mut streams = Matrix::streams(kernel, across, down);
    streams.iter_mut().for_each(Matrix::transpose);
    streams.extend(Matrix::streams(kernel, down, across));
    let collides = |it: &Matrix| (it.row_stride.max(it.lane_stride) * 4) % COLLIDING_BYTES == 0;
    let most = [TRANSPOSED_SIDE / (1 + usize::from(streams.iter().any(collides))), TRANSPOSED_SIDE];
    let side =
        |at: usize| grids[at].side(even_piece(grids[at].count, config.sized(most[at]), CHUNK));
    Some(([0, 1].map(side), streams))
}

/// One phase of the kernel, which is usually all of it.
struct Phase {
    axes: usize,
    grid: Grid,
    code: Code,
    /// If it transposes more than the cache holds: all that a tile reads and writes. The hardware
    /// prefetcher follows none of those many rows, so each tile prefetches the next one's.
    streams: Vec<Matrix>,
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
        let (mut order, mut streams) = (Vec::from_iter(0..axes), Vec::new());
        if let Some((sides, found)) = large_transpose(kernel, config) {
            (shape, streams) = (Shape::new(sides[0], sides[1]), found);
            order.sort_by_key(|&axis| sides.iter().position(|side| side.axis == Some(axis)));
        }
        Self {
            axes,
            streams,
            grid: Grid::new(kernel, order, &[shape.rows, shape.columns]),
            code: Code::new(kernel, level, shape, &request),
        }
    }

    /// # Safety
    /// The frame is of this code, and the tile is this thread's.
    #[inline(always)]
    unsafe fn run(&self, frame: &mut Frame, buffers: &[Address], tile: usize, point: &mut [i64]) {
        let (grid, shape, point) = (&self.grid, self.code.shape(), &mut point[..self.axes]);
        if !frame.prefetchers.is_empty() {
            grid.place((tile + 1).min(grid.count - 1), point);
            let [rows, columns] = [shape.rows, shape.columns].map(|side| grid.covered(side, point));
            for (prefetcher, stream) in frame.prefetchers.iter_mut().zip(&self.streams) {
                *prefetcher = Prefetcher::new(stream.at(buffers, point), rows, columns);
            }
        }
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
            let mut prefetchers =
                SmallVec::<[_; 4]>::from_elem(Prefetcher::default(), whole.streams.len());
            let mut frame = Frame::new(&whole.code, buffers, scratch)?;
            frame.prefetchers = &mut prefetchers;
            if whole.axes == 0 {
                // SAFETY: the one point is the only task.
                tasks.for_each(|_| unsafe { frame.run(&[], 1, 1) });
                return Ok(());
            }
            let mut point = Point::from_elem(0, whole.axes);
            // SAFETY: each task is this thread's.
            tasks.for_each(|tile| unsafe { whole.run(&mut frame, buffers, tile, &mut point) });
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
                    unsafe { phase.run(frame, buffers, tile, &mut point) };
                }
            }
        }
        Ok(())
    }
}
