//! Layout transformation for a product or a reduction whose axes are short, strided or padded.
//!
//! Some axes are chosen as the *lanes*. Maps first copy each operand to scratch memory with those last,
//! so that they become one long, contiguous axis with no bounds. A sliding window stays a shift within
//! its copy, unlike in im2col, and a stride along the lanes is stored by phase. A last map puts the
//! results back in their own order.

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Axis, Reindexing, Role, Scalar, Store, ValueId, renumber_values};
use rexla_ir::limits::MAX_ELEMENTS;
use rexla_ir::{Bound, Index, Kernel};

use crate::edit::{add_buffer, coalesce, load, over, storing, tidy};
use crate::term::{Dimension, Term};

/// In a longer body the operands are packed whole, since the search for parts is quadratic.
const MAX_SEARCHED_VALUES: usize = 64;

/// A kernel that stores nothing along its reduced axes. Its terms are its reductions' operands, or parts
/// of them: those that need no other reduction, or that are much smaller, as the input of a window is.
pub struct Relayout<'a> {
    kernel: &'a Kernel,
    dependence: Vec<AxisSet>,
    terms: Vec<Term>,
}

impl<'a> Relayout<'a> {
    /// Whether [`Relayout::of`] may take the kernel, which is quicker to tell.
    pub fn suits(kernel: &Kernel) -> bool {
        let inner = kernel.axes_with(Role::Inner);
        let points = kernel.axes.iter().try_fold(1i64, |all, axis| all.checked_mul(axis.extent));
        !kernel.skeleton.has_scores()
            && !inner.is_empty()
            && kernel.stores.iter().all(|store| !store.index.axes().intersects(inner))
            && points.is_some_and(|points| points < MAX_ELEMENTS)
            && kernel.indices().all(Index::fits_i32)
    }

    pub fn of(kernel: &'a Kernel) -> Option<Self> {
        let reductions = Self::suits(kernel).then(|| kernel.passes().concat())?;
        let roots: Vec<ValueId> =
            reductions.iter().flat_map(|&id| kernel.value(id).scalar.operands()).collect();
        let (dependence, values) = (kernel.dependence(), kernel.slice(roots.iter().copied()));
        let is_searched = values.len() <= MAX_SEARCHED_VALUES;
        if !is_searched && reductions.len() > 1 {
            return None;
        }
        // For each value, the least that packing it takes, and a term unless its operands' are better.
        let mut best: Vec<(i64, Option<Term>)> = kernel.values.iter().map(|_| (0, None)).collect();
        let mut is_late = vec![false; best.len()];
        for &id in values.iter().filter(|id| is_searched || roots.contains(id)) {
            let scalar = &kernel.value(id).scalar;
            let (operands, can_split) = (scalar.operands(), scalar.indices().next().is_none());
            let parts =
                operands.iter().fold(0i64, |sum, it| sum.saturating_add(best[it.index()].0));
            is_late[id.index()] =
                scalar.is_reduction() || operands.iter().any(|it| is_late[it.index()]);
            if is_late[id.index()] {
                can_split.then_some(())?;
                continue;
            }
            let term = Term::new(kernel, id, dependence[id.index()]);
            let whole = term.elements(kernel, &[]);
            let is_split = is_searched && can_split && parts < whole / 2;
            best[id.index()] = if is_split { (parts, None) } else { (whole, Some(term)) };
        }
        let (mut terms, mut pending, mut seen) = (Vec::new(), roots, vec![false; best.len()]);
        while let Some(id) = pending.pop() {
            match best[id.index()].1.take() {
                _ if std::mem::replace(&mut seen[id.index()], true) => {}
                Some(term) => terms.push(term),
                None => pending.extend(kernel.value(id).scalar.operands()),
            }
        }
        Some(Self { kernel, dependence, terms })
    }

    /// The axes that can be lanes together with `axis`: those that are reduced, or those that are not.
    pub fn side(&self, axis: usize) -> AxisSet {
        let is_inner = |axis: usize| self.kernel.axes[axis].role == Role::Inner;
        (0..self.kernel.axes.len()).filter(|&it| is_inner(it) == is_inner(axis)).collect()
    }

    /// The elements that the operands take in the order of these lanes.
    pub fn packed_elements(&self, lanes: &[usize]) -> i64 {
        let packed = self.terms.iter().filter(|term| !self.is_ready(term, lanes));
        packed.map(|term| term.elements(self.kernel, lanes)).fold(0, i64::saturating_add)
    }

