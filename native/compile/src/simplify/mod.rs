//! Rebuilds each graph without dead nodes, and with the rewrites that fusion counts on.
//!
//! Afterwards, movement that keeps the order of elements is a `Reshape`, every reduction and dot
//! has more than one element to reduce, no reduction is too narrow and long for the device, and
//! short counted loops are unrolled. No rewrite changes the bits of an elementwise result.

mod reduction;

use rexla_ir::graph::{Builder, Padding};
use rexla_ir::{BinaryOp, Dims, Graph, GraphId, Literal, Module, NodeId, Number, Op, TensorType};

use crate::Target;
use crate::fuse::is_opaque;
use crate::rewrite::{Result, Rewritten, inline, rewrite};
use crate::trips::trip_count;

/// A counted loop is unrolled, so that its trips fuse, up to this many trips and nodes in all.
const MAX_UNROLLED_TRIPS: u64 = 8;
const MAX_UNROLLED_NODES: usize = 1024;

pub(crate) fn simplify(module: &Module, target: &Target) -> Result<Module> {
    rewrite(module, &|builder, op, args, ty| Simplifier { builder, target }.rule(op, args, ty))
}

struct Simplifier<'a> {
    builder: &'a mut Builder,
    target: &'a Target,
}

impl Simplifier<'_> {
    fn rule(&mut self, op: &Op, args: &[NodeId], ty: &TensorType) -> Result<Rewritten> {
        if let Op::While { test, body } = *op
            && let Some(results) = self.unroll(test, body, args)?
        {
            return Ok(Rewritten::Results(results));
        }
        match self.fold(op, args, ty) {
            Some(literal) => self.builder.splat(literal, &ty.dims),
            None => self.simplified(op, args, ty),
        }
        .map(Rewritten::Node)
    }

    fn simplified(&mut self, op: &Op, args: &[NodeId], ty: &TensorType) -> Result<NodeId> {
        let Some(&first) = args.first() else { return self.builder.add(op.clone(), args) };
        let operand = self.builder.graph().node(first);
        match op {
            _ if keeps_order(op, &operand.ty, ty) => self.builder.reshape(first, &ty.dims),
            Op::Convert(dtype) | Op::Bitcast(dtype) if *dtype == operand.ty.dtype => Ok(first),
            Op::Parts if operand.op == Op::FromParts => Ok(operand.args[0]),
            Op::UpdateSlice if self.builder.ty(args[1]) == ty => Ok(args[1]),
            Op::DynamicSlice(dims) if let Some(starts) = self.constant_starts(args, dims) => {
                let strides = Dims::from_elem(1, dims.len());
                self.builder.add(Op::Slice { starts, dims: dims.clone(), strides }, &[first])
            }
            Op::Concat(axis) if let Some((part, fill, edges)) = self.as_padding(*axis, args) => {
                let fill = self.builder.splat(fill, &[])?;
                self.builder.add(Op::Pad(edges), &[part, fill])
            }
            Op::Reduce(op, axes) => {
                let reduced = self.reduce(*op, first, axes.clone())?;
                self.builder.convert(reduced, ty.dtype)
            }
            Op::Dot(dot) => self.dot(dot, [first, args[1]], ty),
            _ => self.builder.add(op.clone(), args),
        }
    }

    /// The value of an op on constants that gives one element. This covers what an unrolled loop
    /// does with its counter; a kernel computes any other op on constants just as well.
    fn fold(&self, op: &Op, args: &[NodeId], ty: &TensorType) -> Option<Literal> {
        let graph = self.builder.graph();
        let first = graph.node(*args.first().filter(|_| ty.elements() == 1)?);
        let element = |starts: &[i64]| {
            let Op::Const(whole, bytes) = &first.op else { return None };
            let at = starts.iter().zip(&whole.dims).fold(0, |at, (start, dim)| at * dim + start);
            Some(Literal::from_bytes(ty.dtype, &bytes[at as usize * ty.dtype.bytes()..]))
        };
        match op {
            Op::Convert(dtype) => Some(self.literal(args[0])?.convert(*dtype)),
            Op::Reshape(_) | Op::Broadcast { .. } => self.literal(args[0]),
            Op::Slice { starts, .. } => element(starts),
            Op::DynamicSlice(dims) => element(&self.constant_starts(args, dims)?),
            Op::Binary(op @ (BinaryOp::Add | BinaryOp::Subtract)) => {
                let (a, b) = (self.integer(args[0])?, self.integer(args[1])?);
                let result = if *op == BinaryOp::Add { a + b } else { a - b };
                Some(Literal::new(ty.dtype, Number::Int(result)))
            }
            _ => None,
        }
    }

    /// The value of a constant of one element, or of a broadcast of one.
    fn literal(&self, id: NodeId) -> Option<Literal> {
        let node = self.builder.graph().node(id);
        match node.op {
            Op::Broadcast { .. } => self.builder.graph().node(node.args[0]).as_literal(),
            _ => node.as_literal(),
        }
    }

    fn integer(&self, id: NodeId) -> Option<i128> {
        self.literal(id)?.as_int()
    }

    /// A concatenation with one repeated constant, as the other part, that constant and a padding.
    /// Unlike a concatenation, a pad is a view that any number of kernels can share.
    fn as_padding(&self, axis: usize, args: &[NodeId]) -> Option<(NodeId, Literal, Vec<Padding>)> {
        let &[first, second] = args else { return None };
        let extent = |id| self.builder.ty(id).dims[axis];
        let mut edges = vec![Padding::default(); self.builder.ty(first).rank()];
        if let Some(fill) = self.literal(second) {
            edges[axis].high = extent(second);
            return Some((first, fill, edges));
        }
        edges[axis].low = extent(first);
        Some((second, self.literal(first)?, edges))
    }

    /// A dynamic slice's clamped starts, if all are constants.
    fn constant_starts(&self, args: &[NodeId], dims: &[i64]) -> Option<Dims> {
        let room = self.builder.ty(args[0]).dims.iter().zip(dims).map(|(whole, part)| whole - part);
        let start =
            |(&id, room): (&NodeId, i64)| Some(self.integer(id)?.clamp(0, room.into()) as i64);
        args[1..].iter().zip(room).map(start).collect()
    }

    /// The final state of a short counted loop, written out trip by trip.
    fn unroll(
        &mut self,
        test: GraphId,
        body: GraphId,
        args: &[NodeId],
    ) -> Result<Option<Vec<NodeId>>> {
        let (test, body) = (self.builder.closed(test)?, self.builder.closed(body)?);
        let is_short = |&trips: &u64| {
            trips <= MAX_UNROLLED_TRIPS
                && trips as usize * body.node_count() <= MAX_UNROLLED_NODES
                && trips_would_fuse(body)
        };
        let trips = trip_count(self.builder.graph(), args, test, body);
        let Some(trips) = trips.filter(is_short) else { return Ok(None) };
        let (body, target) = (body.clone(), self.target);
        let state = (0..trips).try_fold(args.to_vec(), |state, _| {
            inline(self.builder, &body, &state, &|builder, op, args, ty| {
                Simplifier { builder, target }.rule(op, args, ty)
            })
        });
        state.map(Some)
    }
}

