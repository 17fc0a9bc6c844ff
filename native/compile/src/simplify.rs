//! Rebuilds each graph without dead nodes, and with the rewrites that fusion counts on.
//!
//! Afterwards, movement that keeps the order of elements is a `Reshape`, every reduction and dot
//! has more than one element to reduce, and no reduction is too narrow and long for the device.
//! No rewrite changes the bits of an elementwise result.

use rexla_ir::graph::{Axes, Builder, Dot, Padding};
use rexla_ir::{BinaryOp, Dims, Error, Graph, Module, NodeId, Number, Op, ReduceOp, TensorType};

use crate::Target;

type Result<T> = std::result::Result<T, Error>;

pub(crate) fn simplify(module: &Module, target: &Target) -> Result<Module> {
    let mut graphs: Vec<Graph> = Vec::with_capacity(module.graphs().len());
    for graph in module.graphs() {
        let live = live_nodes(module, graph);
        let mut rewriter = Rewriter { builder: Builder::new(&graphs), target };
        let mut new_ids: Vec<Option<NodeId>> = vec![None; graph.node_count()];
        let renamed = |ids: &[NodeId], new_ids: &[Option<NodeId>]| -> Vec<NodeId> {
            ids.iter().map(|id| new_ids[id.index()].expect("a live node's operands live")).collect()
        };
        for (id, node) in graph.nodes() {
            new_ids[id.index()] = match node.op {
                Op::Parameter(_) => Some(rewriter.builder.parameter(node.ty.clone())?),
                _ if !live[id.index()] => None,
                _ => Some(rewriter.rewrite(&node.op, &renamed(&node.args, &new_ids), &node.ty)?),
            };
        }
        let graph = rewriter.builder.finish(renamed(graph.outputs(), &new_ids))?;
        graphs.push(graph);
    }
    Module::new(graphs)
}

/// For each node, whether an output or a call to the host needs it.
pub(crate) fn live_nodes(module: &Module, graph: &Graph) -> Vec<bool> {
    let mut live = vec![false; graph.node_count()];
    graph.outputs().iter().for_each(|id| live[id.index()] = true);
    for (id, node) in graph.nodes().rev() {
        live[id.index()] |= module.has_effects(&node.op);
        if live[id.index()] {
            node.args.iter().for_each(|arg| live[arg.index()] = true);
        }
    }
    live
}

struct Rewriter<'a> {
    builder: Builder<'a>,
    target: &'a Target,
}

