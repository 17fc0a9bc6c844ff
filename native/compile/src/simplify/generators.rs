//! A dynamic slice of a *generator*, a tensor that is computed from its positions and from scalars alone,
//! becomes that computation at the slice's positions. The operand of a dynamic slice would be stored whole.
//!
//! `Nx.Random` is a generator once its loops are unrolled, so each device of a mesh draws only its shard.

use std::collections::{BTreeMap, BTreeSet};

use rexla_ir::{BinaryOp, CompareOp, DType, Graph, Node, NodeId, Op, TensorType};
use rustc_hash::FxHashSet;

use super::Simplifier;
use crate::rewrite::{Result, Site};

/// Derived: threefry has about 200.
const MAX_NODES: usize = 1024;

/// A node, and the row-major positions at which it is wanted.
type Sample = (NodeId, NodeId);

/// Whether the node is a dynamic slice of an iota, or one that drops half or more of a generator that nothing else uses.
/// `operand` is that in the new `graph`.
pub(super) fn slices_a_generator(site: Site, graph: &Graph, operand: NodeId) -> bool {
    let (node, whole) = (site.graph.node(site.id), graph.ty(operand));
    if matches!(graph.node(operand).op, Op::Iota { .. }) {
        return true;
    }
    if node.ty.elements() > whole.elements() / 2 || site.usage.count(node.args[0]) > 1 {
        return false;
    }
    let (mut seen, mut pending) = (FxHashSet::default(), vec![operand]);
    while let Some(id) = pending.pop() {
        let node = graph.node(id);
        if !is_uniform(graph, node) && seen.insert(id) {
            if seen.len() > MAX_NODES || !keeps_runs(graph, node) {
                return false;
            }
            pending.extend(&node.args);
        }
    }
    true
}

fn is_uniform(graph: &Graph, node: &Node) -> bool {
    node.ty.elements() == 1
        || matches!(node.op, Op::Broadcast { .. }) && graph.ty(node.args[0]).elements() == 1
}

/// Whether an element comes from those at its own position in its operands, but for an offset.
fn keeps_runs(graph: &Graph, node: &Node) -> bool {
    let (dims, from) = (&node.ty.dims, |at: usize| graph.ty(node.args[at]));
    let first = dims.iter().position(|&dim| dim > 1).unwrap_or(0);
    match &node.op {
        Op::Iota { .. } | Op::Reshape(_) => true,
        Op::Slice { strides, .. } => {
            strides[first] == 1 && dims[first + 1..] == from(0).dims[first + 1..]
        }
        &Op::Concat(axis) => axis == first && (1..node.args.len()).all(|at| from(at) == from(0)),
        op => op.is_elementwise(),
    }
}

impl Simplifier<'_> {
    /// `args` are those of a dynamic slice of the type `ty`.
    pub(super) fn generate_slice(&mut self, args: &[NodeId], ty: &TensorType) -> Result<NodeId> {
        let (coordinates, whole) =
            (self.sliced_coordinates(args, &ty.dims)?, self.builder.ty(args[0]).clone());
        if let Op::Iota { axis, .. } = self.builder.graph().node(args[0]).op {
            return self.builder.convert(coordinates[axis], ty.dtype);
        }
        let root = (args[0], self.builder.row_major(&coordinates, &whole.dims)?);
        let (mut pending, mut samples) = (BTreeSet::from([root]), Vec::new());
        while let Some(sample) = pending.pop_last() {
            let operands = self.operand_samples(sample)?;
            pending.extend(&operands);
            samples.push((sample, operands));
        }
        let mut values = BTreeMap::new();
        for (sample, operands) in samples.into_iter().rev() {
            let operands: Vec<NodeId> = operands.iter().map(|it| values[it]).collect();
            values.insert(sample, self.sample(sample, &operands)?);
        }
        Ok(values[&root])
    }

    fn sliced_coordinates(&mut self, args: &[NodeId], dims: &[i64]) -> Result<Vec<NodeId>> {
        let whole = self.builder.ty(args[0]).clone();
        let ty = TensorType::new(
            if whole.elements() <= i32::MAX.into() { DType::S32 } else { DType::S64 },
            dims,
        );
        let coordinate = |axis: usize| {
            let own = self.builder.add(Op::Iota { ty: ty.clone(), axis }, &[])?;
            if dims[axis] == whole.dims[axis] {
                return Ok(own);
            }
            let start =
                self.builder.clamp_index(args[1 + axis], whole.dims[axis] - dims[axis] + 1)?;
            let start = self.builder.convert(start, ty.dtype)?;
            self.builder.binary(BinaryOp::Add, own, start)
        };
        (0..dims.len()).map(coordinate).collect()
    }

    /// All parts of a concatenation are taken at one position, so that they still share their work.
    fn operand_samples(&mut self, (id, positions): Sample) -> Result<Vec<Sample>> {
        let node = self.builder.graph().node(id).clone();
        let positions = match &node.op {
            _ if is_uniform(self.builder.graph(), &node) => return Ok(Vec::new()),
            Op::Slice { starts, .. } => {
                let dims = &self.builder.ty(node.args[0]).dims;
                let offset =
                    starts.iter().zip(dims).fold(0, |offset, (start, dim)| offset * dim + start);
                self.builder.binary_int(BinaryOp::Add, positions, offset)?
            }
            Op::Concat(_) => {
                let length = self.builder.ty(node.args[0]).elements();
                self.builder.binary_int(BinaryOp::Remainder, positions, length)?
            }
            _ => positions,
        };
        Ok(node.args.iter().map(|&arg| (arg, positions)).collect())
    }

    fn sample(&mut self, (id, positions): Sample, operands: &[NodeId]) -> Result<NodeId> {
        let (node, dims) =
            (self.builder.graph().node(id).clone(), self.builder.ty(positions).dims.clone());
        match node.op {
            _ if is_uniform(self.builder.graph(), &node) => {
                let element = if node.ty.elements() == 1 { id } else { node.args[0] };
                let scalar = self.builder.reshape(element, &[])?;
                self.builder.broadcast_to(scalar, &dims)
            }
            Op::Iota { ty, axis } => {
                let (stride, mut along) = (ty.dims[axis + 1..].iter().product(), positions);
                if stride > 1 {
                    along = self.builder.binary_int(BinaryOp::Divide, along, stride)?;
                }
                if stride * ty.dims[axis] < ty.elements() {
                    along = self.builder.binary_int(BinaryOp::Remainder, along, ty.dims[axis])?;
                }
                self.builder.convert(along, ty.dtype)
            }
            Op::Reshape(_) | Op::Slice { .. } => Ok(operands[0]),
            Op::Concat(_) => {
                let length = self.builder.ty(node.args[0]).elements();
                operands[1..].iter().zip(1..).try_fold(operands[0], |earlier, (&part, at)| {
                    let is_earlier =
                        self.builder.compare_int(CompareOp::Less, positions, at * length)?;
                    self.builder.select(is_earlier, earlier, part)
                })
            }
            op => self.builder.add(op, operands),
        }
    }
}