/// Whether a loop's body is elementwise work and views. Any other op ends a kernel in each trip, and
/// unrolling would only turn one kernel into several that differ in their constants.
fn trips_would_fuse(body: &Graph) -> bool {
    body.nodes().all(|(_, node)| match node.op {
        Op::DynamicSlice(_) => match body.node(node.args[0]).op {
            Op::Parameter(at) => body.outputs()[at] == node.args[0],
            ref other => matches!(other, Op::Const(..)),
        },
        Op::Gather(_) | Op::UpdateSlice | Op::Reduce(..) | Op::Dot(_) | Op::Conv(_) => false,
        _ => !is_opaque(node),
    })
}

/// Whether `op` gives its first operand's elements, all of them, in their order.
fn keeps_order(op: &Op, operand: &TensorType, result: &TensorType) -> bool {
    let is_long = |axis: &&usize| operand.dims[**axis] > 1;
    operand.elements() == result.elements()
        && match op {
            Op::Reshape(_)
            | Op::Broadcast { .. }
            | Op::Slice { .. }
            | Op::DynamicSlice(_)
            | Op::Concat(_)
            | Op::Reduce(..) => true,
            Op::Transpose(axes) => axes.iter().filter(is_long).is_sorted(),
            Op::Reverse(axes) => !axes.iter().any(|axis| is_long(&axis)),
            Op::Pad(padding) => padding.iter().all(|pad| *pad == Padding::default()),
            _ => false,
        }
}
