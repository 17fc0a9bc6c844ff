//! Slice pushdown: moves a slice to the operands of a dot, so that only the kept part is computed.
//!
//! Fusion does this by itself where the dot joins the slice's kernel. It cannot where that kernel
//! is a reduction, as when only the last position's logits go on to an `argmax`. A dynamic slice
//! also goes through a broadcast or a transpose, since its operand has to be stored.

use rexla_ir::{Dims, Graph, NodeId, Op};

use super::Simplifier;
use crate::rewrite::{Result, Site};

/// How many elementwise ops and transposes may stand between the slice and the dot. Guessed.
const MAX_DISTANCE: usize = 6;

/// What a slice keeps of one axis.
#[derive(Clone, Copy)]
enum Cut {
    Fixed { start: i64, extent: i64, stride: i64 },
    Dynamic { start: NodeId, extent: i64 },
}

/// Whether the node is a slice that drops half or more of a dot that nothing else uses.
pub(super) fn wastes_a_dot(Site { graph, id, usage }: Site) -> bool {
    let node = graph.node(id);
    matches!(node.op, Op::Slice { .. } | Op::DynamicSlice(_))
        && node.ty.elements() <= graph.ty(node.args[0]).elements() / 2
        && reaches_dot(graph, node.args[0], MAX_DISTANCE, &|id| usage.count(id) == 1)
}

fn reaches_dot(
    graph: &Graph,
    id: NodeId,
    distance: usize,
    may_pass: &impl Fn(NodeId) -> bool,
) -> bool {
    let node = graph.node(id);
    may_pass(id)
        && match node.op {
            Op::Dot(_) => true,
            ref op if op.is_elementwise() || matches!(op, Op::Transpose(_)) => {
                distance > 0
                    && node.args.iter().any(|&arg| reaches_dot(graph, arg, distance - 1, may_pass))
            }
            _ => false,
        }
}

fn cuts(op: &Op, args: &[NodeId]) -> Vec<Cut> {
    match op {
        Op::Slice { starts, dims, strides } => (0..dims.len())
            .map(|at| Cut::Fixed { start: starts[at], extent: dims[at], stride: strides[at] })
            .collect(),
        Op::DynamicSlice(dims) => args[1..]
            .iter()
            .zip(dims)
            .map(|(&start, &extent)| Cut::Dynamic { start, extent })
            .collect(),
        _ => unreachable!("only a slice is pushed"),
    }
}

/// The cuts of a transpose's operand, given those of its result.
fn untransposed(cuts: &[Cut], axes: &[usize]) -> Vec<Cut> {
    let mut own = cuts.to_vec();
    axes.iter().zip(cuts).for_each(|(&axis, &cut)| own[axis] = cut);
    own
}

impl Simplifier<'_> {
    pub(super) fn push_slice(&mut self, op: &Op, args: &[NodeId]) -> Result<NodeId> {
        self.narrowed(args[0], &cuts(op, args), MAX_DISTANCE)
    }

    pub(super) fn push_through_view(&mut self, op: &Op, args: &[NodeId]) -> Result<NodeId> {
        self.cut(args[0], &cuts(op, args))
    }

    fn narrowed(&mut self, id: NodeId, cuts: &[Cut], distance: usize) -> Result<NodeId> {
        if !reaches_dot(self.builder.graph(), id, distance, &|_| true) {
            return self.cut(id, cuts);
        }
        let node = self.builder.graph().node(id).clone();
        let mut args = node.args.clone();
        match &node.op {
            Op::Dot(dot) => {
                let (batch, mut rest) = cuts.split_at(dot.batch[0].len());
                for (side, arg) in args.iter_mut().enumerate() {
                    let mut own = self.whole(*arg);
                    let free = dot.free_axes(side, own.len());
                    let along = dot.batch[side].iter().zip(batch).chain(free.iter().zip(rest));
                    along.for_each(|(&axis, &cut)| own[axis] = cut);
                    rest = &rest[free.len()..];
                    *arg = self.cut(*arg, &own)?;
                }
            }
            Op::Transpose(axes) => {
                args[0] = self.narrowed(args[0], &untransposed(cuts, axes), distance - 1)?;
            }
            _ => {
                for arg in &mut args {
                    *arg = self.narrowed(*arg, cuts, distance - 1)?;
                }
            }
        }
        self.add_simplified(node.op, &args)
    }

    fn whole(&self, id: NodeId) -> Vec<Cut> {
        let dims = &self.builder.ty(id).dims;
        dims.iter().map(|&extent| Cut::Fixed { start: 0, extent, stride: 1 }).collect()
    }

    /// A slice of `id`. The cuts of a dynamic one are dynamic or whole.
    fn cut(&mut self, id: NodeId, cuts: &[Cut]) -> Result<NodeId> {
        let (mut starts, mut dims, mut strides) = (Dims::new(), Dims::new(), Dims::new());
        let mut dynamic = Vec::new();
        for (axis, &cut) in cuts.iter().enumerate() {
            let (start, extent, stride) = match cut {
                Cut::Fixed { start, extent, stride } => (start, extent, stride),
                Cut::Dynamic { start, extent } => {
                    dynamic.push((axis, start));
                    (0, extent, 1)
                }
            };
            starts.push(start);
            dims.push(extent);
            strides.push(stride);
        }
        let Some(&(_, any)) = dynamic.first() else {
            return self.add_simplified(Op::Slice { starts, dims, strides }, &[id]);
        };
        let node = self.builder.graph().node(id).clone();
        match node.op {
            Op::Broadcast { axes, .. } => {
                let mut own = self.whole(node.args[0]);
                for (at, &axis) in axes.iter().enumerate() {
                    if self.builder.ty(node.args[0]).dims[at] > 1 {
                        own[at] = cuts[axis];
                    }
                }
                let part = self.cut(node.args[0], &own)?;
                return self.add_simplified(Op::Broadcast { dims, axes }, &[part]);
            }
            Op::Transpose(ref axes) => {
                let part = self.cut(node.args[0], &untransposed(cuts, axes))?;
                return self.add_simplified(node.op, &[part]);
            }
            _ => {}
        }
        // A start along an axis that is taken whole is clamped to 0, whatever it is.
        let mut args = vec![any; 1 + cuts.len()];
        args[0] = id;
        dynamic.into_iter().for_each(|(axis, start)| args[1 + axis] = start);
        self.add_simplified(Op::DynamicSlice(dims), &args)
    }

    fn add_simplified(&mut self, op: Op, args: &[NodeId]) -> Result<NodeId> {
        let plain = self.builder.add(op.clone(), args)?;
        self.simplified(&op, args, &self.builder.ty(plain).clone())
    }
}
