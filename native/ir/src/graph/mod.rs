//! Graphs: SSA over whole tensors, hash-consed so that common subexpressions are one node.
//!
//! Nodes live in an arena, each after its operands, so every pass is a loop over ids. A graph can
//! only be made by a [`Builder`], which verifies each node as it is added: a [`Module`] that exists
//! is well-formed. Loop bodies and branches are closed graphs that stand earlier in the module.

mod builder;
mod infer;
mod op;
mod shorthand;
mod size;

use smallvec::SmallVec;

pub use builder::Builder;
pub use op::{Axes, Conv, Dot, Op, Padding, WindowScatter};
pub(crate) use size::Size;

use crate::{Literal, TensorType};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(pub u32);

impl NodeId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A position in a module's list of graphs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct GraphId(pub u32);

/// The caller's number for the part of its program that a node came from, such as a layer. It is
/// only for people: no pass decides anything by it, and equal nodes merge whatever their origins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Origin(pub u32);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub op: Op,
    pub args: SmallVec<[NodeId; 3]>,
    /// The result's type. For an op with several results it means nothing: see its `Result` nodes.
    pub ty: TensorType,
}

impl Node {
    /// The value, if this is a real constant of one element.
    pub fn as_literal(&self) -> Option<Literal> {
        match &self.op {
            Op::Const(ty, bytes) if ty.elements() == 1 && !ty.dtype.is_complex() => {
                Some(Literal::from_bytes(ty.dtype, bytes))
            }
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Graph {
    nodes: Vec<Node>,
    origins: Vec<Option<Origin>>,
    parameters: Vec<NodeId>,
    outputs: Vec<NodeId>,
    /// Of the graph's own nodes and outputs.
    size: Size,
    /// The same, and that of each graph that this one runs.
    expanded_size: Size,
    nesting: usize,
    effects: Vec<NodeId>,
}

impl Graph {
    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id.index()]
    }

    pub fn ty(&self, id: NodeId) -> &TensorType {
        &self.node(id).ty
    }

    pub fn origin(&self, id: NodeId) -> Option<Origin> {
        self.origins[id.index()]
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// The nodes, each after its operands.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = (NodeId, &Node)> {
        self.nodes.iter().enumerate().map(|(at, node)| (NodeId(at as u32), node))
    }

    pub fn parameters(&self) -> &[NodeId] {
        &self.parameters
    }

    pub fn outputs(&self) -> &[NodeId] {
        &self.outputs
    }

    pub fn types(&self, ids: &[NodeId]) -> Vec<TensorType> {
        ids.iter().map(|&id| self.ty(id).clone()).collect()
    }

    /// Whether running the graph can call the host.
    pub fn has_effects(&self) -> bool {
        !self.effects.is_empty()
    }

    /// The nodes that can call the host, in their order.
    pub fn effects(&self) -> &[NodeId] {
        &self.effects
    }

    /// For each node, whether an output or a call to the host needs it.
    pub fn live_nodes(&self) -> Vec<bool> {
        let mut live = vec![false; self.nodes.len()];
        self.outputs.iter().chain(&self.effects).for_each(|id| live[id.index()] = true);
        for (id, node) in self.nodes().rev() {
            if live[id.index()] {
                node.args.iter().for_each(|arg| live[arg.index()] = true);
            }
        }
        live
    }
}

/// A whole program: its last graph, and the graphs that one runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Module {
    graphs: Vec<Graph>,
    /// The bytes beyond its arguments that the caller wants a run to stay within.
    pub memory_budget: Option<u64>,
}

impl Module {
    pub fn graphs(&self) -> &[Graph] {
        &self.graphs
    }

    pub fn graph(&self, id: GraphId) -> &Graph {
        &self.graphs[id.0 as usize]
    }

    /// The nodes of all graphs.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.graphs.iter().flat_map(|graph| &graph.nodes)
    }

    pub fn entry(&self) -> &Graph {
        &self.graphs[self.graphs.len() - 1]
    }
}
