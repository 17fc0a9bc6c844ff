//! FlashAttention's identity for the gradient of a softmax: with `O = P V` and `dP = dO Vᵀ`, the sum of
//! `dP ∘ P` over a row's keys is the sum of `dO ∘ O` over its features.
//!
//! The gradient then needs no pass over the scores before its own. `O` is written in one canonical
//! way, both here and where the program has it, so that hash-consing computes it once.
//!
//! A kernel takes a select on the weights as a factor of 0, which leaves a row of NaN as it is. So the
//! rewrite also gives the rows whose weights are all deselected their own value.

use rexla_ir::graph::{Axes, Builder, Dot};
use rexla_ir::{BinaryOp, CompareOp, DType, Graph, Literal, Module, NodeId, Op, ReduceOp, UnaryOp};

use super::is_supported;
use super::product::{Factor, Product, Softmax, constant, depth, free_range};
use crate::Target;
use crate::rewrite::{Result, Rewritten, Site, rewrite_sites};

/// `None` if there is nothing to rewrite.
pub(crate) fn rewrite(module: &Module, target: &Target) -> Result<Option<Module>> {
    let has_any = |graph: &Graph| {
        graph.nodes().any(|(_, node)| {
            as_row_sum(graph, &node.op, &node.args).is_some()
                || as_weighted_sum(graph, &node.op, &node.args)
                    .is_some_and(|(weights, _)| weights.has_selects())
        })
    };
    let is_wanted =
        target.has_attention && target.has_gemm_chains && module.graphs().iter().any(has_any);
    is_wanted.then(|| rewrite_sites(module, &rule)).transpose()
}

fn rule(builder: &mut Builder, op: &Op, args: &[NodeId], site: Site) -> Result<Rewritten> {
    let ty = site.graph.ty(site.id);
    let id = if let Some(found) = as_row_sum(builder.graph(), op, args) {
        row_sum(builder, found)?
    } else if let Op::Dot(dot) = op
        && let Some((weights, side)) = as_weighted_sum(builder.graph(), op, args)
        && (weights.has_selects() || is_differentiated(site))
    {
        let axes = [&dot.batch, &dot.contract].map(|both| [&both[side][..], &both[1 - side]]);
        let values = narrowest_values(builder.graph(), &weights.softmax, args[1 - side]);
        let values = (values.0, if values.1 == ty.dtype { ty.dtype } else { DType::F32 });
        let factors: Vec<_> = weights.factors.iter().rev().copied().collect();
        let sum = weighted_sum(builder, (&weights.softmax, &factors), values, axes, dot)?;
        in_order_of(builder, sum, dot, side, args[side])?
    } else {
        return builder.add(op.clone(), args).map(Rewritten::Node);
    };
    builder.convert(id, ty.dtype).map(Rewritten::Node)
}

/// The terms of a sum over the keys, with their `dP` and its operand that is `V`.
fn as_row_sum(graph: &Graph, op: &Op, args: &[NodeId]) -> Option<(Product, NodeId, usize)> {
    let Op::Reduce(ReduceOp::Sum, axes) = op else { return None };
    let terms = Product::of(graph, args[0])?;
    let (dot, (scores, _)) = (terms.dot?, terms.softmax.scores(graph)?);
    let side = (0..2).find(|&side| free_range(graph, dot, side).eq(axes.iter().copied()))?;
    (*axes == terms.softmax.keys && depth(graph, dot) == depth(graph, scores))
        .then_some((terms, dot, side))
}

/// The weights of a dot that is attention's last, and which of its operands they are.
fn as_weighted_sum(graph: &Graph, op: &Op, args: &[NodeId]) -> Option<(Product, usize)> {
    let Op::Dot(dot) = op else { return None };
    (0..2).find_map(|side| {
        let weights = Product::of(graph, args[side]).filter(Product::is_weights)?;
        (is_rewritten(&weights, dot, side) && weights.softmax.scores(graph).is_some())
            .then_some((weights, side))
    })
}

/// Whether the rewrite takes a dot whose operand `side` is these weights.
pub(super) fn is_rewritten(weights: &Product, dot: &Dot, side: usize) -> bool {
    let mut keys = dot.contract[side].clone();
    keys.sort_unstable();
    keys == weights.softmax.keys
}

