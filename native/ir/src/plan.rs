//! A plan: the steps that run a module's kernels over buffer slots.
//!
//! A slot is empty or holds a share of a buffer, and a buffer is freed when its last share goes.
//! The planner releases each slot straight after its last use. Loop carries, branch results and
//! reshapes therefore move shares and never bytes, and an update finds its buffer unshared and
//! writes in place. A run holds a share of each input and constant from start to end, so those
//! are never written.
//!
//! Loops and branches are decided by registers, which the host reads from the device or computes.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::custom::Custom;
use crate::formula::{Formula, Register};
use crate::graph::Origin;
use crate::region::Region;
use crate::routine::Call;
use crate::{DType, Kernel, TensorType};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Slot(pub u32);

impl Slot {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A position in [`Plan::blocks`].
pub type BlockId = usize;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Fills the slot with a new buffer whose contents are undefined.
    Allocate { slot: Slot, bytes: u64 },
    /// Fills the slot with a share of one of [`Plan::constants`].
    Constant { slot: Slot, constant: usize },
    /// Fills `to` with another share of the buffer in `from`.
    Share { from: Slot, to: Slot },
    /// Empties the slot.
    Release(Slot),
    /// Makes the slot the only holder of its bytes, by copying them if the buffer is shared.
    Unshare { slot: Slot, bytes: u64 },
    /// Runs one of [`Plan::kernels`], with a slot for each of its buffers.
    Launch { kernel: usize, slots: Vec<Slot> },
    /// Runs one of [`Plan::routines`], with a slot for each of its buffers.
    Routine { routine: usize, slots: Vec<Slot> },
    /// Waits for the one element in `slot`, puts it in a register, and empties the slot.
    Read { slot: Slot, dtype: DType, to: Register },
    /// Computes a scalar on the host.
    Compute { to: Register, formula: Formula },
    /// Runs `test`, and while `flag` is then not 0 runs `body` and starts again.
    While { test: BlockId, flag: Register, body: BlockId },
    /// A loop whose trip count the compiler knows, so that the host never waits for the device.
    Repeat { iterations: u64, body: BlockId },
    /// Runs one of two blocks, by whether `flag` is not 0.
    Cond { flag: Register, then: BlockId, otherwise: BlockId },
    /// Suspends the run until the caller has answered callback `id`.
    HostCall { id: u32, args: Vec<Tensor>, results: Vec<Tensor> },
}

impl Step {
    /// The blocks that it runs. A loop's body is the last.
    pub fn blocks(&self) -> SmallVec<[BlockId; 2]> {
        match *self {
            Self::While { test: a, body: b, .. } | Self::Cond { then: a, otherwise: b, .. } => {
                [a, b].into()
            }
            Self::Repeat { body, .. } => SmallVec::from_slice(&[body]),
            _ => SmallVec::new(),
        }
    }
}

/// A buffer of a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    /// One that is `written` is unshared first.
    Slot { slot: Slot, written: bool },
    /// One of [`Plan::constants`].
    Constant(usize),
}

/// A loop that can be run as a region, in place of its steps.
#[derive(Clone, Debug)]
pub struct CompiledLoop {
    /// The body of the `While` or `Repeat`.
    pub body: BlockId,
    pub region: Arc<Region>,
    pub operands: Vec<Operand>,
    /// What the region receives after its resume point.
    pub registers: Vec<Register>,
    /// The names of the graph ops in it, each once.
    pub ops: Vec<&'static str>,
}

/// A slot whose bytes cross the plan's edge, with their type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    pub slot: Slot,
    pub ty: TensorType,
}

/// A kernel and the names of the graph ops that were fused into it.
#[derive(Clone, Debug)]
pub struct FusedKernel {
    pub kernel: Arc<Kernel>,
    pub ops: Vec<&'static str>,
}

/// Work that a device loads whole, and that is not a [`Kernel`]. Its buffers are its inputs and then
/// its results.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum OpaqueCall {
    Routine(Call),
    Custom(Arc<Custom>),
}

impl OpaqueCall {
    pub fn as_routine(&self) -> Option<&Call> {
        match self {
            Self::Routine(call) => Some(call),
            Self::Custom(_) => None,
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Routine(call) => call.routine.name(),
            Self::Custom(custom) => &custom.entry,
        }
    }

    pub fn inputs(&self) -> &[TensorType] {
        match self {
            Self::Routine(call) => call.inputs(),
            Self::Custom(custom) => &custom.operands,
        }
    }

    pub fn work(&self) -> u64 {
        match self {
            Self::Routine(call) => call.work(),
            Self::Custom(custom) => custom.work(),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// The distinct kernels.
    pub kernels: Vec<FusedKernel>,
    /// The distinct routines and custom calls.
    pub routines: Vec<OpaqueCall>,
    pub constants: Vec<Arc<[u8]>>,
    /// Lists of steps. A run is the last one; the others are loop bodies and branches, each
    /// before the block that runs it.
    pub blocks: Vec<Vec<Step>>,
    /// None is inside another.
    pub loops: Vec<CompiledLoop>,
    pub slots: usize,
    pub registers: usize,
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
    /// The type of what kernels and routines write to each slot, for people.
    pub results: Vec<Tensor>,
    /// Where the ops of each launch came from, by the last slot that it writes, for people.
    pub origins: Vec<(Slot, Origin)>,
    /// How many launches compute a value again in order to save memory, for people.
    pub recomputed: usize,
}

impl Plan {
    /// The routines that are Rexla's own.
    pub fn own_routines(&self) -> impl Iterator<Item = &Call> {
        self.routines.iter().filter_map(OpaqueCall::as_routine)
    }

    pub fn entry(&self) -> BlockId {
        self.blocks.len() - 1
    }

    /// The steps of all blocks, each once.
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.blocks.iter().flatten()
    }

    /// For each kernel and then each routine, the number of steps that run it. A step inside a loop
    /// counts once.
    pub fn launches(&self) -> Vec<usize> {
        self.count_launches(self.steps())
    }

    /// As [`Plan::launches`], for the steps inside loops alone.
    pub fn launches_in_loops(&self) -> Vec<usize> {
        let mut repeats = vec![false; self.blocks.len()];
        for (at, block) in self.blocks.iter().enumerate().rev() {
            for step in block {
                match *step {
                    Step::While { test, body, .. } => (repeats[test], repeats[body]) = (true, true),
                    Step::Repeat { body, .. } => repeats[body] = true,
                    Step::Cond { then, otherwise, .. } => {
                        (repeats[then], repeats[otherwise]) = (repeats[at], repeats[at]);
                    }
                    _ => {}
                }
            }
        }
        let inside = self.blocks.iter().zip(repeats).filter(|(_, repeats)| *repeats);
        self.count_launches(inside.flat_map(|(block, _)| block))
    }

    fn count_launches<'a>(&self, steps: impl Iterator<Item = &'a Step>) -> Vec<usize> {
        let mut counts = vec![0; self.kernels.len() + self.routines.len()];
        for step in steps {
            match step {
                Step::Launch { kernel, .. } => counts[*kernel] += 1,
                Step::Routine { routine, .. } => counts[self.kernels.len() + routine] += 1,
                _ => {}
            }
        }
        counts
    }
}
