//! Producer-consumer fusion, which keeps intermediate results out of memory. One walk from a
//! graph's outputs to its inputs decides where each node is computed.
//!
//! When the walk reaches a node, all its consumers are in groups, and each has said which element it
//! wants as a function of its group's axes. The node is then either *inlined* into those groups, or
//! *stored*: it gets a buffer and a group of its own, and the consumers load it.
//!
//! - A view (movement, an iota, a widening conversion) is inlined for any number of consumers.
//! - Any other op is inlined if all consumers want the same element in the same group, and that
//!   does not compute it over and over.
//! - A reduction that is broadcast back along axes of its own length makes rows of those axes. So
//!   softmax and the norms are one kernel each, and no pattern names them.
//! - What dequantises an operand of a dot is inlined into every product that uses it.
//! - Attention and its gradient are the one structure that is recognised. Their scores and masks are
//!   computed in place, however many kernels use them, and those kernels may have several results.

mod access;
mod chain;
mod dequantization;
mod early_reads;
mod group;
mod kind;
mod recognized;

use rexla_ir::kernel::Role;
use rexla_ir::limits::MAX_ELEMENTS;
use rexla_ir::{Atom, BinaryOp, Graph, Index, Node, NodeId, Op};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::Target;
use crate::attention::{Recognized, recognize};
use crate::simplify::literal;
pub(crate) use access::{Access, inner_dims, reads, starts};
use access::{Read, reads_in_step};
pub(crate) use dequantization::dequantizing_nodes;
use dequantization::stacks_fields;
pub(crate) use early_reads::early_reads;
use group::{AccessId, Form, Member};
pub(crate) use group::{Destination, Element, Group, Operand};
use kind::{MAX_INLINED_PARTS, is_cheap, is_contraction, parts_share_work};
pub(crate) use kind::{is_alias, is_opaque, is_view, stored_operands};

/// An access with more atoms than this is not passed on: its node is stored, and indexing starts
/// anew. Guessed.
const MAX_ACCESS_SIZE: usize = 96;

/// The groups that compute `graph`, ordered by root from last to first. `live` marks the nodes that
/// are needed, and `must_store` those that need a buffer whatever uses them.
pub(crate) fn fuse(
    graph: &Graph,
    live: &[bool],
    must_store: Vec<bool>,
    early_reads: &FxHashMap<NodeId, NodeId>,
    target: &Target,
) -> Vec<Group> {
    let count = graph.node_count();
    let found = recognize(graph, live, target);
    let results = found
        .chains
        .iter()
        .enumerate()
        .flat_map(|(at, chain)| chain.results.iter().map(move |&(id, _)| (id, at)));
    let mut fuser = Fuser {
        found: &found,
        chain_of: results.collect(),
        chain_groups: vec![None; found.chains.len()],
        attention_groups: FxHashMap::default(),
        is_costly: vec![false; count],
        dequantizes: dequantizing_nodes(graph),
        graph,
        target,
        groups: Vec::new(),
        uses: vec![SmallVec::new(); count],
        must_store,
        early_reads,
        consumers: vec![0; count],
        row_lengths: vec![None; count],
    };
    let live_nodes = || graph.nodes().filter(|(id, _)| live[id.index()]);
    live_nodes().for_each(|(id, node)| fuser.survey(id, node));
    for id in graph.outputs() {
        fuser.must_store[id.index()] = true;
        fuser.consumers[id.index()] += 1;
    }
    found.whole.iter().for_each(|id| fuser.must_store[id.index()] = true);
    live_nodes().rev().for_each(|(id, node)| fuser.place(id, node));
    fuser.groups
}

/// A group's position, and the element of a node that it wants.
type Use = (usize, AccessId);

