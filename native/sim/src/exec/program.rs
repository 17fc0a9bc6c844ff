//! A decoded kernel: ops whose operands are all rows of a warp's register file.
//!
//! The decoder has checked every type and row, so the interpreter checks only what depends on data.

use std::ops::Range;

use super::fast::Kernel;
use super::registers::Slot;
use crate::ptx::ast::LaunchBounds;
use crate::ptx::flat::Layout;
use crate::ptx::isa::Isa;
use crate::ptx::types::{Space, Type};
use crate::softfloat::Format;

pub struct Program {
    pub name: String,
    pub isa: Isa,
    /// Ends with an unguarded `Exit`.
    pub ops: Vec<Op>,
    /// The ops and the opcode of each instruction.
    pub instructions: Vec<(Range<usize>, Box<str>)>,
    pub rows: usize,
    /// Rows that hold the same thing from the start of a block to its end.
    pub presets: Vec<(Slot, Preset)>,
    pub layout: Layout,
    pub bounds: LaunchBounds,
    /// The PTX of its module.
    pub text: std::sync::Arc<str>,
    /// What `REXLA_SIM_REGISTERS` gave each thread when the module was loaded.
    pub granted_registers: Option<u32>,
}

impl Program {
    /// The registers that each thread starts with, if anything settles that.
    pub fn registers(&self) -> Option<u32> {
        self.granted_registers.or(self.bounds.registers())
    }

    /// The bytes of the smallest access that may reach shared memory.
    pub fn smallest_shared_access(&self) -> usize {
        let size = |op: &Op| match &op.action {
            Action::Load(access) | Action::Store(access) | Action::Atomic(access, _) => {
                matches!(access.space, Space::Shared | Space::Generic).then(|| access.bytes())
            }
            Action::Asynchronous(op) => match &**op {
                Asynchronous::Copy(copy) => Some(copy.size),
                Asynchronous::Mbarrier(_) => Some(super::mbarrier::BYTES),
                _ => None,
            },
            _ => None,
        };
        self.ops.iter().filter_map(size).min().unwrap_or(16)
    }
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
    /// The rows that it touches and that some `wgmma` also uses.
    pub watched: Box<[u32]>,
    pub action: Action,
}

pub enum Action {
    Alu(Alu),
    Load(Box<Access>),
    Store(Box<Access>),
    Atomic(Box<Access>, Box<Atomic>),
    Collective(Box<Collective>),
    Barrier(Box<Barrier>),
    WholeWarp(Box<WholeWarp>),
    Asynchronous(Box<Asynchronous>),
    Branch(usize),
    Clock(Slot),
    /// Reads the upper half of the nanosecond timer, which moves only in a deadlock.
    Ticks(Slot),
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

impl Access {
    /// What one lane moves.
    #[inline(always)]
    pub fn bytes(&self) -> usize {
        self.element.bytes() as usize * self.values.len()
    }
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
    /// With the predicate that says whether all match.
    MatchAll(Slot),
    /// With the predicate of the leader.
    Elect(Slot),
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

/// An address in brackets.
#[derive(Clone, Copy)]
pub struct Address {
    pub space: Space,
    pub base: Slot,
    pub offset: u64,
}

/// An instruction that is `.sync.aligned`.
pub enum WholeWarp {
    Mma(Mma),
    Matrices(Matrices),
    Wgmma(Wgmma),
    WgmmaFence,
    WgmmaCommit,
    /// With the number of groups that may stay in flight.
    WgmmaWait(u32),
    SetRegisters {
        count: u32,
        grows: bool,
    },
}

/// `d = a * b + c`.
pub struct Mma {
    pub format: Format,
    pub d: Vec<Slot>,
    pub a: Vec<Slot>,
    pub b: Vec<Slot>,
    pub c: Vec<Slot>,
}

pub struct Matrices {
    pub stores: bool,
    pub transposed: bool,
    pub address: Address,
    pub values: Vec<Slot>,
}

pub struct Wgmma {
    pub format: Format,
    pub d: Vec<Slot>,
    pub a: Multiplicand,
    /// A descriptor.
    pub b: Slot,
    pub b_transposed: bool,
    pub accumulates: Slot,
    pub negated: bool,
}

pub enum Multiplicand {
    Registers(Vec<Slot>),
    /// A descriptor, and whether the matrix is transposed.
    Shared(Slot, bool),
}

pub enum Asynchronous {
    Copy(AsyncCopy),
    Bulk(Bulk),
    Commit {
        bulk: bool,
    },
    /// With the number of groups that may stay in flight, or `None` for `wait_all`.
    WaitForCopies(Option<u32>),
    WaitForStores(u32),
    Mbarrier(Mbarrier),
    ProxyFence,
}

pub struct AsyncCopy {
    pub target: Address,
    pub source: Address,
    pub size: usize,
    /// The bytes to read, or a predicate that says to read none.
    pub limit: Slot,
}

pub struct Bulk {
    pub shared: Address,
    /// The data, or the tensor map.
    pub global: Address,
    pub extent: Extent,
    /// Only a load has one.
    pub mbarrier: Option<Address>,
}

pub enum Extent {
    Bytes(Slot),
    /// The coordinates of a box.
    Tensor(Vec<Slot>),
}

pub struct Mbarrier {
    pub signal: Signal,
    pub address: Address,
    /// A count of arrivals or of bytes, or the phase to wait for.
    pub operand: Slot,
    pub target: Option<Slot>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Signal {
    Init,
    Invalidate,
    Expect,
    Arrive,
    ExpectAndArrive,
    /// `cp.async.mbarrier.arrive`, which counts as an arrival only with `.noinc`.
    AfterCopies {
        counted: bool,
    },
    /// Only the low bit of the phase counts, with or without `.parity`.
    Wait,
}
