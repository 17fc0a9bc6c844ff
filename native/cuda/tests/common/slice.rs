//! Evaluates a kernel's values on the host, around reductions that a test computes itself.

use rexla_dev::Tensor;
use rexla_dev::scalar::{self, float, to_f64, to_int};
use rexla_ir::kernel::{Scalar, ValueId};
use rexla_ir::{Bound, DType, Index, Kernel, Literal};

/// What some values need, at one point after another.
pub struct Slice<'a> {
    kernel: &'a Kernel,
    inputs: &'a [Tensor],
    needed: Vec<ValueId>,
    known: Vec<Literal>,
}

/// The point at a position along the axes of each role.
pub fn point(kernel: &Kernel, position: &[i64]) -> Vec<i64> {
    let (mut point, mut position) = (vec![0; kernel.axes.len()], position.to_vec());
    for (coordinate, axis) in point.iter_mut().zip(&kernel.axes).rev() {
        *coordinate = position[axis.role as usize] % axis.extent;
        position[axis.role as usize] /= axis.extent;
    }
    point
}

impl<'a> Slice<'a> {
    pub fn new(
        kernel: &'a Kernel,
        inputs: &'a [Tensor],
        roots: impl IntoIterator<Item = ValueId>,
    ) -> Self {
        let known = vec![Literal::int(DType::U8, 0); kernel.values.len()];
        Self { kernel, inputs, needed: kernel.slice(roots), known }
    }

    /// The value `root`, if the reduction that it uses is `sum`.
    pub fn at(&mut self, point: &[i64], sum: f64, root: ValueId) -> f64 {
        self.evaluate(point, |_| sum);
        self.get(root)
    }

    /// Evaluates all its values, given each reduction.
    pub fn evaluate(&mut self, point: &[i64], sum: impl Fn(ValueId) -> f64) {
        for &id in &self.needed {
            let (value, of) = (self.kernel.value(id), |id: ValueId| self.known[id.index()]);
            let at = |index: &Index| self.index(index, point);
            let holds = |all: &[Bound]| all.iter().all(|it| (0..it.limit).contains(&at(&it.index)));
            self.known[id.index()] = match value.scalar {
                Scalar::Const(literal) => literal,
                Scalar::Index(ref index) => Literal::int(value.dtype, at(index)),
                Scalar::Within(ref bounds) => Literal::int(value.dtype, holds(bounds).into()),
                Scalar::Load { buffer, ref index, ref bounds } => match holds(bounds) {
                    true => self.inputs[buffer].elements[at(index) as usize],
                    false => Literal::int(value.dtype, 0),
                },
                Scalar::Unary(op, x) => scalar::unary(op, of(x)),
                Scalar::Binary(op, x, y) => scalar::binary(op, of(x), of(y)),
                Scalar::Compare(op, x, y) => scalar::compare(op, of(x), of(y)),
                Scalar::Select(condition, x, y) => of(if of(condition).bits != 0 { x } else { y }),
                Scalar::Convert(x) => of(x).convert(value.dtype),
                Scalar::Bitcast(x) => Literal { dtype: value.dtype, ..of(x) },
                Scalar::Reduce(..)
                | Scalar::Dot { .. }
                | Scalar::TransposedDot { .. }
                | Scalar::Statistic(..)
                | Scalar::Score { .. }
                | Scalar::Attend { .. } => float(value.dtype, sum(id)),
            };
        }
    }

    /// A value at the point that was evaluated last.
    pub fn get(&self, root: ValueId) -> f64 {
        to_f64(self.known[root.index()])
    }

    /// An index at the point that was evaluated last.
    pub fn index(&self, index: &Index, point: &[i64]) -> i64 {
        index.evaluate(point, &|id| to_int(self.known[id.index()]) as i64)
    }
}
