//! Small reads of a tensor that is about to be overwritten.
//!
//! Such a read must happen first, by itself. Fused into a later kernel, it would keep the old tensor
//! alive and make the update copy it, and a loop that swaps two elements would take quadratic time.

use rexla_ir::{Graph, Node, NodeId, Op, Routine};
use rustc_hash::FxHashMap;

use super::is_alias;

/// A read is small if the tensor has this many times its elements. Guessed.
const MIN_RATIO: i64 = 16;

/// A smaller tensor is copied in the time of a launch. Guessed.
const MIN_ELEMENTS: i64 = 128;

/// For each small read, the first node that may overwrite its tensor.
pub(crate) fn early_reads(graph: &Graph, live: &[bool]) -> FxHashMap<NodeId, NodeId> {
    let owner = |mut id: NodeId| {
        while is_alias(graph.node(id)) {
            id = graph.node(id).args[0];
        }
        id
    };
    let is_large = |id: NodeId| graph.ty(id).elements() >= MIN_ELEMENTS;
    let nodes = || graph.nodes().filter(|(id, _)| live[id.index()]);
    // A loop or a branch can only write to an operand of a type that it returns.
    let mut returned: FxHashMap<NodeId, Vec<&Node>> = FxHashMap::default();
    for (_, node) in nodes().filter(|(id, node)| matches!(node.op, Op::Result(_)) && is_large(*id))
    {
        let known = returned.entry(node.args[0]).or_default();
        known.extend(known.iter().all(|it| it.ty != node.ty).then_some(node));
    }
    let mut writers = FxHashMap::default();
    for (id, node) in nodes() {
        let may_write = |&(at, &arg): &(usize, &NodeId)| match node.op {
            Op::UpdateSlice | Op::Routine(Routine::Scatter { .. }) => at == 0 && is_large(arg),
            Op::While { .. } | Op::Cond { .. } => {
                returned.get(&id).is_some_and(|all| all.iter().any(|it| it.ty == *graph.ty(arg)))
            }
            _ => false,
        };
        for (_, &arg) in node.args.iter().enumerate().filter(may_write) {
            writers.entry(owner(arg)).or_insert(id);
        }
    }
    let reads = nodes().filter(|(_, node)| {
        matches!(node.op, Op::Slice { .. } | Op::DynamicSlice(_) | Op::Gather(_))
            && node.ty.elements() <= graph.ty(node.args[0]).elements() / MIN_RATIO
    });
    reads.filter_map(|(id, node)| Some((id, *writers.get(&owner(node.args[0]))?))).collect()
}
