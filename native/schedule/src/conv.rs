//! A convolution whose input is dilated, as in the gradient of a strided one, and its phase split.
//!
//! Results that lie a whole stride apart meet the input's zeros at the same taps. So each such phase
//! is a plain convolution over the other taps, and with a stride of 2 in two dimensions the phases
//! together take a quarter of the multiplications. This is also called sub-pixel decomposition.
//!
//! The skipped terms are zeros times weights, which is NaN for a weight that is not finite. A device
//! either looks at the weights first, or takes [`Conv::exact_phases`].

use std::cmp::Reverse;

use rexla_ir::index::{AxisSet, gcd};
use rexla_ir::kernel::{Reindexing, Role, Scalar, ValueId};
use rexla_ir::{Atom, BinaryOp, Bound, DType, Index, Kernel, Literal, ReduceOp};

use crate::edit::{add_buffer, forward, load, over, storing, tidy};
use crate::{Gemm, Operand, Span};

/// Each phase is compiled by itself. Guessed: a stride of 4 in three dimensions is the largest usual one.
const MAX_PHASES: i64 = 64;

/// The input is zero unless `position + tap + offset` is a multiple of `stride`, where each axis comes
/// with a scale. There is no tap if the window has one element, or is dilated by whole strides.
#[derive(Clone, Copy)]
struct Dilation<'a> {
    bound: &'a Bound,
    position: (usize, i64),
    tap: Option<(usize, i64)>,
    offset: i64,
    stride: i64,
    /// Results this far apart are of one phase.
    period: i64,
}

impl<'a> Dilation<'a> {
    fn of(kernel: &Kernel, bound: &'a Bound) -> Option<Self> {
        let (sum, stride): (&Index, _) = match bound.index.terms() {
            &[(Atom::Axis { extent, .. }, 1)] => (&bound.index, extent),
            [(Atom::Mod(sum, stride), 1)] => (sum, *stride),
            _ => return None,
        };
        let term = |(atom, scale): &(Atom, i64)| match *atom {
            Atom::Axis { axis, .. } => Some((axis, *scale)),
            _ => None,
        };
        let terms: Vec<_> = sum.terms().iter().map(term).collect::<Option<_>>()?;
        let (taps, positions): (Vec<_>, Vec<_>) =
            terms.into_iter().partition(|it| kernel.axes[it.0].role == Role::Inner);
        let (&[position], [] | [_]) = (&positions[..], &taps[..]) else { return None };
        let period = (stride / gcd(stride, position.1.abs())).min(kernel.axes[position.0].extent);
        let (tap, offset) = (taps.first().copied(), sum.offset());
        (bound.limit == 1 && bound.index.offset() == 0 && stride <= MAX_PHASES).then_some(Self {
            bound,
            position,
            tap,
            offset,
            stride,
            period,
        })
    }

    fn shares_an_axis(&self, other: &Self) -> bool {
        self.bound.index.axes().intersects(other.bound.index.axes())
    }
}

pub struct Conv<'a> {
    gemm: Gemm<'a>,
    /// The operand that is not dilated.
    pub weights: ValueId,
    dilations: Vec<Dilation<'a>>,
}

impl<'a> Conv<'a> {
    /// `None` unless an operand is a dilated load, with few enough phases.
    pub fn dilated(gemm: Gemm<'a>) -> Option<Self> {
        let of_side = |side: usize| {
            let (input, weights) =
                (Operand::direct(gemm.kernel, gemm.operands[side])?, gemm.operands[1 - side]);
            let mut dilations: Vec<Dilation> = Vec::new();
            for new in input.bounds.iter().filter_map(|bound| Dilation::of(gemm.kernel, bound)) {
                if !dilations.iter().any(|old| old.shares_an_axis(&new)) {
                    dilations.push(new);
                }
            }
            (!dilations.is_empty()).then_some(Self { gemm, weights, dilations })
        };
        (0..2).find_map(of_side).filter(|conv| conv.phase_count() <= MAX_PHASES)
    }

    pub fn phase_count(&self) -> i64 {
        self.dilations.iter().fold(1, |count, it| count.saturating_mul(it.period))
    }

    /// A kernel for each phase, which is a map if it has at most one term. They are right if all of the
    /// weights are finite.
    pub fn phases(&self) -> Vec<Kernel> {
        let Gemm { kernel, dot, operands: [left, right], .. } = self.gemm;
        let phase = |number| {
            let ((mut part, is_all_zeros), dtype) =
                (self.phase(kernel, number), self.gemm.accumulator());
            if !is_all_zeros && part.extent(Role::Inner) > 1 {
                return tidy(part);
            }
            let mut sum = part.push(dtype, Scalar::Const(Literal::int(dtype, 0)));
            if !is_all_zeros {
                let term = part.push(dtype, Scalar::Binary(BinaryOp::Multiply, left, right));
                sum = part.push(dtype, Scalar::Binary(BinaryOp::Add, sum, term));
            }
            forward(&mut part, dot, sum);
            let mut kept: Vec<usize> =
                (0..part.axes.len()).filter(|&it| part.axes[it].role != Role::Inner).collect();
            kept.sort_by_key(|&axis| Reverse(part.stores[0].index.stride(axis)));
            over(part, &kept, &[])
        };
        (0..self.phase_count()).map(phase).collect()
    }

