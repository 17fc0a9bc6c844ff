//! Classifies nodes for fusion, by properties that do not depend on the consumer.

use rexla_ir::{BinaryOp, Graph, Node, NodeId, Op};

use super::access::inner_dims;

/// An inlined concatenation evaluates every operand at every point, so it may have only so many.
/// Guessed.
pub(super) const MAX_INLINED_PARTS: usize = 4;

/// How far to look behind a concatenation's parts for something that they share. Guessed.
const NEARBY_NODES: usize = 32;

/// Whether a stored node shares its operand's buffer.
pub(crate) fn is_alias(node: &Node) -> bool {
    matches!(node.op, Op::Reshape(_) | Op::Bitcast(_) | Op::Parts | Op::FromParts)
}

/// Whether a node is done by a step of its own, on its operands' buffers.
pub(crate) fn is_opaque(node: &Node) -> bool {
    node.op.is_control() || matches!(node.op, Op::Routine(_) | Op::Custom(_))
}

/// The operands that a node can take only from buffers.
pub(crate) fn stored_operands(node: &Node) -> &[NodeId] {
    match node.op {
        _ if is_opaque(node) => &node.args,
        Op::Gather(_) | Op::DynamicSlice(_) => &node.args[..1],
        _ => &[],
    }
}

pub(super) fn is_contraction(node: &Node) -> bool {
    matches!(node.op, Op::Dot(_) | Op::Conv(_))
}

/// Whether it is one of the ops that masks are made of.
pub(super) fn is_cheap(node: &Node) -> bool {
    use BinaryOp::{Add, And, Multiply, Or, Subtract};
    matches!(
        node.op,
        Op::Compare(_)
            | Op::Select
            | Op::Convert(_)
            | Op::Binary(Add | Subtract | Multiply | And | Or)
    )
}

/// Whether computing the node again costs no more than loading it.
pub(crate) fn is_view(graph: &Graph, node: &Node) -> bool {
    match node.op {
        Op::Iota { .. }
        | Op::Bitcast(_)
        | Op::Reshape(_)
        | Op::Transpose(_)
        | Op::Broadcast { .. }
        | Op::Slice { .. }
        | Op::Reverse(_)
        | Op::Pad(_)
        | Op::Window { .. }
        | Op::DynamicSlice(_) => true,
        Op::Convert(dtype) => dtype.bytes() >= graph.ty(node.args[0]).dtype.bytes(),
        _ => false,
    }
}

/// Whether the node is a short concatenation of equal parts that come from a common tensor nearby.
pub(super) fn parts_share_work(graph: &Graph, node: &Node) -> bool {
    node.args.len() <= MAX_INLINED_PARTS && parts_have_a_common_source(graph, node)
}

/// As [`parts_share_work`], for any number of parts.
pub(super) fn parts_have_a_common_source(graph: &Graph, node: &Node) -> bool {
    let sources = |part: NodeId| {
        let (mut found, mut next) = (vec![part], 0);
        while let Some(source) = found.get(next).map(|&id| graph.node(id)) {
            if found.len() < NEARBY_NODES
                && !is_opaque(source)
                && inner_dims(graph, source).is_empty()
            {
                let args = source.args.iter().map(|&arg| (arg, graph.node(arg)));
                found.extend(
                    args.filter(|(_, arg)| !matches!(arg.op, Op::Broadcast { .. } | Op::Const(..)))
                        .map(|(id, _)| id),
                );
            }
            next += 1;
        }
        found
    };
    let (Op::Concat(_), &[first, second, ..]) = (&node.op, &node.args[..]) else { return false };
    node.args.iter().all(|&part| graph.ty(part) == graph.ty(first)) && {
        let of_first = sources(first);
        sources(second).iter().any(|source| of_first.contains(source))
    }
}
