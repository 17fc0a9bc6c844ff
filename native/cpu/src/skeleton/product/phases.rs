//! A convolution whose input has zeros between its elements, as the gradient of a strided one has.
//!
//! Results that lie a whole stride apart meet those zeros at the same taps. So each such phase is a
//! plain convolution over the other taps, and runs as a product of its own. A zero times a weight
//! that is not finite is NaN, so a launch that has such a weight runs the kernel as it was.

use rexla_ir::kernel::{Role, Scalar, ValueId};
use rexla_ir::{Atom, Bound, DType, Index, Kernel};
use rexla_runtime::{Address, Result};

use super::Product;
use super::plain::Plain;
use crate::device::pointer;
use crate::pool::Tasks;
use crate::scratch::Scratch;
use crate::skeleton::Config;

/// Each phase has tile programs of its own to make.
const MOST_PHASES: i64 = 16;

/// An operand is zero unless `position + tap + offset` is a multiple of `stride`. With a window of
/// one element there is no tap, and the phase is an axis of its own.
#[derive(Clone, Copy)]
struct Comb {
    position: usize,
    tap: Option<usize>,
    offset: i64,
    stride: i64,
}

impl Comb {
    fn of(kernel: &Kernel, bound: &Bound) -> Option<Self> {
        use Atom::{Axis, Mod};
        let comb = match bound.index.terms() {
            &[(Axis { axis, extent }, 1)] => {
                Self { position: axis, tap: None, offset: 0, stride: extent }
            }
            [(Mod(sum, stride), 1)] => match *sum.terms() {
                [(Axis { axis: position, .. }, 1), (Axis { axis: tap, .. }, 1)] => {
                    Self { position, tap: Some(tap), offset: sum.offset(), stride: *stride }
                }
                _ => return None,
            },
            _ => return None,
        };
        // Every phase must have a result and a tap.
        let fits = |axis: usize, is_inner: bool| {
            let axis = kernel.axes[axis];
            axis.extent >= comb.stride && (axis.role == Role::Inner) == is_inner
        };
        let is_window = fits(comb.position, false) && comb.tap.is_none_or(|tap| fits(tap, true));
        (is_window && bound.limit == 1 && bound.index.offset() == 0).then_some(comb)
    }
}

fn bounds(kernel: &Kernel, operand: ValueId) -> &[Bound] {
    Plain::of(kernel, operand).map_or(&[], |plain| plain.bounds)
}

/// Those of an operand, no two of which share an axis.
fn combs(kernel: &Kernel, operand: ValueId) -> Vec<Comb> {
    let mut combs: Vec<Comb> = Vec::new();
    for new in bounds(kernel, operand).iter().filter_map(|bound| Comb::of(kernel, bound)) {
        if combs
            .iter()
            .all(|it| it.position != new.position && (it.tap.is_none() || it.tap != new.tap))
        {
            combs.push(new);
        }
    }
    combs
}

/// The kernel over one phase's results and taps. Unlike a verified one it may have axes of one
/// element, which no index mentions.
fn phase(kernel: &Kernel, input: ValueId, combs: &[Comb], mut number: i64) -> Kernel {
    let mut part = kernel.clone();
    for &Comb { position, tap, offset, stride } in combs {
        let first = number % stride;
        number /= stride;
        thin(&mut part, position, first, stride);
        if let Some(tap) = tap {
            thin(&mut part, tap, (-first - offset).rem_euclid(stride), stride);
        }
    }
    if bounds(&part, input).iter().any(|bound| bound.decided() == Some(false)) {
        // All terms are zero, so two along each axis will do.
        for axis in part.axes_with(Role::Inner).iter() {
            let stride = (part.axes[axis].extent + 1) / 2;
            thin(&mut part, axis, 0, stride);
        }
    }
    part
}

