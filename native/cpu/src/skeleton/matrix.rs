//! A load or a store that is a plain strided matrix, which a microkernel can address directly.

use rexla_ir::kernel::{Buffer, ValueId};
use rexla_ir::{DType, Index, Kernel};
use rexla_runtime::Address;
use rexla_schedule::Operand;

use super::grid::Grid;
use crate::address::pointer;
use crate::simd::View;

/// Part of a buffer that is strided along the last axes of two grids.
#[derive(Clone)]
pub(super) struct Matrix {
    pub dtype: DType,
    buffer: usize,
    elements: usize,
    index: Index,
    /// In elements.
    pub row_stride: i64,
    pub lane_stride: i64,
}

impl Matrix {
    fn new(
        kernel: &Kernel,
        buffer: usize,
        index: &Index,
        axes: [Option<usize>; 2],
    ) -> Option<Self> {
        let Buffer { dtype, elements, .. } = kernel.buffers[buffer];
        let [row, lane] = axes.map(|axis| axis.map_or(Some(0), |axis| index.stride(axis)));
        let (elements, index) = (elements as usize, index.clone());
        Some(Self { dtype, buffer, elements, index, row_stride: row?, lane_stride: lane? })
    }

    pub fn loaded(kernel: &Kernel, value: ValueId, down: &Grid, across: &Grid) -> Option<Self> {
        let operand = Operand::direct(kernel, value).filter(|it| it.bounds.is_empty())?;
        Self::new(kernel, operand.buffer, operand.index, [down, across].map(Grid::last_axis))
    }

    /// Where the kernel's only store puts `value`, if that is all that it does.
    pub fn stored(kernel: &Kernel, value: ValueId, down: &Grid, across: &Grid) -> Option<Self> {
        let [store] = &kernel.stores[..] else { return None };
        Self::new(kernel, store.buffer, &store.index, [down, across].map(Grid::last_axis))
            .filter(|_| store.operands().eq([value]))
    }

    /// The loads and stores outside the kernel's sums that have contiguous lanes and move with the rows.
    pub fn streams(kernel: &Kernel, down: &Grid, across: &Grid) -> Vec<Self> {
        let axes = [down, across].map(Grid::last_axis);
        let loads = kernel.slice(kernel.roots()).into_iter().filter_map(|id| {
            Self::loaded(kernel, id, down, across)
                .filter(|_| kernel.value(id).scalar.is_direct_load())
        });
        let stores = kernel.stores.iter().filter(|store| store.operands().count() == 1);
        let stores = stores.filter_map(|store| Self::new(kernel, store.buffer, &store.index, axes));
        loads.chain(stores).filter(|it| it.lane_stride == 1 && it.row_stride != 0).collect()
    }

    pub fn transpose(&mut self) {
        std::mem::swap(&mut self.row_stride, &mut self.lane_stride);
    }

    /// Elements from one position along an axis to the next, if that is the same everywhere.
    pub fn stride(&self, axis: usize) -> Option<i64> {
        self.index.stride(axis)
    }

    /// The part that starts at `point`.
    pub fn at(&self, buffers: &[Address], point: &[i64]) -> View {
        let bytes = self.dtype.bytes() as isize;
        let first = self.index.evaluate(point, &|_| 0) as isize;
        let start = pointer(buffers[self.buffer]).wrapping_offset(first * bytes);
        View {
            start,
            row_stride: self.row_stride as isize * bytes,
            lane_stride: self.lane_stride as isize * bytes,
        }
    }

    pub fn end(&self, buffers: &[Address]) -> *mut u8 {
        pointer(buffers[self.buffer]).wrapping_add(self.elements * self.dtype.bytes())
    }
}
