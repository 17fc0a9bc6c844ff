//! Loop distribution for GEMMs: a loop that multiplies each slice of a fixed tensor by fixed weights, as a
//! recurrent layer does its inputs, takes slices of one large product instead. That product is invariant,
//! and so is hoisted.

use rexla_ir::graph::{Builder, Dot};
use rexla_ir::{DType, Graph, GraphId, Literal, NodeId, Op};

use crate::rewrite::{Result, Rewritten, Site, inline};

/// The most that one such product may hold. Guessed: 128 steps of 64 rows of an LSTM of width 512.
const MAX_BYTES: u64 = 64 << 20;

/// The new body of a loop of so many iterations, if it has such products.
pub(super) fn distribute(
    builder: &mut Builder,
    body: GraphId,
    iterations: u64,
) -> Result<Option<GraphId>> {
    let graph = builder.closed(body)?;
    if !graph.nodes().any(|(id, _)| slice_behind(graph, id, iterations).is_some()) {
        return Ok(None);
    }
    let graph = graph.clone();
    let rule = |builder: &mut Builder, op: &Op, args: &[NodeId], site: Site| {
        match op {
            Op::Dot(dot) if slice_behind(site.graph, site.id, iterations).is_some() => {
                sliced_product(builder, dot, args, &site.graph.ty(site.id).dims)
            }
            _ => builder.add(op.clone(), args),
        }
        .map(Rewritten::Node)
    };
    let types = graph.types(graph.parameters());
    builder
        .subgraph(&types, |builder, parameters| inline(builder, &graph, parameters, &rule))
        .map(Some)
}

fn without_reshape(graph: &Graph, id: NodeId) -> NodeId {
    let node = graph.node(id);
    if matches!(node.op, Op::Reshape(_)) { node.args[0] } else { id }
}

/// If the node is such a product, its slice. The loop must be long enough to need every slice.
fn slice_behind(body: &Graph, id: NodeId, iterations: u64) -> Option<NodeId> {
    let is_fixed =
        |id: NodeId| matches!(body.node(id).op, Op::Parameter(at) if body.outputs()[at] == id);
    let node = body.node(id);
    let Op::Dot(dot) = &node.op else { return None };
    let slice = without_reshape(body, node.args[0]);
    let (Op::DynamicSlice(dims), whole) = (&body.node(slice).op, *body.node(slice).args.first()?)
    else {
        return None;
    };
    let (&steps, rest) = body.ty(whole).dims.split_first()?;
    let fits = dot.batch[0].is_empty()
        && is_fixed(whole)
        && is_fixed(node.args[1])
        && (dims[0], &dims[1..]) == (1, rest)
        && steps as u64 <= iterations
        && node.ty.bytes().saturating_mul(steps as u64) <= MAX_BYTES;
    fits.then_some(slice)
}

fn sliced_product(
    builder: &mut Builder,
    dot: &Dot,
    args: &[NodeId],
    dims: &[i64],
) -> Result<NodeId> {
    let slice = builder.graph().node(without_reshape(builder.graph(), args[0])).clone();
    let steps = builder.ty(slice.args[0]).dims[0];
    let whole =
        builder.reshape(slice.args[0], &[&[steps], &builder.ty(args[0]).dims[..]].concat())?;
    let mut dot = dot.clone();
    dot.contract[0].iter_mut().for_each(|axis| *axis += 1);
    let product = builder.add(Op::Dot(Box::new(dot)), &[whole, args[1]])?;
    let zero = builder.splat(Literal::int(DType::S32, 0), &[])?;
    let args: Vec<NodeId> =
        [product, slice.args[1]].into_iter().chain(dims.iter().map(|_| zero)).collect();
    let part = builder.add(Op::DynamicSlice([&[1], dims].concat().into()), &args)?;
    builder.reshape(part, dims)
}
