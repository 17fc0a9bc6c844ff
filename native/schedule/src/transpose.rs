//! A map with loads that are contiguous along another axis than its stores.
//!
//! Walking it in either order wastes most of each cache line, so devices take it in tiles of both axes.

use rexla_ir::kernel::{Scalar, ValueId};
use rexla_ir::{Index, Kernel};

pub struct Transpose {
    /// The axis along which the loads are contiguous, and that of the stores.
    pub axes: [usize; 2],
    /// The direct loads that are contiguous along the first and scattered along the second.
    pub loads: Vec<ValueId>,
}

impl Transpose {
    /// `kernel` is a map. If its loads run along several axes, the first load decides.
    pub fn of(kernel: &Kernel) -> Option<Self> {
        let (rank, last) = (kernel.axes.len(), kernel.axes.len().checked_sub(1)?);
        let contiguous_axis = |id: ValueId| {
            let scalar @ Scalar::Load { index, .. } = &kernel.value(id).scalar else { return None };
            let is_scattered = scalar.is_direct_load() && first_step(index, last, rank) > 1;
            (0..rank).rfind(|&axis| is_scattered && first_step(index, axis, rank) == 1)
        };
        let axis = kernel.value_ids().find_map(contiguous_axis)?;
        let loads = kernel.value_ids().filter(|&id| contiguous_axis(id) == Some(axis)).collect();
        Some(Self { axes: [axis, last], loads })
    }
}

/// The elements between the first two points of one of `rank` axes. Unlike a stride, an index with
/// quotients has this too.
pub fn first_step(index: &Index, axis: usize, rank: usize) -> i64 {
    let mut point = vec![0; rank];
    let origin = index.evaluate(&point, &|_| 0);
    point[axis] = 1;
    (index.evaluate(&point, &|_| 0) - origin).abs()
}
