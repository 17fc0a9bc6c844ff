//! Trip counts by induction variable analysis. It finds counted loops, whose test the host can
//! answer without waiting for the device.
//!
//! A counted loop compares one integer of its state with a constant, starts that integer at a
//! constant, and adds a constant to it in each iteration without wrapping around.

use rexla_ir::{BinaryOp, CompareOp, Graph, NodeId, Op};

/// The number of iterations of a `While` whose operands in `graph` are `args`, if it is a counted loop.
pub(crate) fn trip_count(
    graph: &Graph,
    args: &[NodeId],
    test: &Graph,
    body: &Graph,
) -> Option<u64> {
    // An integer that is the same in every iteration: a constant, or state that is passed through.
    let fixed = |inner: &Graph, id: NodeId| match inner.node(id).op {
        Op::Parameter(at) if body.outputs()[at] == body.parameters()[at] => {
            integer(graph, args[at])
        }
        _ => integer(inner, id),
    };

    let condition = test.node(test.outputs()[0]);
    let Op::Compare(comparison) = condition.op else { return None };
    let side = (0..2).find(|&side| fixed(test, condition.args[1 - side]).is_some())?;
    let limit = fixed(test, condition.args[1 - side])?;
    let Op::Parameter(at) = test.node(condition.args[side]).op else { return None };
    let start = integer(graph, args[at])?;

    let (counter, next) = (body.parameters()[at], body.node(body.outputs()[at]));
    let step = match (&next.op, &next.args[..]) {
        (Op::Binary(BinaryOp::Add), &[a, b]) if a == counter => fixed(body, b)?,
        (Op::Binary(BinaryOp::Add), &[a, b]) if b == counter => fixed(body, a)?,
        (Op::Binary(BinaryOp::Subtract), &[a, b]) if a == counter => -fixed(body, b)?,
        _ => return None,
    };

    let (is_less, is_inclusive) = match comparison {
        CompareOp::Less => (true, false),
        CompareOp::LessEqual => (true, true),
        CompareOp::Greater => (false, false),
        CompareOp::GreaterEqual => (false, true),
        CompareOp::Equal | CompareOp::NotEqual => return None,
    };
    let direction = if is_less == (side == 0) { 1 } else { -1 };
    let distance = ((limit - start) * direction + i128::from(is_inclusive)).max(0);
    let pace = step * direction;
    if pace <= 0 || test.has_effects() {
        return None;
    }
    let iterations = (distance + pace - 1) / pace;
    let (least, greatest) = next.ty.dtype.int_range();
    (least..=greatest).contains(&(start + iterations * step)).then_some(iterations as u64)
}

fn integer(graph: &Graph, id: NodeId) -> Option<i128> {
    graph.node(id).as_literal()?.as_int()
}
