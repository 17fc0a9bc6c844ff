//! A fusion group, which becomes one kernel: an iteration domain, and the graph nodes that it
//! computes or loads.
//!
//! A group starts as a map over its result, and can take one of two further forms: rows, once it
//! takes in a reduction, or a contraction, once it takes in a dot or a convolution. A contraction
//! that is attention takes in one more dot, its scores.

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Axis, MAX_HEAD, Reindexing, Role};
use rexla_ir::{Graph, Index, Node, NodeId, Op};
use rustc_hash::FxHashSet;

use super::access::{Access, Read, inner_dims, reads};
use crate::attention::Attention;

/// A smaller factor stays in cache, where a product reads it faster than it computes it. Guessed.
const MIN_STREAMED_FACTOR: i64 = 1 << 20;

/// Derived: the narrowest panel of a GEMM on the CPU, which is no wider than a GPU's tiles.
const MAX_THIN_SIDE: i64 = 16;

/// A position in a group's list of distinct accesses.
pub(crate) type AccessId = usize;

/// A node at one access.
pub(crate) type Element = (NodeId, AccessId);

/// A [`Read`] whose accesses are in the group's list.
#[derive(Clone, Copy)]
pub(crate) struct Operand {
    pub element: Element,
    pub guard: AccessId,
}

pub(crate) struct Member {
    pub element: Element,
    /// `None` if the element is loaded from the node's buffer.
    pub operands: Option<Vec<Operand>>,
}

/// Where in the root's buffer a group's value goes.
pub(crate) enum Destination {
    Whole,
    /// One operand's share of a concatenation.
    Part {
        axis: usize,
        start: i64,
    },
    /// The window of an update slice, given by these clamped starts.
    Update(Vec<(usize, Element)>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Map,
    Rows,
    Contract,
    Chain,
}

pub(crate) struct Group {
    /// The node whose buffer this group writes.
    pub root: NodeId,
    /// What it writes there. The access covers that tensor once.
    pub value: Element,
    pub destination: Destination,
    /// Further nodes whose whole buffers it writes.
    pub more_results: Vec<Element>,
    pub axes: Vec<Axis>,
    pub accesses: Vec<Access>,
    /// Each member comes before those that it reads.
    pub members: Vec<Member>,
    /// The nodes that the group would load if it took in no more.
    pub inputs: FxHashSet<NodeId>,
    /// How many members are computed, other than views.
    pub op_count: usize,
    pub view_count: usize,
    /// How many points compute one element of a concatenation's parts, if it is read in step.
    pub parts_in_step: i64,
    pub attention: Option<Attention>,
    pub(super) form: Form,
}

impl Group {
    /// A map over all of `value`.
    pub fn new(graph: &Graph, root: NodeId, value: NodeId, destination: Destination) -> Self {
        let mut axes = Vec::new();
        let coordinates = append_axes(&mut axes, &graph.ty(value).dims, Role::Outer);
        Self {
            root,
            value: (value, 0),
            destination,
            more_results: Vec::new(),
            axes,
            accesses: vec![Access { coordinates, bounds: Vec::new() }],
            members: Vec::new(),
            inputs: FxHashSet::default(),
            op_count: 0,
            view_count: 0,
            parts_in_step: 1,
            attention: None,
            form: Form::Map,
        }
    }

    pub fn intern(&mut self, read: Read) -> Operand {
        let mut id_of = |access: Access| {
            self.accesses.iter().position(|known| *known == access).unwrap_or_else(|| {
                self.accesses.push(access);
                self.accesses.len() - 1
            })
        };
        Operand { element: (read.node, id_of(read.access)), guard: id_of(read.guard) }
    }

    pub fn points(&self) -> i64 {
        self.span((0..self.axes.len()).collect())
    }

    /// Whether computing `node` here would evaluate it markedly more often than it has elements.
    /// Devices hoist what does not depend on the inner axes, and what depends on no axis.
    /// Parts in step are unrolled in the end, but only around elementwise work.
    pub fn repeats(&self, node: &Node, access: AccessId) -> bool {
        let is_heavy = matches!(node.op, Op::Reduce(..) | Op::Dot(_) | Op::Conv(_));
        let used = self.accesses[access].axes();
        let inner = self.with_role(Role::Inner);
        let (right, depth) = (self.with_role(Role::Right), self.with_role(Role::Depth));
        let hoisted = match used.intersects(inner) {
            _ if used.intersects(depth) => 1,
            false => self.span(inner | depth),
            true if self.has_scores() && !used.intersects(right) => self.span(right | depth),
            true => 1,
        };
        let elements = node.ty.elements() * if is_heavy { 1 } else { self.parts_in_step };
        self.points() / hoisted > elements + elements / 4
    }

