//! The backward pass: a value that all its users cut further is computed in those shards, and a partial
//! result that they cut is reduced by a reduce-scatter.

use rexla_ir::NodeId;

use crate::Mesh;
use crate::layout::Layout;
use crate::propagate::{Layouts, Work};

/// A result up to this size is sent as soon as it is computed, together with others of its stage. A
/// larger one waits for its first user, to save memory. Guessed.
const MAX_EARLY_BYTES: u64 = 256 << 10;

pub(crate) fn refine(mesh: &Mesh, layouts: &mut Layouts) {
    let graph = layouts.graph;
    let mut demands = Demands(vec![None; graph.node_count()]);
    demands.add(graph.outputs(), layouts.outputs.clone());
    for (id, node) in graph.nodes().rev() {
        let Some(placed) = &mut layouts.nodes[id.index()] else { continue };
        if let Some(demand) = demands.0[id.index()].take() {
            if let Work::Op(split) = &mut placed.work {
                split.refine(mesh, &node.op, &demand);
                placed.value.layout = split.result(node.ty.rank());
            }
            placed.held = reduced_for(&placed.value.layout, &demand);
            let is_small = matches!(placed.work, Work::Op(_)) && node.ty.bytes() <= MAX_EARLY_BYTES;
            if is_small && !placed.held.sharding.contains(&demand.sharding) {
                placed.held.sharding = demand.sharding;
            }
        }
        if let Work::Control { graphs, .. } = &mut placed.work {
            graphs.iter_mut().for_each(|inner| refine(mesh, inner));
        }
        demands.add(&node.args, placed.operands(graph, node));
    }
}

/// For each node, the layout of which all that its users want so far are slices.
struct Demands(Vec<Option<Layout>>);

impl Demands {
    fn add(&mut self, ids: &[NodeId], wanted: Vec<Layout>) {
        for (id, wanted) in ids.iter().zip(wanted) {
            match &mut self.0[id.index()] {
                Some(demand) => {
                    demand.sharding.meet(&wanted.sharding);
                    demand.partial.clear();
                }
                none => *none = Some(wanted),
            }
        }
    }
}

/// What is left of `layout` after the reductions that `demand` needs.
fn reduced_for(layout: &Layout, demand: &Layout) -> Layout {
    let mut sharding = layout.sharding.clone();
    sharding.extend(&demand.sharding, |axis| layout.partial.contains(&axis));
    let kept = layout.terms().iter().copied().filter(|axis| demand.partial.contains(axis));
    Layout::partial(sharding, kept.collect(), layout.reduction)
}
