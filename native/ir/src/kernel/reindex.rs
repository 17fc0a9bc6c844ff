//! Changes of a domain's axes, and what they do to the indices over it.

use super::Axis;
use crate::{Atom, Index, Kernel};

/// A new list of axes, and each old axis as an index over the new ones.
pub struct Reindexing {
    pub axes: Vec<Axis>,
    old: Vec<Index>,
}

impl Reindexing {
    pub fn new(axes: Vec<Axis>, old: Vec<Index>) -> Self {
        Self { axes, old }
    }

    pub fn apply(&self, index: &Index) -> Index {
        index.substitute(&|atom| match atom {
            Atom::Axis { axis, .. } => self.old[*axis].clone(),
            other => other.clone().into(),
        })
    }

    pub fn apply_to(self, kernel: &mut Kernel) {
        let in_values = kernel.values.iter_mut().flat_map(|value| value.scalar.indices_mut());
        for index in in_values.chain(kernel.stores.iter_mut().map(|store| &mut store.index)) {
            *index = self.apply(index);
        }
        kernel.axes = self.axes;
    }

    /// Removes an axis, keeping one position along it.
    pub fn fixing(axes: &[Axis], axis: usize, position: i64) -> Self {
        let mut rest = axes.to_vec();
        rest.remove(axis);
        let mut old = positions(&rest);
        old.insert(axis, position.into());
        Self { axes: rest, old }
    }

    /// Keeps `count` positions of an axis: `first`, `first + step` and so on.
    pub fn slicing(axes: &[Axis], axis: usize, [first, step, count]: [i64; 3]) -> Self {
        let mut axes = axes.to_vec();
        axes[axis].extent = count;
        let mut old = positions(&axes);
        old[axis] = old[axis].clone() * step + first;
        Self { axes, old }
    }

    /// Cuts one axis in two so that a quotient or remainder in one of `indices` goes away, if there
    /// is such a cut. This undoes the arithmetic that a reshape leaves.
    pub fn helpful_split<'a>(
        axes: &[Axis],
        mut indices: impl Iterator<Item = &'a Index>,
    ) -> Option<Self> {
        indices.find_map(|index| {
            let mut cuts = Vec::new();
            index.visit(&mut |atom| {
                let (Atom::Div(dividend, divisor) | Atom::Mod(dividend, divisor)) = atom else {
                    return;
                };
                for (term, scale) in dividend.terms() {
                    let inner = divisor / scale.abs();
                    if let Atom::Axis { axis, extent } = *term
                        && divisor % scale == 0
                        && (2..extent).contains(&inner)
                        && extent % inner == 0
                    {
                        cuts.push((axis, inner));
                    }
                }
            });
            let mut splits = cuts.into_iter().map(|(axis, inner)| Self::split(axes, axis, inner));
            splits.find(|split| divisions(&split.apply(index)) < divisions(index))
        })
    }

    /// Joins two neighbours of one role that all of `indices` treat as one axis, if there are such.
    pub fn possible_merge(axes: &[Axis], indices: &[&Index]) -> Option<Self> {
        let inner = (1..axes.len()).find(|&inner| {
            let as_one = |index: &&Index| match (index.stride(inner - 1), index.stride(inner)) {
                (Some(long), Some(short)) => long == short * axes[inner].extent,
                _ => false,
            };
            axes[inner - 1].role == axes[inner].role && indices.iter().all(as_one)
        })?;
        let mut merged = axes.to_vec();
        merged[inner].extent *= axes[inner - 1].extent;
        Some(Self::fixing(&merged, inner - 1, 0))
    }

    /// New axis `i` is old axis `order[i]`. One that is left out keeps its first position.
    pub fn permutation(axes: &[Axis], order: &[usize]) -> Self {
        let mut old = vec![Index::default(); axes.len()];
        for (new, &axis) in order.iter().enumerate() {
            old[axis] = Index::axis(new, axes[axis].extent);
        }
        Self { axes: order.iter().map(|&axis| axes[axis]).collect(), old }
    }

    /// Cuts an axis in two, of which the second has the extent `inner`.
    pub fn split(axes: &[Axis], axis: usize, inner: i64) -> Self {
        let mut split = axes.to_vec();
        split[axis].extent /= inner;
        split.insert(axis + 1, Axis { extent: inner, ..axes[axis] });
        let mut old = positions(&split);
        let fine = old.remove(axis + 1);
        old[axis] = old[axis].clone() * inner + fine;
        Self { axes: split, old }
    }
}

fn positions(axes: &[Axis]) -> Vec<Index> {
    axes.iter().enumerate().map(|(at, axis)| Index::axis(at, axis.extent)).collect()
}

fn divisions(index: &Index) -> usize {
    let mut count = 0;
    index.visit(&mut |atom| count += usize::from(matches!(atom, Atom::Div(..) | Atom::Mod(..))));
    count
}
