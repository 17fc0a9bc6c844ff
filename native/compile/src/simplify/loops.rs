//! Constant propagation, dead state elimination and loop-invariant code motion, for a loop that is
//! not unrolled.
//!
//! State that no iteration changes is a result as it came in, and a constant is written into the loop.
//! State that nothing needs goes, with the work that computed it. Work that is the same in every
//! iteration is done once before the loop, where that pays, and joins the state.

use rexla_ir::graph::Builder;
use rexla_ir::{Graph, GraphId, NodeId, Op};

use super::distribution::distribute;
use super::invariants::{worth_hoisting, worth_transposing};
use super::{Simplifier, literal};
use crate::rewrite::{Result, Rewritten, Site};
use crate::trip_count::trip_count;

/// Fewer iterations would not repay a transposed copy. Guessed.
const MIN_TRANSPOSED_USES: u64 = 8;

/// What a loop's test and body need.
struct Needs {
    /// For each position of the state, whether it is needed.
    state: Vec<bool>,
    /// For the test and for the body, the nodes to compute before the loop.
    hoisted: [Vec<NodeId>; 2],
}

impl Simplifier<'_> {
    pub(super) fn while_loop(
        &mut self,
        ids @ [test, body]: [GraphId; 2],
        args: &[NodeId],
        site: Site,
    ) -> Result<Rewritten> {
        let mut trip_count = self.count(ids, args)?;
        if let Some(iterations) = trip_count
            && let Some(results) = self.unroll(body, iterations, args)?
        {
            return Ok(Rewritten::Results(results));
        }
        let distributed =
            trip_count.map(|count| distribute(self.builder, body, count)).transpose()?;
        let ids @ [_, body] = [test, distributed.flatten().unwrap_or(body)];
        let graphs = [self.builder.closed(test)?.clone(), self.builder.closed(body)?.clone()];
        let constants: Vec<_> = args.iter().map(|&arg| self.literal(arg)).collect();
        let is_fixed = |at: usize| {
            let next = graphs[1].outputs()[at];
            next == graphs[1].parameters()[at]
                || (constants[at].is_some() && constants[at] == literal(&graphs[1], next))
        };
        let fixed: Vec<bool> = (0..args.len()).map(is_fixed).collect();
        let used = (0..args.len()).filter(|&at| !fixed[at] && site.usage.needs_result(site.id, at));
        let Needs { state, hoisted } = needs(&graphs, &fixed, used);
        let (written_in, kept): (Vec<usize>, Vec<usize>) = (0..args.len())
            .filter(|&at| state[at])
            .partition(|&at| fixed[at] && constants[at].is_some());

        let mut transposed = worth_transposing(&graphs[1], &fixed);
        if !self.target.has_routines || trip_count.is_some_and(|count| count < MIN_TRANSPOSED_USES)
        {
            transposed.fill(false);
        }
        let oriented = |builder: &mut Builder, at: usize, id| match transposed[at] {
            true => builder.transpose(id, &[1, 0]),
            false => Ok(id),
        };
        let initial = kept.iter().map(|&at| oriented(self.builder, at, args[at]));
        let (mut initial, mut ids) = (initial.collect::<Result<Vec<_>>>()?, ids);
        if kept.len() < args.len()
            || transposed.contains(&true)
            || hoisted.iter().any(|nodes| !nodes.is_empty())
        {
            let mut firsts = [0; 2];
            for (side, graph) in graphs.iter().enumerate() {
                firsts[side] = initial.len();
                let given = graph.parameters().iter().copied().zip(args.iter().copied());
                initial.extend(self.copy(graph, given, &hoisted[side], &[])?);
            }
            let (types, target) = (self.builder.graph().types(&initial), self.target);
            for (side, graph) in graphs.iter().enumerate() {
                ids[side] = self.builder.subgraph(&types, |builder, new| {
                    let old = graph.parameters();
                    let before =
                        hoisted[side].iter().copied().zip(new[firsts[side]..].iter().copied());
                    let mut given: Vec<_> = before.collect();
                    for (&at, &id) in kept.iter().zip(new) {
                        given.push((old[at], oriented(builder, at, id)?));
                    }
                    for (at, value) in
                        written_in.iter().filter_map(|&at| Some((at, constants[at]?)))
                    {
                        given.push((old[at], builder.splat(value, &graph.ty(old[at]).dims)?));
                    }
                    let mut inner = Simplifier { builder, target };
                    if side == 0 {
                        return inner.copy(graph, given, graph.outputs(), graph.effects());
                    }
                    let next: Vec<NodeId> = kept.iter().map(|&at| graph.outputs()[at]).collect();
                    let mut next = inner.copy(graph, given, &next, graph.effects())?;
                    for position in (0..kept.len()).filter(|&position| transposed[kept[position]]) {
                        next[position] = new[position];
                    }
                    Ok([&next[..], &new[kept.len()..]].concat())
                })?;
            }
            // With its constants written in, a loop may be counted that was not before.
            trip_count = self.count(ids, &initial)?;
        }
        let last = self.in_strides(ids, trip_count, &initial)?;
        let mut results = args.to_vec();
        for (position, &at) in kept.iter().enumerate().filter(|&(_, &at)| !fixed[at]) {
            results[at] = last[position];
        }
        Ok(Rewritten::Results(results))
    }

    fn count(&self, [test, body]: [GraphId; 2], args: &[NodeId]) -> Result<Option<u64>> {
        let builder = &self.builder;
        Ok(trip_count(builder.graph(), args, builder.closed(test)?, builder.closed(body)?))
    }
}

/// Follows what the test, the calls to the host and the results `used` need, from each needed
/// position of the state on to its next value, and stops at work that is worth hoisting.
fn needs(graphs: &[Graph; 2], fixed: &[bool], used: impl Iterator<Item = usize>) -> Needs {
    let [test, body] = graphs;
    let hoistable = graphs.each_ref().map(|graph| worth_hoisting(graph, fixed));
    let mut needs = Needs { state: vec![false; fixed.len()], hoisted: Default::default() };
    let mut seen = graphs.each_ref().map(|graph| vec![false; graph.node_count()]);
    let in_test = test.outputs().iter().chain(test.effects()).map(|&id| (0, id));
    let in_body = body.effects().iter().copied().chain(used.map(|at| body.parameters()[at]));
    let mut pending: Vec<(usize, NodeId)> = in_test.chain(in_body.map(|id| (1, id))).collect();
    while let Some((side, id)) = pending.pop() {
        if std::mem::replace(&mut seen[side][id.index()], true) {
            continue;
        }
        let node = graphs[side].node(id);
        match node.op {
            Op::Parameter(at) => {
                needs.state[at] = true;
                pending.push((1, body.outputs()[at]));
            }
            _ if hoistable[side][id.index()] => needs.hoisted[side].push(id),
            _ => pending.extend(node.args.iter().map(|&arg| (side, arg))),
        }
    }
    needs.hoisted.iter_mut().for_each(|nodes| nodes.sort_unstable());
    needs
}
