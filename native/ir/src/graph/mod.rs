//! Graphs: hash-consed SSA over whole tensors.
//!
//! Nodes live in an arena, each after its operands, so every pass is a loop over ids. A graph can
//! only be made by a [`Builder`], which verifies each node as it is added: a [`Module`] that exists
//! is well-formed. Loop bodies and branches are closed graphs that stand earlier in the module.

mod builder;
mod infer;
mod op;

use smallvec::SmallVec;

pub use builder::Builder;
pub use op::{Axes, Conv, Dot, Op, Padding};

use crate::error::{Result, ensure};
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

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub op: Op,
    pub args: SmallVec<[NodeId; 3]>,
    /// The result's type. For a control op it means nothing: see its `Result` nodes.
    pub ty: TensorType,
}

impl Node {
    /// The value, if this is a constant of one element.
    pub fn as_literal(&self) -> Option<Literal> {
        match &self.op {
            Op::Const(ty, bytes) if ty.elements() == 1 => {
                Some(Literal::from_bytes(ty.dtype, bytes))
            }
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Graph {
    nodes: Vec<Node>,
    parameters: Vec<NodeId>,
    outputs: Vec<NodeId>,
    /// Nodes, counting those of each graph that this one runs.
    expanded_size: usize,
    nesting: usize,
    has_effects: bool,
}

impl Graph {
    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id.index()]
    }

    pub fn ty(&self, id: NodeId) -> &TensorType {
        &self.node(id).ty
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
        self.has_effects
    }
}

/// A whole program: its last graph, and the graphs that one runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Module {
    graphs: Vec<Graph>,
}

impl Module {
    /// Each graph must have been built with those before it as its [`Builder`]'s context.
    pub fn new(graphs: Vec<Graph>) -> Result<Self> {
        ensure!(!graphs.is_empty(), "a module needs a graph");
        Ok(Self { graphs })
    }

    pub fn graphs(&self) -> &[Graph] {
        &self.graphs
    }

    pub fn graph(&self, id: GraphId) -> &Graph {
        &self.graphs[id.0 as usize]
    }

    /// Whether `op`, in one of this module's graphs, can call the host.
    pub fn has_effects(&self, op: &Op) -> bool {
        matches!(op, Op::HostCall { .. })
            || op.graphs().iter().any(|&id| self.graph(id).has_effects)
    }

    pub fn entry(&self) -> &Graph {
        &self.graphs[self.graphs.len() - 1]
    }
}