struct Fuser<'a> {
    graph: &'a Graph,
    target: &'a Target,
    groups: Vec<Group>,
    uses: Vec<SmallVec<[Use; 2]>>,
    must_store: Vec<bool>,
    early_reads: &'a FxHashMap<NodeId, NodeId>,
    consumers: Vec<u32>,
    /// For a reduction, and for elementwise work on its result, the length of the reduced rows.
    row_lengths: Vec<Option<i64>>,
    /// Whether costly work lies behind a node at its full size, as behind dropout's mask.
    is_costly: Vec<bool>,
    dequantizes: Vec<bool>,
    found: &'a Recognized,
    /// The chain that stores a node, each chain's group once it is open, and the group of each
    /// attention's weighted sum.
    chain_of: FxHashMap<NodeId, usize>,
    chain_groups: Vec<Option<usize>>,
    attention_groups: FxHashMap<NodeId, usize>,
}

impl Fuser<'_> {
    /// The forward pass, which gathers what the walk needs to know about a node's producers.
    fn survey(&mut self, id: NodeId, node: &Node) {
        node.args.iter().for_each(|arg| self.consumers[arg.index()] += 1);
        self.is_costly[id.index()] = match node.op {
            Op::Parameter(_) | Op::Const(..) | Op::Result(_) | Op::Broadcast { .. } => false,
            _ if is_cheap(node) || is_view(self.graph, node) => {
                node.args.iter().any(|arg| self.is_costly[arg.index()])
            }
            _ => true,
        };
        self.row_lengths[id.index()] = match node.op {
            Op::Reduce(..) => Some(inner_dims(self.graph, node).iter().product()),
            ref op if op.is_elementwise() || matches!(op, Op::Reshape(_)) => {
                node.args.iter().find_map(|arg| self.row_lengths[arg.index()])
            }
            _ => None,
        };
    }

    fn place(&mut self, id: NodeId, node: &Node) {
        let mut uses = std::mem::take(&mut self.uses[id.index()]);
        let own = self.as_result(id);
        uses.extend(own);
        uses.sort_unstable();
        uses.dedup();
        if own.is_some() {
            for at @ (group, access) in uses {
                if !((own == Some(at) || self.recomputes(id, at)) && self.try_compute(id, node, at))
                {
                    self.groups[group]
                        .members
                        .push(Member { element: (id, access), operands: None });
                }
            }
            return;
        }
        let is_late = |&writer: &NodeId| uses.iter().any(|&(at, _)| self.groups[at].root > writer);
        let is_early = self.early_reads.get(&id).is_some_and(is_late);
        if !is_early {
            uses.retain(|&mut at| {
                !(self.dequantizes_for(id, at)
                    && self.fits(node, at, 1)
                    && self.try_compute(id, node, at))
            });
        }
        let must_store = self.must_store[id.index()] || is_opaque(node) || is_early;
        if !must_store && (uses.is_empty() || self.try_inline(id, node, &uses)) {
            return;
        }
        for (group, access) in uses {
            self.groups[group].members.push(Member { element: (id, access), operands: None });
        }
        self.store(id, node);
    }

    fn try_inline(&mut self, id: NodeId, node: &Node, uses: &[Use]) -> bool {
        // Neither can be refused, or the kernel would be left without its dots.
        if uses.iter().all(|&at| self.recomputes(id, at) || self.leads_to_a_result(id, at)) {
            return uses.iter().all(|&at| self.try_compute(id, node, at));
        }
        let Group { form, accesses, .. } = &self.groups[uses[0].0];
        let is_in_epilogue = *form == Form::Contract
            && !accesses[uses[0].1]
                .axes()
                .intersects(self.groups[uses[0].0].with_role(Role::Inner));
        let is_apart = uses.len() > 1 || *form == Form::Rows || is_in_epilogue;
        if is_apart && self.reorders_a_contraction(node) {
            return false;
        }
        if uses.iter().any(|&at| self.breaks_up_windows(node, at)) {
            return false;
        }
        if is_view(self.graph, node)
            || self.is_mask(id, node, uses)
            || self.only_selects_parts(node, uses)
        {
            let mut by_group = uses.chunk_by(|a, b| a.0 == b.0);
            let fits = by_group.all(|all| all.iter().all(|&at| self.fits(node, at, all.len())));
            return fits && uses.iter().all(|&at| self.try_compute(id, node, at));
        }
        let &[at @ (group, access)] = uses else { return false };
        if !self.fits(node, at, 1) {
            return false;
        }
        if self.groups[group].has_rows() && self.ends_a_contraction(node) {
            return false;
        }
        let group = &mut self.groups[group];
        // Only a kernel that takes whole parts can do their shared work once for all of them.
        let is_cropped = |axis: usize| {
            let (first, last) = group.accesses[access].coordinates[axis].range();
            let kept = last - first + 1;
            let extent = node.ty.dims[axis];
            extent / 2 < kept && kept < extent && group.points() > self.target.small_kernel
        };
        let worthwhile = match node.op {
            Op::Parameter(_) | Op::Const(..) | Op::Result(_) | Op::UpdateSlice => false,
            Op::Parts | Op::FromParts => false,
            Op::Concat(_) if node.args.len() > MAX_INLINED_PARTS => false,
            Op::Concat(axis) if is_cropped(axis) && parts_share_work(self.graph, node) => false,
            Op::Reduce(..) | Op::Dot(_) | Op::Conv(_) => true,
            _ => {
                let row_length = self.row_lengths[id.index()];
                !group.repeats(node, access)
                    || group.streams(node, access)
                    || row_length.is_some_and(|length| group.try_rows(node, access, length))
                    || node.ty.elements() == 1
                    || group.points() <= self.target.small_kernel
            }
        };
        worthwhile && self.try_compute(id, node, at)
    }

    /// Whether the node dequantises a factor of some product, and this use is in a product.
    fn dequantizes_for(&self, id: NodeId, (group, _): Use) -> bool {
        self.dequantizes[id.index()] && self.groups[group].is_plain_product()
    }

    /// Whether a convolution would have to compute each element of its windows, and could not copy them:
    /// where it slides over axes that a reshape has joined, as after upsampling, or over padding that is
    /// not 0. Each element is read many times, so a pass that stores them costs less.
    fn breaks_up_windows(&self, node: &Node, (group, access): Use) -> bool {
        let group = &self.groups[group];
        if !group.is_plain_product() || node.ty.elements() <= self.target.small_kernel {
            return false;
        }
        let inner = group.with_role(Role::Inner);
        let slides = |index: &Index| {
            index.axes().intersects(inner) && !index.axes().without(inner).is_empty()
        };
        let mut coordinates = group.accesses[access].coordinates.iter();
        match node.op {
            Op::Pad(_) => {
                literal(self.graph, node.args[1]).is_none_or(|fill| fill.bits != 0)
                    && coordinates.any(slides)
            }
            Op::Transpose(_) | Op::Broadcast { .. } | Op::Slice { .. } | Op::Reverse(_) => {
                let mut terms = coordinates.flat_map(Index::terms);
                terms.any(|(atom, _)| matches!(atom, Atom::Mod(dividend, _) if slides(dividend)))
            }
            _ => false,
        }
    }

    /// Whether the node is a transpose of a contraction that nothing else uses. The contraction can
    /// store its result in any order, and all who read it then do so in their own.
    fn reorders_a_contraction(&self, node: &Node) -> bool {
        matches!(node.op, Op::Transpose(_))
            && self.consumers[node.args[0].index()] == 1
            && is_contraction(self.graph.node(node.args[0]))
    }

    /// Whether the node adds something to a contraction that nothing else uses, perhaps after a bias. A
    /// reduction cannot take the contraction in, so the sum is better stored, as the contraction's
    /// epilogue.
    fn ends_a_contraction(&self, node: &Node) -> bool {
        let terms = |sum: &Node| {
            let args = if sum.op == Op::Binary(BinaryOp::Add) {
                sum.args.clone()
            } else {
                SmallVec::new()
            };
            args.into_iter()
                .filter(|arg| self.consumers[arg.index()] == 1)
                .map(|arg| self.graph.node(arg))
        };
        terms(node).any(|term| is_contraction(term) || terms(term).any(is_contraction))
    }

    /// Whether the node is cheap, and only attention wants it, for each query and key.
    fn is_mask(&self, id: NodeId, node: &Node, uses: &[Use]) -> bool {
        is_cheap(node)
            && !self.is_costly[id.index()]
            && uses.iter().all(|&(group, access)| self.groups[group].spans_scores(access))
    }

    /// Whether the node is a short concatenation of which each use reaches one part, as a view
    /// would. Parts that share work must still meet in one kernel, or all they share would be stored.
    fn only_selects_parts(&self, node: &Node, uses: &[Use]) -> bool {
        if !matches!(node.op, Op::Concat(_)) || node.args.len() > MAX_INLINED_PARTS {
            return false;
        }
        let selection = |&(group, access): &Use| {
            let parts = reads(self.graph, node, &self.groups[group].accesses[access], &[]);
            <[Read; 1]>::try_from(parts).ok().map(|[part]| (group, part.access))
        };
        let Some(all) = uses.iter().map(selection).collect::<Option<Vec<_>>>() else {
            return false;
        };
        all.iter().all(|one| *one == all[0]) || !parts_share_work(self.graph, node)
    }

    /// Whether a group has room for `copies` more members like this one.
    fn fits(&self, node: &Node, (group, access): Use, copies: usize) -> bool {
        let group = &self.groups[group];
        let inputs = node.args.iter().filter(|&&arg| self.needs_buffer(arg)).count();
        // Views have a budget of their own, or a full kernel would store its broadcast constants.
        let (ops, views) = (group.op_count, group.view_count);
        let has_room = match is_view(self.graph, node) {
            true => views + copies <= 2 * (self.target.max_nodes - 1),
            false => ops + copies <= self.target.max_nodes,
        };
        has_room
            && !self.could_overflow(node, &group.accesses[access])
            && (inputs <= 1 || group.inputs.len() + inputs - 1 <= self.target.max_inputs)
            && group.accesses[access].indices().map(Index::size).sum::<usize>() <= MAX_ACCESS_SIZE
    }

    /// Whether padding takes `at` so far outside the node that an operand's strides could carry an
    /// index past 64 bits.
    fn could_overflow(&self, node: &Node, at: &Access) -> bool {
        !at.bounds.is_empty() && {
            let overshoot = at.coordinates.iter().zip(&node.ty.dims).map(|(coordinate, dim)| {
                let (least, greatest) = coordinate.range();
                greatest.max(-least) / dim + 1
            });
            let largest = node.args.iter().map(|&arg| self.graph.ty(arg).elements()).max();
            overshoot.max().unwrap_or(1).saturating_mul(largest.unwrap_or(1)) > MAX_ELEMENTS << 6
        }
    }

    /// Makes the node a member of a group. Only a reduction or a contraction can be refused.
    fn try_compute(&mut self, id: NodeId, node: &Node, (at, access): Use) -> bool {
        let is_view = is_view(self.graph, node);
        let in_step = match self.dequantizes_for(id, (at, access)) {
            true => stacks_fields(self.graph, node),
            false => parts_share_work(self.graph, node),
        };
        let is_recomputed = self.recomputes(id, (at, access));
        let weights_side =
            usize::from(node.args.get(1).is_some_and(|&arg| self.recomputes(arg, (at, access))));
        let is_chained_sum = self.leads_to_a_result(id, (at, access));
        let group = &mut self.groups[at];
        let reads = match node.op {
            Op::Concat(axis) if in_step => {
                let reads = reads_in_step(self.graph, node, axis, &group.accesses[access]);
                group.parts_in_step = group.parts_in_step.max(reads.len() as i64);
                Some(reads)
            }
            _ if group.attention.is_some_and(|found| found.scaled_softmax == Some(id)) => {
                Some(Vec::new())
            }
            Op::Reduce(..) if group.more_results.contains(&(id, access)) => {
                Some(vec![group.logits()])
            }
            Op::Reduce(..) => group.try_reduce(self.graph, node, access),
            Op::Dot(_) if group.attention.is_some_and(|found| found.scores == id) => {
                Some(group.score(self.graph, access))
            }
            Op::Dot(_) if group.form == Form::Chain && is_recomputed => {
                Some(group.chained_scores(self.graph, node, access))
            }
            Op::Dot(_) if is_chained_sum => {
                Some(group.chained_sum(self.graph, node, access, weights_side))
            }
            Op::Dot(_) | Op::Conv(_) => {
                let reads = group.try_contract(
                    self.graph,
                    id,
                    access,
                    self.found.attention.get(&id).copied(),
                );
                self.attention_groups.extend(group.attention.map(|found| (found.weighted_sum, at)));
                reads
            }
            _ => Some(reads(self.graph, node, &group.accesses[access], &[])),
        };
        let Some(reads) = reads else { return false };
        if is_view {
            group.view_count += 1;
        } else {
            group.op_count += 1;
        }
        group.inputs.remove(&id);
        for &operand in stored_operands(node) {
            group.inputs.insert(operand);
            self.must_store[operand.index()] = true;
        }
        let operands = Some(reads.into_iter().map(|read| self.request(at, read)).collect());
        self.groups[at].members.push(Member { element: (id, access), operands });
        true
    }

    /// Notes that a group wants an element of a node that the walk has yet to reach.
    fn request(&mut self, group: usize, read: Read) -> Operand {
        let operand = self.groups[group].intern(read);
        let (id, access) = operand.element;
        if self.needs_buffer(id) {
            self.groups[group].inputs.insert(id);
            self.uses[id.index()].push((group, access));
        }
        operand
    }

    /// A constant of one element is written into each kernel that uses it.
    fn needs_buffer(&self, id: NodeId) -> bool {
        self.graph.node(id).as_literal().is_none()
    }

    /// Arranges for the node to have a buffer.
    fn store(&mut self, id: NodeId, node: &Node) {
        let is_large =
            || node.ty.elements() > self.target.small_kernel && !parts_share_work(self.graph, node);
        match node.op {
            Op::Parameter(_) | Op::Const(..) | Op::Result(_) => {}
            _ if is_alias(node) || is_opaque(node) => {
                node.args.iter().for_each(|arg| self.must_store[arg.index()] = true);
            }
            Op::UpdateSlice => self.store_update(id, node),
            Op::Concat(axis) if is_large() || node.args.len() > MAX_INLINED_PARTS => {
                let mut start = 0;
                for &part in &node.args {
                    self.open_copy(id, part, Destination::Part { axis, start });
                    start += self.graph.ty(part).dims[axis];
                }
            }
            _ => {
                self.groups.push(Group::new(self.graph, id, id, Destination::Whole));
                let computed = self.try_compute(id, node, (self.groups.len() - 1, 0));
                assert!(computed, "a new group takes any op at its own elements");
            }
        }
    }

    /// An update writes into its operand's buffer, so its kernel must not read that buffer. If
    /// anything else consumes the operand, the update and the starts are therefore stored first.
    fn store_update(&mut self, id: NodeId, node: &Node) {
        let (whole, update) = (node.args[0], node.args[1]);
        let is_shared = self.consumers[whole.index()] > 1 || is_alias(self.graph.node(whole));
        let stored = if is_shared { &node.args[..] } else { &node.args[..1] };
        stored.iter().for_each(|arg| self.must_store[arg.index()] = true);
        let group = self.open_copy(id, update, Destination::Whole);
        let starts = starts(self.graph, node, &self.graph.ty(update).dims)
            .map(|(axis, start)| (axis, self.request(group, Read::scalar(start)).element));
        self.groups[group].destination = Destination::Update(starts.collect());
    }

    /// Opens a group that writes all of `value` to a part of the buffer of `root`.
    fn open_copy(&mut self, root: NodeId, value: NodeId, destination: Destination) -> usize {
        let group = Group::new(self.graph, root, value, destination);
        let read = Read::whole(value, group.accesses[0].clone());
        self.groups.push(group);
        self.request(self.groups.len() - 1, read);
        self.groups.len() - 1
    }
}
