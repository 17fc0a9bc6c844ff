//! Loop state that only ever holds repeated values is carried once. Grouped-query attention repeats its key
//! and value heads, and a model that does so before its KV cache would store and read each several times.
//!
//! The loop and the updates before it work on the compact tensor, in place. Everything else reads it through a
//! broadcast, which fusion turns into indices, so attention sees that its heads share their keys.

mod analysis;
mod choice;

use std::ptr;

use rexla_ir::graph::Builder;
use rexla_ir::{Dims, Graph, GraphId, Module, NodeId, Op, Routine, TensorType};
use rustc_hash::FxHashMap;

use self::analysis::Repeat;
use self::choice::{Choice, Compacted, Role};
use super::literal;
use crate::rewrite::{Result, Rewritten, Site, inline, rewrite_sites};

/// `None` if no loop has such state. `module` has been simplified, and so should the result be.
pub(crate) fn carry_repeats_once(module: &Module) -> Result<Option<Module>> {
    let choices = module.graphs().iter().map(|it| (ptr::from_ref(it), choice::choose(module, it)));
    let choices: FxHashMap<*const Graph, Choice> = choices.collect();
    if choices.values().all(|it| it.loops.is_empty()) {
        return Ok(None);
    }
    let rewritten = rewrite_sites(module, &|builder, op, args, site| {
        let choice = &choices[&ptr::from_ref(site.graph)];
        match (op, choice.loops.get(&site.id)) {
            (&Op::While { test, body }, Some(state)) => {
                compact_loop(builder, [test, body], args, state).map(Rewritten::Results)
            }
            _ => compact_node(builder, op, args, site, &choice.updates),
        }
    });
    rewritten.map(Some)
}

fn compact_loop(
    builder: &mut Builder,
    [test, body]: [GraphId; 2],
    args: &[NodeId],
    state: &[Option<Repeat>],
) -> Result<Vec<NodeId>> {
    let whole = builder.graph().types(args);
    let first = compact_all(builder, args, state)?;
    let op = Op::While {
        test: compact_graph(builder, test, state, Role::Reader)?,
        body: compact_graph(builder, body, state, Role::Body)?,
    };
    let id = builder.add(op, &first)?;
    let last = builder.results(id, args.len())?;
    expand_all(builder, &last, state, &whole)
}

/// A copy of a closed graph that takes these parameters without their repeats.
fn compact_graph(
    builder: &mut Builder,
    id: GraphId,
    state: &[Option<Repeat>],
    role: Role,
) -> Result<GraphId> {
    let graph = builder.closed(id)?.clone();
    let (whole, compacted) = (graph.types(graph.parameters()), choice::inside(&graph, role, state));
    let mut types = whole.clone();
    for (ty, repeat) in types.iter_mut().zip(state) {
        repeat.inspect(|&it| ty.dims = compact_dims(&ty.dims, it));
    }
    builder.subgraph(&types, |builder, parameters| {
        let given = expand_all(builder, parameters, state, &whole)?;
        let outputs = inline(builder, &graph, &given, &|builder, op, args, site| {
            compact_node(builder, op, args, site, &compacted)
        })?;
        if role == Role::Body { compact_all(builder, &outputs, state) } else { Ok(outputs) }
    })
}

fn compact_all(
    builder: &mut Builder,
    ids: &[NodeId],
    state: &[Option<Repeat>],
) -> Result<Vec<NodeId>> {
    let one = |(&id, it): (_, &Option<_>)| it.map_or(Ok(id), |it| compact(builder, id, it));
    ids.iter().zip(state).map(one).collect()
}

fn expand_all(
    builder: &mut Builder,
    ids: &[NodeId],
    state: &[Option<Repeat>],
    whole: &[TensorType],
) -> Result<Vec<NodeId>> {
    let one =
        |at: usize| state[at].map_or(Ok(ids[at]), |it| expand(builder, ids[at], it, &whole[at]));
    (0..ids.len()).map(one).collect()
}

/// A copy of the node, which works on compact operands if it is one of `compacted`, or a branch on those.
fn compact_node(
    builder: &mut Builder,
    op: &Op,
    args: &[NodeId],
    site: Site,
    compacted: &Compacted,
) -> Result<Rewritten> {
    let ty = site.graph.ty(site.id);
    if let &Op::Cond { then, otherwise } = op
        && let Some(given) = choice::of_branch(site.graph.node(site.id), compacted)
    {
        let op = Op::Cond {
            then: compact_graph(builder, then, &given, Role::Reader)?,
            otherwise: compact_graph(builder, otherwise, &given, Role::Reader)?,
        };
        let args = [&args[..1], &compact_all(builder, &args[1..], &given)?].concat();
        return builder.add(op, &args).map(Rewritten::Node);
    }
    let (Some(&repeat), false) = (compacted.get(&site.id), matches!(op, Op::Reshape(_))) else {
        return builder.add(op.clone(), args).map(Rewritten::Node);
    };
    let (op, tensors): (Op, &[usize]) = match op {
        Op::UpdateSlice => (op.clone(), &[0, 1]),
        Op::Routine(Routine::Scatter { .. }) => (op.clone(), &[0, 2]),
        Op::DynamicSlice(dims) => (Op::DynamicSlice(compact_dims(dims, repeat)), &[0]),
        _ => (op.clone(), &[0]),
    };
    let mut args = args.to_vec();
    for &at in tensors {
        let own = repeat.moved([&ty.dims, &builder.ty(args[at]).dims], Some);
        args[at] = compact(builder, args[at], own.expect("the op takes that axis whole"))?;
    }
    let id = builder.add(op, &args)?;
    expand(builder, id, repeat, ty).map(Rewritten::Node)
}

fn compact_dims(dims: &[i64], repeat: Repeat) -> Dims {
    let mut dims = Dims::from_slice(dims);
    let axis = repeat.axis(&dims).expect("a known repeat lies within an axis");
    dims[axis] /= repeat.count;
    dims
}

/// The shape in which the repeat is the middle axis.
fn runs(ty: &TensorType, Repeat { stride, count }: Repeat) -> [i64; 3] {
    [ty.elements() / count / stride, count, stride]
}

/// The first of each repeated run. This undoes [`expand`] exactly, so that updates stay in place.
fn compact(builder: &mut Builder, mut id: NodeId, repeat: Repeat) -> Result<NodeId> {
    let (dims, runs) = (compact_dims(&builder.ty(id).dims, repeat), runs(builder.ty(id), repeat));
    while let Op::Reshape(_) = builder.graph().node(id).op {
        id = builder.graph().node(id).args[0];
    }
    if let Some(value) = literal(builder.graph(), id) {
        return builder.splat(value, &dims);
    }
    let node = builder.graph().node(id);
    let first = match node.args.first() {
        Some(&operand)
            if node.op == spreading(runs) && builder.ty(operand).dims[..] == [runs[0], runs[2]] =>
        {
            operand
        }
        _ => {
            let all = builder.reshape(id, &runs)?;
            builder.slice_along(all, 1, 0, 1)?
        }
    };
    builder.reshape(first, &dims)
}

fn expand(builder: &mut Builder, id: NodeId, repeat: Repeat, ty: &TensorType) -> Result<NodeId> {
    let runs = runs(ty, repeat);
    let once = builder.reshape(id, &[runs[0], runs[2]])?;
    let all = builder.add(spreading(runs), &[once])?;
    builder.reshape(all, &ty.dims)
}

fn spreading(runs: [i64; 3]) -> Op {
    Op::Broadcast { dims: Dims::from_slice(&runs), axes: [0, 2].into_iter().collect() }
}
