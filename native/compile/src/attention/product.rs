//! A normal form for the multiples of a softmax. Attention's weights are one, with or without dropout,
//! and so are the terms of its gradient, however their factors were grouped and converted.

use std::ops::Range;

use rexla_ir::graph::Axes;
use rexla_ir::kernel::MAX_HEAD;
use rexla_ir::{BinaryOp, Graph, Index, Literal, NodeId, Number, Op, ReduceOp, UnaryOp};

use super::is_supported;
use crate::fuse::{Access, inner_dims, reads};

/// How many elementwise ops may stand between the scores and the softmax, or in one product. Guessed.
pub(super) const MAX_DISTANCE: usize = 8;
const MAX_PRODUCT_NODES: usize = 32;

/// `exponential` is `exp(logits - greatest)`, and `greatest` is the maximum over `keys`.
#[derive(Clone)]
pub(super) struct Softmax {
    pub logits: NodeId,
    pub greatest: NodeId,
    pub exponential: NodeId,
    pub keys: Axes,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Factor {
    Times,
    Over,
    /// Zero unless the node is true, or zero if it is.
    Where,
    Unless,
}

/// `± exponential · total^power · dot · factors`, where `total` is the sum of each row's exponentials.
pub(super) struct Product {
    pub softmax: Softmax,
    pub is_negated: bool,
    pub total: Option<NodeId>,
    pub power: i32,
    pub dot: Option<NodeId>,
    /// The one that is applied last comes first.
    pub factors: Vec<(NodeId, Factor)>,
}

impl Product {
    pub fn of(graph: &Graph, id: NodeId) -> Option<Self> {
        let (mut softmax, mut dot, mut factors) = (None, None, Vec::new());
        let mut rows = RowProduct::default();
        let (mut pending, mut budget) = (vec![(id, 1, 0)], MAX_PRODUCT_NODES);
        while let Some((id, power, depth)) = pending.pop() {
            let next = |id, power| (id, power, depth + 1);
            budget = budget.checked_sub(1)?;
            let node = graph.node(id);
            let is_zero = |id| constant(graph, id).is_some_and(|it| it.bits == 0);
            match (&node.op, &node.args[..]) {
                _ if !is_supported(node.ty.dtype) => return None,
                (Op::Convert(_), &[a]) if is_supported(graph.ty(a).dtype) => {
                    pending.push(next(a, power))
                }
                (Op::Unary(UnaryOp::Negate), &[a]) => {
                    rows.is_negated ^= true;
                    pending.push(next(a, power));
                }
                (Op::Binary(BinaryOp::Multiply), &[a, b]) => {
                    pending.extend([next(a, power), next(b, power)])
                }
                (Op::Binary(BinaryOp::Divide), &[a, b]) => {
                    pending.extend([next(a, power), next(b, -power)])
                }
                (Op::Select, &[flag, a, b])
                    if power == 1 && (is_zero(a) || is_zero(b)) && has_scores(graph, id) =>
                {
                    let (factor, kept) =
                        if is_zero(b) { (Factor::Where, a) } else { (Factor::Unless, b) };
                    factors.push((depth + 1, flag, factor));
                    pending.push(next(kept, 1));
                }
                (Op::Dot(_), _) if power == 1 && dot.is_none() => dot = Some(id),
                _ if power == 1
                    && softmax.is_none()
                    && let Some(found) = Softmax::of(graph, id) =>
                {
                    softmax = Some(found);
                }
                _ if let Some(found) = RowProduct::of(graph, id, ReduceOp::Sum) => {
                    rows.is_negated ^= found.is_negated;
                    rows.powers.extend(found.powers.iter().map(|&(id, own)| (id, own * power)));
                }
                _ => {
                    factors.push((depth, id, if power == 1 { Factor::Times } else { Factor::Over }))
                }
            }
        }
        factors.sort_unstable();
        let factors = factors.into_iter().map(|(_, id, factor)| (id, factor)).collect();
        let softmax = softmax?;
        let total = rows.powers.first().map(|&(total, _)| total);
        let is_total = |id| {
            let node = graph.node(id);
            node.args[0] == softmax.exponential
                && node.op == Op::Reduce(ReduceOp::Sum, softmax.keys.clone())
        };
        let power = rows.powers.iter().map(|(_, power)| power).sum();
        let fits = rows.powers.iter().all(|&(id, _)| is_total(id));
        fits.then_some(Self { softmax, is_negated: rows.is_negated, total, power, dot, factors })
    }

