//! Partial sums that stay partial, so that the terms of a gradient are added on each device and sent once.
//!
//! A partial sum passes through its only user if that is linear. This may change no more than the order of
//! a sum: not the sign of a zero, as a negation would, and no rounding to a narrow float.

use rexla_ir::graph::Axes;
use rexla_ir::{BinaryOp, Graph, Node, NodeId, Number, Op, ReduceOp};

use crate::layout::Layout;
use crate::propagate::Value;

/// The axes of the mesh along which an op takes partial sums and gives one.
#[derive(Clone, Debug, Default)]
pub(crate) struct Terms {
    pub axes: Axes,
    /// Those along which the op itself leaves less to send.
    saving: Axes,
    /// The operand that is a constant factor, and no term.
    factor: Option<usize>,
}

impl Terms {
    /// All that the op can take among the axes that are `free`.
    pub fn of(
        graph: &Graph,
        node: &Node,
        operands: &[Value],
        free: impl Fn(usize) -> bool,
    ) -> Self {
        let of = |at: usize| operands[at].layout.terms().iter().copied().filter(|&axis| free(axis));
        let factor = shrinking_factor(graph, node);
        let (axes, saving) = match node.op {
            Op::Reshape(_) | Op::Transpose(_) | Op::Reverse(_) => (of(0).collect(), Axes::new()),
            _ if node.ty.dtype.is_narrow_float() => Default::default(),
            Op::Reduce(ReduceOp::Sum, _) => (of(0).collect(), of(0).collect()),
            Op::Binary(BinaryOp::Add) => {
                let both = of(0).filter(|axis| operands[1].layout.terms().contains(axis));
                (of(0).chain(of(1)).collect(), both.collect())
            }
            _ => (factor.map(|at| of(1 - at).collect()).unwrap_or_default(), Axes::new()),
        };
        Self { axes, saving, factor }
    }

    pub fn taken_by(&self, operand: usize) -> Axes {
        if self.factor == Some(operand) { Axes::new() } else { self.axes.clone() }
    }

    /// Drops those that help neither here nor later, so that a bias is added to a whole product.
    pub fn keep_for(&mut self, wanted: &Layout) {
        self.axes.retain(|axis| self.saving.contains(axis) || wanted.partial.contains(axis));
    }
}

/// The operand that scales the other by a constant above 0 and up to 1, as a mean does. No term overflows by that.
fn shrinking_factor(graph: &Graph, node: &Node) -> Option<usize> {
    let constant = |at: usize| {
        let mut source = graph.node(node.args[at]);
        for is_skipped in
            [|op: &Op| matches!(op, Op::Broadcast { .. }), |op: &Op| matches!(op, Op::Convert(_))]
        {
            if is_skipped(&source.op) {
                source = graph.node(source.args[0]);
            }
        }
        match source.as_literal()?.convert(node.ty.dtype).number() {
            Number::Float(value) => Some(value),
            Number::Int(_) => None,
        }
    };
    match node.op {
        _ if !node.ty.dtype.is_float() => None,
        Op::Binary(BinaryOp::Multiply) => {
            (0..2).find(|&at| constant(at).is_some_and(|it| it > 0.0 && it <= 1.0))
        }
        Op::Binary(BinaryOp::Divide) => {
            constant(1).filter(|it| *it >= 1.0 && it.is_finite()).map(|_| 1)
        }
        _ => None,
    }
}

#[derive(Clone, Copy)]
enum Use {
    None,
    By(NodeId),
    Output,
    Several,
}

/// How the live nodes and the outputs of a graph use each node.
pub(crate) struct Uses(Vec<Use>);

impl Uses {
    pub fn new(graph: &Graph, live: &[bool]) -> Self {
        let mut uses = vec![Use::None; graph.node_count()];
        let users = graph.nodes().filter(|(id, _)| live[id.index()]);
        let operands =
            users.flat_map(|(id, node)| node.args.iter().map(move |arg| (arg, Use::By(id))));
        for (id, by) in operands.chain(graph.outputs().iter().map(|id| (id, Use::Output))) {
            let known = &mut uses[id.index()];
            *known = if matches!(known, Use::None) { by } else { Use::Several };
        }
        Self(uses)
    }

    pub fn is_single(&self, id: NodeId) -> bool {
        matches!(self.0[id.index()], Use::By(_) | Use::Output)
    }

    /// Whether a product, perhaps rearranged, is only added to something other than a bias.
    pub fn is_term(&self, graph: &Graph, mut id: NodeId) -> bool {
        if !matches!(graph.node(id).op, Op::Dot(_) | Op::Conv(_)) {
            return false;
        }
        while let Use::By(user) = self.0[id.index()] {
            let Node { op, args, .. } = graph.node(user);
            match op {
                Op::Reshape(_) | Op::Transpose(_) | Op::Reverse(_) => id = user,
                Op::Binary(BinaryOp::Add) => {
                    return !args
                        .iter()
                        .any(|&arg| matches!(graph.node(arg).op, Op::Broadcast { .. }));
                }
                _ => break,
            }
        }
        false
    }
}

/// For each piece of a loop's state, whether it is only ever added to. Each device can then keep its own
/// term until the loop ends.
pub(crate) fn accumulators(test: &Graph, body: &Graph) -> Vec<bool> {
    let (tested, uses) = (test.live_nodes(), Uses::new(body, &body.live_nodes()));
    let is_accumulator = |(at, &parameter): (usize, &NodeId)| {
        let mut id = parameter;
        while let Use::By(user) = uses.0[id.index()] {
            match body.node(user).op {
                Op::Binary(BinaryOp::Add) | Op::Reshape(_) => id = user,
                Op::IndexedUpdate { add: true, .. } if body.node(user).args[0] == id => id = user,
                _ => return false,
            }
        }
        let is_read = tested[test.parameters()[at].index()] || !uses.is_single(id);
        !is_read && body.outputs()[at] == id && !body.ty(id).dtype.is_narrow_float()
    };
    body.parameters().iter().enumerate().map(is_accumulator).collect()
}
