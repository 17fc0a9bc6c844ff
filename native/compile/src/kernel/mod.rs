//! Turns a fused group into a kernel and the list of buffers that it reads.

mod body;
mod convert;
pub(crate) mod gemv;
mod merge;
mod normalize;
mod unroll;

use std::sync::Arc;

use rexla_ir::graph::Origin;
use rexla_ir::kernel::{Buffer, Role, Scalar, Skeleton, Store, ValueId};
use rexla_ir::{Atom, DType, Error, Graph, Index, Kernel, Node, NodeId, Op};
use rustc_hash::FxHashMap;

use crate::fuse::{Access, Destination, Element, Group, Operand, starts};
pub(crate) use body::{Body, stored_as};
pub(crate) use merge::{Member, merge, merge_siblings, reads_in_step};

/// A concatenation of more parts than this gives each part's start at run time, so that parts of
/// one shape share a kernel. Guessed.
const MAX_PARTS_WITH_OWN_KERNELS: usize = 8;

/// A buffer that a kernel reads.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Input {
    Node(NodeId),
    /// One `s64`.
    Offset(i64),
}

/// A kernel whose buffers are `inputs` and then those that it writes.
#[derive(Clone)]
pub(crate) struct Launch {
    pub kernel: Arc<Kernel>,
    pub inputs: Vec<Input>,
    /// The names of the ops that it computes, views aside.
    pub ops: Vec<&'static str>,
    /// Where those ops came from, with repeats.
    pub origins: Vec<Origin>,
}

/// `storage` gives, for each node, the node whose buffer it shares.
pub(crate) fn build(graph: &Graph, storage: &[NodeId], group: &Group) -> Result<Launch, Error> {
    let mut emitter = Emitter {
        graph,
        storage,
        group,
        body: Body::default(),
        values: FxHashMap::default(),
        inputs: Vec::new(),
    };
    let (mut ops, mut origins) = (Vec::new(), Vec::new());
    for member in group.members.iter().rev() {
        let (id, access) = member.element;
        let (node, access) = (graph.node(id), &group.accesses[access]);
        let value = match &member.operands {
            None => emitter.load(id, access),
            Some(operands) => emitter.compute(id, access, operands),
        };
        emitter.values.insert(member.element, value);
        if member.operands.is_some() && !matches!(node.op, Op::Broadcast { .. } | Op::Reshape(_)) {
            ops.push(node.op.name());
            // All layers share an iota, which has the origin of the first.
            origins.extend(graph.origin(id).filter(|_| !node.args.is_empty()));
        }
    }
    let root = graph.node(group.root);
    if !matches!(group.destination, Destination::Whole) || ops.is_empty() {
        ops.push(root.op.name());
        origins.extend(graph.origin(group.root));
    }

    let mut written = vec![(group.root, emitter.destination(root), emitter.value(group.value))];
    for &element @ (id, access) in &group.more_results {
        let index = Index::linearize(&group.accesses[access].coordinates, &graph.ty(id).dims);
        written.push((id, index, emitter.value(element)));
    }
    let (inputs, mut buffers): (Vec<Input>, Vec<Buffer>) = emitter.inputs.into_iter().unzip();
    let mut stores = Vec::new();
    for (id, index, value) in written {
        let ty = graph.ty(id);
        stores.push(Store { buffer: buffers.len(), index, value });
        buffers.push(Buffer { dtype: stored_as(ty.dtype), elements: ty.elements(), written: true });
    }
    let mut kernel = Kernel {
        skeleton: Skeleton::Map,
        axes: group.axes.clone(),
        stores,
        buffers,
        values: emitter.body.finish(),
    };
    let kept = normalize::normalize(&mut kernel)?;
    let inputs = kept.into_iter().filter_map(|old| inputs.get(old).copied()).collect();
    Ok(Launch { kernel: Arc::new(kernel), inputs, ops, origins })
}

struct Emitter<'a> {
    graph: &'a Graph,
    storage: &'a [NodeId],
    group: &'a Group,
    body: Body,
    values: FxHashMap<Element, ValueId>,
    inputs: Vec<(Input, Buffer)>,
}

