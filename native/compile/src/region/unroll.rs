//! Complete unrolling of a tiny kernel. Its indices become constants, so that its buffers can be
//! registers (scalar replacement of aggregates), and the bounds of pads and concatenations go.

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::renumber_values;
use rexla_ir::kernel::{Role, Scalar, Skeleton, Store, Value, ValueId, rename, rename_in_store};
use rexla_ir::{Atom, BinaryOp, Bound, DType, Index, Kernel, Literal, ReduceOp};
use rustc_hash::FxHashMap;

/// The points of one vector on the CPU.
const VECTOR: i64 = 4;

/// The most operations that the copies of a body with more points than that may add up to. Guessed.
const MAX_WORK: u64 = 768;

/// Whether scalars do better than a loop: its axes would leave vectors half empty, or it has few
/// points and tests where each of them is.
pub(super) fn pays(kernel: &Kernel) -> bool {
    let extents = || kernel.axes.iter().map(|axis| axis.extent);
    let points = extents().fold(1i64, i64::saturating_mul);
    let scalars = || kernel.values.iter().map(|value| &value.scalar);
    let is_costly = scalars().any(|it| matches!(it, Scalar::Unary(op, _) if op.is_costly()));
    let has_edges = scalars().any(|scalar| match scalar {
        Scalar::Load { bounds, .. } => !bounds.is_empty(),
        other => matches!(other, Scalar::Within(_)),
    });
    let is_awkward = |extent| extent < VECTOR || (!is_costly && extent != VECTOR && extent < 7);
    let fits = kernel.work() <= MAX_WORK;
    !kernel.axes.is_empty()
        && (points < VECTOR
            || (points == VECTOR && !is_costly)
            || (fits && extents().all(is_awkward))
            || (fits && has_edges && points <= 4 * VECTOR))
}

/// A map with no axes that does the same. It keeps all buffers, though it may not use some.
pub(super) fn unrolled(kernel: &Kernel) -> Kernel {
    let (axes, values, stores) = (Vec::new(), Vec::new(), Vec::new());
    let flat = Kernel { skeleton: Skeleton::Map, axes, values, stores, ..kernel.clone() };
    let dependence = kernel.dependence();
    let mut unroller = Unroller { kernel, flat, dependence, copies: FxHashMap::default() };
    for id in kernel.value_ids() {
        for point in points(kernel, unroller.dependence[id.index()]) {
            let copy = unroller.value(id, &point);
            unroller.copies.insert((id, point), copy);
        }
    }
    for store in &kernel.stores {
        for point in points(kernel, store.index.axes()) {
            let mut copy = Store { index: fixed(&store.index, &point), ..store.clone() };
            rename_in_store(&mut copy, &|operand| unroller.copy(operand, &point));
            unroller.flat.stores.push(copy);
        }
    }
    renumber_values(&mut unroller.flat);
    unroller.flat
}

/// The points of `axes`, with 0 along all others.
fn points(kernel: &Kernel, axes: AxisSet) -> Vec<Vec<i64>> {
    axes.iter().fold(vec![vec![0; kernel.axes.len()]], |points, axis| {
        let along = |point: Vec<i64>| {
            let moved = move |at| [&point[..axis], &[at], &point[axis + 1..]].concat();
            (0..kernel.axes[axis].extent).map(moved)
        };
        points.into_iter().flat_map(along).collect()
    })
}

fn fixed(index: &Index, point: &[i64]) -> Index {
    index.substitute(&|atom| match *atom {
        Atom::Axis { axis, .. } => point[axis].into(),
        _ => atom.clone().into(),
    })
}

struct Unroller<'a> {
    kernel: &'a Kernel,
    flat: Kernel,
    dependence: Vec<AxisSet>,
    /// Each value at each point of the axes that it depends on.
    copies: FxHashMap<(ValueId, Vec<i64>), ValueId>,
}

impl Unroller<'_> {
    fn copy(&self, id: ValueId, point: &[i64]) -> ValueId {
        let own = |(axis, &at)| if self.dependence[id.index()].contains(axis) { at } else { 0 };
        self.copies[&(id, point.iter().enumerate().map(own).collect())]
    }

    fn value(&mut self, id: ValueId, point: &[i64]) -> ValueId {
        let Value { dtype, mut scalar } = self.kernel.value(id).clone();
        match scalar {
            Scalar::Reduce(op, term) => return self.reduce(op, dtype, &[term], point),
            Scalar::Dot { left, right, .. } => {
                return self.reduce(ReduceOp::Sum, dtype, &[left, right], point);
            }
            _ => {}
        }
        scalar.indices_mut().for_each(|index| *index = fixed(index, point));
        rename(&mut scalar, &|operand| self.copy(operand, point));
        let mut is_outside = false;
        if let Scalar::Within(bounds) | Scalar::Load { bounds, .. } = &mut scalar {
            is_outside = bounds.iter().any(|bound| bound.decided() == Some(false));
            bounds.retain(|bound| Bound::decided(bound).is_none());
        }
        let scalar = match scalar {
            _ if is_outside => Scalar::Const(Literal { dtype, bits: 0 }),
            Scalar::Within(bounds) if bounds.is_empty() => Scalar::Const(Literal::int(dtype, 1)),
            Scalar::Index(index) if let Some(at) = index.as_constant() => {
                Scalar::Const(Literal::int(dtype, at))
            }
            other => other,
        };
        self.flat.push(dtype, scalar)
    }

    /// Joins the products of `factors` over the inner axes, pairwise.
    fn reduce(&mut self, op: ReduceOp, dtype: DType, factors: &[ValueId], row: &[i64]) -> ValueId {
        let mut terms = vec![self.flat.push(dtype, Scalar::Const(op.identity(dtype)))];
        for inner in points(self.kernel, self.kernel.axes_with(Role::Inner)) {
            let point: Vec<i64> = row.iter().zip(inner).map(|(row, inner)| row + inner).collect();
            let factors: Vec<ValueId> = factors.iter().map(|&it| self.copy(it, &point)).collect();
            terms.push(self.join(BinaryOp::Multiply, dtype, &factors));
        }
        // Only a sum's identity changes a result: it turns -0 into 0.
        self.join(op.combiner(), dtype, &terms[usize::from(op != ReduceOp::Sum)..])
    }

    fn join(&mut self, op: BinaryOp, dtype: DType, terms: &[ValueId]) -> ValueId {
        match terms.split_at(terms.len() / 2) {
            ([], only) => only[0],
            (left, right) => {
                let [a, b] = [left, right].map(|half| self.join(op, dtype, half));
                self.flat.push(dtype, Scalar::Binary(op, a, b))
            }
        }
    }
}
