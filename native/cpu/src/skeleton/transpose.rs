//! Large maps that only turn four-byte elements, and so are bound by memory.
//!
//! The processor follows neither the many rows that a tile reads nor the many that it writes, so both
//! are prefetched as the tile is copied.

use rexla_ir::Kernel;
use rexla_ir::kernel::Role;
use rexla_runtime::{Address, Result};

use super::grid::{Grid, even_piece};
use super::product::Matrix;
use super::{Config, Point};
use crate::pool::Tasks;
use crate::scratch::Scratch;
use crate::simd::{self, CHUNK, Copier, Lookahead, SQUARES, Transfer, Turn, Turner, View};
use crate::tile::{COLLIDING_BYTES, Side};

const BYTES: usize = 4;

/// Fewer elements than this are likely to be in the second cache, where ordinary tiles do as well.
const LEAST_ELEMENTS: usize = 1 << 17;

/// The most rows and columns of a tile, and the most rows of one that goes through scratch memory.
const TILE: [usize; 2] = [32, 128];
const STAGED_ROWS: usize = 128;

pub(crate) struct Transpose {
    axes: usize,
    grid: Grid,
    sides: [Side; 2],
    from: Matrix,
    to: Matrix,
    /// Rows that collide in the cache cannot be finished bit by bit, so each is read or written whole,
    /// with the tile in scratch memory in between.
    is_staged: bool,
    turner: Turner,
    copier: Copier,
}

impl Transpose {
    /// `None` unless the kernel, a map, is such a copy.
    pub fn new(kernel: &Kernel, config: Config) -> Option<Self> {
        let level = config.level;
        let rexla_schedule::Transpose { axes: [rows, columns], loads } =
            rexla_schedule::Transpose::of(kernel)?;
        let [down, across] = [rows, columns].map(|axis| Grid::new(kernel, [axis], &[]));
        let from = Matrix::loaded(kernel, loads[0], &down, &across).filter(|it| it.row == 1)?;
        let to = Matrix::stored(kernel, loads[0], &down, &across).filter(|it| it.lane == 1)?;
        let [height, width] = [down.count, across.count];
        let is_large = kernel.extent(Role::Outer) as usize >= config.sized(LEAST_ELEMENTS)
            && height.min(width) >= CHUNK;
        if !is_large || from.dtype.bytes() != BYTES {
            return None;
        }
        let is_staged =
            [from.lane, to.row].iter().any(|it| it * BYTES as i64 % COLLIDING_BYTES == 0);
        let tallest = if is_staged {
            STAGED_ROWS
        } else if height < 4 * TILE[0] {
            height
        } else {
            TILE[0]
        };
        let sides = [
            Side {
                axis: Some(rows),
                length: even_piece(height, config.sized(tallest).next_multiple_of(CHUNK), CHUNK),
            },
            Side { axis: Some(columns), length: even_piece(width, config.sized(TILE[1]), CHUNK) },
        ];
        let others = (0..kernel.axes.len()).filter(|axis| ![rows, columns].contains(axis));
        Some(Self {
            axes: kernel.axes.len(),
            grid: Grid::new(kernel, others.chain([rows, columns]), &sides),
            sides,
            from,
            to,
            is_staged,
            turner: simd::turner(level),
            copier: simd::copier(level, BYTES),
        })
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
        let pitch = (TILE[1] + CHUNK) * BYTES;
        let stage = View::new(scratch.take(STAGED_ROWS * pitch)?, pitch, BYTES);
        let mut point = Point::from_elem(0, self.axes);
        let mut tile = |number| {
            self.grid.place(number, &mut point);
            let [rows, lanes] = self.sides.map(|side| self.grid.covered(side, &point));
            Transfer {
                to: self.to.at(buffers, &point),
                from: self.from.at(buffers, &point),
                rows,
                lanes,
            }
        };
        for task in tasks {
            let block @ Transfer { to, from, rows, lanes } = tile(task);
            // SAFETY: the grid's tiles partition the domain, this one is this thread's, and the stage
            // holds any tile that is staged.
            unsafe {
                if rows < SQUARES[0] || lanes < SQUARES[1] {
                    (self.copier)(&block);
                } else if self.is_staged {
                    let ahead =
                        [from.from(0, SQUARES[1]), to].map(|it| Lookahead::new(it, rows, lanes));
                    let inward = Transfer { to: stage, ..block };
                    (self.turner)(&Turn { block: inward, writes_in_order: false, ahead });
                    (self.copier)(&Transfer { from: stage, ..block });
                } else {
                    let next = tile((task + 1).min(self.grid.count - 1));
                    let ahead = [
                        Lookahead::new(next.from, next.rows, next.lanes),
                        Lookahead::new(to.from(SQUARES[0], 0), rows - SQUARES[0], lanes),
                    ];
                    (self.turner)(&Turn { block, writes_in_order: true, ahead });
                }
            }
        }
        Ok(())
    }
}
