//! A region whose places have sizes, but no storage yet.

use std::sync::Arc;

use rexla_ir::region::{Label, PlaceId, Statement, Terminator};
use rexla_ir::{DType, Kernel};

use super::{glue, unroll};
use crate::kernel::Body;
use rexla_ir::kernel::ValueId;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    /// A buffer of the launch.
    Argument { position: usize, written: bool },
    /// The start of the frame.
    ResumePoint,
    /// A scalar that must be in a register.
    Register(DType),
    /// A tensor that can be anywhere.
    Temporary,
    /// Likewise. It is the loop's state between a copy from this argument and a copy back.
    State(PlaceId),
}

#[derive(Clone, Copy)]
pub(super) struct Cell {
    pub origin: Origin,
    pub bytes: u64,
}

pub(super) enum Action {
    Run(Statement),
    Copy {
        from: PlaceId,
        to: PlaceId,
    },
    /// A copy after which nothing reads `from` before writing it.
    Move {
        from: PlaceId,
        to: PlaceId,
    },
    /// Whatever must be set up before the first iteration.
    Begin,
    /// Puts those of these places that would not outlast the launch in the frame.
    Save(Vec<PlaceId>),
    Restore(Vec<PlaceId>),
}

#[derive(Default)]
pub(super) struct Block {
    pub actions: Vec<Action>,
    pub terminator: Terminator,
    pub is_cold: bool,
}

pub(super) struct Draft {
    pub cells: Vec<Cell>,
    pub blocks: Vec<Block>,
    /// The block that is being written.
    pub current: Label,
}

impl Draft {
    pub fn new() -> Self {
        Self { cells: Vec::new(), blocks: vec![Block::default()], current: Label(0) }
    }

    pub fn cell(&self, place: PlaceId) -> Cell {
        self.cells[place.index()]
    }

    pub fn place(&mut self, origin: Origin, bytes: u64) -> PlaceId {
        self.cells.push(Cell { origin, bytes });
        PlaceId(self.cells.len() as u32 - 1)
    }

    pub fn register(&mut self, dtype: DType) -> PlaceId {
        self.place(Origin::Register(dtype), dtype.bytes() as u64)
    }

    pub fn label(&mut self) -> Label {
        self.blocks.push(Block::default());
        Label(self.blocks.len() as u32 - 1)
    }

    pub fn cold_label(&mut self) -> Label {
        self.blocks.push(Block { is_cold: true, ..Block::default() });
        Label(self.blocks.len() as u32 - 1)
    }

    pub fn push(&mut self, action: Action) {
        self.blocks[self.current.index()].actions.push(action);
    }

    /// Ends the current block, and goes on in `next`.
    pub fn end(&mut self, terminator: Terminator, next: Label) {
        self.blocks[self.current.index()].terminator = terminator;
        self.current = next;
    }

    /// Gives the kernel as it was added, which is unrolled if it is tiny.
    pub fn inline(&mut self, kernel: Arc<Kernel>, places: Vec<PlaceId>) -> Arc<Kernel> {
        for (buffer, &place) in kernel.buffers.iter().zip(&places) {
            let bytes = buffer.elements as u64 * buffer.dtype.bytes() as u64;
            assert!(bytes <= self.cell(place).bytes, "a kernel's buffer fits its place");
        }
        let kernel = if unroll::pays(&kernel) { unroll::unrolled(&kernel).into() } else { kernel };
        self.push(Action::Run(Statement::Inline { kernel: kernel.clone(), places }));
        kernel
    }

    /// The type of a place that must be in a register.
    pub fn dtype(&self, register: PlaceId) -> DType {
        match self.cell(register).origin {
            Origin::Register(dtype) => dtype,
            _ => unreachable!("only a register has a type"),
        }
    }

    /// Sets a register to a function of others, which may include it.
    pub fn compute(
        &mut self,
        to: PlaceId,
        operands: &[PlaceId],
        function: impl FnOnce(&mut Body, &[ValueId]) -> ValueId,
    ) {
        let types: Vec<DType> = operands.iter().map(|&it| self.dtype(it)).collect();
        let result = if operands.contains(&to) { self.register(self.dtype(to)) } else { to };
        self.inline(glue::scalar(&types, function).into(), [operands, &[result]].concat());
        if result != to {
            self.push(Action::Copy { from: result, to });
        }
    }

    pub fn set(&mut self, to: PlaceId, value: i64) {
        let dtype = self.dtype(to);
        self.compute(to, &[], |body, _| body.int(dtype, value));
    }
}
