//! If-conversion: a branch whose sides are cheap computes both, and selects among their results.
//!
//! No op traps, so a side may run for nothing. Only elementwise work and views qualify. So a callback
//! keeps its guard, and so does an update, which a select would turn into a copy of the whole tensor.

use rexla_ir::{DType, Graph, NodeId, Op};

use super::Simplifier;
use crate::fuse::is_view;
use crate::rewrite::{Result, Usage};

/// Both sides together should fit one kernel with room to spare.
const MAX_OPS: usize = 64;

/// For one element, in cheap ops: an op of tens of instructions, and a selected result, which is
/// loaded and stored where a branch would only have passed a buffer on. Both are guesses.
const COSTLY_WORK: u64 = 16;
const SELECT_WORK: u64 = 8;

impl Simplifier<'_> {
    /// Whether to select between the `outputs` of two sides, whose nodes have this `usage`.
    pub(super) fn is_cheap_branch(
        &self,
        sides: &[Graph; 2],
        outputs: &[Vec<NodeId>; 2],
        usage: &[Usage; 2],
    ) -> bool {
        let used = sides.iter().zip(usage).flat_map(|(graph, usage)| {
            let nodes = graph.nodes().filter(|&(id, _)| usage.count(id) > 0);
            nodes
                .filter(|(_, node)| !node.args.is_empty() || node.op.is_control())
                .map(move |it| (graph, it.1))
        });
        let (mut work, mut ops) = (0u64, 0);
        for (graph, node) in used {
            let weight = match node.op {
                _ if is_view(graph, node) => 0,
                Op::Unary(op) if op.is_costly() => COSTLY_WORK,
                Op::Binary(op) if op.is_costly() => COSTLY_WORK,
                ref op if op.is_elementwise() => 1,
                _ => return false,
            };
            (work, ops) = (work.saturating_add(weight * node.ty.elements() as u64), ops + 1);
        }
        let results = || outputs[0].iter().map(|&id| sides[0].ty(id));
        let selects = results().map(|ty| SELECT_WORK * ty.elements() as u64);
        // Complex numbers have been split by now, and no kernel takes one whole.
        ops + outputs[0].len() <= MAX_OPS
            && selects.fold(work, u64::saturating_add) < self.target.select_work
            && results().all(|ty| !ty.dtype.is_complex())
    }

    /// Writes both sides in line, and gives the selected `outputs`.
    pub(super) fn select_sides(
        &mut self,
        flag: NodeId,
        args: &[NodeId],
        sides: &[Graph; 2],
        outputs: &[Vec<NodeId>; 2],
    ) -> Result<Vec<NodeId>> {
        let [then, otherwise] = [0, 1].map(|side| {
            let given = sides[side].parameters().iter().copied().zip(args.iter().copied());
            self.copy(&sides[side], given, &outputs[side], &[])
        });
        let select = |(a, b)| {
            let ty = self.builder.ty(a).clone();
            let spread = Op::Broadcast { dims: ty.dims.clone(), axes: Default::default() };
            let flags = self.simplified(&spread, &[flag], &ty.with_dtype(DType::U8))?;
            self.builder.add(Op::Select, &[flags, a, b])
        };
        then?.into_iter().zip(otherwise?).map(select).collect()
    }
}
