//! FlashAttention's identity for the gradient of a softmax: with `O = P V` and `dP = dO Vᵀ`, the sum of
//! `dP ∘ P` over a row's keys is the sum of `dO ∘ O` over its features.
//!
//! The gradient then needs no pass over the scores before its own. `O` is written in one canonical
//! way, both here and where the program has it, so that hash-consing computes it once.

use rexla_ir::graph::{Axes, Builder, Dot};
use rexla_ir::{BinaryOp, DType, Graph, Literal, Module, NodeId, Op, ReduceOp, UnaryOp};

use super::is_supported;
use super::product::{Factor, Product, Softmax, constant, depth, free_range};
use crate::Target;
use crate::rewrite::{Result, Rewritten, Site, rewrite_sites};

/// `None` if there is nothing to rewrite.
pub(crate) fn rewrite_row_sums(module: &Module, target: &Target) -> Result<Option<Module>> {
    let has_any = |graph: &Graph| {
        graph.nodes().any(|(_, node)| as_row_sum(graph, &node.op, &node.args).is_some())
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
        && let Some(side) = differentiated_weights(dot, site)
        && let Some(weights) = Product::of(builder.graph(), args[side])
        && let Some(values) = values(builder.graph(), &weights, args[1 - side], ty.dtype)
    {
        let axes = [&dot.batch, &dot.contract].map(|both| [&both[side][..], &both[1 - side]]);
        let sum = weighted_sum(builder, &weights, values, axes, dot)?;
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

/// The operand of a dot that is attention's weights, if more than their sum uses their exponentials.
fn differentiated_weights(dot: &Dot, Site { graph, id, usage }: Site) -> Option<usize> {
    (0..2).find(|&side| {
        Product::of(graph, graph.node(id).args[side]).is_some_and(|weights| {
            let mut keys = dot.contract[side].clone();
            keys.sort_unstable();
            weights.is_weights()
                && keys == weights.softmax.keys
                && usage.count(weights.softmax.exponential) > 2
                && weights.softmax.scores(graph).is_some()
        })
    })
}

/// The values before any widening, and the type of their weighted sum, if that is as exact as `wanted`.
fn values(graph: &Graph, weights: &Product, id: NodeId, wanted: DType) -> Option<(NodeId, DType)> {
    let (id, dtype) = narrowest_values(graph, &weights.softmax, id);
    (dtype == wanted || (dtype == DType::F32 && is_supported(wanted))).then_some((id, dtype))
}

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
    let sum = weighted_sum(builder, &terms, values, axes, dot)?;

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

/// The canonical `O`, of the softmax and the factors of `product`. `axes` are the batch axes and then the
/// keys, each of the weights and then of the values. The result has the batch axes in the weights' order.
fn weighted_sum(
    builder: &mut Builder,
    product: &Product,
    (values, dtype): (NodeId, DType),
    axes: [[&[usize]; 2]; 2],
    like: &Dot,
) -> Result<NodeId> {
    let Softmax { exponential, ref keys, .. } = product.softmax;
    let dims = builder.ty(exponential).dims.clone();
    let rows = (0..dims.len()).filter(|axis| !keys.contains(axis)).collect();
    let total = builder.reduce(ReduceOp::Sum, exponential, keys)?;
    let total = builder.add(Op::Broadcast { dims: dims.clone(), axes: rows }, &[total])?;
    let mut weights = builder.binary(BinaryOp::Divide, exponential, total)?;
    weights = builder.convert(weights, dtype)?;

    let mut factors = Vec::new();
    for &(id, factor) in &product.factors {
        let id = match factor {
            Factor::Where | Factor::Unless => id,
            _ => canonical_factor(builder, id, dtype)?,
        };
        factors.push((id, factor));
    }
    factors.sort_unstable();
    let zero = builder.splat(Literal::int(dtype, 0), &dims)?;
    for (id, factor) in factors {
        weights = match factor {
            Factor::Times => builder.binary(BinaryOp::Multiply, weights, id)?,
            Factor::Over => builder.binary(BinaryOp::Divide, weights, id)?,
            Factor::Where => builder.select(id, weights, zero)?,
            Factor::Unless => builder.select(id, zero, weights)?,
        };
    }
    let [batch, contract] = axes.map(|[of_weights, of_values]| {
        let mut pairs: Vec<_> = of_weights.iter().copied().zip(of_values.iter().copied()).collect();
        pairs.sort_unstable();
        <[Axes; 2]>::from(pairs.into_iter().unzip::<_, _, Axes, Axes>())
    });
    let values = builder.convert(values, dtype)?;
    builder.add(
        Op::Dot(Box::new(Dot { contract, batch, precision: like.precision })),
        &[weights, values],
    )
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
