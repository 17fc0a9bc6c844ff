//! Launches that are replayed together, as a graph where the card has one for them.
//!
//! Whatever the driver refuses about a graph, the kernels are launched one by one instead.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rexla_runtime::{Address, Error, Program, Result};

use crate::context::Context;
use crate::custom::CustomKernel;
use crate::graph::Node;
use crate::launch::Launch;
use crate::loader::WithFallback;

/// Whether `REXLA_CUDA_GRAPHS` allows graphs.
pub(crate) fn setting() -> Result<bool> {
    match std::env::var_os("REXLA_CUDA_GRAPHS").unwrap_or_default() {
        value if value.is_empty() || value == "on" => Ok(true),
        value if value == "off" => Ok(false),
        value => {
            Err(Error::Invalid(format!("REXLA_CUDA_GRAPHS must be on or off, got: {value:?}")))
        }
    }
}

pub(crate) struct Sequence {
    pub id: u64,
    pub context: Arc<Context>,
    pub nodes: Vec<Node>,
    /// Each program, and which of the addresses it takes.
    members: Vec<(Member, Range<usize>)>,
}

/// A program that is nothing but launches.
enum Member {
    Own(WithFallback),
    Custom(CustomKernel),
}

impl Member {
    fn of(program: &dyn Any) -> Option<Self> {
        let own = program.downcast_ref().cloned().map(Self::Own);
        own.or_else(|| program.downcast_ref().cloned().map(Self::Custom))
    }

    fn program(&self) -> &dyn Program {
        match self {
            Self::Own(own) => own,
            Self::Custom(custom) => custom,
        }
    }

    fn launches(&self) -> &[Arc<Launch>] {
        match self {
            Self::Own(own) => &own.launches().launches,
            Self::Custom(custom) => std::slice::from_ref(&custom.launch),
        }
    }

    fn is_trusted(&self) -> bool {
        !matches!(self, Self::Own(own) if !own.is_trusted())
    }
}

impl Sequence {
    pub fn new(context: &Arc<Context>, programs: &[(&dyn Program, usize)]) -> Option<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (mut nodes, mut members, mut start) = (Vec::new(), Vec::new(), 0);
        for &(program, count) in programs {
            let member = Member::of(program)?;
            let node = |launch: &Arc<Launch>| Node {
                launch: launch.clone(),
                buffers: start..start + count,
            };
            nodes.extend(member.launches().iter().map(node));
            members.push((member, start..start + count));
            start += count;
        }
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Some(Self { id, context: context.clone(), nodes, members })
    }

    fn is_trusted(&self) -> bool {
        self.members.iter().all(|(member, _)| member.is_trusted())
    }
}

impl Program for Sequence {
    fn prepare(&self, buffers: &[Address]) {
        if self.is_trusted() {
            self.context.graphs.prepare(self, buffers);
        }
    }

    unsafe fn launch(&self, buffers: &[Address]) -> Result<()> {
        let graphs = &self.context.graphs;
        graphs.destroy_retired(&self.context);
        // SAFETY: the caller vouches for each member's buffers.
        unsafe {
            if self.is_trusted() && graphs.replay(self, buffers) {
                return Ok(());
            }
            self.members.iter().try_for_each(|(it, own)| it.program().launch(&buffers[own.clone()]))
        }
    }
}

impl Drop for Sequence {
    /// Its modules retire after this, so its graphs are destroyed before they are unloaded.
    fn drop(&mut self) {
        self.context.graphs.retire(self.id);
    }
}
