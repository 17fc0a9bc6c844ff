//! One CUDA graph: a chain of kernels, with the addresses that its nodes have now.

use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUgraph, CUgraphExec, CUgraphNode};
use rexla_runtime::{Address, Result, on_large_stack};

use crate::context::{Context, Handle};
use crate::launch::Launch;

/// A launch, and which of its sequence's addresses it takes.
pub(crate) struct Node {
    pub launch: Arc<Launch>,
    pub buffers: Range<usize>,
}

/// It must be given to [`Graph::destroy`], before its modules are unloaded. Every method takes the
/// nodes that it was built from.
pub(crate) struct Graph {
    /// Kept because an update names a node of it.
    source: Handle<CUgraph>,
    ready: Handle<CUgraphExec>,
    handles: Vec<Handle<CUgraphNode>>,
    addresses: Vec<Address>,
}

impl Graph {
    pub fn build(context: &Context, nodes: &[Node], addresses: &[Address]) -> Result<Self> {
        // The driver's passes over a long chain may recurse, and the caller's stack can be small.
        on_large_stack(|| {
            let (source, ready) = (Handle(null_mut()), Handle(null_mut()));
            let mut graph =
                Self { source, ready, handles: Vec::new(), addresses: addresses.into() };
            match graph.fill(context, nodes) {
                Ok(()) => Ok(graph),
                Err(error) => {
                    graph.destroy(context);
                    Err(error)
                }
            }
        })?
    }

    fn fill(&mut self, context: &Context, nodes: &[Node]) -> Result<()> {
        let (api, mut source, mut ready) = (context.enter()?, null_mut(), null_mut());
        // SAFETY: the pointer is valid for a write.
        unsafe { api.cuGraphCreate(&mut source, 0) }?;
        self.source = Handle(source);
        for node in nodes {
            // Temporaries share memory, so each node waits for the one before.
            let (before, mut added) = (self.handles.last().map(|handle| handle.0), null_mut());
            let after = before.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
            // SAFETY: the list has the length given, and the driver copies the parameters.
            node.launch.with_call(&self.addresses[node.buffers.clone()], |api, call| unsafe {
                api.cuGraphAddKernelNode(&mut added, source, after, before.iter().len(), call)
            })?;
            self.handles.push(Handle(added));
        }
        // SAFETY: the graph is whole, and the pointer is valid for a write.
        unsafe { api.cuGraphInstantiateWithFlags(&mut ready, source, 0) }?;
        self.ready = Handle(ready);
        Ok(())
    }

    /// The positions of the nodes that these addresses would change.
    pub fn changes(&self, nodes: &[Node], addresses: &[Address]) -> Vec<usize> {
        let changes = |&at: &usize| {
            let Node { launch, buffers } = &nodes[at];
            launch.differs(&self.addresses[buffers.clone()], &addresses[buffers.clone()])
        };
        (0..nodes.len()).filter(changes).collect()
    }

    /// Gives the nodes these addresses, for which `changes` were found. After a failure the graph is
    /// fit only to be destroyed.
    pub fn update(
        &mut self,
        nodes: &[Node],
        addresses: &[Address],
        changes: &[usize],
    ) -> Result<()> {
        for &at in changes {
            let Node { launch, buffers } = &nodes[at];
            // SAFETY: the node is this graph's. Launches that are already queued are not affected.
            launch.with_call(&addresses[buffers.clone()], |api, call| unsafe {
                api.cuGraphExecKernelNodeSetParams(self.ready.0, self.handles[at].0, call)
            })?;
        }
        self.addresses.copy_from_slice(addresses);
        Ok(())
    }

    /// After a failure no kernel has been queued, and the graph is fit only to be destroyed.
    ///
    /// # Safety
    /// As for `Program::launch`, for each node with the addresses that it has now.
    pub unsafe fn launch(&self, context: &Context) -> Result<()> {
        // SAFETY: the caller vouches for the buffers.
        Ok(unsafe { context.enter()?.cuGraphLaunch(self.ready.0, context.stream.0) }?)
    }

    /// The driver frees one that is running when it has finished.
    pub fn destroy(self, context: &Context) {
        // SAFETY: each handle came from the driver, and is not used again.
        unsafe {
            if !self.ready.0.is_null() {
                context.clean_up(|api| api.cuGraphExecDestroy(self.ready.0));
            }
            if !self.source.0.is_null() {
                context.clean_up(|api| api.cuGraphDestroy(self.source.0));
            }
        }
    }
}
