//! Builds one graph, verifying each node and merging equal ones.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{Graph, GraphId, Node, NodeId, Op, infer};
use crate::error::{Result, bail, ensure};
use crate::limits::{MAX_NESTING, MAX_NODES};
use crate::{DType, Dims, Literal, TensorType};

pub struct Builder<'a> {
    /// The module's finished graphs, which control ops may name.
    earlier: &'a [Graph],
    graph: Graph,
    known: FxHashMap<(Op, SmallVec<[NodeId; 3]>), NodeId>,
}

impl<'a> Builder<'a> {
    pub fn new(earlier: &'a [Graph]) -> Self {
        Self { earlier, graph: Graph::default(), known: FxHashMap::default() }
    }

    /// The nodes added so far.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    pub fn ty(&self, id: NodeId) -> &TensorType {
        self.graph.ty(id)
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
        let key = (op, SmallVec::from_slice(args));
        if let Some(&id) = self.known.get(&key) {
            return Ok(id);
        }
        let (op, args) = key;
        let ty = self.infer(&op, &args)?;
        ty.verify()?;
        let mut has_effects = matches!(op, Op::HostCall { .. });
        for id in op.graphs() {
            let inner = self.earlier(id)?;
            has_effects |= inner.has_effects;
            self.graph.expanded_size += inner.expanded_size;
            self.graph.nesting = self.graph.nesting.max(inner.nesting + 1);
        }
        ensure!(self.graph.nesting <= MAX_NESTING, "nesting is past the limit of {MAX_NESTING}");
        let id = self.push(Node { op: op.clone(), args: args.clone(), ty })?;
        if has_effects {
            self.graph.has_effects = true;
        } else {
            self.known.insert((op, args), id);
        }
        Ok(id)
    }

    pub fn finish(mut self, outputs: Vec<NodeId>) -> Result<Graph> {
        outputs.iter().try_for_each(|&id| self.tensor(id).map(drop))?;
        self.graph.outputs = outputs;
        Ok(self.graph)
    }

    /// A tensor of the extents `dims` that holds `literal` everywhere.
    pub fn splat(&mut self, literal: Literal, dims: &[i64]) -> Result<NodeId> {
        let op = Op::Const(TensorType::scalar(literal.dtype), literal.to_bytes()[..].into());
        let scalar = self.add(op, &[])?;
        self.broadcast_to(scalar, dims)
    }

    pub fn convert(&mut self, id: NodeId, dtype: DType) -> Result<NodeId> {
        if self.ty(id).dtype == dtype { Ok(id) } else { self.add(Op::Convert(dtype), &[id]) }
    }

    pub fn reshape(&mut self, id: NodeId, dims: &[i64]) -> Result<NodeId> {
        if self.ty(id).dims[..] == *dims {
            return Ok(id);
        }
        self.add(Op::Reshape(Dims::from_slice(dims)), &[id])
    }

    /// Broadcasts with the last axes aligned.
    pub fn broadcast_to(&mut self, id: NodeId, dims: &[i64]) -> Result<NodeId> {
        let ty = self.ty(id);
        if ty.dims[..] == *dims {
            return Ok(id);
        }
        let axes = (dims.len().saturating_sub(ty.rank())..dims.len()).collect();
        self.add(Op::Broadcast { dims: Dims::from_slice(dims), axes }, &[id])
    }

    /// Adds an elementwise op after broadcasting its operands to common extents.
    pub fn elementwise(&mut self, op: Op, args: &[NodeId]) -> Result<NodeId> {
        let rank = args.iter().map(|&id| self.ty(id).rank()).max().unwrap_or(0);
        let mut dims = Dims::from_elem(1, rank);
        for &id in args {
            for (common, &dim) in dims.iter_mut().rev().zip(self.ty(id).dims.iter().rev()) {
                *common = dim.max(*common);
            }
        }
        let args = args.iter().map(|&id| self.broadcast_to(id, &dims));
        let args = args.collect::<Result<SmallVec<[NodeId; 3]>>>()?;
        self.add(op, &args)
    }

    /// The type of a node, which must exist and must not be a control op.
    pub fn tensor(&self, id: NodeId) -> Result<&TensorType> {
        let Some(node) = self.graph.nodes.get(id.index()) else { bail!("no node {}", id.0) };
        ensure!(!node.op.is_control(), "the results of {} are taken with `result`", node.op.name());
        Ok(&node.ty)
    }

    fn push(&mut self, node: Node) -> Result<NodeId> {
        self.graph.expanded_size += 1;
        ensure!(self.graph.expanded_size <= MAX_NODES, "past the limit of {MAX_NODES} nodes");
        self.graph.nodes.push(node);
        Ok(NodeId(self.graph.nodes.len() as u32 - 1))
    }

    fn earlier(&self, id: GraphId) -> Result<&'a Graph> {
        let Some(graph) = self.earlier.get(id.0 as usize) else {
            bail!("graph {} is not defined before its use", id.0)
        };
        Ok(graph)
    }

    fn infer(&self, op: &Op, args: &[NodeId]) -> Result<TensorType> {
        if let Op::Result(position) = op {
            return self.infer_result(*position, args);
        }
        let types = args.iter().map(|&id| self.tensor(id));
        let types = types.collect::<Result<SmallVec<[&TensorType; 4]>>>()?;
        let flag = TensorType::scalar(DType::U8);
        match op {
            Op::While { test, body } => {
                self.check_signature("test", *test, &types, &[&flag])?;
                self.check_signature("body", *body, &types, &types)?;
            }
            Op::Cond { then, otherwise } => {
                ensure!(types.first() == Some(&&flag), "the first operand must be a {flag}");
                let graph = self.earlier(*then)?;
                let results: Vec<_> = graph.outputs.iter().map(|&id| graph.ty(id)).collect();
                self.check_signature("then", *then, &types[1..], &results)?;
                self.check_signature("else", *otherwise, &types[1..], &results)?;
            }
            Op::HostCall { results, .. } => results.iter().try_for_each(TensorType::verify)?,
            _ => return infer::result_type(op, &types),
        }
        Ok(flag)
    }

    fn infer_result(&self, position: usize, args: &[NodeId]) -> Result<TensorType> {
        let source = match args {
            [id] => self.graph.nodes.get(id.index()).map(|node| &node.op),
            _ => None,
        };
        let ty = match source {
            Some(Op::While { body: id, .. } | Op::Cond { then: id, .. }) => {
                let graph = self.earlier(*id)?;
                graph.outputs.get(position).map(|&id| graph.ty(id))
            }
            Some(Op::HostCall { results, .. }) => results.get(position),
            _ => bail!("takes one while, cond or host_call"),
        };
        let Some(ty) = ty else { bail!("its operand has no result {position}") };
        Ok(ty.clone())
    }

    fn check_signature(
        &self,
        role: &str,
        id: GraphId,
        takes: &[&TensorType],
        returns: &[&TensorType],
    ) -> Result<()> {
        let graph = self.earlier(id)?;
        for (verb, ids, wanted) in
            [("takes", &graph.parameters, takes), ("returns", &graph.outputs, returns)]
        {
            let found: Vec<_> = ids.iter().map(|&id| graph.ty(id)).collect();
            ensure!(
                found == wanted,
                "the {role} graph {verb} ({}), not ({})",
                infer::list(&found),
                infer::list(wanted)
            );
        }
        Ok(())
    }
}
