//! A decoded kernel: ops whose operands are all rows of a warp's register file.
//!
//! The decoder has checked every type and row, so the interpreter checks only what depends on data.

use super::fast::Kernel;
use super::registers::Slot;
use crate::ptx::ast::LaunchBounds;
use crate::ptx::flat::Layout;
use crate::ptx::isa::Isa;
use crate::ptx::types::{Space, Type};

pub struct Program {
    pub name: String,
    pub isa: Isa,
    /// Ends with an unguarded `Exit`.
    pub ops: Vec<Op>,
    pub rows: usize,
    /// Rows that hold the same thing from the start of a block to its end.
    pub presets: Vec<(Slot, Preset)>,
    pub layout: Layout,
    pub bounds: LaunchBounds,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Preset {
    Constant(u64),
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    Lane,
    Warp,
    /// A mask of the lanes below, at and above this one, for those of the three that are set.
    LaneMask([bool; 3]),
    DynamicShared,
}

pub struct Op {
    pub line: u32,
    /// A predicate, and whether it is negated.
    pub guard: Option<(Slot, bool)>,
    pub action: Action,
}

pub enum Action {
    Alu(Alu),
    Load(Box<Access>),
    Store(Box<Access>),
    Atomic(Box<Access>, Box<Atomic>),
    Collective(Box<Collective>),
    Barrier(Box<Barrier>),
    Branch(usize),
    Clock(Slot),
    Fence,
    Trap,
    Exit,
}

/// One lane's result from its operands, each extended to 64 bits by its type.
pub type Scalar = Box<dyn Fn([u64; 4]) -> u64 + Send + Sync>;

pub struct Alu {
    pub target: Slot,
    /// Unused ones are `Slot::ZERO`.
    pub sources: [Slot; 4],
    pub definedness: Definedness,
    /// Computes what `meaning` does, for a whole warp at once.
    pub kernel: Option<Kernel>,
    pub meaning: Box<Meaning>,
}

pub struct Meaning {
    pub result: Type,
    pub operands: Vec<Type>,
    pub scalar: Scalar,
}

/// When a result counts as initialised.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Definedness {
    /// When every operand is.
    All,
    /// When either of the first two is: a packed value may have an unused half.
    Either,
    /// When the predicate and the operand that it chooses are.
    Selected,
    /// When both predicates are, or one is and has this value, which settles the result.
    SettledBy(bool),
}

pub struct Access {
    pub space: Space,
    pub base: Slot,
    pub offset: u64,
    pub element: Type,
    /// One for each element of the vector.
    pub values: Vec<Slot>,
    /// Volatile or with memory-order semantics, and so not part of any race.
    pub ordered: bool,
}

pub struct Atomic {
    pub operands: [Slot; 2],
    /// The new value from the old one, the two operands, and 1 if the memory is global.
    pub update: Scalar,
}

pub struct Collective {
    /// The lanes to wait for. `None` takes those that happen to be active.
    pub members: Option<Slot>,
    pub target: Slot,
    pub source: Slot,
    pub exchange: Exchange,
}

pub enum Exchange {
    Shuffle {
        mode: Shuffle,
        lane: Slot,
        clamp: Slot,
        in_range: Slot,
    },
    /// The result from the members that voted true and all the members.
    Vote(fn(u32, u32) -> u32),
    /// Folds the members' values.
    Reduce(fn(u32, u32) -> u32),
    MatchAny,
    ActiveMask,
    Sync,
}

#[derive(Clone, Copy)]
pub enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}

pub struct Barrier {
    pub id: Slot,
    /// How many threads take part, if not the whole block.
    pub count: Option<Slot>,
    pub aligned: bool,
    /// False for `bar.arrive`.
    pub waits: bool,
    pub reduction: Option<Reduction>,
}

pub struct Reduction {
    pub target: Slot,
    pub vote: Slot,
    /// The result from the number of true votes and the number of threads.
    pub result: fn(u32, u32) -> u32,
}
