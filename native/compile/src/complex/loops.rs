//! Loops that carry a complex tensor as its two parts, so that no iteration interleaves them.

use rexla_ir::graph::Builder;
use rexla_ir::{Graph, GraphId, NodeId, Op};

use crate::rewrite::{Result, Rewritten, inline};

/// The graphs are split already, but for their parameters and outputs.
pub(super) fn planar(
    builder: &mut Builder,
    ids: [GraphId; 2],
    args: &[NodeId],
) -> Result<Rewritten> {
    let graphs = [builder.closed(ids[0])?.clone(), builder.closed(ids[1])?.clone()];
    let is_split = worth_splitting(&graphs[1]);
    let first = split(builder, args, &is_split)?;
    let (types, mut ids) = (builder.graph().types(&first), ids);
    for side in (0..2).filter(|_| first.len() > args.len()) {
        ids[side] = builder.subgraph(&types, |builder, parts| {
            let state = join(builder, parts, &is_split)?;
            let outputs = inline(builder, &graphs[side], &state, &|builder, op, args, _| {
                column(builder, op, args)
                    .map_or_else(|| builder.add(op.clone(), args), Ok)
                    .map(Rewritten::Node)
            })?;
            if side == 0 { Ok(outputs) } else { split(builder, &outputs, &is_split) }
        })?;
    }
    let id = builder.add(Op::While { test: ids[0], body: ids[1] }, &first)?;
    let last = builder.results(id, first.len())?;
    join(builder, &last, &is_split).map(Rewritten::Results)
}

/// State that each iteration computes part by part, and state of such a type that passes through.
/// What is updated in place stays whole.
fn worth_splitting(body: &Graph) -> Vec<bool> {
    let is_computed = |&id: &NodeId| {
        let node = body.node(id);
        node.op == Op::FromParts && body.node(node.args[0]).op == Op::Concat(node.ty.rank())
    };
    let computed: Vec<NodeId> = body.outputs().iter().copied().filter(is_computed).collect();
    let is_worth = |(before, after): (&NodeId, &NodeId)| {
        is_computed(after)
            || (before == after && computed.iter().any(|&it| body.ty(it) == body.ty(*after)))
    };
    body.parameters().iter().zip(body.outputs()).map(is_worth).collect()
}

fn split(builder: &mut Builder, state: &[NodeId], is_split: &[bool]) -> Result<Vec<NodeId>> {
    let mut parts = Vec::new();
    for (&id, &is_split) in state.iter().zip(is_split) {
        match is_split {
            true => parts.extend(builder.split_complex(id)?),
            false => parts.push(id),
        }
    }
    Ok(parts)
}

fn join(builder: &mut Builder, mut parts: &[NodeId], is_split: &[bool]) -> Result<Vec<NodeId>> {
    let whole = |&is_split: &bool| {
        let own;
        (own, parts) = parts.split_at(1 + usize::from(is_split));
        if is_split { builder.join_complex([own[0], own[1]]) } else { Ok(own[0]) }
    };
    is_split.iter().map(whole).collect()
}

/// What a slice gives that takes one part of a tensor which has just been joined.
fn column(builder: &Builder, op: &Op, args: &[NodeId]) -> Option<NodeId> {
    let Op::Slice { starts, dims, .. } = op else { return None };
    let pairs = Some(builder.graph().node(args[0])).filter(|node| node.op == Op::Parts)?;
    let column = builder.joined_columns(pairs.args[0])?[*starts.last()? as usize];
    (builder.ty(column).dims == *dims).then_some(column)
}
