//! CUDA graphs of kernel nodes. Arguments are copied when a node is added or set, again when the
//! graph is instantiated, and again when it is launched.
//!
//! Of the nodes that are ready, the one added last runs first, so a missing dependency shows.

use std::collections::{BinaryHeap, HashMap};

use super::context::Context;
use super::footprint::NODE_BYTES;
use super::stream::Point;
use super::work::Work;
use super::{Handle, complain, new_handle};
use crate::exec::grid::Launch;
use crate::status::{Outcome, Status, require};

#[derive(Default)]
pub struct Graph {
    kernels: Vec<(Handle, Launch)>,
    /// For each node, the later ones that depend on it.
    dependents: Vec<Vec<usize>>,
    nodes: HashMap<Handle, usize>,
}

pub struct Executable {
    graph: Handle,
    kernels: Vec<(Handle, Launch)>,
    order: Vec<usize>,
    /// The end of its last launch.
    last: Option<Point>,
}

impl Graph {
    fn order(&self) -> Vec<usize> {
        let mut waiting = vec![0; self.kernels.len()];
        self.dependents.iter().flatten().for_each(|&node| waiting[node] += 1);
        let mut ready: BinaryHeap<_> = (0..waiting.len()).filter(|&it| waiting[it] == 0).collect();
        let mut order = Vec::new();
        while let Some(node) = ready.pop() {
            order.push(node);
            for &next in &self.dependents[node] {
                waiting[next] -= 1;
                ready.extend((waiting[next] == 0).then_some(next));
            }
        }
        order
    }
}

impl Context {
    pub fn create_graph(&mut self) -> Handle {
        let handle = new_handle();
        self.graphs.insert(handle, Graph::default());
        handle
    }

    pub fn add_node(
        &mut self,
        graph: Handle,
        dependencies: &[Handle],
        kernel: (Handle, Launch),
    ) -> Outcome<Handle> {
        self.check_launch(kernel.0, &kernel.1)?;
        let graph = self.graphs.get_mut(&graph).ok_or(Status::INVALID_VALUE)?;
        let mut earlier: Vec<_> =
            dependencies.iter().filter_map(|node| graph.nodes.get(node).copied()).collect();
        earlier.sort_unstable();
        earlier.dedup();
        require(earlier.len() == dependencies.len(), Status::INVALID_VALUE)?;
        let (handle, index) = (new_handle(), graph.kernels.len());
        earlier.into_iter().for_each(|node| graph.dependents[node].push(index));
        graph.nodes.insert(handle, index);
        graph.kernels.push(kernel);
        graph.dependents.push(Vec::new());
        Ok(handle)
    }

    pub fn destroy_graph(&mut self, graph: Handle) -> Outcome {
        self.graphs.remove(&graph).map(drop).ok_or(Status::INVALID_VALUE)
    }

    pub fn instantiate(&mut self, graph: Handle) -> Outcome<Handle> {
        let source = self.graphs.get(&graph).ok_or(Status::INVALID_VALUE)?;
        let (handle, kernels, order) = (new_handle(), source.kernels.clone(), source.order());
        let bytes = NODE_BYTES * kernels.len() as u64;
        let local = kernels.iter().map(|kernel| self.local_bytes(&kernel.1.program)).max();
        self.grow_stack(local.unwrap_or(0))?;
        self.require_room(bytes)?;
        self.footprint.bytes += bytes;
        self.executables.insert(handle, Executable { graph, kernels, order, last: None });
        Ok(handle)
    }

    /// Changes a node for later launches.
    pub fn set_node(
        &mut self,
        executable: Handle,
        node: Handle,
        kernel: (Handle, Launch),
    ) -> Outcome {
        self.check_launch(kernel.0, &kernel.1)?;
        let executable = self.executables.get_mut(&executable).ok_or(Status::INVALID_VALUE)?;
        let Some(graph) = self.graphs.get(&executable.graph) else {
            complain("a node of an executable graph is set after its graph was destroyed");
            return Err(Status::INVALID_VALUE);
        };
        let slot = graph.nodes.get(&node).and_then(|&index| executable.kernels.get_mut(index));
        *slot.ok_or(Status::INVALID_VALUE)? = kernel;
        Ok(())
    }

    pub fn launch_graph(&mut self, handle: Handle, stream: Handle) -> Outcome {
        let executable = self.executables.get(&handle).ok_or(Status::INVALID_VALUE)?;
        if executable.kernels.iter().any(|kernel| self.program(kernel.0).is_err()) {
            complain("a graph is launched after the module of one of its kernels was unloaded");
            return Err(Status::INVALID_VALUE);
        }
        let launch = |&node: &usize| Work::Launch(executable.kernels[node].1.clone());
        let after = executable.last.map(Work::Wait);
        let work: Vec<_> = after.into_iter().chain(executable.order.iter().map(launch)).collect();
        self.enqueue_all(stream, work)?;
        let end = self.end(stream)?;
        self.executables.entry(handle).and_modify(|executable| executable.last = Some(end));
        self.config.monitor.lock().totals.graph_launches += 1;
        Ok(())
    }

    pub fn destroy_executable(&mut self, executable: Handle) -> Outcome {
        let executable = self.executables.remove(&executable).ok_or(Status::INVALID_VALUE)?;
        self.footprint.bytes -= NODE_BYTES * executable.kernels.len() as u64;
        Ok(())
    }
}
