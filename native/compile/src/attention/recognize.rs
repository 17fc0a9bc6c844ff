//! Finds attention, `softmax(Q·Kᵀ)·V`, and its gradient, whose scores would otherwise take memory
//! quadratic in the length of the sequence.
//!
//! A *family* is the scores, the gradient's `dO·Vᵀ`, and all elementwise work on either. It need never be
//! stored if only the softmax and further thin dots use it, however often: each kernel computes it again,
//! from two statistics that the forward kernel keeps for each row.

use std::ops::Range;

use rexla_ir::{Graph, NodeId, Op};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::is_supported;
use super::product::{Product, Softmax, depth, find_dot, free_range};
use super::rewrite::is_rewritten;
use crate::Target;

/// The most nodes of a family. Guessed: twice what a gradient in `bf16` with dropout has.
const MAX_FAMILY: usize = 64;

#[derive(Clone, Copy)]
pub(crate) struct Attention {
    /// The dot of the weights and the values, and which of its operands the weights are.
    pub weighted_sum: NodeId,
    pub weights_side: usize,
    /// What the softmax is taken of.
    pub logits: NodeId,
    /// The softmax, if the weights are a multiple of it and not the softmax itself.
    pub scaled_softmax: Option<NodeId>,
    /// The dot of the queries and the keys, and which of its operands the keys are.
    pub scores: NodeId,
    pub keys_side: usize,
}

/// The work of one `GemmChain` kernel.
pub(crate) struct Chain {
    pub scores: NodeId,
    /// The axes of the scores that are the kernel's rows, and those that are its columns.
    pub sides: [Range<usize>; 2],
    /// Each stored node, with the dot or the member of the family that it is a transpose of, or is.
    pub results: Vec<(NodeId, NodeId)>,
}

#[derive(Default)]
pub(crate) struct Recognized {
    /// By its weighted sum.
    pub attention: FxHashMap<NodeId, Attention>,
    /// The weighted sum whose kernel stores each statistic.
    pub statistics: FxHashMap<NodeId, NodeId>,
    /// The results of such kernels. They must be stored, so that the kernels cover all rows.
    pub whole: Vec<NodeId>,
    pub chains: Vec<Chain>,
    /// The scores of each member of a family.
    pub recomputed: FxHashMap<NodeId, NodeId>,
}

pub(crate) fn recognize(graph: &Graph, live: &[bool], target: &Target) -> Recognized {
    let mut found = Recognized::default();
    let live_nodes = || graph.nodes().filter(|(id, _)| live[id.index()]);
    let candidates = live_nodes().filter(|_| target.has_attention);
    let candidates: Vec<_> = candidates.filter_map(|(id, _)| forward(graph, id)).collect();
    if candidates.is_empty() {
        return found;
    }
    let mut users = vec![SmallVec::new(); graph.node_count()];
    for (id, node) in live_nodes() {
        node.args.iter().for_each(|arg| users[arg.index()].push(Some(id)));
    }
    graph.outputs().iter().for_each(|id| users[id.index()].push(None));
    let finder = Finder { graph, target, users };
    for (attention, weights) in candidates {
        finder.add(attention, &weights, &mut found);
    }
    found
}

/// The attention that ends in the node `id`, whatever else uses its parts, and its weights.
fn forward(graph: &Graph, id: NodeId) -> Option<(Attention, Product)> {
    let node = graph.node(id);
    let Op::Dot(dot) = &node.op else { return None };
    (0..2).find_map(|weights_side| {
        let weights = node.args[weights_side];
        let product = Product::of(graph, weights).filter(Product::is_weights)?;
        let Softmax { logits, exponential, ref keys, .. } = product.softmax;
        if !same_axes(graph, weights, keys, &dot.contract[weights_side]) {
            return None;
        }
        if product.has_selects() && !is_rewritten(&product, dot, weights_side) {
            return None;
        }
        let mut scaled_softmax = None;
        let mut is_scaled = !product.factors.is_empty();
        while is_scaled {
            let inner = |&arg: &NodeId| {
                let own = Product::of(graph, arg).filter(Product::is_weights)?;
                (own.softmax.exponential == exponential).then_some((arg, own))
            };
            let (id, own) =
                graph.node(scaled_softmax.unwrap_or(weights)).args.iter().find_map(inner)?;
            (scaled_softmax, is_scaled) = (Some(id), !own.factors.is_empty());
        }
        let (scores, keys_side) = product.softmax.scores(graph)?;
        let found =
            Attention { weighted_sum: id, weights_side, logits, scaled_softmax, scores, keys_side };
        Some((found, product))
    })
}

/// Whether two lists have the same axes of `id`, among those that have several elements.
fn same_axes(graph: &Graph, id: NodeId, first: &[usize], second: &[usize]) -> bool {
    let mut dims = graph.ty(id).dims.iter().enumerate();
    dims.all(|(axis, &extent)| extent == 1 || first.contains(&axis) == second.contains(&axis))
}

struct Finder<'a> {
    graph: &'a Graph,
    target: &'a Target,
    /// `None` stands for an output of the graph.
    users: Vec<SmallVec<[Option<NodeId>; 2]>>,
}