impl Rewriter<'_> {
    fn rewrite(&mut self, op: &Op, args: &[NodeId], ty: &TensorType) -> Result<NodeId> {
        let Some(&first) = args.first() else { return self.builder.add(op.clone(), args) };
        let operand = self.builder.graph().node(first);
        match op {
            _ if keeps_order(op, &operand.ty, ty) => self.reshape(first, &ty.dims),
            Op::Convert(dtype) | Op::Bitcast(dtype) if *dtype == operand.ty.dtype => Ok(first),
            Op::Convert(dtype) if let Some(literal) = operand.as_literal() => {
                self.builder.splat(literal.convert(*dtype), &ty.dims)
            }
            Op::UpdateSlice if self.builder.ty(args[1]) == ty => Ok(args[1]),
            Op::DynamicSlice(dims) if let Some(starts) = self.constant_starts(args, dims) => {
                let strides = Dims::from_elem(1, dims.len());
                self.builder.add(Op::Slice { starts, dims: dims.clone(), strides }, &[first])
            }
            Op::Reduce(op, axes) => {
                let reduced = self.reduce(*op, first, axes.clone())?;
                self.builder.convert(reduced, ty.dtype)
            }
            Op::Dot(dot) => self.dot(dot, [first, args[1]], ty),
            _ => self.builder.add(op.clone(), args),
        }
    }

    fn reshape(&mut self, id: NodeId, dims: &[i64]) -> Result<NodeId> {
        let node = self.builder.graph().node(id);
        let source = if matches!(node.op, Op::Reshape(_)) { node.args[0] } else { id };
        self.builder.reshape(source, dims)
    }

    /// A dynamic slice's clamped starts, if all are constants.
    fn constant_starts(&self, args: &[NodeId], dims: &[i64]) -> Option<Dims> {
        let graph = self.builder.graph();
        let room = graph.ty(args[0]).dims.iter().zip(dims).map(|(whole, part)| whole - part);
        let start = |(&id, room): (&NodeId, i64)| match graph.node(id).as_literal()?.number() {
            Number::Int(start) => Some(start.clamp(0, room.into()) as i64),
            Number::Float(_) => None,
        };
        args[1..].iter().zip(room).map(start).collect()
    }

    /// Reduces in as many stages as the device needs. The result may have the accumulator's type.
    fn reduce(&mut self, op: ReduceOp, mut operand: NodeId, mut axes: Axes) -> Result<NodeId> {
        loop {
            let ty = self.builder.ty(operand);
            let length = ty.elements_along(&axes);
            let has_enough_rows = ty.elements() / length >= self.target.parallel_rows;
            if has_enough_rows || length <= self.target.longest_serial_row.max(2) {
                return self.builder.add(Op::Reduce(op, axes), &[operand]);
            }
            operand = self.builder.convert(operand, ty.dtype.accumulator())?;
            (operand, axes) = self.reduce_chunks(op, operand, &axes)?;
        }
    }

    /// Reduces chunks of each row: its innermost axes whole, and runs along the next one. Returns
    /// the partial results and the axes of them that remain to be reduced.
    fn reduce_chunks(
        &mut self,
        op: ReduceOp,
        id: NodeId,
        axes: &[usize],
    ) -> Result<(NodeId, Axes)> {
        let TensorType { dtype, mut dims } = self.builder.ty(id).clone();
        let mut room = (self.target.longest_serial_row / 8).max(2);
        let mut cut = axes.len() - 1;
        while cut > 0 && dims[axes[cut]] <= room {
            room /= dims[axes[cut]];
            cut -= 1;
        }
        let (axis, extent) = (axes[cut], dims[axes[cut]]);
        let even_run = (room / 4 + 1..=room).rev().find(|&run| run > 1 && extent % run == 0);
        let run = even_run.unwrap_or(room);
        let runs = (extent + run - 1) / run;

        let mut padded = id;
        if runs * run > extent {
            let mut padding = vec![Padding::default(); dims.len()];
            padding[axis].high = runs * run - extent;
            let identity = self.builder.splat(op.identity(dtype), &[])?;
            padded = self.builder.add(Op::Pad(padding), &[id, identity])?;
        }
        dims[axis] = runs;
        dims.insert(axis + 1, run);
        let chunked = self.reshape(padded, &dims)?;
        let inner = axes[cut..].iter().map(|axis| axis + 1).collect();
        let partial = self.builder.add(Op::Reduce(op, inner), &[chunked])?;
        Ok((partial, Axes::from_slice(&axes[..=cut])))
    }

    /// An outer product, or a product of two vectors, reuses nothing: it is a multiply and a sum.
    fn dot(&mut self, dot: &Dot, args: [NodeId; 2], ty: &TensorType) -> Result<NodeId> {
        let left = self.builder.ty(args[0]);
        let (batch, depth) =
            (left.elements_along(&dot.batch[0]), left.elements_along(&dot.contract[0]));
        if depth > 1 && ty.elements() > batch {
            return self.builder.add(Op::Dot(Box::new(dot.clone())), &args);
        }
        let mut factors = args;
        for (side, factor) in factors.iter_mut().enumerate() {
            let operand = self.builder.ty(*factor).clone();
            let free = dot.free_axes(side, operand.rank());
            let order: Axes = [&dot.batch[side][..], &free, &dot.contract[side]].concat().into();
            let ordered = self.builder.add(Op::Transpose(order), &[*factor])?;
            let mut dims = [batch, 1, 1, depth];
            dims[1 + side] = operand.elements_along(&free);
            let aligned = self.reshape(ordered, &dims)?;
            *factor = self.builder.convert(aligned, ty.dtype.accumulator())?;
        }
        let mut result = self.builder.elementwise(Op::Binary(BinaryOp::Multiply), &factors)?;
        if depth > 1 {
            result = self.reduce(ReduceOp::Sum, result, Axes::from_slice(&[3]))?;
        }
        let result = self.builder.convert(result, ty.dtype)?;
        self.reshape(result, &ty.dims)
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