/// Keeps the positions `first`, `first + stride` and so on of an axis.
fn thin(kernel: &mut Kernel, axis: usize, first: i64, stride: i64) {
    let extent = (kernel.axes[axis].extent - first + stride - 1) / stride;
    kernel.axes[axis].extent = extent;
    let in_values = kernel.values.iter_mut().flat_map(|value| value.scalar.indices_mut());
    for index in in_values.chain(kernel.stores.iter_mut().map(|store| &mut store.index)) {
        *index = index.substitute(&|atom| match atom {
            Atom::Axis { axis: it, .. } if *it == axis => {
                Index::axis(axis, extent) * stride + first
            }
            other => other.clone().into(),
        });
    }
    for value in &mut kernel.values {
        if let Scalar::Load { bounds, .. } = &mut value.scalar {
            bounds.retain(|bound| bound.decided() != Some(true));
        }
    }
}

pub(crate) struct Phases {
    whole: Product,
    parts: Vec<Product>,
    /// The weights' buffer, its length and its type.
    weights: (usize, usize, DType),
}

impl Phases {
    /// `None` if the kernel is not of this kind.
    pub fn new(kernel: &Kernel, config: Config) -> Option<Self> {
        let dot = kernel.value(kernel.passes()[0][0]);
        let operands = dot.scalar.operands();
        let sides = [0, 1].map(|side| (combs(kernel, operands[side]), side));
        let (combs, side) = sides.into_iter().find(|(combs, _)| !combs.is_empty())?;
        let Plain { buffer, elements, dtype, .. } = Plain::of(kernel, operands[1 - side])?;
        let count = combs.iter().fold(1, |count: i64, comb| count.saturating_mul(comb.stride));
        // Narrowing could make a weight infinite.
        if count > MOST_PHASES || dtype.bytes() > dot.dtype.bytes() {
            return None;
        }
        let parts =
            (0..count).map(|it| Product::new(&phase(kernel, operands[side], &combs, it), config));
        let (parts, whole) = (parts.collect::<Option<_>>()?, Product::new(kernel, config)?);
        Some(Self { whole, parts, weights: (buffer, elements, dtype) })
    }

    pub fn tasks(&self) -> usize {
        self.whole.tasks().max(self.parts.iter().map(Product::tasks).sum())
    }

    /// # Safety
    /// The buffers are the kernel's.
    unsafe fn has_finite_weights(&self, buffers: &[Address]) -> bool {
        let (buffer, elements, dtype) = self.weights;
        // A fold with no early exit becomes a vector loop.
        macro_rules! all {
            ($type:ty, $test:expr) => {
                // SAFETY: the buffer has this many aligned elements, and the launch only reads it.
                unsafe {
                    std::slice::from_raw_parts(pointer(buffers[buffer]).cast::<$type>(), elements)
                }
                .iter()
                .fold(true, |all, &element| all & $test(element))
            };
        }
        match dtype {
            DType::F64 => all!(f64, f64::is_finite),
            DType::F32 => all!(f32, f32::is_finite),
            DType::BF16 => all!(u16, |bits: u16| bits & 0x7fff < 0x7f80),
            DType::F16 => all!(u16, |bits: u16| bits & 0x7fff < 0x7c00),
            _ => true,
        }
    }

    /// # Safety
    /// As for [`crate::skeleton::Schedule::run`].
    pub unsafe fn run(
        &self,
        buffers: &[Address],
        tasks: Tasks,
        scratch: &mut Scratch,
    ) -> Result<()> {
        // SAFETY: the caller's promise. Every thread sees the same weights, and so makes the same
        // choice, and the phases' results are apart.
        unsafe {
            let is_finite = self.has_finite_weights(buffers);
            let parts = if is_finite { &self.parts[..] } else { std::slice::from_ref(&self.whole) };
            let numbered = parts.iter().scan(0, |end, part| {
                let first = std::mem::replace(end, *end + part.tasks());
                Some((part, first..*end))
            });
            let mut tasks = tasks.peekable();
            while let Some(&next) = tasks.peek() {
                // The launch has as many tasks as the choice with the most.
                let Some((part, numbers)) = numbered.clone().find(|it| it.1.contains(&next)) else {
                    tasks.next();
                    continue;
                };
                let own = || Some(tasks.next_if(|task| numbers.contains(task))? - numbers.start);
                part.run(buffers, &mut std::iter::from_fn(own), scratch)?;
            }
        }
        Ok(())
    }
}
