//! Writes out a reduction over a few elements, such as a pooling window, as plain arithmetic.
//!
//! Tiles of such a reduction would be tiny. As a map it has full ones, and its terms are joined in
//! registers. The choice and the order of the terms depend on the kernel alone.

use rexla_ir::kernel::{Role, Scalar, Skeleton, Store, Value, ValueId};
use rexla_ir::{Atom, DType, Index, Kernel, ReduceOp};

use crate::tile::Request;

/// The most terms, and the most values that their copies of the body may add up to.
const TERMS: i64 = 16;
const VALUES: usize = 512;

/// Rows of one axis that are longer than this are faster to transpose and fold.
const SHORT_ROW: i64 = 4;

/// The same work as a map, if that is faster.
pub(crate) fn unrolled(kernel: &Kernel) -> Option<Kernel> {
    let (inner, terms) = (kernel.axes_with(Role::Inner), kernel.extent(Role::Inner));
    let extents: Vec<i64> = inner.iter().map(|axis| kernel.axes[axis].extent).collect();
    let most = match (kernel.skeleton, extents.len()) {
        (Skeleton::Reduce | Skeleton::Rows, 2..) => TERMS,
        (Skeleton::Reduce, _) => SHORT_ROW,
        _ => return None,
    };
    if terms > most || terms as usize * kernel.values.len() > VALUES {
        return None;
    }
    let mut map = Unrolling {
        kernel,
        // Axes are sorted by role, so those that stay keep their numbers.
        kept: kernel.axes.len() - extents.len(),
        points: (0..terms).map(|term| Index::from(term).delinearize(&extents)).collect(),
        varies: kernel.dependence().iter().map(|axes| axes.intersects(inner)).collect(),
        copies: vec![vec![None; kernel.values.len()]; terms as usize],
        values: Vec::new(),
    };
    for (at, &Value { dtype, ref scalar }) in kernel.values.iter().enumerate() {
        let &Scalar::Reduce(op, operand) = scalar else { continue };
        // Only a sum can tell that it began with its identity: -0 and 0 make 0.
        let mut total =
            (op == ReduceOp::Sum).then(|| map.push(dtype, Scalar::Const(op.identity(dtype))));
        for term in 0..terms as usize {
            map.compute(term, vec![operand]);
            let next = map.copy(term, operand);
            total = Some(
                total.map_or(next, |it| map.push(dtype, Scalar::Binary(op.combiner(), it, next))),
            );
        }
        map.copies.iter_mut().for_each(|copies| copies[at] = total);
    }
    let mut stores = Vec::new();
    for store in &kernel.stores {
        for term in 0..if store.index.axes().intersects(inner) { terms as usize } else { 1 } {
            map.compute(term, store.operands().collect());
            let (index, value) = (map.index(term, &store.index), map.copy(term, store.value));
            stores.push(Store { buffer: store.buffer, index, value });
        }
    }
    let (axes, buffers) = (kernel.axes[..map.kept].to_vec(), kernel.buffers.clone());
    Some(Kernel {
        skeleton: Skeleton::Map,
        axes,
        buffers,
        values: map.values,
        stores,
        recurrence: None,
    })
}

struct Unrolling<'a> {
    kernel: &'a Kernel,
    /// The number of axes that are not reduced.
    kept: usize,
    /// For each term, its position along the others.
    points: Vec<Vec<Index>>,
    /// Whether each value differs from term to term.
    varies: Vec<bool>,
    /// For each term, what each value has become.
    copies: Vec<Vec<Option<ValueId>>>,
    values: Vec<Value>,
}

impl Unrolling<'_> {
    fn push(&mut self, dtype: DType, scalar: Scalar) -> ValueId {
        self.values.push(Value { dtype, scalar });
        ValueId(self.values.len() as u32 - 1)
    }

    fn find(&self, term: usize, id: ValueId) -> Option<ValueId> {
        self.copies[if self.varies[id.index()] { term } else { 0 }][id.index()]
    }

    fn copy(&self, term: usize, id: ValueId) -> ValueId {
        self.find(term, id).expect("operands are computed first")
    }

    /// Adds what a term still lacks of some values.
    fn compute(&mut self, term: usize, results: Vec<ValueId>) {
        let request = Request { results, ..Request::default() };
        for id in request.needs(self.kernel, |id| self.find(term, id).is_some()) {
            if self.find(term, id).is_none() {
                let Value { dtype, scalar } = self.kernel.value(id);
                let copy = self.push(*dtype, self.scalar(term, scalar));
                self.copies[if self.varies[id.index()] { term } else { 0 }][id.index()] =
                    Some(copy);
            }
        }
    }

    fn index(&self, term: usize, index: &Index) -> Index {
        index.substitute(&|atom| {
            let mut atom = atom.clone();
            match &mut atom {
                Atom::Axis { axis, .. } if *axis >= self.kept => {
                    return self.points[term][*axis - self.kept].clone();
                }
                Atom::Value { value, .. } => *value = self.copy(term, *value),
                _ => {}
            }
            atom.into()
        })
    }

    fn scalar(&self, term: usize, scalar: &Scalar) -> Scalar {
        let new = |id| self.copy(term, id);
        let mut scalar = match *scalar {
            Scalar::Unary(op, a) => Scalar::Unary(op, new(a)),
            Scalar::Binary(op, a, b) => Scalar::Binary(op, new(a), new(b)),
            Scalar::Compare(op, a, b) => Scalar::Compare(op, new(a), new(b)),
            Scalar::Select(a, b, c) => Scalar::Select(new(a), new(b), new(c)),
            Scalar::Convert(a) => Scalar::Convert(new(a)),
            Scalar::Bitcast(a) => Scalar::Bitcast(new(a)),
            Scalar::Const(_) | Scalar::Index(_) | Scalar::Within(_) | Scalar::Load { .. } => {
                scalar.clone()
            }
            Scalar::Reduce(..)
            | Scalar::Dot { .. }
            | Scalar::Score { .. }
            | Scalar::Attend { .. } => {
                unreachable!("reductions are joined in order, before their use")
            }
        };
        scalar.indices_mut().for_each(|index| *index = self.index(term, index));
        if let Scalar::Within(bounds) | Scalar::Load { bounds, .. } = &mut scalar {
            bounds.retain(|bound| bound.decided() != Some(true));
        }
        scalar
    }
}
