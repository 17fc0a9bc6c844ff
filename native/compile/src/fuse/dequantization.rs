//! Finds the arithmetic that dequantises the operands of dots.
//!
//! Such an operand is computed, element by element, from integer or 8-bit float *codes* that take at most
//! half its bytes, and from smaller tensors such as scales and zero points. Storing it would undo what it
//! was quantised for, so each product computes it in registers, and no loop hoists it.

use rexla_ir::{BinaryOp, Graph, Node, NodeId, Op, UnaryOp};

use super::kind::{MAX_INLINED_PARTS, is_view, parts_have_a_common_source};

/// A longer chain of ops costs more than the bytes that it saves. Guessed.
const MAX_DEPTH: u32 = 24;

/// The most fields of a word that a concatenation may stack: those of 2 bits in 32.
const MAX_FIELDS: usize = 16;

/// What lies behind a node, as far back as unpacking arithmetic goes.
#[derive(Clone, Copy, Default)]
struct Sources {
    /// Of the largest tensor that has to be loaded.
    bytes: u64,
    /// Of the largest tensor of codes whose values reach the node.
    code_bytes: u64,
    depth: u32,
}

impl Sources {
    fn stored(node: &Node) -> Self {
        let (dtype, bytes) = (node.ty.dtype, node.ty.bytes());
        let is_code = dtype.is_int() || dtype.bits() == 8;
        Self { bytes, code_bytes: if is_code { bytes } else { 0 }, depth: 0 }
    }

    fn join(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.max(other.bytes),
            code_bytes: self.code_bytes.max(other.code_bytes),
            depth: self.depth.max(other.depth),
        }
    }
}

/// For each node, whether it is a dequantised operand of a dot or a step on the way to one.
pub(crate) fn dequantizing_nodes(graph: &Graph) -> Vec<bool> {
    let mut sources: Vec<Sources> = Vec::with_capacity(graph.node_count());
    for (_, node) in graph.nodes() {
        sources.push(sources_of(graph, node, &sources));
    }
    let is_dequantized = |id: NodeId| {
        let (Sources { bytes, code_bytes, depth }, ty) = (sources[id.index()], graph.ty(id));
        // Under a bit for each element they are labels or positions, and not codes.
        let has_codes = code_bytes.saturating_mul(8) >= ty.elements() as u64;
        has_codes && bytes <= ty.bytes() / 2 && depth <= MAX_DEPTH
    };
    let mut marked = vec![false; graph.node_count()];
    for (id, node) in graph.nodes().rev() {
        marked[id.index()] = marked[id.index()] && unpacks(graph, node);
        match node.op {
            Op::Dot(_) => node.args.iter().for_each(|&it| marked[it.index()] |= is_dequantized(it)),
            _ if marked[id.index()] => {
                let computed = &node.args[super::stored_operands(node).len()..];
                computed.iter().for_each(|it| marked[it.index()] = true);
            }
            _ => {}
        }
    }
    marked
}

fn sources_of(graph: &Graph, node: &Node, known: &[Sources]) -> Sources {
    if !unpacks(graph, node) {
        return Sources::stored(node);
    }
    let of = |arg: &NodeId| known[arg.index()];
    let all = node.args.iter().map(of).fold(Sources::default(), Sources::join);
    // A part of a tensor needs a part of its sources.
    let share = |sources: Sources| {
        let whole = graph.ty(node.args[0]).elements() as u128;
        let kept = whole.min(node.ty.elements() as u128);
        let [bytes, code_bytes] =
            [sources.bytes, sources.code_bytes].map(|it| (u128::from(it) * kept / whole) as u64);
        Sources { bytes, code_bytes, ..sources }
    };
    let table = || share(Sources::stored(graph.node(node.args[0])));
    let sources = match node.op {
        Op::Compare(_) => Sources { code_bytes: 0, ..all },
        Op::Slice { .. } => share(all),
        Op::DynamicSlice(_) => table(),
        // A codebook, which has one value for each code.
        Op::Gather(_) if graph.ty(node.args[1]).elements() == node.ty.elements() => {
            table().join(of(&node.args[1]))
        }
        Op::Gather(_) => table().join(Sources { code_bytes: 0, ..of(&node.args[1]) }),
        _ => all,
    };
    Sources { depth: sources.depth + u32::from(!is_view(graph, node)), ..sources }
}

/// Whether it is one of the ops that dequantisation is made of.
fn unpacks(graph: &Graph, node: &Node) -> bool {
    match node.op {
        Op::Binary(op) => !matches!(op, BinaryOp::Pow | BinaryOp::Atan2),
        Op::Unary(op) => matches!(op, UnaryOp::Negate | UnaryOp::Not),
        Op::Compare(_) | Op::Select | Op::Convert(_) | Op::Gather(_) => true,
        Op::Concat(_) => node.args.len() <= MAX_INLINED_PARTS || stacks_fields(graph, node),
        Op::Window { .. } => false,
        _ => is_view(graph, node),
    }
}

/// Whether the node is a concatenation of the fields of the same words.
pub(super) fn stacks_fields(graph: &Graph, node: &Node) -> bool {
    node.args.len() <= MAX_FIELDS && parts_have_a_common_source(graph, node)
}