/// Whether more than the weights and their total use the exponentials of a weighted sum.
fn is_differentiated(Site { graph, id, usage }: Site) -> bool {
    let node = graph.node(id);
    as_weighted_sum(graph, &node.op, &node.args)
        .is_some_and(|(it, _)| usage.count(it.softmax.exponential) > 2)
}

/// The values before any widening, and the type of their weighted sum.
fn narrowest_values(graph: &Graph, softmax: &Softmax, mut id: NodeId) -> (NodeId, DType) {
    let node = graph.node(id);
    if node.op == Op::Convert(DType::F32) && is_supported(graph.ty(node.args[0]).dtype) {
        id = node.args[0];
    }
    let dtype = graph.ty(id).dtype;
    (id, if dtype == graph.ty(softmax.exponential).dtype { dtype } else { DType::F32 })
}

fn row_sum(builder: &mut Builder, (terms, id, side): (Product, NodeId, usize)) -> Result<NodeId> {
    let node = builder.graph().node(id).clone();
    let Op::Dot(dot) = &node.op else { unreachable!("a product's dot is a dot") };
    let free = |side: usize| dot.free_axes(side, builder.ty(node.args[side]).rank());
    let (keys, queries, batch) =
        (free(side), free(1 - side), Axes::from_iter(0..dot.batch[0].len()));
    let values = narrowest_values(builder.graph(), &terms.softmax, node.args[side]);
    let axes = [[&batch[..], &dot.batch[side]], [&terms.softmax.keys, &keys]];
    // A gradient applies the factors in the opposite order.
    let sum = weighted_sum(builder, (&terms.softmax, &terms.factors), values, axes, dot)?;

    let rows = batch.len() + queries.len();
    let place = |axis| rows + dot.contract[side].iter().filter(|&other| other < axis).count();
    let over_features = Dot {
        contract: [dot.contract[1 - side].clone(), dot.contract[side].iter().map(place).collect()],
        batch: [[&dot.batch[1 - side][..], &queries].concat().into(), (0..rows).collect()],
        precision: dot.precision,
    };
    let factors =
        [builder.convert(node.args[1 - side], DType::F32)?, builder.convert(sum, DType::F32)?];
    let mut result = builder.add(Op::Dot(Box::new(over_features)), &factors)?;
    let total = builder.reduce(ReduceOp::Sum, terms.softmax.exponential, &terms.softmax.keys)?;
    let total = builder.convert(total, DType::F32)?;
    let op = if terms.power >= 0 { BinaryOp::Multiply } else { BinaryOp::Divide };
    for _ in 0..(terms.power + 1).abs() {
        result = builder.binary(op, result, total)?;
    }
    if terms.is_negated { builder.unary(UnaryOp::Negate, result) } else { Ok(result) }
}