    /// Whether a select can make it 0 where the softmax is NaN, as no factor can.
    pub fn has_selects(&self) -> bool {
        self.factors.iter().any(|(_, factor)| matches!(factor, Factor::Where | Factor::Unless))
    }

    /// Whether it is the softmax itself, times factors that do not depend on it.
    pub fn is_weights(&self) -> bool {
        self.power == -1 && !self.is_negated && self.dot.is_none()
    }
}

/// Whether a softmax's exponential or a dot is among the factors of a node. A select of anything else is an
/// ordinary factor, which hides no NaN.
fn has_scores(graph: &Graph, id: NodeId) -> bool {
    let (mut found, mut next) = (vec![id], 0);
    while let Some(&id) = found.get(next).filter(|_| next < MAX_PRODUCT_NODES) {
        let node = graph.node(id);
        match node.op {
            Op::Dot(_) => return true,
            Op::Select => found.extend(&node.args[1..]),
            Op::Convert(_)
            | Op::Unary(UnaryOp::Negate)
            | Op::Binary(BinaryOp::Multiply | BinaryOp::Divide) => found.extend(&node.args),
            _ if Softmax::of(graph, id).is_some() => return true,
            _ => {}
        }
        next += 1;
    }
    false
}

impl Softmax {
    fn of(graph: &Graph, exponential: NodeId) -> Option<Self> {
        let args =
            |id, op: Op| Some(graph.node(id)).filter(|it| it.op == op).map(|it| &it.args[..]);
        let shifted = args(exponential, Op::Unary(UnaryOp::Exp))?[0];
        let &[logits, shift] = args(shifted, Op::Binary(BinaryOp::Subtract))? else { return None };
        let shift = RowProduct::of(graph, shift, ReduceOp::Max).filter(|it| !it.is_negated)?;
        let &[(greatest, 1)] = &shift.powers[..] else { return None };
        let Op::Reduce(_, keys) = &graph.node(greatest).op else { return None };
        (graph.node(greatest).args[0] == logits && !shift.is_converted).then(|| Self {
            logits,
            greatest,
            exponential,
            keys: keys.clone(),
        })
    }

