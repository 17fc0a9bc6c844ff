//! Loop unrolling: writes the iterations of a counted loop one after another, so that they fuse:
//! all of them if the loop is short, and otherwise as many at a time as fit a kernel, unless its
//! tensors are so small that it does as well as a region.

use rexla_ir::{Graph, GraphId, Node, NodeId, Op};

use super::Simplifier;
use crate::fuse::is_opaque;
use crate::rewrite::Result;

/// A counted loop is unrolled whole up to this many iterations and nodes in all. Guessed.
const MAX_UNROLLED_ITERATIONS: u64 = 8;
const MAX_UNROLLED_NODES: usize = 1024;

/// Up to this many of its vectors, a region that can call no wider kernel needs no unrolling. Guessed.
const MAX_VECTORS: u64 = 16;

/// A region on the CPU does one vector's chain of ops after another's. The processor overlaps them only if
/// they are this few and this short. Measured on Zen 5.
const MAX_OVERLAPPED_VECTORS: u64 = 8;
const MAX_OVERLAPPED_NODES: usize = 32;

impl Simplifier<'_> {
    /// The final state of a loop of `iterations`, written out iteration by iteration if it is short.
    pub(super) fn unroll(
        &mut self,
        body: GraphId,
        iterations: u64,
        args: &[NodeId],
    ) -> Result<Option<Vec<NodeId>>> {
        let body = self.builder.closed(body)?;
        let is_short = iterations <= MAX_UNROLLED_ITERATIONS
            && iterations as usize * body.node_count() <= MAX_UNROLLED_NODES
            && iterations_would_fuse(body);
        is_short
            .then(|| body.clone())
            .map(|body| self.iterations(&body, args, iterations))
            .transpose()
    }

    /// The final state of a loop. If it is counted and elementwise, each iteration of the new loop does
    /// many of the old, whose launches would cost more than their work or each pass over memory.
    pub(super) fn in_strides(
        &mut self,
        [test, body]: [GraphId; 2],
        iterations: Option<u64>,
        args: &[NodeId],
    ) -> Result<Vec<NodeId>> {
        let graph = self.builder.closed(body)?;
        let elements = graph.nodes().map(|(_, node)| node.ty.elements() as u64).max().unwrap_or(0);
        let is_costly = |(_, node): (_, &Node)| match node.op {
            Op::Unary(op) => op.is_costly(),
            Op::Binary(op) => op.is_costly(),
            _ => false,
        };
        let nodes = match self.target.regions.map(|it| (it.has_calls, elements.div_ceil(it.lanes)))
        {
            Some((true, ..=1) | (false, ..=MAX_VECTORS)) => 0,
            // State of more than a vector passes through memory in each iteration.
            Some((true, ..=MAX_OVERLAPPED_VECTORS)) if !graph.nodes().any(is_costly) => {
                MAX_OVERLAPPED_NODES
            }
            _ => self.target.max_nodes,
        };
        let stride = elementwise_ops(graph).map_or(0, |ops| (nodes / ops.max(1)) as u64);
        let Some(iterations) =
            iterations.filter(|&iterations| stride > 1 && i64::try_from(iterations).is_ok())
        else {
            let id = self.builder.add(Op::While { test, body }, args)?;
            return self.builder.results(id, args.len());
        };
        let (graph, target) = (graph.clone(), self.target);
        let state = match iterations / stride {
            0 => args.to_vec(),
            strides => self.builder.repeat(strides as i64, args, |builder, _, state| {
                Simplifier { builder, target }.iterations(&graph, state, stride)
            })?,
        };
        self.iterations(&graph, &state, iterations % stride)
    }

    fn iterations(&mut self, body: &Graph, args: &[NodeId], count: u64) -> Result<Vec<NodeId>> {
        (0..count).try_fold(args.to_vec(), |state, _| {
            self.copy(body, body.parameters().iter().copied().zip(state), body.outputs(), &[])
        })
    }
}

/// The number of ops in a body that keeps each element in its place.
fn elementwise_ops(body: &Graph) -> Option<usize> {
    body.nodes().try_fold(0, |count, (_, node)| match node.op {
        Op::Parameter(_) | Op::Const(..) => Some(count),
        Op::Broadcast { .. } if body.node(node.args[0]).as_literal().is_some() => Some(count),
        Op::Broadcast { .. } | Op::Reshape(_) | Op::Iota { .. } => Some(count + 1),
        ref op if op.is_elementwise() => Some(count + 1),
        _ => None,
    })
}

/// Whether a loop's body is elementwise work and views. Any other op ends a kernel in each
/// iteration, and unrolling would only turn one kernel into several that differ in their constants.
fn iterations_would_fuse(body: &Graph) -> bool {
    body.nodes().all(|(_, node)| match node.op {
        Op::DynamicSlice(_) => match body.node(node.args[0]).op {
            Op::Parameter(at) => body.outputs()[at] == node.args[0],
            ref other => matches!(other, Op::Const(..)),
        },
        Op::Gather(_) | Op::UpdateSlice | Op::Reduce(..) | Op::Dot(_) | Op::Conv(_) => false,
        _ => !is_opaque(node),
    })
}
