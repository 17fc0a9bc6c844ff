//! Groups a product's axes into batch, M, N and K, in the order that suits its operands' strides.

use rexla_ir::Kernel;
use rexla_ir::index::AxisSet;
use rexla_ir::kernel::{Role, ValueId};
use rexla_schedule::Operand;

use super::im2col::Im2col;
use crate::simd::CHUNK;
use crate::skeleton::grid::Grid;
use crate::skeleton::layout::Traffic;

pub(super) struct GemmAxes {
    pub batch: Grid,
    pub rows: Grid,
    pub columns: Grid,
    pub depth: Grid,
    pub operands: [ValueId; 2],
}

impl GemmAxes {
    /// `sides` are the axes of the rows and of the columns. Other kept axes count as the batch.
    pub fn new(kernel: &Kernel, operands: [ValueId; 2], sides: [AxisSet; 2]) -> Self {
        let (inner, all) =
            (kernel.axes_with(Role::Inner), (0..kernel.axes.len()).collect::<AxisSet>());
        let extent = |axis: &usize| kernel.axes[*axis].extent as usize;
        let ending = |axes: AxisSet, last: Option<usize>| {
            Grid::new(kernel, axes.iter().filter(|&it| Some(it) != last).chain(last), &[])
        };
        let grid = |axes| ending(axes, None);
        // Tiles and segments run along the depth's last axis. If A is contiguous along
        // an axis, that is the best one, unless its short runs would break up a padded B.
        let uses_im2col = Im2col::new(kernel, operands[1], &grid(inner), &grid(sides[1])).is_some();
        let contiguous = match operands.map(|operand| Operand::direct(kernel, operand)) {
            _ if uses_im2col => inner.iter().next_back(),
            [Some(a), Some(b)] if b.bounds.is_empty() => {
                inner.iter().find(|&axis| a.index.stride(axis) == Some(1))
            }
            _ => None,
        };
        let last = contiguous.or_else(|| Traffic::new(kernel).lane_axis(inner));
        // A panel is filled along the columns' last axis. If B is transposed on its way
        // there, a long axis serves as well as the output's own, which may be a window's.
        let is_transposed = last.filter(|axis| extent(axis) >= CHUNK / 2).is_some_and(|axis| {
            Operand::direct(kernel, operands[1]).is_some_and(|b| b.index.stride(axis) == Some(1))
        });
        let run = sides[1].iter().next_back();
        let is_short = run.is_some_and(|axis| extent(&axis) < CHUNK / 2);
        // So does the axis of the words that B is unpacked from, whose fields make short runs.
        let is_unpacked = run.filter(|axis| extent(axis) < CHUNK).is_some_and(|axis| {
            let values = kernel.slice([operands[1]]).into_iter();
            let mut loads = values.filter_map(|id| Operand::direct(kernel, id));
            loads.any(|it| !it.dtype.is_float() && it.index.stride(axis) == Some(0))
        });
        let across =
            sides[1].iter().max_by_key(extent).filter(|_| is_transposed && is_short || is_unpacked);
        Self {
            batch: grid(all.without(inner | sides[0] | sides[1])),
            rows: grid(sides[0]),
            columns: ending(sides[1], across),
            depth: ending(inner, last),
            operands,
        }
    }
}
