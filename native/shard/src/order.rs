//! The order in which a graph's nodes are written, in stages that let values share their collectives.
//!
//! A stage computes all the values that are sent at once and wait for no other of that stage, such as every
//! gradient of a data-parallel step, and nothing that they do not need.

use rexla_ir::NodeId;

use crate::propagate::Layouts;

/// The live nodes, each with its stage. No node uses a value that its own stage sends.
pub(crate) fn stages(layouts: &Layouts) -> Vec<(u32, NodeId)> {
    let graph = layouts.graph;
    let live = || graph.nodes().filter(|(id, _)| layouts.nodes[id.index()].is_some());
    let is_sent = |id: NodeId| layouts.node(id).is_sent();
    // A call to the host also follows the call before it.
    let earlier_effect = |id: NodeId| {
        let at = graph.effects().binary_search(&id).ok()?;
        Some(graph.effects()[at.checked_sub(1)?])
    };
    let mut earliest = vec![0; graph.node_count()];
    for (id, node) in live() {
        let needs = node.args.iter().copied().chain(earlier_effect(id));
        let after = needs.map(|need| earliest[need.index()] + u32::from(is_sent(need)));
        earliest[id.index()] = after.max().unwrap_or(0);
    }
    let mut stages = vec![u32::MAX; graph.node_count()];
    for (id, node) in live().rev() {
        if is_sent(id) {
            stages[id.index()] = earliest[id.index()];
        }
        for need in node.args.iter().copied().chain(earlier_effect(id)) {
            stages[need.index()] = stages[need.index()].min(stages[id.index()]);
        }
    }
    let mut ordered: Vec<_> = live().map(|(id, _)| (stages[id.index()], id)).collect();
    ordered.sort_unstable();
    ordered
}
