//! A region: a loop of a plan, with all loops and branches inside it, as one function.
//!
//! It is a control-flow graph whose statements are kernels on fixed places, so an iteration
//! allocates nothing and counts no references. A device compiles it to one piece of code.
//!
//! A launch takes the addresses of [`Region::buffers`] buffers, then that of the *frame*, which is
//! the region's own memory, and then a word for each of [`Region::received`]. It returns when the
//! loop has ended or a time slice is used up, and leaves a `u64` *resume point* at the start of the
//! frame. That is 0 at the end. Any other is passed to the next launch, with the same frame.

use std::fmt;
use std::sync::Arc;

use crate::{DType, Kernel};

/// A position in [`Region::places`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PlaceId(pub u32);

impl PlaceId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A position in [`Region::blocks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Label(pub u32);

impl Label {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Where a kernel's buffer is. Memory is aligned as a buffer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// A variable for each element, which does not outlast a launch. Only inlined kernels use it, at
    /// constant indices with no bounds, and in any type of this width.
    Registers { dtype: DType, elements: usize },
    /// One of the launch's buffers. One that is written overlaps no other.
    Argument { position: usize, written: bool },
    /// The frame, from this byte on.
    Frame { offset: u64 },
    /// The frame, from the byte that an `s64` register names. So two places can trade their memory.
    Indirect { offset: PlaceId },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Statement {
    /// A `Map`, `Bundle`, `Reduce`, `Rows` or `Contract` kernel, with a place for each buffer.
    Inline { kernel: Arc<Kernel>, places: Vec<PlaceId> },
    /// Launches one of the plan's programs, numbered as in [`crate::Plan::launches`], on memory.
    Call { program: usize, places: Vec<PlaceId> },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Terminator {
    Jump(Label),
    /// Goes by whether an integer register is not 0.
    Branch {
        flag: PlaceId,
        then: Label,
        otherwise: Label,
    },
    #[default]
    Return,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BasicBlock {
    pub statements: Vec<Statement>,
    pub terminator: Terminator,
    /// Whether it runs at most once in a launch.
    pub is_cold: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Region {
    pub places: Vec<Place>,
    /// A launch starts at the first, and nothing jumps there. The graph is reducible.
    pub blocks: Vec<BasicBlock>,
    pub buffers: usize,
    pub frame_bytes: u64,
    /// The registers that start as the low bits of a launch's words. The first takes the resume
    /// point, which is 0 in the first launch.
    pub received: Vec<PlaceId>,
    /// Whether one launch always ends it, so that nobody has to wait for the resume point.
    pub is_bounded: bool,
}

impl Region {
    pub fn place(&self, id: PlaceId) -> Place {
        self.places[id.index()]
    }

    pub fn statements(&self) -> impl Iterator<Item = &Statement> {
        self.blocks.iter().flat_map(|block| &block.statements)
    }

    /// The program of each call.
    pub fn callees(&self) -> impl Iterator<Item = usize> {
        self.statements().filter_map(|statement| match *statement {
            Statement::Call { program, .. } => Some(program),
            Statement::Inline { .. } => None,
        })
    }

    /// How many addresses and words a launch takes.
    pub fn arguments(&self) -> usize {
        self.buffers + 1 + self.received.len()
    }

    fn names(&self, places: &[PlaceId]) -> String {
        let name = |&id: &PlaceId| match self.place(id) {
            Place::Registers { .. } => format!("r{}", id.0),
            Place::Argument { position, .. } => format!("argument {position}"),
            Place::Frame { offset } => format!("frame + {offset}"),
            Place::Indirect { offset } => format!("frame + r{}", offset.0),
        };
        places.iter().map(name).collect::<Vec<_>>().join(", ")
    }
}

impl fmt::Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (buffers, frame, received) =
            (self.buffers, self.frame_bytes, self.names(&self.received));
        write!(f, "region of {buffers} buffers, a frame of {frame} bytes, and {received}")?;
        for (at, block) in self.blocks.iter().enumerate() {
            write!(f, "\nL{at}:")?;
            for statement in &block.statements {
                match statement {
                    Statement::Inline { kernel, places } => {
                        let text = kernel.to_string().replace('\n', "\n  ");
                        write!(f, "\n  on {}: {text}", self.names(places))?;
                    }
                    Statement::Call { program, places } => {
                        write!(f, "\n  on {}: launch kernel {program}", self.names(places))?;
                    }
                }
            }
            match block.terminator {
                Terminator::Jump(to) => write!(f, "\n  go to L{}", to.0)?,
                Terminator::Branch { flag, then, otherwise } => {
                    write!(f, "\n  if r{} go to L{}, else L{}", flag.0, then.0, otherwise.0)?;
                }
                Terminator::Return => write!(f, "\n  return")?,
            }
        }
        Ok(())
    }
}
