//! The cost model of loop-invariant code motion: which invariant nodes are worth hoisting.
//!
//! Keeping a value costs its memory for the whole loop, and reading it may cost more than computing
//! it where it is used. So views stay in the loop, and so does cheap arithmetic on large tensors:
//! weights are neither copied nor widened ahead of their dot.

use rexla_ir::{Graph, Op, TensorType};

use crate::fuse::{is_alias, is_view, stored_operands};

/// Cheap work on up to this many elements costs less than the launch that it may need. Guessed.
const SMALL_ELEMENTS: i64 = 1 << 12;

/// Costly work is kept up to this size even where it is larger than all that it came from. Guessed.
const GROWN_BYTES: u64 = 16 << 20;

/// Longer rows fill enough vectors as they are. Guessed.
const MAX_NARROW_COLUMNS: i64 = 48;

/// A flag for each node of a loop's test or body. `fixed` marks the state that never changes.
pub(super) fn worth_hoisting(graph: &Graph, fixed: &[bool]) -> Vec<bool> {
    let mut is_stored = vec![false; graph.node_count()];
    for (_, node) in graph.nodes() {
        stored_operands(node).iter().for_each(|id| is_stored[id.index()] = true);
    }
    // For an invariant node, the bytes of the largest tensor that it comes from.
    let mut sources: Vec<Option<u64>> = Vec::with_capacity(graph.node_count());
    let mut hoistable: Vec<bool> = Vec::with_capacity(graph.node_count());
    for (id, node) in graph.nodes() {
        let bytes = node.ty.bytes();
        let source = match node.op {
            Op::Parameter(at) => fixed[at].then_some(bytes),
            Op::Const(..) => Some(bytes),
            // A loop that is never entered must not run, since it might not end.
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
                    || (is_stored[id.index()] && !operand.args.is_empty())
            }
            _ if is_stored[id.index()] => true,
            _ if is_view(graph, node) => false,
            _ if is_costly(&node.op) => bytes <= source.max(GROWN_BYTES),
            _ => {
                node.ty.elements() <= SMALL_ELEMENTS && bytes <= source.max(size_of::<u64>() as u64)
            }
        }));
    }
    hoistable
}

/// The unchanging state that is better carried transposed: a tall, narrow matrix that the body only
/// multiplies by vectors, as regression does its data. Vectors can then run along its long axis.
pub(super) fn worth_transposing(body: &Graph, fixed: &[bool]) -> Vec<bool> {
    let is_narrow = |ty: &TensorType| {
        matches!(ty.dims[..], [rows, 2..=MAX_NARROW_COLUMNS] if rows >= 4 * MAX_NARROW_COLUMNS)
            && ty.bytes() <= GROWN_BYTES
    };
    let mut worth: Vec<bool> = body
        .parameters()
        .iter()
        .zip(fixed)
        .map(|(&id, &fixed)| fixed && is_narrow(body.ty(id)))
        .collect();
    let mut is_used = vec![false; fixed.len()];
    for (_, node) in body.nodes() {
        for &arg in &node.args {
            if let Op::Parameter(at) = body.node(arg).op {
                let is_vector = body.ty(arg).dims.contains(&node.ty.elements());
                worth[at] &=
                    matches!(&node.op, Op::Dot(dot) if dot.batch[0].is_empty() && is_vector);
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
