//! Windows that need less work than their size suggests.
//!
//! The gradient of a strided pool or convolution slides a window over an input that is dilated with
//! zeros. Results that lie a stride apart meet the input's elements at the same taps, so each such
//! *phase* needs a plain window over the input itself, and the phases are then interleaved. This is the
//! polyphase, or sub-pixel, decomposition. An overlapping window of several axes is separable.

use std::ops::Range;

use rexla_ir::graph::{Axes, Conv, Padding};
use rexla_ir::{
    BinaryOp, CompareOp, DType, Dims, Literal, NodeId, Number, Op, ReduceOp, TensorType,
};

use super::Simplifier;
use crate::rewrite::Result;

/// Separating a window must save this many times its terms, to pay for storing a stage. Guessed.
const MIN_SEPARATION_GAIN: i64 = 2;

/// Devices unroll a window of up to this many taps, which is as fast as two stages.
const MAX_UNSEPARATED_TAPS: i64 = 16;

/// A device's own phase split (`rexla_schedule::Conv`) keeps the layout and the epilogue. That is better
/// if each phase has this many features for a GEMM of its own.
const MIN_DEVICE_FEATURES: i64 = 16;

/// An axis along which a window slides, one element at a time, over a dilated input.
///
/// Phase `r` of step `q` is the result `q * stride + r - skipped`. It reads the input from
/// `q - low` on, with the taps `stride - 1 - r`, then `stride` further, and so on.
#[derive(Clone, Copy)]
struct Phases {
    axis: usize,
    stride: i64,
    steps: i64,
    low: i64,
    skipped: i64,
    results: i64,
    /// The taps of a phase. The first `short` phases have one fewer.
    taps: i64,
    short: i64,
}

impl Phases {
    fn new(axis: usize, pad: Padding, window: i64, results: i64) -> Self {
        let stride = pad.interior + 1;
        let (start, taps) = (stride - 1 - pad.low, (window + stride - 1) / stride);
        let (low, skipped) = (-start.div_euclid(stride), start.rem_euclid(stride));
        let steps = (skipped + results + stride - 1) / stride;
        Self { axis, stride, steps, low, skipped, results, taps, short: taps * stride - window }
    }

    /// The padding of an input of this extent that gives a window of `taps` its steps.
    fn padding(self, extent: i64, taps: i64) -> Padding {
        Padding { low: self.low, high: self.steps + taps - 1 - self.low - extent, interior: 0 }
    }

    /// The runs of phases that have equally many taps, with that number.
    fn runs(self) -> impl Iterator<Item = (Range<i64>, i64)> {
        let runs = [(0..self.short, self.taps - 1), (self.short..self.stride, self.taps)];
        runs.into_iter().filter(|(phases, _)| !phases.is_empty())
    }
}