    /// Whether `node` is a large factor of a product whose other side is thin. A device computes each
    /// of its elements once for that whole side, so storing it would only cost a trip to memory.
    pub fn streams(&self, node: &Node, access: AccessId) -> bool {
        let elements = node.ty.elements();
        self.is_plain_product()
            && self.accesses[access].axes().intersects(self.with_role(Role::Inner))
            && elements >= MIN_STREAMED_FACTOR
            && self.points() / elements <= MAX_THIN_SIDE
    }

    pub fn is_plain_product(&self) -> bool {
        self.form == Form::Contract && self.attention.is_none()
    }

    pub fn has_rows(&self) -> bool {
        self.form == Form::Rows
    }

    pub fn has_scores(&self) -> bool {
        self.attention.is_some() || self.form == Form::Chain
    }

    /// Whether the group has scores, and `access` moves with both the queries and the keys.
    pub fn spans_scores(&self, access: AccessId) -> bool {
        self.has_scores() && {
            let used = self.accesses[access].axes();
            [Role::Left, Role::Inner].iter().all(|&role| used.intersects(self.with_role(role)))
        }
    }

    /// Makes rows of the axes along which `access` is broadcast, if they span `length` points. The
    /// node is then evaluated once for each row.
    pub fn try_rows(&mut self, node: &Node, access: AccessId, length: i64) -> bool {
        if self.form != Form::Map || !self.accesses[access].bounds.is_empty() {
            return false;
        }
        while self.split_for(&[self.accesses[access].clone()]) {}
        let all: AxisSet = (0..self.axes.len()).collect();
        let along = all.without(self.accesses[access].axes());
        let fits = self.span(along) == length && self.points() / length <= node.ty.elements();
        if fits {
            along.iter().for_each(|axis| self.axes[axis].role = Role::Inner);
            self.form = Form::Rows;
        }
        fits
    }

    /// Takes in a reduction, if it can be done once for each of the group's rows or points.
    pub fn try_reduce(
        &mut self,
        graph: &Graph,
        node: &Node,
        access: AccessId,
    ) -> Option<Vec<Read>> {
        let dims = inner_dims(graph, node);
        let length = dims.iter().product();
        if !self.accesses[access].bounds.is_empty()
            || (self.repeats(node, access) && !self.try_rows(node, access, length))
        {
            return None;
        }
        if self.form == Form::Map {
            append_axes(&mut self.axes, &dims, Role::Inner);
            self.form = Form::Rows;
        }
        let inner = self.with_role(Role::Inner);
        let at = &self.accesses[access];
        let fits =
            self.form == Form::Rows && self.span(inner) == length && !at.axes().intersects(inner);
        fits.then(|| reads(graph, node, at, &self.position(Role::Inner, &dims)))
    }

    /// Takes in a dot or a convolution, unless that would lose it the reuse of its operands. An axis
    /// is `Left` or `Right` if only that operand moves along it. If the dot ends `attention`, and
    /// that fits a kernel, it reads the logits and the values in place of its operands, and then the
    /// weights if they are scaled.
    pub fn try_contract(
        &mut self,
        graph: &Graph,
        id: NodeId,
        access: AccessId,
        attention: Option<Attention>,
    ) -> Option<Vec<Read>> {
        let node = graph.node(id);
        if self.form != Form::Map
            || !self.accesses[access].bounds.is_empty()
            || self.repeats(node, access)
        {
            return None;
        }
        let dims = inner_dims(graph, node);
        append_axes(&mut self.axes, &dims, Role::Inner);
        let mut operands = self.factors(graph, node, access, Role::Inner, &dims);
        if let Some(found @ Attention { weights_side, logits, .. }) = attention {
            let [weights, values] =
                [weights_side, 1 - weights_side].map(|side| operands[side].access.axes());
            let features = self.span(values.without(weights));
            let own = graph.ty(node.args[1 - weights_side]).elements()
                / dims.iter().product::<i64>()
                / batch_size(node);
            if features == own && (2..=MAX_HEAD).contains(&features) {
                operands.swap(0, weights_side);
                let weights = Read::whole(operands[0].node, operands[0].access.clone());
                operands.extend(found.scaled_softmax.map(|_| weights));
                operands[0].node = logits;
                self.attention = Some(found);
            }
        }
        let [left, right] = [0, 1].map(|side| operands[side].access.axes());
        let left = left | operands[0].guard.axes();
        let outer = self.with_role(Role::Outer);
        let role = |axis: usize| match (left.contains(axis), right.contains(axis)) {
            (true, false) => Role::Left,
            (false, true) => Role::Right,
            _ => Role::Outer,
        };
        let shared = self.span(outer.iter().filter(|&axis| role(axis) == Role::Outer).collect());
        if self.value.0 != id && shared > batch_size(node) {
            self.axes.retain(|axis| axis.role != Role::Inner);
            self.attention = None;
            return None;
        }
        outer.iter().for_each(|axis| self.axes[axis].role = role(axis));
        self.form = Form::Contract;
        Some(operands)
    }

