//! Branch folding: replaces a branch on a constant by the side that it takes, and rebuilds any
//! other with only the operands and results that matter.

use rexla_ir::{Graph, GraphId, NodeId, Op};
use rustc_hash::FxHashMap;

use super::Simplifier;
use crate::rewrite::{Result, Rewritten, Site, Usage};

impl Simplifier<'_> {
    pub(super) fn branch(
        &mut self,
        mut ids @ [then, otherwise]: [GraphId; 2],
        args: &[NodeId],
        site: Site,
    ) -> Result<Rewritten> {
        let (flag, args) = (args[0], &args[1..]);
        let graphs = [self.builder.closed(then)?.clone(), self.builder.closed(otherwise)?.clone()];
        if let Some(flag) = self.integer(flag) {
            let taken = &graphs[usize::from(flag == 0)];
            let given = taken.parameters().iter().copied().zip(args.iter().copied());
            return self
                .copy(taken, given, taken.outputs(), taken.effects())
                .map(Rewritten::Results);
        }

        // A result that nothing needs is never looked up, so the flag can stand for it.
        let mut results = vec![flag; graphs[0].outputs().len()];
        let (mut kept, mut taken_from) = (Vec::new(), Vec::new());
        let mut positions: FxHashMap<[NodeId; 2], usize> = FxHashMap::default();
        for at in (0..results.len()).filter(|&at| site.usage.needs_result(site.id, at)) {
            let passed_on = |graph: &Graph| match graph.node(graph.outputs()[at]).op {
                Op::Parameter(position) => Some(args[position]),
                _ => None,
            };
            match graphs.each_ref().map(passed_on) {
                [Some(a), Some(b)] if a == b => results[at] = a,
                _ => {
                    let pair = graphs.each_ref().map(|graph| graph.outputs()[at]);
                    let position = *positions.entry(pair).or_insert_with(|| {
                        kept.push(pair);
                        kept.len() - 1
                    });
                    taken_from.push((at, position));
                }
            }
        }

        let outputs = [0, 1].map(|side| kept.iter().map(|pair| pair[side]).collect::<Vec<_>>());
        let usage = [0, 1].map(|side| {
            let roots = outputs[side].iter().chain(graphs[side].effects()).copied();
            Usage::of(&graphs[side], roots, |_| false)
        });
        let is_read =
            |&at: &usize| (0..2).any(|side| usage[side].count(graphs[side].parameters()[at]) > 0);
        let read: Vec<usize> = (0..args.len()).filter(is_read).collect();
        let operands: Vec<NodeId> =
            [flag].into_iter().chain(read.iter().map(|&at| args[at])).collect();
        if read.len() < args.len() || kept.len() < results.len() {
            let (types, target) = (self.builder.graph().types(&operands[1..]), self.target);
            for (side, graph) in graphs.iter().enumerate() {
                ids[side] = self.builder.subgraph(&types, |builder, new| {
                    let given =
                        read.iter().map(|&at| graph.parameters()[at]).zip(new.iter().copied());
                    Simplifier { builder, target }.copy(
                        graph,
                        given,
                        &outputs[side],
                        graph.effects(),
                    )
                })?;
            }
        }
        let id = self.builder.add(Op::Cond { then: ids[0], otherwise: ids[1] }, &operands)?;
        for (at, position) in taken_from {
            results[at] = self.builder.add(Op::Result(position), &[id])?;
        }
        Ok(Rewritten::Results(results))
    }
}
