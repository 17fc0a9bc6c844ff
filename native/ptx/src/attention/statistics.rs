//! Stores what a gradient needs of each row's softmax: its greatest logit, and its total.

use rexla_ir::kernel::Role;
use rexla_ir::{CompareOp, Index, ReduceOp};

use super::problem::Problem;
use super::softmax::{Row, float};
use crate::body::{Body, Point};
use crate::builder::Guard;

/// `row` has seen all the keys, and `leads` holds in one of the threads that share it. A kernel with
/// statistics defers no scale and fuses no exponent, so only the headroom is left to undo.
pub fn store(body: &Body, problem: &Problem, batch: &Point, at: &Index, row: &Row, leads: Guard) {
    let b = body.b;
    for (id, op, store) in problem.statistics() {
        let value = if op == ReduceOp::Max {
            row.max
        } else {
            let total = b.mul(row.total, float(problem.headroom().exp2()));
            // Such a row has only logits of minus infinity.
            let is_empty = b.compare(CompareOp::Equal, total, float(0.0));
            b.select(is_empty, float(f64::NAN), total)
        };
        let (at, exists) = b.clamp(at, problem.rows);
        let mut point = body.moved(batch, &problem.span(Role::Left), &(at, b.both(exists, leads)));
        point.reduced.push((id, value));
        body.store(&[point], [store]);
    }
}
