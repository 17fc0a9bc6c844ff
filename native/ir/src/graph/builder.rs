//! Builds a module. Each node is type-checked, and hash-consed to eliminate common subexpressions.
//!
//! One graph is open at a time. [`Builder::subgraph`] sets it aside while it builds another.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use super::{Graph, GraphId, Module, Node, NodeId, Op, Origin, Size, infer};
use crate::error::{Result, bail, ensure};
use crate::limits::MAX_NESTING;
use crate::{DType, TensorType};

#[derive(Default)]
pub struct Builder {
    /// The finished graphs, which control ops may name.
    closed: Vec<Graph>,
    graph: Graph,
    /// The open graph's nodes by a hash of their op and operands, or on a collision the next free
    /// number. Keeping no copy of the ops lets a large graph's table stay in cache.
    known: FxHashMap<u64, NodeId>,
    /// Of all graphs, open and closed, used or not.
    total: Size,
    origin: Option<Origin>,
}

impl Builder {
    /// The open graph, as far as it has come.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    pub fn closed(&self, id: GraphId) -> Result<&Graph> {
        let Some(graph) = self.closed.get(id.0 as usize) else {
            bail!("graph {} is not defined before its use", id.0)
        };
        Ok(graph)
    }

    /// A copy of a closed graph, to write into another. Its dead nodes and its constants take time
    /// to go through as well, so each copy counts in full towards the limits.
    pub(crate) fn copy_of(&mut self, id: GraphId) -> Result<Graph> {
        self.total.grow(self.closed(id)?.size)?;
        self.closed(id).cloned()
    }

    pub fn ty(&self, id: NodeId) -> &TensorType {
        self.graph.ty(id)
    }

    /// Sets the origin of the nodes that are added from now on.
    pub fn set_origin(&mut self, origin: Option<Origin>) {
        self.origin = origin;
    }

    /// Adds the next parameter.
    pub fn parameter(&mut self, ty: TensorType) -> Result<NodeId> {
        ty.verify()?;
        let op = Op::Parameter(self.graph.parameters.len());
        let id = self.push(Node { op, args: SmallVec::new(), ty })?;
        self.graph.parameters.push(id);
        Ok(id)
    }

    /// Adds a node, or finds the equal one. Ops that can call the host are never merged.
    pub fn add(&mut self, op: Op, args: &[NodeId]) -> Result<NodeId> {
        let mut key = FxBuildHasher.hash_one((&op, args));
        while let Some(&id) = self.known.get(&key) {
            if self.graph.node(id).op == op && self.graph.node(id).args[..] == *args {
                return Ok(id);
            }
            key = key.wrapping_add(1);
        }
        let ty = match op {
            Op::Result(position) => self.result_type(position, args)?,
            _ => self.infer(&op, args)?,
        };
        ty.verify()?;
        let mut has_effects = matches!(op, Op::HostCall { .. });
        for id in op.graphs() {
            let inner @ &Graph { expanded_size, nesting, .. } = self.closed(id)?;
            ensure!(nesting < MAX_NESTING, "nesting is past the limit of {MAX_NESTING}");
            has_effects |= inner.has_effects();
            self.graph.expanded_size.grow(expanded_size)?;
            self.graph.nesting = self.graph.nesting.max(nesting + 1);
        }
        let id = self.push(Node { op, args: SmallVec::from_slice(args), ty })?;
        if has_effects {
            self.graph.effects.push(id);
        } else {
            self.known.insert(key, id);
        }
        Ok(id)
    }

    /// Closes the open graph, and opens an empty one.
    pub fn close(&mut self, outputs: Vec<NodeId>) -> Result<GraphId> {
        outputs.iter().try_for_each(|&id| self.tensor(id).map(drop))?;
        self.count(Size::of_outputs(outputs.iter().map(|&id| self.ty(id))))?;
        self.known = FxHashMap::default();
        self.closed.push(Graph { outputs, ..std::mem::take(&mut self.graph) });
        Ok(GraphId(self.closed.len() as u32 - 1))
    }

    /// Builds a closed graph with these parameters. Node ids do not cross into or out of `body`.
    pub fn subgraph(
        &mut self,
        parameters: &[TensorType],
        body: impl FnOnce(&mut Self, &[NodeId]) -> Result<Vec<NodeId>>,
    ) -> Result<GraphId> {
        let outer = (std::mem::take(&mut self.graph), std::mem::take(&mut self.known));
        let parameters = parameters.iter().map(|ty| self.parameter(ty.clone()));
        let parameters = parameters.collect::<Result<Vec<_>>>();
        let id =
            parameters.and_then(|ids| body(self, &ids)).and_then(|outputs| self.close(outputs));
        (self.graph, self.known) = outer;
        id
    }

    /// The module whose entry is the graph that was closed last.
    pub fn finish(self) -> Result<Module> {
        ensure!(!self.closed.is_empty(), "a module needs a graph");
        Ok(Module { graphs: self.closed, memory_budget: None })
    }

    /// The type of a node, which must exist and must have one result.
    pub fn tensor(&self, id: NodeId) -> Result<&TensorType> {
        let Some(node) = self.graph.nodes.get(id.index()) else { bail!("no node {}", id.0) };
        let is_tensor = !node.op.has_several_results();
        ensure!(is_tensor, "the results of {} are taken with `result`", node.op.name());
        Ok(&node.ty)
    }

    fn push(&mut self, node: Node) -> Result<NodeId> {
        self.count(Size::of_node(&node, node.args.iter().map(|&id| self.ty(id))))?;
        self.graph.nodes.push(node);
        self.graph.origins.push(self.origin);
        Ok(NodeId(self.graph.nodes.len() as u32 - 1))
    }

    fn count(&mut self, size: Size) -> Result<()> {
        [&mut self.total, &mut self.graph.expanded_size, &mut self.graph.size]
            .into_iter()
            .try_for_each(|sum| sum.grow(size))
    }

    fn tensors(&self, ids: &[NodeId]) -> Result<SmallVec<[&TensorType; 4]>> {
        ids.iter().map(|&id| self.tensor(id)).collect()
    }

    fn infer(&self, op: &Op, args: &[NodeId]) -> Result<TensorType> {
        let types = self.tensors(args)?;
        let flag = TensorType::scalar(DType::U8);
        match op {
            Op::While { test, body } => {
                self.check_signature("test", *test, &types, &[&flag])?;
                self.check_signature("body", *body, &types, &types)?;
            }
            Op::Cond { then, otherwise } => {
                ensure!(types.first() == Some(&&flag), "the first operand must be a {flag}");
                let graph = self.closed(*then)?;
                let results: Vec<_> = graph.outputs.iter().map(|&id| graph.ty(id)).collect();
                self.check_signature("then", *then, &types[1..], &results)?;
                self.check_signature("else", *otherwise, &types[1..], &results)?;
            }
            Op::HostCall { results, .. } => results.iter().try_for_each(TensorType::verify)?,
            Op::Custom(custom) => custom.verify(&types)?,
            Op::Routine(routine) => {
                let mut results = routine.result_types(&types)?;
                results.iter().try_for_each(TensorType::verify)?;
                return Ok(if routine.has_several_results() { flag } else { results.remove(0) });
            }
            _ => return infer::result_type(op, &types),
        }
        Ok(flag)
    }

    fn result_type(&self, position: usize, args: &[NodeId]) -> Result<TensorType> {
        let source = match args {
            [id] => self.graph.nodes.get(id.index()).filter(|node| node.op.has_several_results()),
            _ => None,
        };
        let ty = match source.map(|node| (&node.op, &node.args)) {
            Some((Op::While { body: id, .. } | Op::Cond { then: id, .. }, _)) => {
                let graph = self.closed(*id)?;
                graph.outputs.get(position).map(|&id| graph.ty(id).clone())
            }
            Some((Op::HostCall { results, .. }, _)) => results.get(position).cloned(),
            Some((Op::Custom(custom), _)) => custom.result_type(position),
            Some((Op::Routine(routine), args)) => {
                routine.result_types(&self.tensors(args)?)?.get(position).cloned()
            }
            _ => bail!("takes one op that has several results"),
        };
        let Some(ty) = ty else { bail!("its operand has no result {position}") };
        Ok(ty)
    }

    /// Fails unless a closed graph takes and returns these types. `role` names it in the message.
    pub fn check_signature(
        &self,
        role: &str,
        id: GraphId,
        takes: &[&TensorType],
        returns: &[&TensorType],
    ) -> Result<()> {
        let graph = self.closed(id)?;
        for (verb, ids, wanted) in
            [("takes", &graph.parameters, takes), ("returns", &graph.outputs, returns)]
        {
            let found: Vec<_> = ids.iter().map(|&id| graph.ty(id)).collect();
            ensure!(
                found == wanted,
                "the {role} graph {verb} ({}), not ({})",
                TensorType::list(&found),
                TensorType::list(wanted)
            );
        }
        Ok(())
    }
}