impl Simplifier<'_> {
    /// The reduction of whole windows, in the accumulator's type, if there is a cheaper way to it.
    pub(super) fn pool(
        &mut self,
        op: ReduceOp,
        windows: NodeId,
        axes: &[usize],
    ) -> Result<Option<NodeId>> {
        let node = self.builder.graph().node(windows).clone();
        let Op::Window { mut dims, strides, dilations } = node.op else { return Ok(None) };
        let (rank, mut input) = (dims.len(), node.args[0]);
        if !axes.iter().copied().eq(rank..2 * rank) {
            return Ok(None);
        }
        let (results, accumulator) = (&node.ty.dims[..rank], node.ty.dtype.accumulator());
        let source = self.builder.graph().node(input).clone();
        let mut dilated = Vec::new();
        if let (ReduceOp::Sum, Op::Pad(mut padding)) = (op, source.op)
            && self.literal(source.args[1]).is_some_and(|fill| fill.bits == 0)
        {
            for axis in 0..rank {
                if padding[axis].interior > 0
                    && dims[axis] > 1
                    && strides[axis] * dilations[axis] == 1
                {
                    let (pad, window) = (std::mem::take(&mut padding[axis]), dims[axis]);
                    dilated.push(Phases::new(axis, pad, window, results[axis]));
                    dims[axis] = 1;
                }
            }
            if !dilated.is_empty() {
                input = self.builder.add(Op::Pad(padding), &source.args)?;
            }
        }
        let windowed: Vec<usize> = (0..rank).filter(|&axis| dims[axis] > 1).collect();
        let (mut extents, mut separate_terms) = (self.builder.ty(input).dims.clone(), 0i64);
        for &axis in &windowed {
            extents[axis] = results[axis];
            let terms = extents.iter().fold(dims[axis], |terms, &it| terms.saturating_mul(it));
            separate_terms = separate_terms.saturating_add(terms);
        }
        let taps: i64 = dims.iter().product();
        let is_separated = taps > MAX_UNSEPARATED_TAPS
            && separate_terms
                <= extents.iter().product::<i64>().saturating_mul(taps) / MIN_SEPARATION_GAIN;
        if dilated.is_empty() && !is_separated {
            return Ok(None);
        }
        input = self.builder.convert(input, accumulator)?;
        let mut window = [dims, strides, dilations];
        for &axis in windowed.iter().filter(|_| is_separated) {
            let along =
                window.each_mut().map(|all| only(rank, axis, std::mem::replace(&mut all[axis], 1)));
            input = self.slide(op, input, along)?;
        }
        input = self.slide(op, input, window)?;
        dilated.iter().rev().try_fold(input, |input, &it| self.sum_phases(input, it)).map(Some)
    }

    fn slide(
        &mut self,
        op: ReduceOp,
        input: NodeId,
        [dims, strides, dilations]: [Dims; 3],
    ) -> Result<NodeId> {
        let (rank, is_point) = (dims.len(), dims.iter().all(|&dim| dim == 1));
        let windows = self.builder.add(Op::Window { dims, strides, dilations }, &[input])?;
        if is_point {
            let dims = self.builder.ty(windows).dims.clone();
            return self.builder.reshape(windows, &dims[..rank]);
        }
        self.reduce(op, windows, (rank..2 * rank).collect())
    }

    /// The sums of a window along one dilated axis. The phases differ only in their last tap.
    fn sum_phases(&mut self, input: NodeId, phases: Phases) -> Result<NodeId> {
        let Phases { axis, stride, steps, taps, short, .. } = phases;
        let TensorType { dtype, mut dims } = self.builder.ty(input).clone();
        let (rank, zero) = (dims.len(), self.builder.splat(Literal::int(dtype, 0), &[])?);
        let mut padding = vec![Padding::default(); rank];
        padding[axis] = phases.padding(dims[axis], taps);
        let padded = self.builder.add(Op::Pad(padding), &[input, zero])?;
        dims[axis] = steps;
        dims.insert(axis + 1, stride);
        let axes = (0..=rank).filter(|&it| it != axis + 1).collect();
        let spread = Op::Broadcast { dims: dims.clone(), axes };

        let last = self.builder.slice_along(padded, axis, taps - 1, steps)?;
        let mut last = self.builder.add(spread.clone(), &[last])?;
        if short > 0 {
            let phase = self.builder.positions(&dims, axis + 1)?;
            let is_short = self.builder.compare_int(CompareOp::Less, phase, short)?;
            last = self.builder.select(is_short, zero, last)?;
        }
        let mut shared = zero;
        if taps > 1 {
            let early = self.builder.slice_along(padded, axis, 0, steps + taps - 2)?;
            let window = [taps - 1, 1, 1].map(|it| only(rank, axis, it));
            let sums = self.slide(ReduceOp::Sum, early, window)?;
            shared = self.builder.add(spread, &[sums])?;
        }
        let sums = self.builder.binary(BinaryOp::Add, shared, last)?;
        self.interleave(sums, phases)
    }

    /// Joins the axis of steps and that of phases after it.
    fn interleave(&mut self, id: NodeId, phases: Phases) -> Result<NodeId> {
        let mut dims = self.builder.ty(id).dims.clone();
        dims[phases.axis] *= dims.remove(phases.axis + 1);
        let joined = self.builder.reshape(id, &dims)?;
        self.builder.slice_along(joined, phases.axis, phases.skipped, phases.results)
    }

    /// A convolution, with no work on the zeros of a dilated input unless the device will skip those.
    pub(super) fn conv(
        &mut self,
        conv: &Conv,
        [input, weights]: [NodeId; 2],
        ty: &TensorType,
    ) -> Result<NodeId> {
        let window = self.builder.ty(weights).dims.clone();
        let is_dilated = |&at: &usize| {
            let is_dense =
                conv.strides[at] == 1 && (conv.kernel_dilations[at] == 1 || window[at + 2] == 1);
            conv.padding[at].interior > 0 && is_dense
        };
        let phases =
            |at: usize| Phases::new(at + 2, conv.padding[at], window[at + 2], ty.dims[at + 2]);
        let dilated: Vec<Phases> = (0..conv.strides.len()).filter(is_dilated).map(phases).collect();
        let count = dilated.iter().fold(1i64, |count, it| count.saturating_mul(it.stride));
        let features = window[0] / conv.feature_groups / conv.batch_groups;
        // Measured: merging phases pays on the CPU only if all of them make one wider GEMM.
        let is_one_gemm = window[1] > 1 && dilated.iter().all(|it| it.short == 0);
        let suits_device = count <= self.target.max_phases
            && (features >= MIN_DEVICE_FEATURES || self.target.has_narrow_phases && !is_one_gemm);
        // A few results far apart would be computed with all the phases between them.
        let is_sparse = dilated.iter().any(|it| it.results < it.stride);
        if count == 1 || count > i32::MAX.into() || suits_device || is_sparse {
            return self.builder.add(Op::Conv(Box::new(conv.clone())), &[input, weights]);
        }
        let mut result = self.conv_phases(conv.clone(), [input, weights], &dilated, ty)?;
        if ty.dtype.is_float() {
            let skipped = self.skipped_terms(weights, &dilated)?;
            let dims = self.builder.ty(result).dims.clone();
            let axes = (1..2 + dilated.len()).collect();
            let skipped = self.builder.add(Op::Broadcast { dims, axes }, &[skipped])?;
            result = self.builder.binary(BinaryOp::Add, result, skipped)?;
        }
        let mut order = Axes::from_slice(&[0, 1]);
        for axis in 2..ty.rank() {
            order.push(axis + dilated.len());
            order.extend(dilated.iter().position(|it| it.axis == axis).map(|at| 2 + at));
        }
        result = self.builder.transpose(result, &order)?;
        dilated.iter().try_fold(result, |result, &it| self.interleave(result, it))
    }

    /// Gives `[batch, feature, phase..., step...]`. Phases with equally many taps are more features of one
    /// convolution. Padding the others with zeros instead would make NaN of an infinite input.
    fn conv_phases(
        &mut self,
        mut conv: Conv,
        [input, weights]: [NodeId; 2],
        dilated: &[Phases],
        ty: &TensorType,
    ) -> Result<NodeId> {
        let Some((&phases @ Phases { axis, .. }, rest)) = dilated.split_first() else {
            return self.builder.add(Op::Conv(Box::new(conv)), &[input, weights]);
        };
        let (window, extent) =
            (self.builder.ty(weights).dims.clone(), self.builder.ty(input).dims[axis]);
        let mut ty = ty.clone();
        ty.dims[axis] = phases.steps;
        let by_phase = self.taps_by_phase(weights, axis, phases)?;
        let mut parts = Vec::new();
        for (run, taps) in phases.runs() {
            let mut dims = Dims::from_slice(&[ty.dims[0], window[0], run.end - run.start]);
            dims.extend(rest.iter().map(|it| it.stride));
            let steps =
                |at| rest.iter().find(|it| it.axis == at).map_or(ty.dims[at], |it| it.steps);
            dims.extend((2..ty.rank()).map(steps));
            if taps == 0 {
                parts.push(self.builder.splat(Literal::int(ty.dtype, 0), &dims)?);
                continue;
            }
            let own = self.builder.slice_along(by_phase, axis, 0, taps)?;
            let own = self.builder.slice_along(own, axis + 1, run.start, dims[2])?;
            let others = (1..=window.len()).filter(|&at| at != axis + 1);
            let own = self
                .builder
                .transpose(own, &[0, axis + 1].into_iter().chain(others).collect::<Axes>())?;
            let mut window = window.clone();
            (window[0], window[axis]) = (window[0] * dims[2], taps);
            let own = self.builder.reshape(own, &window)?;
            conv.padding[axis - 2] = phases.padding(extent, taps);
            let part = self.conv_phases(conv.clone(), [input, own], rest, &ty)?;
            parts.push(self.builder.reshape(part, &dims)?);
        }
        if let [only] = parts[..] { Ok(only) } else { self.builder.add(Op::Concat(2), &parts) }
    }

    /// Splits an axis of a window into the taps of a phase and the phases, with zeros for missing taps.
    fn taps_by_phase(&mut self, id: NodeId, axis: usize, phases: Phases) -> Result<NodeId> {
        let TensorType { dtype, mut dims } = self.builder.ty(id).clone();
        let mut padding = vec![Padding::default(); dims.len()];
        padding[axis].high = phases.short;
        let zero = self.builder.splat(Literal::int(dtype, 0), &[])?;
        let padded = self.builder.add(Op::Pad(padding), &[id, zero])?;
        dims[axis] = phases.taps;
        dims.insert(axis + 1, phases.stride);
        let split = self.builder.reshape(padded, &dims)?;
        self.builder.add(Op::Reverse(Axes::from_slice(&[axis + 1])), &[split])
    }

    /// For each feature and phase, the sum of the zeros times weights that it skips. That is NaN if
    /// another phase has a weight that is not finite, which the range of such weights' phases shows.
    fn skipped_terms(&mut self, weights: NodeId, dilated: &[Phases]) -> Result<NodeId> {
        let TensorType { dtype, dims } = self.builder.ty(weights).clone();
        let mut phase = self.builder.splat(Literal::int(DType::S32, 0), &[])?;
        for it in dilated {
            let mut extents = Dims::from_elem(1, dims.len() - it.axis);
            extents[0] = dims[it.axis];
            let taps = self
                .builder
                .add(Op::Iota { ty: TensorType::new(DType::S32, &extents), axis: 0 }, &[])?;
            let reversed = self.builder.binary_int(BinaryOp::Remainder, taps, it.stride)?;
            phase = self.builder.binary_int(BinaryOp::Multiply, phase, it.stride)?;
            phase = self.builder.binary_int(BinaryOp::Add, phase, it.stride - 1)?;
            phase = self.builder.binary(BinaryOp::Subtract, phase, reversed)?;
        }
        let count = dilated.iter().map(|it| it.stride).product();
        let own = self
            .builder
            .add(Op::Iota { ty: TensorType::new(DType::S32, &[count]), axis: 0 }, &[])?;
        let zeros = self.builder.binary_int(BinaryOp::Multiply, weights, 0)?;
        let [zero, nan] = [0.0, f64::NAN]
            .map(|it| self.builder.splat(Literal::new(dtype, Number::Float(it)), &[]));
        let (mut terms, nan) = (zero?, nan?);
        let is_finite = self.builder.compare(CompareOp::Equal, zeros, zeros)?;
        for (op, beyond) in [(ReduceOp::Min, CompareOp::Less), (ReduceOp::Max, CompareOp::Greater)]
        {
            let none = self.builder.splat(op.identity(DType::S32), &[])?;
            let phases = self.builder.select(is_finite, none, phase)?;
            let ty = TensorType::new(DType::S32, &dims[..1]);
            let extreme =
                self.simplified(&Op::Reduce(op, (1..dims.len()).collect()), &[phases], &ty)?;
            let extreme = self.builder.reshape(extreme, &[dims[0], 1])?;
            let is_skipped = self.builder.compare(beyond, extreme, own)?;
            terms = self.builder.select(is_skipped, nan, terms)?;
        }
        let strides = dilated.iter().map(|it| it.stride);
        self.builder.reshape(terms, &[dims[0]].into_iter().chain(strides).collect::<Dims>())
    }
}

/// Ones, but for `value` along `axis`.
fn only(rank: usize, axis: usize, value: i64) -> Dims {
    (0..rank).map(|at| if at == axis { value } else { 1 }).collect()
}