    /// The kernels to run in turn, for lanes of one [`Relayout::side`], the slowest first. One of the
    /// kernels reduces, and has only `Outer` and `Inner` axes.
    pub fn with_lanes(&self, lanes: &[usize]) -> Vec<Kernel> {
        let (mut core, mut stages) = (self.kernel.clone(), Vec::new());
        for term in self.terms.iter().filter(|term| !self.is_ready(term, lanes)) {
            let (map, index) = self.pack(term, lanes, &mut core);
            core.values[term.value.index()].scalar = load(core.buffers.len() - 1, index);
            stages.push(map);
        }
        let reduced = core.axes_with(Role::Inner);
        let others = (0..core.axes.len()).filter(|axis| !lanes.contains(axis));
        let (inner, outer): (Vec<usize>, Vec<usize>) =
            others.chain(lanes.iter().copied()).partition(|&axis| reduced.contains(axis));
        let after = self.kernel.slice(self.kernel.roots());
        let loads = after.iter().flat_map(|&id| self.kernel.value(id).scalar.indices());
        if loads.chain(core.stores.iter().map(|it| &it.index)).all(|it| self.follows(it, lanes)) {
            stages.push(coalesce(over(core, &outer, &inner)));
            return stages;
        }
        let dims: Vec<i64> = outer.iter().map(|&axis| core.axes[axis].extent).collect();
        let position: Vec<Index> = outer.iter().map(|&axis| self.along(axis)).collect();
        let (index, mut epilogue) = (Index::linearize(&position, &dims), self.kernel.clone());
        core.stores.clear();
        for &value in after.iter().filter(|&&id| self.kernel.value(id).scalar.is_reduction()) {
            let buffer =
                add_buffer(&mut core, self.kernel.value(value).dtype, dims.iter().product());
            core.stores.push(Store { buffer, index: index.clone(), value });
            epilogue.values[value.index()].scalar = load(buffer, index.clone());
        }
        epilogue.buffers.clone_from(&core.buffers);
        core.stores.iter().for_each(|store| core.buffers[store.buffer].written = true);
        stages.push(coalesce(over(core, &outer, &inner)));
        let mut order = outer;
        order.sort_by_key(|&axis| {
            -self.kernel.stores[0].index.stride(axis).map_or(i64::MAX, i64::abs)
        });
        stages.push(coalesce(over(epilogue, &order, &[])));
        stages
    }

    fn along(&self, axis: usize) -> Index {
        Index::axis(axis, self.kernel.axes[axis].extent)
    }

    /// Whether an index is contiguous along the lanes, or the same along all of them.
    fn follows(&self, index: &Index, lanes: &[usize]) -> bool {
        let has_strides = |mut wanted: i64| {
            lanes.iter().rev().all(|&axis| {
                let fits = Kernel::stride(index, axis, &self.dependence) == Some(wanted);
                wanted *= self.kernel.axes[axis].extent;
                fits
            })
        };
        has_strides(0) || has_strides(1)
    }

    /// Whether an operand can be read where it is.
    fn is_ready(&self, term: &Term, lanes: &[usize]) -> bool {
        match &self.kernel.value(term.value).scalar {
            scalar @ Scalar::Load { index, bounds, .. } if scalar.is_direct_load() => {
                bounds.is_empty() && self.follows(index, lanes)
            }
            _ => term.axes.is_empty(),
        }
    }

    /// Gives `core` a buffer for an operand. Returns the map that fills it, and the operand's index in it.
    fn pack(&self, term: &Term, lanes: &[usize], core: &mut Kernel) -> (Kernel, Index) {
        let mut map = self.kernel.clone();
        let (mut dims, mut read) = (Vec::new(), Vec::new());
        let mut old = vec![Index::default(); map.axes.len()];
        let mut add_axis = |extent: i64, position: Index| {
            dims.push(extent);
            read.push(position);
            Index::axis(dims.len() - 1, extent)
        };
        for dimension in term.dimensions(lanes) {
            let slide = match dimension {
                Dimension::Axis(axis) => {
                    old[axis] = add_axis(map.axes[axis].extent, self.along(axis));
                    continue;
                }
                Dimension::Slide(slide) => slide,
            };
            let phases = if slide.axes[0] == lanes[0] { slide.steps[0] } else { 1 };
            let (position, span) = (slide.position(), slide.span());
            let phase = add_axis(phases, position.modulo(phases));
            let step = add_axis((span + phases - 1) / phases, position.quotient(phases));
            [old[slide.axes[0]], old[slide.axes[1]]] = slide.section(step * phases + phase);
            // The last step of a phase may lie past the operand.
            for (value, axes) in map.values.iter_mut().zip(&self.dependence) {
                if let (Scalar::Load { bounds, .. }, true) =
                    (&mut value.scalar, axes.contains(slide.axes[0]))
                {
                    bounds.push(Bound { index: position.clone(), limit: span });
                }
            }
        }
        let buffer = add_buffer(core, map.value(term.value).dtype, dims.iter().product());
        map.buffers.clone_from(&core.buffers);
        let mut map = storing(&map, buffer, &Index::default(), term.value);
        renumber_values(&mut map);
        let axes = dims.iter().map(|&extent| Axis { extent, role: Role::Outer }).collect();
        Reindexing::new(axes, old).apply_to(&mut map);
        let position: Vec<Index> =
            dims.iter().enumerate().map(|(at, &dim)| Index::axis(at, dim)).collect();
        map.stores[0].index = Index::linearize(&position, &dims);
        // `linearize` would join a phase and its step again.
        let index =
            read.into_iter().zip(&dims).fold(Index::default(), |sum, (at, &dim)| sum * dim + at);
        (coalesce(tidy(map)), index)
    }
}
