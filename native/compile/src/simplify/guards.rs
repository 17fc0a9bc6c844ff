//! Guarded updates: a select between a tensor and an update of it, on one condition for all
//! elements, becomes an update with a select inside.
//!
//! As written it copies the tensor and passes over it, so a loop of them takes quadratic time.

use rexla_ir::{CompareOp, DType, Graph, Literal, Module, NodeId, Op, Routine};

use super::Simplifier;
use crate::Target;
use crate::rewrite::{Result, Rewritten, Site, rewrite_sites};

/// How many updates and reshapes are followed on each side. Guessed.
const MAX_CHAIN: usize = 16;

/// A select whose sides are both made from `base` by updates.
pub(super) struct Guarded {
    condition: NodeId,
    base: NodeId,
    /// The updates and reshapes of the true and of the false side, the last first.
    sides: [Vec<NodeId>; 2],
}

/// `args` are those of a select in `graph`, which is a copy of that at `site`.
pub(super) fn recognize(graph: &Graph, args: &[NodeId], site: Site) -> Option<Guarded> {
    let flags = graph.node(args[0]);
    let condition = *flags.args.first().filter(|_| matches!(flags.op, Op::Broadcast { .. }))?;
    let chain = |last: NodeId| -> Vec<NodeId> {
        let before = |&id: &NodeId| match graph.node(id).op {
            Op::UpdateSlice | Op::Reshape(_) | Op::Routine(Routine::Scatter { .. }) => {
                Some(graph.node(id).args[0])
            }
            _ => None,
        };
        std::iter::successors(Some(last), before).take(MAX_CHAIN).collect()
    };
    let mut sides = [args[1], args[2]].map(chain);
    let base = *sides[0].iter().find(|id| sides[1].contains(id))?;
    let mut updated = 0;
    for (side, &old) in sides.iter_mut().zip(&site.graph.node(site.id).args[1..]) {
        side.truncate(side.iter().position(|&id| id == base)?);
        for node in side.iter().map(|&id| graph.node(id)).filter(|node| node.args.len() > 1) {
            // Whatever else uses the side needs the unguarded update anyway.
            (site.usage.count(old) == 1).then_some(())?;
            let part = node.args[if node.op == Op::UpdateSlice { 1 } else { 2 }];
            updated += graph.ty(part).elements();
        }
    }
    let pays = (1..=graph.ty(base).elements() / 2).contains(&updated);
    (pays && graph.ty(condition).elements() == 1).then_some(Guarded { condition, base, sides })
}

/// This rewrite alone. Complex tensors need it before they are split, which would hide the pattern.
pub(crate) fn guard_only(module: &Module, target: &Target) -> Result<Module> {
    rewrite_sites(module, &|builder, op, args, site| {
        let found = (*op == Op::Select).then(|| recognize(builder.graph(), args, site)).flatten();
        let id = match found {
            Some(found) => {
                Simplifier { builder, target }.guard_updates(found, &site.graph.ty(site.id).dims)
            }
            None => builder.add(op.clone(), args),
        };
        id.map(Rewritten::Node)
    })
}

impl Simplifier<'_> {
    /// At most one side has any effect, so the other's updates can follow it.
    pub(super) fn guard_updates(&mut self, guarded: Guarded, dims: &[i64]) -> Result<NodeId> {
        let Guarded { condition, base: mut whole, sides } = guarded;
        let holds = self.builder.reshape(condition, &[])?;
        let fails = self.builder.compare_int(CompareOp::Equal, holds, 0)?;
        for (side, flag) in sides.into_iter().zip([holds, fails]) {
            for id in side.into_iter().rev() {
                let mut node = self.builder.graph().node(id).clone();
                whole = self.builder.reshape(whole, &node.ty.dims)?;
                let otherwise = match node.op {
                    Op::Reshape(_) => continue,
                    Op::UpdateSlice => {
                        let part = Op::DynamicSlice(self.builder.ty(node.args[1]).dims.clone());
                        self.builder.add(part, &[&[whole], &node.args[2..]].concat())?
                    }
                    // A scatter drops this position.
                    _ => self.builder.splat(Literal::int(DType::S64, -1), &[])?,
                };
                node.args[0] = whole;
                node.args[1] = self.builder.select(flag, node.args[1], otherwise)?;
                whole = self.builder.add(node.op, &node.args)?;
            }
        }
        self.builder.reshape(whole, dims)
    }
}