impl Finder<'_> {
    fn add(&self, attention: Attention, weights: &Product, found: &mut Recognized) -> Option<()> {
        let Attention { weighted_sum, scores, keys_side, .. } = attention;
        let (graph, Softmax { greatest, exponential, keys, .. }) = (self.graph, &weights.softmax);
        let statistics = [*greatest, weights.total?];
        let mut family = self.closure(scores)?;
        let values = graph.node(weighted_sum).args[1 - attention.weights_side];
        let is_apart = weights.factors.iter().all(|(id, _)| !family.contains(id))
            && !family.contains(&values)
            && self.leads_only_to(*greatest, &[graph.node(*exponential).args[0]]);
        if !is_apart || (attention.scaled_softmax.is_some() && !self.target.has_gemm_chains) {
            return None;
        }
        let of_gradient =
            self.second_scores(scores, *exponential, &family).and_then(|id| self.closure(id));
        family.extend(of_gradient.iter().flatten());
        family.sort_unstable();
        family.dedup();
        if family.iter().any(|id| found.recomputed.contains_key(id)) {
            return None;
        }

        let sides = [1 - keys_side, keys_side].map(|side| free_range(graph, scores, side));
        // The results that belong to each query, and those that belong to each key.
        let mut results = [Vec::new(), Vec::new()];
        let mut stored = None;
        for (member, &user) in
            family.iter().flat_map(|&id| self.users[id.index()].iter().map(move |it| (id, it)))
        {
            match user {
                Some(id)
                    if id == weighted_sum || statistics.contains(&id) || family.contains(&id) => {}
                Some(id) if let Some(side) = self.kept_side(id, scores, &sides, &family) => {
                    results[side].push((self.transposed(id), id));
                }
                // The gradient of a bias.
                _ if of_gradient.as_ref()?.contains(&member)
                    && *stored.get_or_insert(member) == member => {}
                _ => return None,
            }
        }

        let sums = results[0].len() + results[1].len();
        if sums == 0 {
            (stored.is_none() && self.leads_only_to(statistics[1], &family)).then_some(())?;
        } else {
            let extent = |axes: Range<usize>| graph.ty(scores).dims[axes].iter().product::<i64>();
            let fits = self.target.has_gemm_chains
                && sums <= 3
                && same_axes(graph, scores, keys, &Vec::from_iter(sides[1].clone()))
                && sides.iter().all(|side| extent(side.clone()) >= self.target.min_chain_side);
            fits.then_some(())?;
            found.statistics.extend(statistics.map(|id| (id, weighted_sum)));
            found.whole.push(self.transposed(weighted_sum));
            let heads = extent(0..sides[0].start.min(sides[1].start));
            let rows = extent(sides[0].clone()) * depth(graph, scores);
            if self
                .target
                .two_sided_chains
                .is_some_and(|it| heads >= it.min_heads && rows <= it.max_elements)
                && !results[0].is_empty()
            {
                results = [results.concat(), Vec::new()];
            }
            let first = usize::from(results[0].is_empty());
            results[first].extend(stored.map(|id| (id, id)));
            for (side, results) in results.into_iter().enumerate().filter(|(_, it)| !it.is_empty())
            {
                let sides = [sides[side].clone(), sides[1 - side].clone()];
                found.chains.push(Chain { scores, sides, results });
            }
        }
        found.attention.insert(weighted_sum, attention);
        found.recomputed.extend(family.into_iter().map(|id| (id, scores)));
        Some(())
    }

    /// The node, and all elementwise work that follows from it.
    fn closure(&self, id: NodeId) -> Option<Vec<NodeId>> {
        let (mut found, mut next) = (vec![id], 0);
        while let Some(id) = found.get(next) {
            for &user in self.users[id.index()].iter().flatten() {
                if self.graph.node(user).op.is_elementwise() && !found.contains(&user) {
                    found.push(user);
                }
                (found.len() <= MAX_FAMILY).then_some(())?;
            }
            next += 1;
        }
        Some(found)
    }

    /// Whether all that uses `id` is one path to one of `ends`.
    fn leads_only_to(&self, mut id: NodeId, ends: &[NodeId]) -> bool {
        while !ends.contains(&id) {
            let &[Some(user)] = &self.users[id.index()][..] else { return false };
            id = user;
        }
        true
    }

    /// Another dot of the shape of the scores, which meets their exponentials.
    fn second_scores(
        &self,
        scores: NodeId,
        exponential: NodeId,
        family: &[NodeId],
    ) -> Option<NodeId> {
        let graph = self.graph;
        let shape = |id| (free_range(graph, id, 0), depth(graph, id));
        let later = self.closure(exponential)?;
        let mut others =
            later.iter().flat_map(|&id| &graph.node(id).args).filter(|id| !family.contains(id));
        others.find_map(|&id| {
            find_dot(graph, id, &mut |dot| (shape(dot) == shape(scores)).then_some(dot))
        })
    }

    /// If the node is a dot that sums a member of the family over one of `sides`, the other side.
    fn kept_side(
        &self,
        id: NodeId,
        scores: NodeId,
        sides: &[Range<usize>; 2],
        family: &[NodeId],
    ) -> Option<usize> {
        let (graph, node) = (self.graph, self.graph.node(id));
        let Op::Dot(dot) = &node.op else { return None };
        let own = (0..2).find(|&side| !family.contains(&node.args[1 - side]))?;
        let features: i64 = node.ty.dims[free_range(graph, id, 1 - own)].iter().product();
        let is = |axes: &[usize], range: Range<usize>| {
            same_axes(graph, scores, axes, &Vec::from_iter(range))
        };
        let fits = is_supported(node.ty.dtype)
            && features > 1
            && features == depth(graph, scores)
            && is(&dot.batch[own], 0..free_range(graph, scores, 0).start);
        (0..2).find(|&side| fits && is(&dot.contract[own], sides[1 - side].clone()))
    }

    /// The last of the transposes that alone use a dot, whose kernel can store in any order.
    fn transposed(&self, mut id: NodeId) -> NodeId {
        while let &[Some(user)] = &self.users[id.index()][..]
            && matches!(self.graph.node(user).op, Op::Transpose(_))
        {
            id = user;
        }
        id
    }
}
