//! What the register allocator needs of an instruction set.

use super::nodes::Op;

/// A vector register, or a mask register where the place calls for one.
pub(super) type Register = u8;

/// What instruction selection and register allocation must know.
#[derive(Clone, Copy)]
pub(super) struct Machine {
    pub vector_bytes: usize,
    pub vector_registers: usize,
    /// With none, a mask is a vector whose true lanes have all bits set.
    pub mask_registers: usize,
    /// Whether an instruction's last operand may be in memory.
    pub has_memory_operands: bool,
    /// Whether [`Op::Min`] and [`Op::Max`] pass a NaN on and put -0 below +0.
    pub has_ieee_extremes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operand {
    Register(Register),
    /// At an offset in the workspace.
    Spilled(usize),
    /// At an offset in the constants.
    Constant(usize),
    /// At an offset from the start of the selected stream's row.
    Row(usize),
    /// Some lanes past the current one in the selected stream, whose elements have `bytes`.
    Lanes {
        bytes: usize,
        ahead: usize,
    },
}

/// What a loop does about the end of its row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rest {
    /// It leaves at least this many lanes to later loops.
    Reserved(u8),
    /// It does them by a step that overlaps the one before.
    Overlapped,
}

impl Rest {
    pub fn reserved(self) -> u8 {
        match self {
            Self::Reserved(lanes) => lanes,
            Self::Overlapped => 0,
        }
    }
}

/// Writes functions that take the workspace, the constants, a number of rows and a number of lanes. They
/// touch no stack, and only registers that they need not save.
pub(super) trait Assembler {
    fn machine(&self) -> Machine;

    fn code(&self) -> &[u8];

    /// A whole function on lanes of `lane_bytes`, which does `row` for each row.
    fn each_row(
        &mut self,
        streams: usize,
        lane_bytes: usize,
        row: &mut dyn FnMut(&mut dyn Assembler),
    );

    /// Repeats `step` while the row has that many `lanes` left, besides those that `rest` reserves.
    fn while_lanes(&mut self, lanes: u8, rest: Rest, step: &mut dyn FnMut(&mut dyn Assembler));

    /// Makes a stream of elements of `bytes` the one that [`Operand::Row`] and [`Operand::Lanes`] refer to.
    fn select(&mut self, stream: usize, bytes: usize);

    /// Puts an element of `bytes` in each lane, with zeros above one that is narrower.
    fn load(&mut self, to: Register, from: Operand, bytes: usize);

    /// Stores that many of a register's low bytes.
    fn store(&mut self, to: Operand, from: Register, bytes: usize);

    /// Moves a mask register to the workspace or back.
    fn move_mask(&mut self, register: Register, offset: usize, is_stored: bool);

    /// Prefetches the cache line of an [`Operand::Lanes`].
    fn prefetch(&mut self, at: Operand);

    /// `to` may be any of the operands. It takes fewest instructions if it is one of [`Op::overwritten`].
    fn apply(&mut self, op: Op, to: Register, first: &[Register], last: Operand);
}