    /// Takes in the scores of the group's attention, and reads the queries and then the keys. An axis
    /// along which the keys change is no longer one of queries alone.
    pub fn score(&mut self, graph: &Graph, access: AccessId) -> Vec<Read> {
        let Attention { scores, keys_side, .. } =
            self.attention.expect("only attention has scores");
        let node = graph.node(scores);
        let dims = inner_dims(graph, node);
        append_axes(&mut self.axes, &dims, Role::Depth);
        let mut operands = self.factors(graph, node, access, Role::Depth, &dims);
        operands.swap(1, keys_side);
        for axis in operands[1].access.axes().iter() {
            if self.axes[axis].role == Role::Left {
                self.axes[axis].role = Role::Outer;
            }
        }
        operands
    }

    /// Makes a statistic of the attention's softmax a further result.
    pub fn add_statistic(&mut self, graph: &Graph, id: NodeId) -> AccessId {
        let Op::Reduce(_, keys) = &graph.node(id).op else {
            unreachable!("a statistic is a reduction")
        };
        let logits = self.logits().access.coordinates.into_iter().enumerate();
        let coordinates =
            logits.filter(|(axis, _)| !keys.contains(axis)).map(|(_, it)| it).collect();
        let element =
            self.intern(Read::whole(id, Access { coordinates, bounds: Vec::new() })).element;
        self.more_results.push(element);
        element.1
    }

    /// The attention's read of its logits.
    pub fn logits(&self) -> Read {
        let sum = self.attention.map(|it| it.weighted_sum);
        let member = self.members.iter().find(|member| Some(member.element.0) == sum);
        let (node, access) =
            member.and_then(|it| it.operands.as_ref()).expect("it is attention")[0].element;
        Read::whole(node, self.accesses[access].clone())
    }

    pub fn results(&self) -> impl Iterator<Item = Element> {
        [self.value].into_iter().chain(self.more_results.iter().copied())
    }

    /// The reads of a contraction that sums over the axes of `role`, after the splits that simplify
    /// them.
    fn factors(
        &mut self,
        graph: &Graph,
        node: &Node,
        access: AccessId,
        role: Role,
        dims: &[i64],
    ) -> Vec<Read> {
        loop {
            let operands = reads(graph, node, &self.accesses[access], &self.position(role, dims));
            if !self.split_for(&[0, 1].map(|side| operands[side].access.clone())) {
                return operands;
            }
        }
    }

    pub(super) fn with_role(&self, role: Role) -> AxisSet {
        (0..self.axes.len()).filter(|&axis| self.axes[axis].role == role).collect()
    }

    fn span(&self, axes: AxisSet) -> i64 {
        axes.iter().fold(1, |points, axis| self.axes[axis].extent.saturating_mul(points))
    }

    /// The position along the axes of `role`, as coordinates in a space of the extents `dims`.
    pub(super) fn position(&self, role: Role, dims: &[i64]) -> Vec<Index> {
        let inner = self.with_role(role).iter().map(|axis| (axis, self.axes[axis].extent));
        let flat = inner.fold(Index::default(), |flat, (axis, extent)| {
            flat * extent + Index::axis(axis, extent)
        });
        flat.delinearize(dims)
    }

    /// Splits one axis if that simplifies one of `accesses`, and says whether it did.
    fn split_for(&mut self, accesses: &[Access]) -> bool {
        let indices = accesses.iter().flat_map(Access::indices);
        let Some(split) = Reindexing::helpful_split(&self.axes, indices) else { return false };
        for index in self.accesses.iter_mut().flat_map(Access::indices_mut) {
            *index = split.apply(index);
        }
        self.axes = split.axes;
        true
    }
}

/// Adds an axis for each of `dims` above 1, and returns the position along each of `dims`.
pub(super) fn append_axes(axes: &mut Vec<Axis>, dims: &[i64], role: Role) -> Vec<Index> {
    let position = |&extent: &i64| {
        let position = Index::axis(axes.len(), extent);
        axes.extend((extent > 1).then_some(Axis { extent, role }));
        position
    };
    dims.iter().map(position).collect()
}

/// The number of independent GEMMs in a dot or a convolution.
fn batch_size(node: &Node) -> i64 {
    match &node.op {
        Op::Dot(dot) => node.ty.dims[..dot.batch[0].len()].iter().product(),
        Op::Conv(conv) => conv.feature_groups.saturating_mul(conv.batch_groups),
        _ => 1,
    }
}
