//! Several axes taken as one dimension, as the rows, columns and depth of an implicit GEMM are.

use rexla_ir::index::AxisSet;
use rexla_ir::kernel::Role;
use rexla_ir::{Index, Kernel};

/// Some of a kernel's axes, counted through in row-major order.
#[derive(Clone, Debug, Default)]
pub struct Span {
    pub axes: Vec<usize>,
    pub dims: Vec<i64>,
}

impl Span {
    pub fn new(kernel: &Kernel, axes: AxisSet) -> Self {
        let dims = axes.iter().map(|axis| kernel.axes[axis].extent).collect();
        Self { axes: axes.iter().collect(), dims }
    }

    pub fn of(kernel: &Kernel, role: Role) -> Self {
        Self::new(kernel, kernel.axes_with(role))
    }

    pub fn extent(&self) -> i64 {
        self.dims.iter().product()
    }

    pub fn axis_set(&self) -> AxisSet {
        self.axes.iter().copied().collect()
    }

    /// The count, as an index over the kernel's axes.
    pub(crate) fn position(&self) -> Index {
        let each = self.axes.iter().zip(&self.dims).map(|(&axis, &dim)| Index::axis(axis, dim));
        Index::linearize(&each.collect::<Vec<_>>(), &self.dims)
    }
}
