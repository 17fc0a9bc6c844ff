//! Splits long reductions into two stages and rewrites degenerate dots, to keep a device busy.

use rexla_ir::graph::{Axes, Dot, Padding};
use rexla_ir::{BinaryOp, NodeId, Op, ReduceOp, TensorType};

use super::Simplifier;
use crate::rewrite::Result;

impl Simplifier<'_> {
    /// Reduces in as many stages as the device needs. The result may have the accumulator's type.
    pub(super) fn reduce(
        &mut self,
        op: ReduceOp,
        mut operand: NodeId,
        mut axes: Axes,
    ) -> Result<NodeId> {
        loop {
            let ty = self.builder.ty(operand);
            let length = ty.elements_along(&axes);
            let adjacent: i64 = ty.dims[axes.last().map_or(0, |last| last + 1)..].iter().product();
            let in_step = adjacent.min(self.target.results_in_step);
            let has_enough_rows = ty.elements() / length / in_step >= self.target.parallel_rows;
            let longest = self.target.max_serial_row / in_step;
            if has_enough_rows || length <= longest.max(2) {
                return self.builder.add(Op::Reduce(op, axes), &[operand]);
            }
            operand = self.builder.convert(operand, ty.dtype.accumulator())?;
            (operand, axes) = self.reduce_chunks(op, operand, &axes, longest)?;
        }
    }

    /// Reduces chunks of each row: its innermost axes whole, and runs along the next one. Returns
    /// the partial results and the axes of them that remain to be reduced.
    fn reduce_chunks(
        &mut self,
        op: ReduceOp,
        id: NodeId,
        axes: &[usize],
        longest: i64,
    ) -> Result<(NodeId, Axes)> {
        let TensorType { dtype, mut dims } = self.builder.ty(id).clone();
        let mut room = (longest / 8).max(2);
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
        let chunked = self.builder.reshape(padded, &dims)?;
        let inner = axes[cut..].iter().map(|axis| axis + 1).collect();
        let partial = self.builder.add(Op::Reduce(op, inner), &[chunked])?;
        Ok((partial, Axes::from_slice(&axes[..=cut])))
    }

    /// An outer product, or a product of two vectors, reuses nothing: it is a multiply and a sum.
    pub(super) fn dot(&mut self, dot: &Dot, args: [NodeId; 2], ty: &TensorType) -> Result<NodeId> {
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
            let aligned = self.builder.reshape(ordered, &dims)?;
            *factor = self.builder.convert(aligned, ty.dtype.accumulator())?;
        }
        let mut result = self.builder.elementwise(Op::Binary(BinaryOp::Multiply), &factors)?;
        if depth > 1 {
            result = self.reduce(ReduceOp::Sum, result, Axes::from_slice(&[3]))?;
        }
        let result = self.builder.convert(result, ty.dtype)?;
        self.builder.reshape(result, &ty.dims)
    }
}
