//! A convolution whose input is dilated, as in the gradient of a strided one, and its phase split.
//!
//! Results that lie a whole stride apart meet the input's zeros at the same taps. So each such phase
//! is a plain convolution over the other taps, and with a stride of 2 in two dimensions the phases
//! together take a quarter of the multiplications. This is also called sub-pixel decomposition.
//!
//! The skipped terms are zeros times weights, which is NaN for a weight that is not finite. A device
//! either looks at the weights first, or takes [`Conv::exact_phases`].

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Reindexing, Role, Scalar, ValueId};
use rexla_ir::{Atom, BinaryOp, Bound, DType, Index, Kernel, Literal, ReduceOp};

use crate::edit::{add_buffer, forward, load, over, storing, tidy};
use crate::{Gemm, Operand, Span};

/// Each phase is compiled by itself. Guessed: a stride of 4 in two dimensions is the largest usual one.
const MAX_PHASES: i64 = 16;

/// The input is zero unless `position + tap + offset` is a multiple of `stride`. With a window of
/// one element there is no tap, and the phase is an axis of its own.
#[derive(Clone, Copy)]
struct Dilation<'a> {
    bound: &'a Bound,
    position: usize,
    tap: Option<usize>,
    offset: i64,
    stride: i64,
}

impl<'a> Dilation<'a> {
    fn of(kernel: &Kernel, bound: &'a Bound) -> Option<Self> {
        use Atom::{Axis, Mod};
        let found = match bound.index.terms() {
            &[(Axis { axis, extent }, 1)] => {
                Self { bound, position: axis, tap: None, offset: 0, stride: extent }
            }
            [(Mod(sum, stride), 1)] => match *sum.terms() {
                [(Axis { axis: position, .. }, 1), (Axis { axis: tap, .. }, 1)] => {
                    Self { bound, position, tap: Some(tap), offset: sum.offset(), stride: *stride }
                }
                _ => return None,
            },
            _ => return None,
        };
        // Every phase must have a result and a tap.
        let fits = |axis: usize, is_inner: bool| {
            let axis = kernel.axes[axis];
            axis.extent >= found.stride && (axis.role == Role::Inner) == is_inner
        };
        let is_window = fits(found.position, false) && found.tap.is_none_or(|tap| fits(tap, true));
        (is_window && bound.limit == 1 && bound.index.offset() == 0).then_some(found)
    }

    fn shares_an_axis(&self, other: &Self) -> bool {
        self.position == other.position || (self.tap.is_some() && self.tap == other.tap)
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

    fn phase_count(&self) -> i64 {
        self.dilations.iter().fold(1, |count, it| count.saturating_mul(it.stride))
    }

    /// A kernel for each phase. They are right if all of the weights are finite.
    pub fn phases(&self) -> Vec<Kernel> {
        (0..self.phase_count()).map(|number| self.phase(self.gemm.kernel, number)).collect()
    }

    /// Phases that are right for any weights, and the reduction that must run before them. For each
    /// phase and feature it adds up the skipped terms, which the phases then add to their sums.
    pub fn exact_phases(&self) -> (Option<Kernel>, Vec<Kernel>) {
        let (mut kernel, dtype) = (self.gemm.kernel.clone(), self.gemm.accumulator());
        if !dtype.is_float() {
            return (None, self.phases());
        }
        let inner = Span::of(&kernel, Role::Inner);
        let positions: AxisSet = self.dilations.iter().map(|it| it.position).collect();
        let varying = kernel.dependence()[self.weights.index()].without(inner.axis_set());
        // A position matters only by its phase, unless the weights change along it.
        let mut outer = Span::new(&kernel, positions | varying);
        for it in self.dilations.iter().filter(|it| !varying.contains(it.position)) {
            outer.dims[outer.axes.partition_point(|&axis| axis < it.position)] = it.stride;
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
        let phases = (0..self.phase_count()).map(|number| self.phase(&kernel, number));
        (Some(over(skipped, &outer.axes, &inner.axes)), phases.collect())
    }

    /// `kernel`, which has this one's axes and operands, over the results and taps of one phase.
    fn phase(&self, kernel: &Kernel, mut number: i64) -> Kernel {
        let mut part = kernel.clone();
        let mut is_all_zeros = false;
        for &Dilation { position, tap, offset, stride, .. } in &self.dilations {
            let first = number % stride;
            number /= stride;
            thin(&mut part, position, first, stride);
            match tap {
                Some(tap) => thin(&mut part, tap, (-first - offset).rem_euclid(stride), stride),
                None => is_all_zeros |= first != 0,
            }
        }
        // Two terms along each axis will do then, and keep the kernel a GEMM.
        for axis in part.axes_with(Role::Inner).iter().filter(|_| is_all_zeros) {
            let stride = (part.axes[axis].extent + 1) / 2;
            thin(&mut part, axis, 0, stride);
        }
        tidy(part)
    }
}

/// Keeps the positions `first`, `first + stride` and so on of an axis.
fn thin(kernel: &mut Kernel, axis: usize, first: i64, stride: i64) {
    let count = (kernel.axes[axis].extent - first + stride - 1) / stride;
    Reindexing::slicing(&kernel.axes, axis, [first, stride, count]).apply_to(kernel);
}