    /// The phases of `kernel`, all of them GEMMs.
    fn gemms(&self, kernel: &Kernel) -> Vec<Kernel> {
        let phase = |number| {
            let (mut part, is_all_zeros) = self.phase(kernel, number);
            // Two terms along each axis will do then.
            for axis in part.axes_with(Role::Inner).iter().filter(|_| is_all_zeros) {
                let stride = (part.axes[axis].extent + 1) / 2;
                thin(&mut part, axis, 0, stride);
            }
            tidy(part)
        };
        (0..self.phase_count()).map(phase).collect()
    }

    /// GEMMs that are right for any weights, and the reduction that must run before them. For each
    /// phase and feature it adds up the skipped terms, which the phases then add to their sums.
    pub fn exact_phases(&self) -> (Option<Kernel>, Vec<Kernel>) {
        let (mut kernel, dtype) = (self.gemm.kernel.clone(), self.gemm.accumulator());
        if !dtype.is_float() {
            return (None, self.gemms(&kernel));
        }
        let inner = Span::of(&kernel, Role::Inner);
        let positions: AxisSet = self.dilations.iter().map(|it| it.position.0).collect();
        let varying = kernel.dependence()[self.weights.index()].without(inner.axis_set());
        // A position matters only by its phase, unless the weights change along it.
        let mut outer = Span::new(&kernel, positions | varying);
        for it in self.dilations.iter().filter(|it| !varying.contains(it.position.0)) {
            outer.dims[outer.axes.partition_point(|&axis| axis < it.position.0)] = it.period;
        }
        let coordinate =
            |(&axis, &dim): (&usize, &i64)| Index::axis(axis, kernel.axes[axis].extent).modulo(dim);
        let coordinates: Vec<Index> = outer.axes.iter().zip(&outer.dims).map(coordinate).collect();
        let index = Index::linearize(&coordinates, &outer.dims);
        let buffer = add_buffer(&mut kernel, dtype, outer.extent());

        let mut skipped = kernel.clone();
        let bounds = self.dilations.iter().map(|it| it.bound.clone()).collect();
        let is_taken = skipped.push(DType::U8, Scalar::Within(bounds));
        let zero = skipped.push(dtype, Scalar::Const(Literal::int(dtype, 0)));
        let product = skipped.push(dtype, Scalar::Binary(BinaryOp::Multiply, zero, self.weights));
        let term = skipped.push(dtype, Scalar::Select(is_taken, zero, product));
        let sum = skipped.push(dtype, Scalar::Reduce(ReduceOp::Sum, term));
        let mut skipped = storing(&skipped, buffer, &index, sum);
        for (&axis, &dim) in outer.axes.iter().zip(&outer.dims) {
            Reindexing::slicing(&skipped.axes, axis, [0, 1, dim]).apply_to(&mut skipped);
        }

        let dot = kernel.push(dtype, kernel.value(self.gemm.dot).scalar.clone());
        let rest = kernel.push(dtype, load(buffer, index));
        let whole = kernel.push(dtype, Scalar::Binary(BinaryOp::Add, dot, rest));
        forward(&mut kernel, self.gemm.dot, whole);
        (Some(over(skipped, &outer.axes, &inner.axes)), self.gemms(&kernel))
    }

    /// `kernel`, which has this one's axes and operands, over the results and taps of one phase, and
    /// whether those meet nothing but zeros.
    fn phase(&self, kernel: &Kernel, mut number: i64) -> (Kernel, bool) {
        let (mut part, mut is_all_zeros) = (kernel.clone(), false);
        for &Dilation { position, tap, offset, stride, period, .. } in &self.dilations {
            let first = number % period;
            number /= period;
            thin(&mut part, position.0, first, period);
            let (taps, scale) =
                tap.map_or((1, 0), |(axis, scale)| (kernel.axes[axis].extent, scale));
            let step = stride / gcd(stride, scale.abs());
            let meets_input = |at: &i64| (first * position.1 + at * scale + offset) % stride == 0;
            match ((0..taps.min(step)).find(meets_input), tap) {
                (Some(first), Some((axis, _))) => thin(&mut part, axis, first, step),
                (found, _) => is_all_zeros |= found.is_none(),
            }
        }
        (part, is_all_zeros)
    }
}

/// Keeps the positions `first`, `first + stride` and so on of an axis.
fn thin(kernel: &mut Kernel, axis: usize, first: i64, stride: i64) {
    let count = (kernel.axes[axis].extent - first + stride - 1) / stride;
    Reindexing::slicing(&kernel.axes, axis, [first, stride, count]).apply_to(kernel);
}