/// The canonical `O`, of a softmax and factors that are applied in this order. `axes` are the batch axes and then the
/// keys, each of the weights and then of the values. The result has the batch axes in the weights' order.
fn weighted_sum(
    builder: &mut Builder,
    (softmax, factors): (&Softmax, &[(NodeId, Factor)]),
    (values, dtype): (NodeId, DType),
    axes: [[&[usize]; 2]; 2],
    like: &Dot,
) -> Result<NodeId> {
    let Softmax { exponential, ref keys, .. } = *softmax;
    let dims = builder.ty(exponential).dims.clone();
    let rows = (0..dims.len()).filter(|axis| !keys.contains(axis)).collect();
    let total = builder.reduce(ReduceOp::Sum, exponential, keys)?;
    let total = builder.add(Op::Broadcast { dims: dims.clone(), axes: rows }, &[total])?;
    let mut weights = builder.binary(BinaryOp::Divide, exponential, total)?;
    weights = builder.convert(weights, dtype)?;

    let zero = builder.splat(Literal::int(dtype, 0), &dims)?;
    let mut is_kept = None;
    for &(id, factor) in factors {
        weights = match factor {
            Factor::Times | Factor::Over => {
                let op =
                    if factor == Factor::Times { BinaryOp::Multiply } else { BinaryOp::Divide };
                let operand = canonical_factor(builder, id, dtype)?;
                builder.binary(op, weights, operand)?
            }
            Factor::Where | Factor::Unless => {
                let (test, sides) = match factor {
                    Factor::Where => (CompareOp::NotEqual, [weights, zero]),
                    _ => (CompareOp::Equal, [zero, weights]),
                };
                let keeps = builder.compare_int(test, id, 0)?;
                is_kept = Some(
                    is_kept.map_or(Ok(keeps), |all| builder.binary(BinaryOp::And, all, keeps))?,
                );
                builder.select(id, sides[0], sides[1])?
            }
        };
    }
    let [batch, contract] = axes.map(|[of_weights, of_values]| {
        let mut pairs: Vec<_> = of_weights.iter().copied().zip(of_values.iter().copied()).collect();
        pairs.sort_unstable();
        <[Axes; 2]>::from(pairs.into_iter().unzip::<_, _, Axes, Axes>())
    });
    let values = builder.convert(values, dtype)?;
    let dot = Dot { contract, batch, precision: like.precision };
    let sum = builder.add(Op::Dot(Box::new(dot.clone())), &[weights, values])?;
    is_kept.map_or(Ok(sum), |is_kept| with_empty_rows(builder, sum, &dot, [is_kept, values]))
}

/// `sum`, but zeros times the values in each row that keeps no weight.
fn with_empty_rows(
    builder: &mut Builder,
    sum: NodeId,
    dot: &Dot,
    [is_kept, values]: [NodeId; 2],
) -> Result<NodeId> {
    let dims = builder.ty(sum).dims.clone();
    let zero = builder.splat(Literal::int(builder.ty(values).dtype, 0), &[])?;
    let terms = [
        (ReduceOp::Max, is_kept),
        (ReduceOp::Sum, builder.binary(BinaryOp::Multiply, values, zero)?),
    ];
    let (mut next, mut spread) = (dot.batch[0].len(), Vec::new());
    for (side, (op, id)) in terms.into_iter().enumerate() {
        let free = dot.free_axes(side, builder.ty(id).rank());
        let ordered =
            builder.transpose(id, &[&dot.batch[side][..], &free, &dot.contract[side]].concat())?;
        let kept = dot.batch[0].len() + free.len();
        let reduced = builder.reduce(op, ordered, &Vec::from_iter(kept..builder.ty(id).rank()))?;
        let axes = (0..dot.batch[0].len()).chain(next..next + free.len()).collect();
        spread.push(builder.add(Op::Broadcast { dims: dims.clone(), axes }, &[reduced])?);
        next += free.len();
    }
    builder.select(spread[0], sum, spread[1])
}

/// A factor as a `dtype`, without the widening that a gradient adds to it.
fn canonical_factor(builder: &mut Builder, id: NodeId, dtype: DType) -> Result<NodeId> {
    let (graph, dims) = (builder.graph(), builder.ty(id).dims.clone());
    if let Some(literal) = constant(graph, id) {
        return builder.splat(literal.convert(dtype), &dims);
    }
    let node = graph.node(id).clone();
    if matches!(node.op, Op::Broadcast { .. })
        && let source = graph.node(node.args[0])
        && source.op == Op::Convert(DType::F32)
        && graph.ty(source.args[0]).dtype == dtype
    {
        return builder.add(node.op, &[source.args[0]]);
    }
    builder.convert(id, dtype)
}

/// The canonical `sum` with its axes as `dot` has them, whose operand `side` is `weights`.
fn in_order_of(
    builder: &mut Builder,
    sum: NodeId,
    dot: &Dot,
    side: usize,
    weights: NodeId,
) -> Result<NodeId> {
    let batch = &dot.batch[side];
    let rows = builder.ty(weights).rank() - dot.contract[side].len();
    let mut free = [batch.len()..rows, rows..builder.ty(sum).rank()];
    free.swap(0, side);
    let batch = batch.iter().map(|axis| batch.iter().filter(|&other| other < axis).count());
    let order: Axes = batch.chain(free.into_iter().flatten()).collect();
    builder.transpose(sum, &order)
}
