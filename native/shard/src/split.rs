//! How one op is split over the mesh, and the choice of that by the bytes that it makes devices send.

use rexla_ir::{Graph, Node, NodeId, Op, ReduceOp};

use crate::layout::Layout;
use crate::propagate::Value;
use crate::rule::{Kind, Rule};
use crate::sums::Terms;
use crate::{Mesh, Sharding};

/// The multiply-adds that a device does in the time in which it receives a byte. Guessed: between a CPU's
/// and a GPU's.
const WORK_OF_A_BYTE: f64 = 128.0;

/// Only so many operands are tried as the one that the others follow.
const MAX_LEADERS: usize = 3;

#[derive(Clone, Debug)]
pub(crate) struct Split {
    rule: Rule,
    /// The axes of the mesh that cut each factor of the rule.
    factors: Sharding,
    terms: Terms,
}

impl Split {
    /// Follows the shardings of the operands, and where they conflict the cheapest. `is_term` says that
    /// the result is added to something that may be a partial sum too.
    ///
    /// An operand that has been gathered offers its natural cuts as well, so that later work is shared again.
    pub fn choose(
        mesh: &Mesh,
        graph: &Graph,
        node: &Node,
        operands: &[Value],
        is_term: bool,
    ) -> Self {
        let rule = Rule::of(graph, node);
        let factors = Sharding::replicated(rule.factors.len());
        let mut split = Self { rule, factors, terms: Terms::default() };
        let held: Vec<_> = operands.iter().map(|it| &it.layout.sharding).collect();
        let offer = |(Value { layout, natural }, &arg): (&Value, &NodeId)| {
            let mut offered = layout.sharding.clone();
            offered.extend(&natural.dividing(mesh, &graph.ty(arg).dims), |axis| {
                !layout.partial.contains(&axis)
            });
            offered
        };
        let offered: Vec<_> = operands.iter().zip(&node.args).map(offer).collect();
        let mut candidates =
            split.candidates(mesh, &node.op, &offered.iter().collect::<Vec<_>>(), is_term);
        if !offered.iter().eq(held.iter().copied()) {
            candidates.extend(split.candidates(mesh, &node.op, &held, is_term));
        }
        candidates.dedup();
        let (mut best, mut least) = (split.factors.clone(), f64::INFINITY);
        let is_only = candidates.len() == 1;
        for candidate in candidates {
            split.factors = candidate;
            let cost = if is_only { 0.0 } else { split.cost(mesh, graph, node, &held) };
            if cost < least {
                (best, least) = (split.factors.clone(), cost);
            }
        }
        Self {
            terms: Terms::of(graph, node, operands, |axis| !best.uses(axis)),
            factors: best,
            ..split
        }
    }

    /// The cuts of the factors if each operand in turn leads, with and without partial results.
    fn candidates(&self, mesh: &Mesh, op: &Op, held: &[&Sharding], is_term: bool) -> Vec<Sharding> {
        let is_cut = |at: &usize| held[*at].0.iter().any(|axes| !axes.is_empty());
        let mut candidates = Vec::new();
        for leader in (0..held.len()).filter(is_cut).take(MAX_LEADERS) {
            for is_reduced in [true, false] {
                let is_open = |factor: usize| match self.rule.factors[factor].kind {
                    Kind::Parallel => true,
                    Kind::Reduced(_) => is_reduced || self.must_reduce(op, factor, held, is_term),
                    Kind::Shifted => false,
                };
                let order = [leader].into_iter().chain(0..held.len());
                let factors =
                    follow(&self.rule, held, order, |factor, axes| match is_open(factor) {
                        true => mesh.dividing(axes, self.rule.factors[factor].extent),
                        false => &[],
                    });
                candidates.extend([self.with_spares(mesh, &factors, held[leader]), factors]);
            }
        }
        if candidates.is_empty() {
            vec![Sharding::replicated(self.rule.factors.len())]
        } else {
            candidates
        }
    }

    /// `factors`, with the cuts of `held` that they leave out moved to spare factors.
    fn with_spares(&self, mesh: &Mesh, factors: &Sharding, held: &Sharding) -> Sharding {
        let mut factors = factors.clone();
        for &axis in held.0.iter().flatten() {
            let has_room = |&&spare: &&usize| {
                self.rule.factors[spare].extent
                    % (mesh.count(&factors.0[spare]) * mesh.count(&[axis]))
                    == 0
            };
            if let Some(&spare) =
                self.rule.spare.iter().find(has_room).filter(|_| !factors.uses(axis))
            {
                factors.0[spare].push(axis);
            }
        }
        factors
    }

    /// A product does not gather a contracted factor that both its sides have cut alike, or if it is a term:
    /// its partial sums may meet others before they are sent, which its own cost does not show.
    fn must_reduce(&self, op: &Op, factor: usize, held: &[&Sharding], is_term: bool) -> bool {
        let cut = |side: usize| {
            self.rule.operand(side).find(|it| it.1 == factor).map(|(axis, _)| &held[side].0[axis])
        };
        matches!(op, Op::Dot(_) | Op::Conv(_)) && (is_term || cut(0) == cut(1))
    }

