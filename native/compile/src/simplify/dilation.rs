//! Space-to-batch for a convolution whose input and kernel are both dilated, as in the gradient of a
//! strided, dilated one. What is left has a dense kernel, which the phase split takes.
//!
//! Let the input's elements lie `stride` apart and the taps `dilation` apart, with the greatest common
//! divisor `g`. Elements that are `dilation / g` apart form a *class*, and a result meets those of at
//! most one. Result `q` of class `c` is the result `q * dilation + c * stride + low` of the whole.

use rexla_ir::graph::{Axes, Conv, Padding};
use rexla_ir::index::gcd;
use rexla_ir::{BinaryOp, CompareOp, Literal, NodeId, Op, ReduceOp, TensorType};

use super::Simplifier;
use crate::rewrite::Result;

/// Keeps the modular arithmetic short and in range.
const MAX_DILATION: i64 = 1 << 16;

#[derive(Clone, Copy)]
pub(super) struct Classes {
    axis: usize,
    stride: i64,
    dilation: i64,
    low: i64,
    count: i64,
    /// The first `q` that any class needs, and how many follow from it.
    first: i64,
    steps: i64,
}

impl Classes {
    /// Those of the first such axis, unless most of their results would be dropped.
    pub fn find(conv: &Conv, window: &[i64], results: &[i64]) -> Option<Self> {
        (2..results.len()).filter(|_| conv.batch_groups == 1).find_map(|axis| {
            let Padding { low, interior, .. } = conv.padding[axis - 2];
            let (stride, dilation) = (interior + 1, conv.kernel_dilations[axis - 2]);
            let are_dilated = [stride, dilation].iter().all(|it| (2..=MAX_DILATION).contains(it));
            if !are_dilated || window[axis] == 1 || conv.strides[axis - 2] > 1 {
                return None;
            }
            let count = dilation / gcd(stride, dilation);
            let first = -(low + (count - 1) * stride).div_euclid(dilation);
            let steps = (results[axis] - 1 - low).div_euclid(dilation) + 1 - first;
            let classes = Self { axis, stride, dilation, low, count, first, steps };
            (1..=2 * results[axis] / count).contains(&steps).then_some(classes)
        })
    }
}

impl Simplifier<'_> {
    pub(super) fn conv_by_class(
        &mut self,
        conv: &Conv,
        [input, weights]: [NodeId; 2],
        ty: &TensorType,
        classes @ Classes { axis, stride, dilation, count, first, steps, .. }: Classes,
    ) -> Result<NodeId> {
        let mut dims = self.builder.ty(input).dims.clone();
        let members = (dims[axis] + count - 1) / count;
        let mut padding = vec![Padding::default(); dims.len()];
        padding[axis].high = members * count - dims[axis];
        let zero = self.builder.splat(Literal::int(self.builder.ty(input).dtype, 0), &[])?;
        let padded = self.builder.add(Op::Pad(padding), &[input, zero])?;
        dims[axis] = members;
        let split = [&dims[..=axis], &[count], &dims[axis + 1..]].concat();
        let split = self.builder.reshape(padded, &split)?;
        let order = moved(dims.len() + 1, axis + 1, 1);
        let batched = self.builder.transpose(split, &order)?;
        dims[0] *= count;
        let batched = self.builder.reshape(batched, &dims)?;

        let (mut dense, mut dense_ty) = (conv.clone(), ty.clone());
        let (spacing, taps) = (stride * count / dilation, self.builder.ty(weights).dims[axis]);
        let high = first + steps + taps - 1 - ((members - 1) * spacing + 1);
        dense.padding[axis - 2] = Padding { low: -first, high, interior: spacing - 1 };
        dense.kernel_dilations[axis - 2] = 1;
        (dense_ty.dims[0], dense_ty.dims[axis]) = (dims[0], steps);
        let parts = self.conv(&dense, [batched, weights], &dense_ty)?;

        let by_class = [&[ty.dims[0], count], &dense_ty.dims[1..]].concat();
        let parts = self.builder.reshape(parts, &by_class)?;
        let (sources, has_class) = self.sources(classes, ty.dims[axis])?;
        let result =
            self.builder.add(Op::Gather(Axes::from_slice(&[1, axis + 1])), &[parts, sources])?;
        let result = self.builder.transpose(result, &moved(ty.rank(), 0, axis))?;
        if count == dilation {
            return Ok(result);
        }
        // The other results meet only zeros, which a weight that is not finite turns into NaN.
        let terms = self.builder.binary_int(BinaryOp::Multiply, weights, 0)?;
        let sums = self.reduce(ReduceOp::Sum, terms, (1..ty.rank()).collect())?;
        let sums = self.builder.convert(sums, ty.dtype)?;
        let along = |axis| Op::Broadcast { dims: ty.dims.clone(), axes: Axes::from_slice(&[axis]) };
        let sums = self.builder.add(along(1), &[sums])?;
        let has_class = self.builder.add(along(axis), &[has_class])?;
        self.builder.select(has_class, result, sums)
    }

    /// For each result its class and step, as `[results, 2]`, and whether it has any.
    fn sources(&mut self, classes: Classes, results: i64) -> Result<(NodeId, NodeId)> {
        use BinaryOp::{Add, Divide, Multiply, Remainder, Subtract};
        let Classes { stride, dilation, low, count, first, .. } = classes;
        let (common, spacing) = (dilation / count, stride * count / dilation);
        let inverse =
            (0..count).find(|it| it * spacing % count == 1 % count).expect("they are coprime");
        let builder = &mut *self.builder;
        let result = builder.positions(&[results, 1], 0)?;
        // From step `first` of class 0, but never negative.
        let place = builder.binary_int(Add, result, dilation - low - first * dilation)?;
        let class =
            [(Remainder, dilation), (Divide, common), (Multiply, inverse), (Remainder, count)]
                .into_iter()
                .try_fold(place, |id, (op, by)| builder.binary_int(op, id, by))?;
        let start = builder.binary_int(Multiply, class, stride)?;
        let step = builder.binary(Subtract, place, start)?;
        let step = builder.binary_int(Divide, step, dilation)?;
        let step = builder.binary_int(Subtract, step, 1)?;
        let rest = builder.binary_int(Remainder, place, common)?;
        let has_class = builder.compare_int(CompareOp::Equal, rest, 0)?;
        let sources = builder.add(Op::Concat(1), &[class, step])?;
        Ok((sources, builder.reshape(has_class, &[results])?))
    }
}

/// The transpose that moves one axis.
fn moved(rank: usize, from: usize, to: usize) -> Axes {
    let mut order: Axes = (0..rank).filter(|&axis| axis != from).collect();
    order.insert(to, from);
    order
}
