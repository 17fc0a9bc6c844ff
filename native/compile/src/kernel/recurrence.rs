//! Turns the body of a counted loop into `Loop` kernels, which keep the state in registers.
//!
//! Every op of such a body leaves each element in its place, or repeats a single one. So a result
//! depends only on tensors of its own size and on scalars, and there is one kernel for each size.
//! Each point of it works out the scalars that it needs for itself.

use rexla_ir::kernel::{
    Axis, Buffer, Recurrence, Role, Scalar, Skeleton, Store, ValueId, renumber_buffers,
    renumber_values,
};
use rexla_ir::{Graph, Index, Kernel, NodeId, Op};

use super::body::{Body, stored_as};
use super::{Input, Launch};
use crate::Target;

/// Whether the target can run a counted loop with this body in `Loop` kernels.
pub(crate) fn fits(body: &Graph, target: &Target) -> bool {
    let (mut inputs, mut ops) = (0, 0);
    let is_plain = body.nodes().all(|(_, node)| match node.op {
        // A complex element is two values. It gets here only if the body does nothing but move it.
        _ if node.ty.dtype.is_complex() => false,
        Op::Parameter(_) | Op::Const(..) => {
            inputs += usize::from(node.as_literal().is_none());
            true
        }
        Op::Reshape(_) => true,
        Op::Broadcast { .. } => body.ty(node.args[0]).elements() == 1,
        ref op => {
            ops += 1;
            op.is_elementwise()
        }
    });
    is_plain && target.loop_work > 0 && inputs <= target.max_inputs && ops <= target.max_nodes
}

/// The positions of the state that change and that those `wanted` depend on, in any later iteration.
pub(crate) fn needed_state(body: &Graph, wanted: &[usize]) -> Vec<usize> {
    let needed = needed_nodes(body, wanted);
    let changes = |at: usize| body.outputs()[at] != body.parameters()[at];
    (0..body.outputs().len())
        .filter(|&at| {
            changes(at) && (wanted.contains(&at) || needed[body.parameters()[at].index()])
        })
        .collect()
}

fn needed_nodes(body: &Graph, wanted: &[usize]) -> Vec<bool> {
    let mut needed = vec![false; body.node_count()];
    let mut pending: Vec<NodeId> = wanted.iter().map(|&at| body.outputs()[at]).collect();
    while let Some(id) = pending.pop() {
        if !std::mem::replace(&mut needed[id.index()], true) {
            match body.node(id) {
                node if let Op::Parameter(at) = node.op => pending.push(body.outputs()[at]),
                node => pending.extend(&node.args),
            }
        }
    }
    needed
}

/// The launch that takes the positions `stored` of the state, which are of one size and change,
/// through `iterations` iterations. Its inputs are parameters and constants of `body`.
pub(crate) fn launch(body: &Graph, stored: &[usize], iterations: u64) -> Launch {
    let mut needed = needed_nodes(body, stored);
    stored.iter().for_each(|&at| needed[body.parameters()[at].index()] = true);
    let points = body.ty(body.outputs()[stored[0]]).elements();
    let own = |elements| if elements > 1 { Index::axis(0, points) } else { Index::default() };
    let buffer = |id: NodeId, written| {
        let ty = body.ty(id);
        Buffer { dtype: stored_as(ty.dtype), elements: ty.elements(), written }
    };

    let (mut scalars, mut values) = (Body::default(), vec![ValueId(0); body.node_count()]);
    let (mut inputs, mut buffers, mut ops) = (Vec::new(), Vec::new(), Vec::new());
    for (id, node) in body.nodes().filter(|(id, _)| needed[id.index()]) {
        let args: Vec<ValueId> = node.args.iter().map(|arg| values[arg.index()]).collect();
        values[id.index()] = match node.op {
            _ if let Some(literal) = node.as_literal() => scalars.constant(literal),
            Op::Parameter(_) | Op::Const(..) => {
                inputs.push(Input::Node(id));
                buffers.push(buffer(id, false));
                let (buffer, index) = (buffers.len() - 1, own(node.ty.elements()));
                scalars.push(node.ty.dtype, Scalar::Load { buffer, index, bounds: Vec::new() })
            }
            Op::Reshape(_) | Op::Broadcast { .. } => args[0],
            ref op => {
                ops.push(op.name());
                scalars.elementwise(op, &args)
            }
        };
    }
    ops.push("while");

    let pairs = body.parameters().iter().zip(body.outputs());
    let carried = pairs.filter(|(before, after)| before != after && needed[before.index()]);
    let carried = carried.map(|(before, after)| [before, after].map(|id| values[id.index()]));
    let store = |&at: &usize| {
        let next = body.outputs()[at];
        buffers.push(buffer(next, true));
        Store { buffer: buffers.len() - 1, index: own(points), value: values[next.index()] }
    };
    let mut kernel = Kernel {
        skeleton: Skeleton::Loop,
        axes: Vec::from_iter((points > 1).then_some(Axis { extent: points, role: Role::Outer })),
        stores: stored.iter().map(store).collect(),
        buffers,
        values: scalars.finish(),
        recurrence: Some(Recurrence { iterations, carried: carried.collect() }),
    };
    renumber_values(&mut kernel);
    let kept = renumber_buffers(&mut kernel);
    let inputs = kept.into_iter().filter_map(|old| inputs.get(old).copied()).collect();
    Launch { kernel: kernel.into(), inputs, ops, origins: Vec::new() }
}
