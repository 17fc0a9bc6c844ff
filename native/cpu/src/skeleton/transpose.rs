//! A cache-blocked transpose, for large maps that only move four-byte elements and so are bound by
//! memory.
//!
//! The hardware prefetcher follows neither the many rows that a tile reads nor the many that it
//! writes, so software prefetches both as the tile is copied.

use rexla_ir::Kernel;
use rexla_ir::kernel::Role;
use rexla_runtime::{Address, Result};

use super::config::Config;
use super::grid::{Grid, Point, even_piece};
use super::matrix::Matrix;
use crate::arena::Arena;
use crate::pool::Tasks;
use crate::simd::{
    self, CHUNK, CopyArgs, CopyFn, Prefetcher, TRANSPOSE_TILE, TransposeArgs, TransposeFn, View,
};
use crate::tile::{COLLIDING_BYTES, Side};

const BYTES: usize = 4;

/// Fewer elements are likely to be in L2, where ordinary tiles do as well. Guessed.
const MIN_ELEMENTS: usize = 1 << 17;

/// The largest tile, and the most rows of one that is staged in scratch memory. Guessed.
const TILE_ROWS: usize = 32;
const TILE_COLUMNS: usize = 128;
const STAGED_ROWS: usize = 128;

pub(crate) struct Transpose {
    axes: usize,
    grid: Grid,
    sides: [Side; 2],
    from: Matrix,
    to: Matrix,
    /// Rows that share cache sets cannot be finished bit by bit, so each is read or written whole,
    /// with the tile in scratch memory in between.
    is_staged: bool,
    transpose: TransposeFn,
    copier: CopyFn,
}

impl Transpose {
    /// `None` unless the kernel, a map, is such a copy.
    pub fn new(kernel: &Kernel, config: Config) -> Option<Self> {
        let level = config.level;
        let rexla_schedule::Transpose { axes: [rows, columns], loads } =
            rexla_schedule::Transpose::of(kernel)?;
        let [down, across] = [rows, columns].map(|axis| Grid::new(kernel, [axis], &[]));
        let from =
            Matrix::loaded(kernel, loads[0], &down, &across).filter(|it| it.row_stride == 1)?;
        let to =
            Matrix::stored(kernel, loads[0], &down, &across).filter(|it| it.lane_stride == 1)?;
        let [height, width] = [down.count, across.count];
        let is_large = kernel.extent(Role::Outer) as usize >= config.sized(MIN_ELEMENTS)
            && height.min(width) >= CHUNK;
        if !is_large || from.dtype.bytes() != BYTES {
            return None;
        }
        let is_staged = [from.lane_stride, to.row_stride]
            .iter()
            .any(|it| it * BYTES as i64 % COLLIDING_BYTES == 0);
        let tallest = if is_staged {
            STAGED_ROWS
        } else if height < 4 * TILE_ROWS {
            height
        } else {
            TILE_ROWS
        };
        let sides = [
            Side {
                axis: Some(rows),
                length: even_piece(height, config.sized(tallest).next_multiple_of(CHUNK), CHUNK),
            },
            Side {
                axis: Some(columns),
                length: even_piece(width, config.sized(TILE_COLUMNS), CHUNK),
            },
        ];
        let others = (0..kernel.axes.len()).filter(|axis| ![rows, columns].contains(axis));
        Some(Self {
            axes: kernel.axes.len(),
            grid: Grid::new(kernel, others.chain([rows, columns]), &sides),
            sides,
            from,
            to,
            is_staged,
            transpose: simd::transpose_fn(level),
            copier: simd::copy_fn(level, BYTES),
        })
    }

    pub fn tasks(&self) -> usize {
        self.grid.count
    }

    /// # Safety
    /// As for [`super::Schedule::run`].
    pub unsafe fn run(&self, buffers: &[Address], tasks: Tasks, scratch: &mut Arena) -> Result<()> {
        let pitch = (TILE_COLUMNS + CHUNK) * BYTES;
        let stage = View::new(scratch.take(STAGED_ROWS * pitch)?, pitch, BYTES);
        let mut point = Point::from_elem(0, self.axes);
        let mut tile = |number| {
            self.grid.place(number, &mut point);
            let [rows, lanes] = self.sides.map(|side| self.grid.covered(side, &point));
            CopyArgs {
                to: self.to.at(buffers, &point),
                from: self.from.at(buffers, &point),
                rows,
                lanes,
            }
        };
        for task in tasks {
            let block @ CopyArgs { to, from, rows, lanes } = tile(task);
            // SAFETY: the grid's tiles partition the domain, this one is this thread's, and the stage
            // holds any tile that is staged.
            unsafe {
                if rows < TRANSPOSE_TILE[0] || lanes < TRANSPOSE_TILE[1] {
                    (self.copier)(&block);
                } else if self.is_staged {
                    let prefetchers = [from.from(0, TRANSPOSE_TILE[1]), to]
                        .map(|it| Prefetcher::new(it, rows, lanes));
                    let inward = CopyArgs { to: stage, ..block };
                    (self.transpose)(&TransposeArgs {
                        block: inward,
                        writes_in_order: false,
                        prefetchers,
                    });
                    (self.copier)(&CopyArgs { from: stage, ..block });
                } else {
                    let next = tile((task + 1).min(self.grid.count - 1));
                    let prefetchers = [
                        Prefetcher::new(next.from, next.rows, next.lanes),
                        Prefetcher::new(
                            to.from(TRANSPOSE_TILE[0], 0),
                            rows - TRANSPOSE_TILE[0],
                            lanes,
                        ),
                    ];
                    (self.transpose)(&TransposeArgs { block, writes_in_order: true, prefetchers });
                }
            }
        }
        Ok(())
    }
}