    /// The dot of the queries and the keys, and which of its operands alone spans the keys.
    pub fn scores(&self, graph: &Graph) -> Option<(NodeId, usize)> {
        let dims = &graph.ty(self.logits).dims;
        find_dot(graph, self.logits, &mut |dot| {
            let mut keys = self.keys.iter().filter(|&&axis| dims[axis] > 1);
            let side = usize::from(*keys.clone().next()? >= free_range(graph, dot, 1).start);
            let fits = keys.all(|axis| free_range(graph, dot, side).contains(axis))
                && depth(graph, dot) <= MAX_HEAD;
            fits.then_some((dot, side))
        })
    }
}

/// What `accept` makes of the first dot that it takes, among those a few elementwise ops behind `id`.
pub(super) fn find_dot<T>(
    graph: &Graph,
    id: NodeId,
    accept: &mut dyn FnMut(NodeId) -> Option<T>,
) -> Option<T> {
    let mut pending = vec![(id, 0)];
    let mut seen = Vec::new();
    while let Some((id, distance)) = pending.pop() {
        let node = graph.node(id);
        match node.op {
            _ if !is_supported(node.ty.dtype) || seen.contains(&id) => continue,
            Op::Dot(_) if let Some(found) = accept(id) => return Some(found),
            Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Convert(_)
                if distance < MAX_DISTANCE =>
            {
                pending.extend(node.args.iter().rev().map(|&arg| (arg, distance + 1)));
            }
            _ => {}
        }
        seen.push(id);
    }
    None
}

/// The axes of a dot's result that come from one operand alone.
pub(super) fn free_range(graph: &Graph, id: NodeId, side: usize) -> Range<usize> {
    let node = graph.node(id);
    let Op::Dot(dot) = &node.op else { unreachable!("only a dot has sides") };
    let first = dot.batch[0].len();
    let second = graph.ty(node.args[0]).rank() - dot.contract[0].len();
    [first..second, second..node.ty.rank()][side].clone()
}

/// The number of terms in each of a dot's sums.
pub(super) fn depth(graph: &Graph, dot: NodeId) -> i64 {
    inner_dims(graph, graph.node(dot)).iter().product()
}

/// The value of a constant of one element, behind any conversions and broadcasts.
pub(super) fn constant(graph: &Graph, mut id: NodeId) -> Option<Literal> {
    let mut types = Vec::new();
    while types.len() < MAX_DISTANCE
        && matches!(graph.node(id).op, Op::Broadcast { .. } | Op::Reshape(_) | Op::Convert(_))
    {
        types.push(graph.ty(id).dtype);
        id = graph.node(id).args[0];
    }
    let literal =
        graph.node(id).as_literal().filter(|_| types.iter().all(|it| !it.is_complex()))?;
    Some(types.into_iter().rev().fold(literal, Literal::convert))
}

/// A product of powers of reductions, each element of which is the reduction of its own row.
#[derive(Default)]
struct RowProduct {
    is_negated: bool,
    is_converted: bool,
    powers: Vec<(NodeId, i32)>,
}

impl RowProduct {
    fn of(graph: &Graph, id: NodeId, op: ReduceOp) -> Option<Self> {
        if !matches!(graph.node(id).op, Op::Broadcast { .. }) {
            return None;
        }
        // Leaving out the axes of one element keeps the numbers below the limit of an index's axes.
        let (dims, mut long) = (&graph.ty(id).dims, 0);
        let position = |&extent: &i64| {
            let position = Index::axis(long, extent);
            long += usize::from(extent > 1);
            position
        };
        let here: Vec<Index> = dims.iter().map(position).collect();
        let mut pending = vec![(id, Access { coordinates: here.clone(), bounds: Vec::new() }, 1)];
        let (mut found, mut budget) = (Self::default(), MAX_PRODUCT_NODES);
        while let Some((id, at, power)) = pending.pop() {
            budget = budget.checked_sub(1)?;
            let node = graph.node(id);
            let powers = match &node.op {
                _ if constant(graph, id).is_some_and(|it| it.number() == Number::Float(1.0)) => {
                    continue;
                }
                _ if !is_supported(node.ty.dtype) => return None,
                Op::Broadcast { .. } | Op::Reshape(_) | Op::Binary(BinaryOp::Multiply) => {
                    [power; 2]
                }
                Op::Binary(BinaryOp::Divide) => [power, -power],
                Op::Convert(_) => {
                    found.is_converted = true;
                    [power; 2]
                }
                Op::Unary(UnaryOp::Negate) => {
                    found.is_negated ^= true;
                    [power; 2]
                }
                Op::Reduce(own, axes) if *own == op && graph.ty(node.args[0]).dims == *dims => {
                    let inner: Vec<Index> = axes.iter().map(|&axis| here[axis].clone()).collect();
                    if reads(graph, node, &at, &inner)[0].access.coordinates != here {
                        return None;
                    }
                    found.powers.push((id, power));
                    continue;
                }
                _ => return None,
            };
            let operands = reads(graph, node, &at, &[]).into_iter().zip(powers);
            pending.extend(operands.map(|(read, power)| (read.node, read.access, power)));
        }
        Some(found).filter(|it| !it.powers.is_empty())
    }
}