impl Emitter<'_> {
    fn value(&mut self, element: Element) -> ValueId {
        match self.graph.node(element.0).as_literal() {
            Some(literal) => self.body.constant(literal),
            None => self.values[&element],
        }
    }

    fn buffer(&mut self, input: Input, dtype: DType, elements: i64) -> usize {
        let entry = (input, Buffer { dtype: stored_as(dtype), elements, written: false });
        self.inputs.iter().position(|known| *known == entry).unwrap_or_else(|| {
            self.inputs.push(entry);
            self.inputs.len() - 1
        })
    }

    fn load(&mut self, id: NodeId, at: &Access) -> ValueId {
        let ty = self.graph.ty(id);
        let buffer = self.buffer(Input::Node(self.storage[id.index()]), ty.dtype, ty.elements());
        let index = Index::linearize(&at.coordinates, &ty.dims);
        self.body.push(ty.dtype, Scalar::Load { buffer, index, bounds: at.bounds.clone() })
    }

    fn compute(&mut self, id: NodeId, at: &Access, operands: &[Operand]) -> ValueId {
        let node = self.graph.node(id);
        let args: Vec<ValueId> =
            operands.iter().map(|operand| self.value(operand.element)).collect();
        let guard = |operand: usize| &self.group.accesses[operands[operand].guard].bounds;
        let dtype = node.ty.dtype;
        match &node.op {
            // With 1 in its place, the weights are what it is scaled by.
            _ if self.group.attention.is_some_and(|found| found.scaled_softmax == Some(id)) => {
                self.body.int(dtype, 1)
            }
            Op::Iota { axis, .. } => self.body.index(at.coordinates[*axis].clone(), dtype),
            Op::Unary(_)
            | Op::Binary(_)
            | Op::Compare(_)
            | Op::Select
            | Op::Convert(_)
            | Op::Bitcast(_) => self.body.elementwise(&node.op, &args),
            Op::Reshape(_)
            | Op::Transpose(_)
            | Op::Broadcast { .. }
            | Op::Slice { .. }
            | Op::Reverse(_)
            | Op::Window { .. } => args[0],
            Op::Pad(_) | Op::Concat(_) => match args.split_last() {
                Some((&last, others)) => (others.iter().enumerate().rev())
                    .fold(last, |rest, (part, &value)| self.body.guard(guard(part), value, rest)),
                // Only padding around the concatenation is ever reached.
                None => self.body.int(dtype, 0),
            },
            Op::DynamicSlice(dims) => {
                let axes = starts(self.graph, node, dims).map(|(axis, _)| axis);
                let coordinates = self.shift(&at.coordinates, dims, node.args[0], axes.zip(args));
                self.load(node.args[0], &Access { coordinates, bounds: at.bounds.clone() })
            }
            Op::Gather(axes) => {
                let dims = &self.graph.ty(node.args[0]).dims;
                let whole_axes = dims.len() - axes.len();
                let mut coordinates = at.coordinates[at.coordinates.len() - whole_axes..].to_vec();
                for (&axis, index) in axes.iter().zip(args) {
                    coordinates.insert(axis, self.body.position(index, dims[axis]));
                }
                self.load(node.args[0], &Access { coordinates, bounds: at.bounds.clone() })
            }
            Op::Reduce(op, _) if self.group.has_scores() => {
                let logit = self.body.convert(args[0], DType::F32);
                let statistic = self.body.push(DType::F32, Scalar::Statistic(*op, logit));
                self.body.convert(statistic, dtype)
            }
            Op::Reduce(op, _) => self.body.reduce(*op, args[0]),
            Op::Dot(dot) => {
                let (precision, group) = (dot.precision, self.group);
                let factor = args.get(2).map(|&factor| self.body.convert(factor, DType::F32));
                let keeps = |role| at.axes().iter().any(|axis| group.axes[axis].role == role);
                self.body.contraction([args[0], args[1]], |a, b| match group.attention {
                    Some(found) if found.weighted_sum == id => {
                        Scalar::Attend { logit: a, factor, value: b, precision }
                    }
                    _ if !group.has_scores() || !keeps(Role::Inner) => {
                        Scalar::Dot { left: a, right: b, precision }
                    }
                    _ if keeps(Role::Right) => {
                        Scalar::TransposedDot { left: a, right: b, precision }
                    }
                    _ => Scalar::Score { query: a, key: b, precision },
                })
            }
            Op::Conv(conv) => {
                let zero = self.body.int(dtype, 0);
                let input = self.body.guard(guard(0), args[0], zero);
                let precision = conv.precision;
                self.body.contraction([input, args[1]], |left, right| Scalar::Dot {
                    left,
                    right,
                    precision,
                })
            }
            Op::Parameter(_)
            | Op::Const(..)
            | Op::Parts
            | Op::FromParts
            | Op::TakeAlongAxis(_)
            | Op::IndexedUpdate { .. }
            | Op::WindowScatter(_)
            | Op::Routine(_)
            | Op::Custom(_)
            | Op::UpdateSlice
            | Op::While { .. }
            | Op::Cond { .. }
            | Op::HostCall { .. }
            | Op::Result(_) => unreachable!("fusion never inlines {}", node.op.name()),
        }
    }

    /// Moves coordinates in a window of the extents `part` to those in `whole`, by clamped starts.
    fn shift(
        &mut self,
        coordinates: &[Index],
        part: &[i64],
        whole: NodeId,
        starts: impl IntoIterator<Item = (usize, ValueId)>,
    ) -> Vec<Index> {
        let mut coordinates = coordinates.to_vec();
        for (axis, start) in starts {
            let choices = self.graph.ty(whole).dims[axis] - part[axis] + 1;
            coordinates[axis] = coordinates[axis].clone() + self.body.position(start, choices);
        }
        coordinates
    }

    /// The index in the root's buffer that the group's value goes to.
    fn destination(&mut self, root: &Node) -> Index {
        let (value, access) = self.group.value;
        let part = &self.graph.ty(value).dims;
        let mut coordinates = self.group.accesses[access].coordinates.clone();
        match self.group.destination {
            Destination::Whole => {}
            Destination::Part { axis, start } => {
                // A start that is a multiple of the part's extent stays one in the index, so that a
                // device can still prove alignment.
                let unit = if start % part[axis] == 0 { part[axis] } else { 1 };
                let start = if root.args.len() > MAX_PARTS_WITH_OWN_KERNELS {
                    let buffer = self.buffer(Input::Offset(start / unit), DType::S64, 1);
                    let load = Scalar::Load { buffer, index: Index::default(), bounds: Vec::new() };
                    let extent = (root.ty.dims[axis] - part[axis]) / unit + 1;
                    Index::from(Atom::Value { value: self.body.push(DType::S64, load), extent })
                        * unit
                } else {
                    Index::from(start)
                };
                coordinates[axis] = coordinates[axis].clone() + start;
            }
            Destination::Update(ref starts) => {
                let starts: Vec<_> =
                    starts.iter().map(|&(axis, start)| (axis, self.value(start))).collect();
                coordinates = self.shift(&coordinates, part, self.group.root, starts);
            }
        }
        Index::linearize(&coordinates, &root.ty.dims)
    }
}
