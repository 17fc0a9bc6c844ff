//! Chooses the axes along which an inlined kernel has its vectors, and how far they are unrolled.

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Role, Scalar, Store, ValueId};
use rexla_ir::{BinaryOp, DType, Index, Kernel};

use super::evaluate::Body;
use super::lanes::{LANES, is_packable};

pub(super) const WIDTH: i64 = LANES as i64;

/// The most vectors in one iteration. Derived: two fused multiply-adds start in each cycle, and take
/// four. A loop that loads both factors, or stores, needs only half.
const MAX_VECTORS: i64 = 8;

/// Unrolling stops at about this many operations in the innermost loop, and four times as many in
/// all. Guessed.
pub(super) const UNROLLED_WORK: i64 = 48;

/// In operations: joining the lanes of a vector, and a load that tests its bounds. Guessed.
const JOINING_WORK: u64 = 8;
const BOUNDED_WORK: u64 = 16;

#[derive(Clone, Copy)]
pub(super) struct VectorAxes {
    /// Among those that are kept, and among those that are reduced. With both, four rows are reduced
    /// side by side, and their totals become the lanes of one vector.
    pub kept: Option<usize>,
    pub reduced: Option<usize>,
}

impl VectorAxes {
    pub fn choose(kernel: &Kernel, dependence: &[AxisSet]) -> Self {
        let choices = |is_reduced: bool| {
            let suits = move |&at: &usize| {
                kernel.axes[at].extent >= WIDTH
                    && (kernel.axes[at].role == Role::Inner) == is_reduced
            };
            [None].into_iter().chain((0..kernel.axes.len()).rev().filter(suits).map(Some))
        };
        let all = choices(true)
            .flat_map(|reduced| choices(false).map(move |kept| Self { kept, reduced }));
        all.min_by_key(|axes| axes.cost(kernel, dependence)).expect("no axis is a choice")
    }

    /// About the instructions that the kernel then takes, in quarters.
    fn cost(self, kernel: &Kernel, dependence: &[AxisSet]) -> u64 {
        let inner = kernel.axes_with(Role::Inner);
        let extent = |axis: usize| match kernel.axes[axis].extent as u64 {
            extent if [self.kept, self.reduced].contains(&Some(axis)) => {
                extent.next_multiple_of(LANES as u64)
            }
            extent => extent,
        };
        let one = |axes: AxisSet, work: u64, dtype: DType, index: Option<&Index>| {
            let is_whole =
                |axis| index.is_none_or(|it| Kernel::stride(it, axis, dependence) == Some(1));
            let own = self.reduced.filter(|_| axes.intersects(inner)).or(self.kept);
            let quarters = match own.filter(|&axis| axes.contains(axis)) {
                Some(axis) if is_whole(axis) && is_packable(dtype) => {
                    dtype.bytes().div_ceil(4) as u64
                }
                Some(_) => 6,
                None => 4,
            };
            axes.iter().map(extent).product::<u64>() * work * quarters
        };
        let values =
            kernel.values.iter().zip(dependence).map(|(value, &axes)| match &value.scalar {
                Scalar::Load { index, .. } => one(axes, 1, value.dtype, Some(index)),
                scalar if scalar.is_reduction() => {
                    let joining = if self.reduced.is_some() { JOINING_WORK } else { 0 };
                    one(axes | inner, 2, value.dtype, None) + one(axes, joining, value.dtype, None)
                }
                scalar => one(axes, scalar.work(), value.dtype, None),
            });
        let stores = kernel.stores.iter().map(|Store { buffer, index, .. }| {
            one(index.axes(), 1, kernel.buffers[*buffer].dtype, Some(index))
        });
        values.chain(stores).sum()
    }
}

impl Body<'_, '_> {
    /// The operations among `values` that depend on `axes`.
    pub fn work(&self, values: impl Iterator<Item = ValueId>, axes: AxisSet) -> i64 {
        let work = |id: ValueId| match &self.kernel.value(id).scalar {
            _ if !self.dependence[id.index()].intersects(axes) => 0,
            Scalar::Load { bounds, .. } if !bounds.is_empty() => BOUNDED_WORK,
            Scalar::Load { index, .. } if !matches!(self.stride(index), Some(0 | 1)) => {
                2 * LANES as u64
            }
            Scalar::Binary(BinaryOp::Divide, ..) => 1,
            scalar => scalar.work(),
        };
        1 + values.map(work).sum::<u64>() as i64
    }

    /// How many vectors each of `rows` has in an iteration along the vector axis.
    pub fn vectors(&self, axis: usize, rows: usize) -> i64 {
        let (kernel, inner) = (self.kernel, self.kernel.axes_with(Role::Inner));
        // Lanes of 64 bits take two registers.
        let is_wide = kernel.stores.iter().any(|it| kernel.value(it.value).dtype == DType::F64);
        let copies = rows as i64 * if is_wide { 2 } else { 1 };
        let work = |axes| self.work(kernel.value_ids(), axes) * copies;
        let most = match self.reduced_axis {
            Some(_) => 1,
            None if inner.is_empty() || (inner.contains(axis) && rows == 1) => {
                (UNROLLED_WORK / work(AxisSet::of(axis))).min(MAX_VECTORS / 2)
            }
            None => (UNROLLED_WORK / work(inner))
                .min(4 * UNROLLED_WORK / work(AxisSet::of(axis)))
                .min(MAX_VECTORS / copies),
        };
        let needed = (kernel.axes[axis].extent + WIDTH - 1) / WIDTH;
        let slots = |unroll: &i64| (needed + unroll - 1) / unroll * (unroll + 2);
        (1..=most.clamp(1, needed)).rev().min_by_key(slots).unwrap_or(1)
    }
}
