//! If-conversion: a cheap branch whose flag would have to be read computes both sides, and selects.
//!
//! No op traps, so a side may run for nothing. Only elementwise work and views qualify. So a callback
//! keeps its guard, and so does an update, which a select would turn into a copy of the whole tensor.
//!
//! The selects are fused as a graph of their own. The kernels around them stay as they were, and so
//! does the order in which those add.

use rexla_ir::graph::Builder;
use rexla_ir::{Graph, GraphId, Module, Node, NodeId, Op};

use crate::Target;
use crate::fuse::is_view;
use crate::rewrite::{Result, Rewritten, inline};

/// Both sides together should fit one kernel with room to spare. Guessed.
const MAX_OPS: usize = 64;

/// For one element, in cheap ops: an op of tens of instructions, and a selected result, which is
/// loaded and stored where a branch would only have passed a buffer on. Both are guesses.
const COSTLY_WORK: u64 = 16;
const SELECT_WORK: u64 = 8;

/// Whether the node is a branch that is better done by selects than by waiting for its flag.
pub(super) fn is_cheap(module: &Module, branch: &Node, target: &Target) -> bool {
    let (mut work, mut ops, mut pending) = (0u64, 0, vec![&branch.op]);
    while let Some(&Op::Cond { then, otherwise }) = pending.pop() {
        let sides = [then, otherwise].map(|id| module.graph(id));
        let mut add = |weight: u64, node: &Node| {
            (work, ops) = (work.saturating_add(weight * node.ty.elements() as u64), ops + 1);
            // Complex numbers have been split by now, and no kernel takes one whole.
            work < target.select_work && ops <= MAX_OPS && !node.ty.dtype.is_complex()
        };
        if !sides[0].outputs().iter().all(|&id| add(SELECT_WORK, sides[0].node(id))) {
            return false;
        }
        for side in sides {
            for ((_, node), _) in side.nodes().zip(side.live_nodes()).filter(|(_, live)| *live) {
                let weight = match node.op {
                    Op::Parameter(_) | Op::Const(..) | Op::Result(_) => continue,
                    Op::Cond { .. } => {
                        pending.push(&node.op);
                        0
                    }
                    _ if is_view(side, node) => 0,
                    Op::Unary(op) if op.is_costly() => COSTLY_WORK,
                    Op::Binary(op) if op.is_costly() => COSTLY_WORK,
                    ref op if op.is_elementwise() => 1,
                    _ => return false,
                };
                if !add(weight, node) {
                    return false;
                }
            }
        }
    }
    ops > 0
}

/// A module with no branch that gives the results of `branch`, which is in `graph`, from its operands.
pub(super) fn convert(module: &Module, graph: &Graph, branch: &Node) -> Result<Module> {
    let mut builder = Builder::default();
    let sides = branch.op.graphs();
    builder.subgraph(&graph.types(&branch.args), |builder, args| {
        select(module, builder, [sides[0], sides[1]], args)
    })?;
    builder.finish()
}

fn select(
    module: &Module,
    builder: &mut Builder,
    sides: [GraphId; 2],
    args: &[NodeId],
) -> Result<Vec<NodeId>> {
    let [then, otherwise] = sides.map(|side| {
        inline(builder, module.graph(side), &args[1..], &|builder, op, args, _| match *op {
            Op::Cond { then, otherwise } => {
                select(module, builder, [then, otherwise], args).map(Rewritten::Results)
            }
            _ => builder.add(op.clone(), args).map(Rewritten::Node),
        })
    });
    then?.into_iter().zip(otherwise?).map(|(a, b)| builder.select(args[0], a, b)).collect()
}