    /// In bytes that a device receives, or could in the time that it computes.
    fn cost(&self, mesh: &Mesh, graph: &Graph, node: &Node, held: &[&Sharding]) -> f64 {
        let operands = node.args.iter().zip(held).enumerate().map(|(at, (&arg, &held))| {
            let ty = graph.ty(arg);
            let bytes =
                Layout::of(held.clone()).bytes_to(&self.operand(&node.op, at, ty.rank()), ty, mesh);
            bytes * graph.ty(unbroadcast(graph, arg)).elements() as f64 / ty.elements() as f64
        });
        if node.op.has_several_results() {
            return operands.sum();
        }
        let result = self.result(node.ty.rank());
        let reduced = result.bytes_to(&Layout::of(result.sharding.clone()), &node.ty, mesh);
        // Only a product's work is worth sending more for.
        let is_product = matches!(node.op, Op::Dot(_) | Op::Conv(_));
        operands.sum::<f64>()
            + reduced
            + if is_product { self.work(mesh, graph, node) } else { 0.0 }
    }

    /// The bytes that a device could receive in the time that it computes its part.
    pub fn work(&self, mesh: &Mesh, graph: &Graph, node: &Node) -> f64 {
        let terms = match &node.op {
            Op::Dot(dot) => graph.ty(node.args[0]).elements_along(&dot.contract[0]),
            Op::Conv(_) => graph.ty(node.args[1]).dims[1..].iter().product(),
            _ => 1,
        };
        let devices: i64 = self.factors.0.iter().map(|axes| mesh.count(axes)).product();
        terms as f64 * node.ty.elements() as f64 / devices as f64 / WORK_OF_A_BYTE
    }

    /// Splits the op further, towards a result with the layout `wanted`. That needs only slices of the
    /// operands as it took them before.
    ///
    /// A broadcast is made anew in that layout, since its operand is less to send than its result.
    pub fn refine(&mut self, mesh: &Mesh, op: &Op, wanted: &Layout) {
        if matches!(op, Op::Broadcast { .. }) {
            self.factors = Sharding::replicated(self.factors.0.len());
        }
        self.terms.keep_for(wanted);
        for &(axis, factor) in &self.rule.result {
            if self.rule.factors[factor].kind == Kind::Parallel {
                let axes =
                    mesh.dividing(&wanted.sharding.0[axis], self.rule.factors[factor].extent);
                self.factors.extend_axis(factor, axes, |axis| !self.terms.axes.contains(&axis));
            }
        }
    }

    /// The layout in which the op takes an operand.
    pub fn operand(&self, op: &Op, operand: usize, rank: usize) -> Layout {
        // Each device adds its own updates to a scatter's table, so the table must count only once.
        let is_table = operand == 0 && matches!(op, Op::IndexedUpdate { .. });
        let terms = if is_table { self.result(rank).partial } else { self.terms.taken_by(operand) };
        Layout::partial(
            spread(&self.factors, self.rule.operand(operand), rank),
            terms,
            ReduceOp::Sum,
        )
    }

    pub fn result(&self, rank: usize) -> Layout {
        let (mut partial, mut reduction) = (self.terms.axes.clone(), ReduceOp::Sum);
        for (factor, axes) in self.rule.factors.iter().zip(&self.factors.0) {
            if let Kind::Reduced(op) = factor.kind {
                partial.extend_from_slice(axes);
                reduction = op;
            }
        }
        let sharding = spread(&self.factors, self.rule.result.iter().copied(), rank);
        Layout::partial(sharding, partial, reduction)
    }

    /// The sharding that a result inherits from those of the operands, whatever it costs and whether or
    /// not it divides the extents. Broadcasts yield to the other operands, and later operands to earlier ones.
    pub fn natural(
        &self,
        graph: &Graph,
        args: &[NodeId],
        operands: &[&Sharding],
        rank: usize,
    ) -> Sharding {
        let mut order: Vec<usize> = (0..args.len()).collect();
        order.sort_by_key(|&at| unbroadcast(graph, args[at]) != args[at]);
        let factors = follow(&self.rule, operands, order.into_iter(), |factor, axes| {
            if matches!(self.rule.factors[factor].kind, Kind::Reduced(_)) { &[] } else { axes }
        });
        spread(&factors, self.rule.result.iter().copied(), rank)
    }
}

fn unbroadcast(graph: &Graph, id: NodeId) -> NodeId {
    let node = graph.node(id);
    if matches!(node.op, Op::Broadcast { .. }) { node.args[0] } else { id }
}

/// Gives each factor the cuts that `admit` takes from the operands, where those earlier in `order` have
/// left them free.
fn follow<'a>(
    rule: &Rule,
    operands: &[&'a Sharding],
    order: impl Iterator<Item = usize>,
    admit: impl Fn(usize, &'a [usize]) -> &'a [usize],
) -> Sharding {
    let mut factors = Sharding::replicated(rule.factors.len());
    for operand in order {
        for (axis, factor) in rule.operand(operand) {
            factors.extend_axis(factor, admit(factor, &operands[operand].0[axis]), |_| true);
        }
    }
    factors
}

/// The sharding of a tensor whose `axes` have these factors. Of an axis's factors at most one is cut.
fn spread(factors: &Sharding, axes: impl Iterator<Item = (usize, usize)>, rank: usize) -> Sharding {
    let mut sharding = Sharding::replicated(rank);
    axes.for_each(|(axis, factor)| sharding.0[axis].extend_from_slice(&factors.0[factor]));
    sharding
}
