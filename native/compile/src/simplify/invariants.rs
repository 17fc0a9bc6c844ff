//! The cost model of loop-invariant code motion: which invariant nodes are worth hoisting.
//!
//! Keeping a value costs its memory for the whole loop, and reading it may cost more than computing
//! it where it is used. So views stay in the loop, and so does cheap arithmetic on large tensors:
//! weights are not copied, widened or dequantised ahead of their dot.

use std::ops::RangeInclusive;

use rexla_ir::{Graph, Node, NodeId, Op};

use crate::fuse::{dequantizing_nodes, is_alias, is_view, stored_operands};

/// Cheap work on up to this many elements costs less than the launch that it may need. Guessed.
const SMALL_ELEMENTS: i64 = 1 << 12;

/// Costly work is kept up to this size even where it is larger than all that it came from. Guessed.
const GROWN_BYTES: u64 = 16 << 20;

/// Longer rows fill enough vectors as they are. Guessed.
const MAX_NARROW_COLUMNS: i64 = 48;

/// With fewer rows a GEMM reads its other operand in place, and with more it hides the cost of packing that.
const SHORT_ROWS: RangeInclusive<i64> = 17..=128;

/// A flag for each node of a loop's test or body. `fixed` marks the state that never changes.
pub(super) fn worth_hoisting(graph: &Graph, fixed: &[bool]) -> Vec<bool> {
    let mut is_stored = vec![false; graph.node_count()];
    for (_, node) in graph.nodes() {
        stored_operands(node).iter().for_each(|id| is_stored[id.index()] = true);
    }
    let dequantizes = dequantizing_nodes(graph);
    // For an invariant node, the bytes of the largest tensor that it comes from.
    let mut sources: Vec<Option<u64>> = Vec::with_capacity(graph.node_count());
    let mut hoistable: Vec<bool> = Vec::with_capacity(graph.node_count());
    for (id, node) in graph.nodes() {
        let bytes = node.ty.bytes();
        let source = match node.op {
            Op::Parameter(at) => fixed[at].then_some(bytes),
            Op::Const(..) => Some(bytes),
            // In a loop that is never entered these must not run, since they might fail or not end.
            Op::Custom(_) => None,
            _ if node.op.is_control() => None,
            _ => node.args.iter().try_fold(0, |most, arg| Some(sources[arg.index()]?.max(most))),
        };
        sources.push(source);
        hoistable.push(source.is_some_and(|source| match node.op {
            Op::Parameter(_) | Op::Const(..) => false,
            _ if node.op.has_several_results() => false,
            Op::Result(_) | Op::Routine(_) => true,
            _ if is_alias(node) => {
                let operand = graph.node(node.args[0]);
                hoistable[node.args[0].index()]
                    || (is_stored[id.index()]
                        && !matches!(operand.op, Op::Parameter(_) | Op::Const(..)))
            }
            _ if is_stored[id.index()] => true,
            _ if is_view(graph, node) || dequantizes[id.index()] => false,
            _ if is_costly(&node.op) => bytes <= source.max(GROWN_BYTES),
            _ => {
                node.ty.elements() <= SMALL_ELEMENTS && bytes <= source.max(size_of::<u64>() as u64)
            }
        }));
    }
    hoistable
}

/// The unchanging state that is better carried transposed, since the body only multiplies by it in one of
/// these ways:
///
/// - A tall, narrow matrix meets vectors, as regression's data does. Lanes can then run along its long axis.
/// - Each of its rows meets those of a short matrix, as in the gradient of a recurrent layer. The GEMM would
///   otherwise spend much of its time on transposing it.
pub(super) fn worth_transposing(body: &Graph, fixed: &[bool]) -> Vec<bool> {
    let gains = |id: NodeId, user: &Node| {
        let (Op::Dot(dot), &[rows, columns]) = (&user.op, &body.ty(id).dims[..]) else {
            return false;
        };
        let is_narrow =
            (2..=MAX_NARROW_COLUMNS).contains(&columns) && rows >= 4 * MAX_NARROW_COLUMNS;
        let is_second = user.args[0] != id && dot.contract[1][..] == [1];
        dot.batch[0].is_empty()
            && (is_narrow && [rows, columns].contains(&user.ty.elements())
                || is_second
                    && rows > MAX_NARROW_COLUMNS
                    && SHORT_ROWS.contains(&(user.ty.elements() / rows)))
    };
    let is_small = |(&id, &fixed): (&NodeId, &bool)| fixed && body.ty(id).bytes() <= GROWN_BYTES;
    let mut worth: Vec<bool> = body.parameters().iter().zip(fixed).map(is_small).collect();
    let mut is_used = vec![false; fixed.len()];
    for (_, node) in body.nodes() {
        for &arg in &node.args {
            if let Op::Parameter(at) = body.node(arg).op {
                worth[at] &= gains(arg, node);
                is_used[at] = true;
            }
        }
    }
    worth.iter().zip(is_used).map(|(&worth, is_used)| worth && is_used).collect()
}

fn is_costly(op: &Op) -> bool {
    match *op {
        Op::Unary(op) => op.is_costly(),
        Op::Binary(op) => op.is_costly(),
        Op::Reduce(..) | Op::Dot(_) | Op::Conv(_) | Op::UpdateSlice => true,
        _ => false,
    }
}
