//! The groups of back-to-back GEMMs. They have several results, so their axes are laid out when they
//! open, and are not found by taking in one dot after another.

use rexla_ir::kernel::Role;
use rexla_ir::{Graph, Index, Node, NodeId, Op};

use super::access::{Access, Read, inner_dims, reads};
use super::group::{AccessId, Destination, Form, Group, append_axes};
use crate::attention::Chain;

impl Group {
    /// `is_recomputed` tells the scores and the work on them.
    pub fn for_chain(graph: &Graph, chain: &Chain, is_recomputed: impl Fn(NodeId) -> bool) -> Self {
        let root = chain.results.iter().map(|&(id, _)| id).max().expect("a chain has a result");
        let mut group = Self::new(graph, root, chain.scores, Destination::Whole);
        let scores = group.accesses[0].coordinates.clone();
        for (side, role) in chain.sides.iter().zip([Role::Left, Role::Inner]) {
            let axes = scores[side.clone()].iter().flat_map(|index| index.axes().iter());
            axes.for_each(|axis| group.axes[axis].role = role);
        }
        let depth = inner_dims(graph, graph.node(chain.scores)).iter().product();
        let feature = append_axes(&mut group.axes, &[depth], Role::Right).remove(0);
        append_axes(&mut group.axes, &[depth], Role::Depth);
        group.form = Form::Chain;
        for &(stored, source) in &chain.results {
            let node = graph.node(source);
            let mut coordinates = match &node.op {
                Op::Dot(dot) if !is_recomputed(source) => {
                    let side = usize::from(is_recomputed(node.args[1]));
                    let free = |side: usize| dot.free_axes(side, graph.ty(node.args[side]).rank());
                    let along = |axes: &[usize]| {
                        Vec::from_iter(axes.iter().map(|&axis| scores[axis].clone()))
                    };
                    let other = &graph.ty(node.args[1 - side]).dims;
                    let features = Vec::from_iter(free(1 - side).iter().map(|&axis| other[axis]));
                    let mut parts = [along(&free(side)), feature.delinearize(&features)];
                    parts.swap(0, side);
                    [along(&dot.batch[side]), parts.concat()].concat()
                }
                _ => scores.clone(),
            };
            let transposes =
                std::iter::successors(Some(stored), |&id| graph.node(id).args.first().copied());
            for id in Vec::from_iter(transposes.take_while(|&id| id != source)).into_iter().rev() {
                let Op::Transpose(axes) = &graph.node(id).op else {
                    unreachable!("only transposes follow")
                };
                coordinates = axes.iter().map(|&axis| coordinates[axis].clone()).collect();
            }
            let read = Read::whole(stored, Access { coordinates, bounds: Vec::new() });
            match group.intern(read).element {
                element if stored == root => group.value = element,
                element => group.more_results.push(element),
            }
        }
        group
    }

    /// The reads of scores, whose operand that moves with the rows comes first.
    pub fn chained_scores(&self, graph: &Graph, node: &Node, access: AccessId) -> Vec<Read> {
        let depth = self.position(Role::Depth, &inner_dims(graph, node));
        let mut operands = reads(graph, node, &self.accesses[access], &depth);
        let is_second = operands[1].access.axes().intersects(self.with_role(Role::Left));
        operands.swap(0, usize::from(is_second));
        operands
    }

    /// The reads of a sum of weights, which are the dot's operand `side`, and come first.
    pub fn chained_sum(
        &self,
        graph: &Graph,
        node: &Node,
        access: AccessId,
        side: usize,
    ) -> Vec<Read> {
        let Op::Dot(dot) = &node.op else { unreachable!("a chain's sum is a dot") };
        let scores = &self.accesses[0].coordinates;
        let summed: Vec<Index> =
            dot.contract[side].iter().map(|&axis| scores[axis].clone()).collect();
        let mut operands = reads(graph, node, &self.accesses[access], &summed);
        operands.swap(0, side);
        operands
    }
}
