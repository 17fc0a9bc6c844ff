//! Which inputs' cuts the work follows, by the cost of the whole program.
//!
//! Propagation decides op by op, and one cheap step can commit all that follows. Where a batch and weights
//! are cut along the same axes of the mesh, it is often better to follow the batch throughout, and to gather
//! each weight for its use. So each group of inputs that are cut alike is also tried as the only one.

use std::collections::BTreeMap;

use rexla_ir::graph::Axes;
use rexla_ir::{Graph, Op};
use rustc_hash::FxHashSet;

use crate::propagate::{Layouts, Work};
use crate::{Mesh, Sharding};

/// Guessed: a batch is among the groups with the fewest inputs.
const MAX_GROUPS: usize = 8;

/// How often a loop's body counts. Guessed.
const ITERATIONS: f64 = 16.0;

/// For each group, the inputs' shardings without the cuts that compete with the group's.
pub(crate) fn alternatives(graph: &Graph, inputs: &[Sharding]) -> Vec<Vec<Sharding>> {
    let dims = |at: usize| &graph.ty(graph.parameters()[at]).dims;
    let mut groups: BTreeMap<(&Axes, i64), usize> = BTreeMap::new();
    for (at, sharding) in inputs.iter().enumerate() {
        for (axes, &extent) in sharding.0.iter().zip(dims(at)).filter(|it| !it.0.is_empty()) {
            *groups.entry((axes, extent)).or_default() += 1;
        }
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by_key(|&(_, members)| members);
    let alone = |&(group, _): &((&Axes, i64), usize)| {
        let kept = |(axes, &extent): (&Axes, &i64)| {
            let is_free = |axis: &usize| (axes, extent) == group || !group.0.contains(axis);
            axes.iter().copied().take_while(is_free).collect()
        };
        let each = |(at, sharding): (usize, &Sharding)| {
            Sharding(sharding.0.iter().zip(dims(at)).map(kept).collect())
        };
        inputs.iter().enumerate().map(each).collect::<Vec<_>>()
    };
    groups.iter().map(alone).filter(|followed| followed != inputs).take(MAX_GROUPS).collect()
}

/// The bytes that a device receives, and those that it could in the time that it computes.
pub(crate) fn cost(mesh: &Mesh, layouts: &Layouts) -> f64 {
    let graph = layouts.graph;
    let mut wanted: Vec<_> = graph.outputs().iter().copied().zip(layouts.outputs.clone()).collect();
    let mut total = 0.0;
    for (id, node) in graph.nodes() {
        let Some(placed) = &layouts.nodes[id.index()] else { continue };
        wanted.extend(node.args.iter().copied().zip(placed.operands(graph, node)));
        total += placed.value.layout.bytes_to(&placed.held, &node.ty, mesh);
        total += match &placed.work {
            Work::Given => 0.0,
            Work::Op(split) => split.work(mesh, graph, node),
            Work::Control { graphs, .. } => {
                let times = if matches!(node.op, Op::While { .. }) { ITERATIONS } else { 1.0 };
                times * (cost(mesh, &graphs[0]) + cost(mesh, &graphs[1]))
            }
        };
    }
    let mut seen = FxHashSet::default();
    let fetched = wanted.iter().filter(|&key| seen.insert(key));
    total
        + fetched
            .map(|(id, layout)| layouts.node(*id).held.bytes_to(layout, graph.ty(*id), mesh))
            .sum::<f64>()
}
