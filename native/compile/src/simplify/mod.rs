//! Dead code elimination and algebraic simplification, into the forms that fusion counts on.
//!
//! Afterwards, movement that keeps the order of elements is a `Reshape`, every reduction and dot
//! has more than one element to reduce, no reduction is too narrow and long for the device, short
//! counted loops are unrolled, and loops and branches carry only what they need. No rewrite changes
//! the bits of an elementwise result.

mod branches;
mod distribution;
mod generators;
mod guards;
mod invariants;
mod loops;
mod reduction;
mod repeats;
mod shifts;
mod slices;
mod unroll;
mod windows;

use rexla_ir::formula::compare;
use rexla_ir::graph::{Builder, Padding};
use rexla_ir::{BinaryOp, Dims, Graph, Literal, Module, Node, NodeId, Number, Op, TensorType};

use crate::Target;
use crate::rewrite::{Result, Rewritten, Site, copy, rewrite_sites};
pub(crate) use guards::guard_only;
pub(crate) use repeats::carry_repeats_once;

pub(crate) fn simplify(module: &Module, target: &Target) -> Result<Module> {
    rewrite_sites(module, &|builder, op, args, site| {
        Simplifier { builder, target }.rule(op, args, site)
    })
}

struct Simplifier<'a> {
    builder: &'a mut Builder,
    target: &'a Target,
}

