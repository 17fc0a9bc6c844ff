//! Pattern matching for fused attention, `softmax(Q·Kᵀ)·V`, whose scores would otherwise take
//! memory quadratic in the length of the sequence.
//!
//! A few elementwise ops may stand between the first dot and the softmax, and nothing outside may
//! use the scores or the weights, since they are never stored.

use rexla_ir::kernel::MAX_HEAD;
use rexla_ir::{BinaryOp, DType, Graph, Index, NodeId, Number, Op, ReduceOp, UnaryOp};

use super::access::{Access, inner_dims, reads};

/// How many elementwise ops may stand between the scores and the softmax. Guessed.
const MAX_DISTANCE: usize = 8;

#[derive(Clone, Copy)]
pub(crate) struct Attention {
    /// The dot of the weights and the values, and which of its operands the weights are.
    pub weighted_sum: NodeId,
    pub weights_side: usize,
    /// What the softmax is taken of.
    pub logits: NodeId,
    /// The dot of the queries and the keys, and which of its operands the keys are.
    pub scores: NodeId,
    pub keys_side: usize,
}

/// The attention that ends in the node `id`, if any does. `consumers` counts each node's uses.
pub(super) fn recognize(graph: &Graph, consumers: &[u32], id: NodeId) -> Option<Attention> {
    let node = graph.node(id);
    let Op::Dot(dot) = &node.op else { return None };
    (0..2).filter(|_| is_supported(node.ty.dtype)).find_map(|weights_side| {
        let dims = &graph.ty(node.args[weights_side]).dims;
        let keys = &dot.contract[weights_side];
        let matcher = Matcher { graph, consumers, dims, keys };
        let logits = matcher.softmax_operand(node.args[weights_side])?;
        let (scores, keys_side) = matcher.scores(logits, MAX_DISTANCE)?;
        Some(Attention { weighted_sum: id, weights_side, logits, scores, keys_side })
    })
}

fn is_supported(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16 | DType::F32)
}

struct Matcher<'a> {
    graph: &'a Graph,
    consumers: &'a [u32],
    /// The extents of the weights, and the axes of them that run over the keys.
    dims: &'a [i64],
    keys: &'a [usize],
}

impl Matcher<'_> {
    /// The `x` of `e * (1 / sum(e))` or `e / sum(e)`, where `e` is `exp(x - max(x))`.
    fn softmax_operand(&self, mut weights: NodeId) -> Option<NodeId> {
        if let Op::Convert(_) = self.graph.node(weights).op {
            weights = self.args(weights, &self.graph.node(weights).op, 1)?[0];
        }
        let exponential = match self.args(weights, &Op::Binary(BinaryOp::Divide), 1) {
            Some(&[e, sum]) => Some(e).filter(|&e| self.is_row_value(sum, ReduceOp::Sum, e, false)),
            _ => {
                let factors = self.args(weights, &Op::Binary(BinaryOp::Multiply), 1)?;
                let is_e = |&at: &usize| {
                    self.is_row_value(factors[1 - at], ReduceOp::Sum, factors[at], true)
                };
                (0..2).find(is_e).map(|at| factors[at])
            }
        }?;
        let shifted = self.args(exponential, &Op::Unary(UnaryOp::Exp), 2)?[0];
        let &[logits, largest] = self.args(shifted, &Op::Binary(BinaryOp::Subtract), 1)? else {
            return None;
        };
        let fits = self.is_row_value(largest, ReduceOp::Max, logits, false)
            && self.consumers[logits.index()] == 2
            && is_supported(self.graph.ty(logits).dtype);
        fits.then_some(logits)
    }

    /// The operands of `id`, if it is `op` and has just so many uses.
    fn args(&self, id: NodeId, op: &Op, uses: u32) -> Option<&[NodeId]> {
        let node = self.graph.node(id);
        (node.op == *op && self.consumers[id.index()] == uses).then_some(&node.args)
    }

    /// Whether each element of `id` is the reduction of its own row of `of`, or 1 over that.
    fn is_row_value(&self, mut id: NodeId, op: ReduceOp, of: NodeId, mut inverted: bool) -> bool {
        // Leaving out the axes of one element keeps the numbers below the limit of an index's axes.
        let mut long = 0;
        let position = |&extent: &i64| {
            let position = Index::axis(long, extent);
            long += usize::from(extent > 1);
            position
        };
        let here: Vec<Index> = self.dims.iter().map(position).collect();
        let mut at = Access { coordinates: here.clone(), bounds: Vec::new() };
        while self.consumers[id.index()] == 1 {
            let node = self.graph.node(id);
            match &node.op {
                Op::Broadcast { .. } | Op::Reshape(_) => {
                    at = reads(self.graph, node, &at, &[]).remove(0).access;
                    id = node.args[0];
                }
                Op::Binary(BinaryOp::Divide) if inverted && self.is_one(node.args[0]) => {
                    (id, inverted) = (node.args[1], false);
                }
                Op::Reduce(found, axes) if *found == op && !inverted && node.args[0] == of => {
                    let is_key = |axis| {
                        self.dims[axis] == 1 || axes.contains(&axis) == self.keys.contains(&axis)
                    };
                    let inner: Vec<Index> = axes.iter().map(|&axis| here[axis].clone()).collect();
                    return (0..here.len()).all(is_key)
                        && reads(self.graph, node, &at, &inner)[0].access.coordinates == here;
                }
                _ => break,
            }
        }
        false
    }

    fn is_one(&self, id: NodeId) -> bool {
        crate::simplify::literal(self.graph, id)
            .is_some_and(|one| one.number() == Number::Float(1.0))
    }

    /// A dot behind `id` that nothing else uses, and its operand that alone spans the keys.
    fn scores(&self, id: NodeId, distance: usize) -> Option<(NodeId, usize)> {
        let node = self.graph.node(id);
        match &node.op {
            Op::Dot(dot) => {
                let first = dot.batch[0].len();
                let second = first + dot.free_axes(0, self.graph.ty(node.args[0]).rank()).len();
                let mut keys = self.keys.iter().filter(|&&axis| self.dims[axis] > 1);
                let side = usize::from(*keys.clone().next()? >= second);
                let fits = keys.all(|&axis| axis >= first && usize::from(axis >= second) == side)
                    && inner_dims(self.graph, node).iter().product::<i64>() <= MAX_HEAD
                    && is_supported(node.ty.dtype);
                fits.then_some((id, side))
            }
            Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Convert(_) if distance > 0 => {
                let mut own = node.args.iter().filter(|arg| self.consumers[arg.index()] == 1);
                own.find_map(|&arg| self.scores(arg, distance - 1))
            }
            _ => None,
        }
    }
}
