//! Split-K: a long sum is cut into parts, so that a GEMM with few results has enough parallel work.
//!
//! A second kernel adds the parts in a fixed order and runs the epilogue, so there are no atomics.

use rexla_ir::kernel::{Axis, Reindexing, Role, Scalar};
use rexla_ir::{Index, Kernel, ReduceOp};

use crate::edit::{add_buffer, load, over, storing, tidy};
use crate::{Gemm, Span};

/// Each part has a multiple of this many terms, whatever the tile. Derived: the deepest tile.
const PART_UNIT: i64 = 64;

pub struct SplitK {
    /// Its first axis numbers the parts. It is not exposed, since its indices do not show that each
    /// takes only its own terms: with those they would no longer be strided.
    partial: Kernel,
    parts: i64,
    /// The reduction that adds the parts and runs the epilogue.
    pub join: Kernel,
}

impl SplitK {
    /// The GEMM that stores the partial sums. See [`Gemm::first_term`].
    pub fn partial(&self) -> Gemm<'_> {
        Gemm { parts: self.parts, ..Gemm::new(&self.partial) }
    }
}

impl Gemm<'_> {
    /// The terms in each of so many parts of a sum. Those past its end are zeros.
    pub fn terms_in(&self, parts: i64) -> i64 {
        let unit = if parts == 1 { 1 } else { PART_UNIT };
        (self.depth + parts * unit - 1) / (parts * unit) * unit
    }

    /// The terms that one batch entry adds.
    pub fn terms(&self) -> i64 {
        self.terms_in(self.parts)
    }

    /// The first of the terms of a batch entry.
    pub fn first_term(&self, entry: &Index) -> Index {
        entry.quotient(self.batches() / self.parts) * self.terms()
    }

    /// Into two parts or more.
    pub fn split_k(&self, parts: i64) -> SplitK {
        let mut kernel = self.kernel.clone();
        kernel.axes.push(Axis { extent: parts, role: Role::Outer });
        self.split_along(kernel, self.kernel.axes.len())
    }

    /// Into two parts or more, which divide the first `Inner` axis and leave some of it. Then the partial
    /// sums are an ordinary kernel, which comes first.
    pub fn split_k_evenly(&self, parts: i64) -> Option<[Kernel; 2]> {
        let (mut kernel, axis) =
            (self.kernel.clone(), self.kernel.axes_with(Role::Inner).iter().next()?);
        let extent = Some(kernel.axes[axis].extent).filter(|it| it % parts == 0 && *it > parts)?;
        Reindexing::split(&kernel.axes, axis, extent / parts).apply_to(&mut kernel);
        kernel.axes[axis].role = Role::Outer;
        let SplitK { partial, join, .. } = self.split_along(kernel, axis);
        Some([partial, join])
    }

    /// `kernel` is this one with an axis for the `part`, after all that are kept.
    fn split_along(&self, mut kernel: Kernel, part: usize) -> SplitK {
        let (dtype, results, parts) =
            (self.accumulator(), self.results(), kernel.axes[part].extent);
        let kept = Span::new(
            &kernel,
            (0..part).filter(|&at| kernel.axes[at].role < Role::Inner).collect(),
        );
        let index = Index::axis(part, parts) * results + kept.position();
        let buffer = add_buffer(&mut kernel, dtype, parts * results);

        let mut partial = storing(&kernel, buffer, &index, self.dot);
        let order: Vec<usize> =
            [part].into_iter().chain((0..kernel.axes.len()).filter(|&at| at != part)).collect();
        Reindexing::permutation(&partial.axes, &order).apply_to(&mut partial);

        let term = kernel.push(dtype, load(buffer, index));
        kernel.values[self.dot.index()].scalar = Scalar::Reduce(ReduceOp::Sum, term);
        SplitK { partial: tidy(partial), parts, join: over(kernel, &kept.axes, &[part]) }
    }
}
