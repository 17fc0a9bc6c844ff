//! Tile programs: part of a kernel's body as straight-line code, each instruction of which is a
//! SIMD loop over a whole tile.
//!
//! A tile covers some rows of one axis and some columns of another, at a fixed position on all the
//! rest. SIMD lanes run along a row, so a position in a row is called a lane. A value is computed
//! only along the directions in which it varies. One that is smaller than the tile is hoisted, as
//! in loop-invariant code motion: it is computed again only when an axis that it depends on has
//! moved.
//!
//! A [`TileProgram`] is plain data that knows no instruction set. `lower` makes it, `runs` and
//! `fuse` hand its arithmetic to the JIT, `registers` lays it out in memory, and `frame` interprets
//! it, with `access` for loads and stores.

mod access;
mod frame;
mod fuse;
mod gather;
mod lower;
mod position;
mod registers;
mod request;
mod runs;
mod single;

use rexla_ir::Index;
use rexla_ir::index::AxisSet;
use smallvec::SmallVec;

pub(crate) use frame::{Code, Frame};
pub(crate) use request::Request;
pub(crate) use single::SingleOp;

use crate::simd::{CHUNK, Operation};

/// Elements in a tile. Derived: a register of `f32` is 4 KiB, so a handful fit in L1.
pub(crate) const TILE_ELEMENTS: usize = 1024;

/// Rows that are a multiple of this apart cause conflict misses. Derived: they share at most 4 of
/// the 64 sets of an L1.
pub(crate) const COLLIDING_BYTES: i64 = 1024;

/// One direction of a tile.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Side {
    pub axis: Option<usize>,
    /// The most that one tile covers. It is 1 if there is no axis.
    pub length: usize,
}

impl Side {
    pub const NONE: Self = Self { axis: None, length: 1 };

    pub fn is_in(self, axes: AxisSet) -> bool {
        self.axis.is_some_and(|axis| axes.contains(axis))
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub rows: Side,
    pub columns: Side,
    /// Whether rows follow each other unpadded, so that arithmetic sees one long row. It suits
    /// short rows, and needs every tile to have all of its columns.
    pub dense: bool,
}

impl Shape {
    pub fn new(rows: Side, columns: Side) -> Self {
        Self { rows, columns, dense: false }
    }

    /// Elements from one row of a register to the next.
    pub fn pitch(self) -> usize {
        if self.dense { self.columns.length } else { self.columns.length.next_multiple_of(CHUNK) }
    }

    /// Elements in a register that covers the tile.
    pub fn elements(self) -> usize {
        (self.rows.length * self.pitch()).next_multiple_of(CHUNK)
    }

    /// The span of what depends on `axes`.
    pub fn span(self, axes: AxisSet) -> Span {
        match (self.rows.is_in(axes), self.columns.is_in(axes)) {
            (false, false) => Span::Scalar,
            (true, false) => Span::Rows,
            (false, true) if self.rows.axis.is_some() => Span::Columns,
            (_, true) => Span::Full,
        }
    }
}

/// How a value varies over a tile, and so how its lanes are laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Span {
    /// One chunk of equal lanes.
    Scalar,
    /// A lane for each row, side by side.
    Rows,
    /// A lane for each column.
    Columns,
    /// A chunk of equal lanes for each row: the form in which `Rows` meets wider values.
    RowChunks,
    /// A cache line for each row, whose lanes add up to the sum of a `Full` row. Only a result has it.
    PartialSums,
    Full,
}

impl Span {
    fn join(self, other: Self) -> Self {
        match (self, other) {
            (Self::Scalar, span) | (span, Self::Scalar) => span,
            _ if self == other => self,
            _ => Self::Full,
        }
    }
}

/// A position in [`TileProgram::slots`].
pub(crate) type SlotId = usize;

/// Where a value's lanes are. Each slot is written by one instruction, or given by the caller.
#[derive(Clone, Copy, Debug)]
struct Slot {
    /// The size of an element.
    bytes: usize,
    span: Span,
    /// The axes that it depends on.
    axes: AxisSet,
    /// Where its register starts in the frame's memory.
    offset: usize,
}

/// An index over the rows and lanes of the slot that an instruction works on: the sum of all parts.
#[derive(Clone, Debug, Default)]
struct Access {
    /// Axes with their strides, to be taken at the tile's first point.
    strides: SmallVec<[(usize, i64); 4]>,
    /// The other terms that are fixed within a tile. Its values have the span `Scalar`.
    fixed: Index,
    row_stride: i64,
    lane_stride: i64,
    /// An `s64` for each row.
    by_row: Option<SlotId>,
    /// An `s64` for each lane.
    by_lane: Option<SlotId>,
}

impl Access {
    fn tables(&self) -> impl Iterator<Item = SlotId> {
        self.by_row.into_iter().chain(self.by_lane)
    }

    fn is_strided(&self) -> bool {
        self.tables().next().is_none()
    }
}

#[derive(Clone, Debug)]
struct Load {
    /// With none, every element is a `u8` 1.
    buffer: Option<usize>,
    at: Access,
    /// The result is 0 unless each of these is at least 0 and below its limit.
    bounds: Vec<(Access, i64)>,
}

#[derive(Clone, Copy, Debug)]
struct JitOperand {
    slot: SlotId,
    is_written: bool,
}

/// What a generated loop does about a row that is not whole chunks.
#[derive(Clone, Copy, Debug)]
enum RowEnd {
    Padded,
    /// It writes no lane past the end of a row that is longer than a chunk.
    Exact,
    /// It has sums of elements of this size, which leave out the padding.
    Masked(usize),
}

#[derive(Clone, Debug)]
enum Step {
    Const(u64),
    /// A strided index itself, as an `s64`, or as an `s32` in a slot of that size.
    Ramp(Access),
    /// Points the slot at the buffer where the layout allows, and else copies.
    Load(Load),
    Apply(Operation, SmallVec<[SlotId; 3]>),
    /// Several operations as one generated loop. The instruction's own slot gives only the span and
    /// the axes.
    Jit {
        number: usize,
        streams: Vec<JitOperand>,
        row_end: RowEnd,
    },
    /// Repeats a `Rows` or `Columns` slot along the other direction.
    Broadcast(SlotId),
    /// Makes the slot's instruction write straight to an output buffer, in tiles where whole chunks
    /// fit there. They need not if an exact loop computes it and only its store reads it.
    Destination {
        buffer: usize,
        at: Access,
        is_exact: bool,
    },
    /// Points the slot at memory, perhaps outside the buffer, that a generated loop prefetches.
    Prefetch {
        buffer: usize,
        at: Access,
    },
    /// Copies the slot to a buffer, unless it is there already.
    Store {
        buffer: usize,
        at: Access,
    },
}

#[derive(Clone, Debug)]
struct Instruction {
    step: Step,
    slot: SlotId,
    /// Whether the result lasts from tile to tile, until one of the slot's axes moves. Tiles come in
    /// any order, so it must fill every lane that any tile at that position of those axes reads.
    hoisted: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct TileProgram {
    shape: Shape,
    /// The number of elements in each of the kernel's buffers.
    lengths: Vec<i64>,
    slots: Vec<Slot>,
    /// Those that are hoisted come first.
    instructions: Vec<Instruction>,
    /// The slot of each of the kernel's values that the program has.
    values: Vec<Option<SlotId>>,
    /// The slots of [`Request::results`].
    results: Vec<SlotId>,
    /// The size of all registers together.
    bytes: usize,
}