impl Simplifier<'_> {
    fn rule(&mut self, op: &Op, args: &[NodeId], site: Site) -> Result<Rewritten> {
        let ty = site.graph.ty(site.id);
        match *op {
            Op::While { test, body } => self.while_loop([test, body], args, site),
            Op::Cond { then, otherwise } => self.branch([then, otherwise], args, site),
            Op::Select if let Some(found) = guards::recognize(self.builder.graph(), args, site) => {
                self.guard_updates(found, &ty.dims).map(Rewritten::Node)
            }
            Op::DynamicSlice(ref dims)
                if self.constant_starts(args[0], &args[1..], dims).is_none()
                    && generators::slices_a_generator(site, self.builder.graph(), args[0]) =>
            {
                self.generate_slice(args, ty).map(Rewritten::Node)
            }
            _ => match self.fold(op, args, ty) {
                Some(literal) => self.builder.splat(literal, &ty.dims),
                None if slices::wastes_a_dot(site) => self.push_slice(op, args),
                None => self.simplified(op, args, ty),
            }
            .map(Rewritten::Node),
        }
    }

    /// [`copy`], simplifying on the way.
    fn copy(
        &mut self,
        graph: &Graph,
        given: impl IntoIterator<Item = (NodeId, NodeId)>,
        roots: &[NodeId],
        effects: &[NodeId],
    ) -> Result<Vec<NodeId>> {
        let target = self.target;
        copy(self.builder, graph, given, roots, effects, &|builder, op, args, site| {
            Simplifier { builder, target }.rule(op, args, site)
        })
    }

    fn simplified(&mut self, op: &Op, args: &[NodeId], ty: &TensorType) -> Result<NodeId> {
        let Some(&first) = args.first() else { return self.builder.add(op.clone(), args) };
        let operand = self.builder.graph().node(first);
        match op {
            _ if keeps_order(op, &operand.ty, ty) => self.builder.reshape(first, &ty.dims),
            Op::Convert(dtype) | Op::Bitcast(dtype) if *dtype == operand.ty.dtype => Ok(first),
            // Devices read an operand in place through one conversion, and not through two.
            Op::Convert(_) if widens_an_integer(self.builder.graph(), operand) => {
                self.simplified(op, &[operand.args[0]], ty)
            }
            Op::Transpose(outer) if let Op::Transpose(inner) = &operand.op => {
                let (both, source) =
                    (outer.iter().map(|&axis| inner[axis]).collect(), operand.args[0]);
                self.simplified(&Op::Transpose(both), &[source], ty)
            }
            Op::Binary(BinaryOp::Add)
                if let Some((inner, second)) = self.plus_integer(op, args)
                    && let Node { op, args, .. } = self.builder.graph().node(inner)
                    && let Some((base, first)) = self.plus_integer(op, args) =>
            {
                let sum = self
                    .builder
                    .splat(Literal::new(ty.dtype, Number::Int(first + second)), &ty.dims)?;
                self.builder.add(Op::Binary(BinaryOp::Add), &[base, sum])
            }
            Op::Binary(BinaryOp::ShiftRight) => {
                let counts = self.computed_counts(args[1])?.unwrap_or(args[1]);
                self.builder.add(op.clone(), &[first, counts])
            }
            Op::Parts if operand.op == Op::FromParts => Ok(operand.args[0]),
            Op::UpdateSlice if self.builder.ty(args[1]) == ty => Ok(args[1]),
            // The gradient of a slice. As a pad it is a view, and several add up in one kernel.
            Op::UpdateSlice
                if let (Some(fill), part) =
                    (self.literal(first), &self.builder.ty(args[1]).dims)
                    && let Some(starts) = self.constant_starts(first, &args[2..], part) =>
            {
                let edges = starts.iter().zip(part).zip(&ty.dims).map(|((&low, part), whole)| {
                    Padding { low, high: whole - part - low, interior: 0 }
                });
                let pad = Op::Pad(edges.collect());
                let fill = self.builder.splat(fill, &[])?;
                self.builder.add(pad, &[args[1], fill])
            }
            Op::DynamicSlice(dims)
                if let Some(starts) = self.constant_starts(first, &args[1..], dims) =>
            {
                let strides = Dims::from_elem(1, dims.len());
                self.builder.add(Op::Slice { starts, dims: dims.clone(), strides }, &[first])
            }
            Op::DynamicSlice(_)
                if matches!(operand.op, Op::Broadcast { .. } | Op::Transpose(_)) =>
            {
                self.push_through_view(op, args)
            }
            Op::Concat(axis) if let Some((part, fill, edges)) = self.as_padding(*axis, args) => {
                let fill = self.builder.splat(fill, &[])?;
                self.builder.add(Op::Pad(edges), &[part, fill])
            }
            Op::Reduce(op, axes) => {
                let reduced = match self.pool(*op, first, axes)? {
                    Some(pooled) => pooled,
                    None => self.reduce(*op, first, axes.clone())?,
                };
                self.builder.convert(reduced, ty.dtype)
            }
            Op::Dot(dot) => self.dot(dot, [first, args[1]], ty),
            Op::Conv(conv) => self.conv(conv, [first, args[1]], ty),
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
            Op::DynamicSlice(dims) => element(&self.constant_starts(args[0], &args[1..], dims)?),
            Op::Binary(op @ (BinaryOp::Add | BinaryOp::Subtract)) => {
                let (a, b) = (self.integer(args[0])?, self.integer(args[1])?);
                let result = if *op == BinaryOp::Add { a + b } else { a - b };
                Some(Literal::new(ty.dtype, Number::Int(result)))
            }
            Op::Compare(op) if first.ty.dtype.is_int() => {
                Some(compare(*op, [self.literal(args[0])?, self.literal(args[1])?]))
            }
            _ => None,
        }
    }

    fn literal(&self, id: NodeId) -> Option<Literal> {
        literal(self.builder.graph(), id)
    }

    fn integer(&self, id: NodeId) -> Option<i128> {
        self.literal(id)?.as_int()
    }

    /// The terms of a sum with an integer constant. Two such sums are one, so each iteration of an
    /// unrolled loop has its counter from the first one's and not from the iteration before.
    fn plus_integer(&self, op: &Op, args: &[NodeId]) -> Option<(NodeId, i128)> {
        let mut sides = (0..2).filter(|_| *op == Op::Binary(BinaryOp::Add));
        sides.find_map(|side| Some((args[1 - side], self.integer(args[side])?)))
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

    /// The clamped starts of a part of `whole` with these extents, if all are constants.
    fn constant_starts(&self, whole: NodeId, starts: &[NodeId], dims: &[i64]) -> Option<Dims> {
        let room = self.builder.ty(whole).dims.iter().zip(dims).map(|(whole, part)| whole - part);
        let start =
            |(&id, room): (&NodeId, i64)| Some(self.integer(id)?.clamp(0, room.into()) as i64);
        starts.iter().zip(room).map(start).collect()
    }
}

/// The value of a constant of one element, or of a broadcast of one.
pub(crate) fn literal(graph: &Graph, id: NodeId) -> Option<Literal> {
    let node = graph.node(id);
    match node.op {
        Op::Broadcast { .. } => graph.node(node.args[0]).as_literal(),
        _ => node.as_literal(),
    }
}

/// Whether the node converts integers to a type of integers that holds them all.
fn widens_an_integer(graph: &Graph, node: &Node) -> bool {
    matches!(node.op, Op::Convert(_)) && {
        let types = [graph.ty(node.args[0]).dtype, node.ty.dtype];
        types.iter().all(|it| it.is_int()) && {
            let [from, to] = types.map(|it| it.int_range());
            to.0 <= from.0 && from.1 <= to.1
        }
    }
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
