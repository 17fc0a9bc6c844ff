//! im2col for a channels-first image, fused into the packing of B, so that the unfolded matrix is
//! never stored whole.
//!
//! K is channels by taps, in the order of the weights. One tap of all channels is a rectangle of
//! memory for each line of the image, so it is copied at once to every few rows of a panel.

use rexla_ir::Kernel;
use rexla_ir::kernel::ValueId;
use rexla_runtime::Address;

use super::affine::{AffineLoad, Offset};
use super::tiling::{Block, Tiling};
use crate::simd::View;
use crate::skeleton::grid::Grid;

pub(super) struct Im2col {
    image: AffineLoad,
    taps: usize,
    /// From one channel to the next, and from one column to the next.
    steps: [Offset; 2],
}

impl Im2col {
    /// `None` unless the depth's first axis is long and unpadded, and the rest is a small window. The
    /// limits are guessed.
    pub fn new(kernel: &Kernel, value: ValueId, depth: &Grid, columns: &Grid) -> Option<Self> {
        let image =
            AffineLoad::of(kernel, value).filter(|it| it.dtype == kernel.value(value).dtype)?;
        let first = depth.first_axis()?;
        let channels = kernel.axes[first].extent as usize;
        let (taps, steps) =
            (depth.count / channels, [Some(first), columns.last_axis()].map(|it| image.step(it)));
        let overlap =
            (1..=2).contains(&steps[1].index) && image.step(depth.last_axis()).index.abs() <= 8;
        let fits = channels >= 8
            && (2..=64).contains(&taps)
            && steps[0].bounds == Offset::default().bounds;
        (overlap && fits).then_some(Self { image, taps, steps })
    }

    /// `panel` gives the place of one of the block's columns, and how many follow it in its panel.
    ///
    /// # Safety
    /// The slice and the block are in the domain, and the panels have space for them.
    pub unsafe fn pack(
        &self,
        tiling: &Tiling,
        buffers: &[Address],
        [slice, block]: Block,
        point: &mut [i64],
        panel: impl Fn(usize) -> (View, usize),
    ) {
        let [depth, columns] = &tiling.grids;
        for row in 0..self.taps.min(slice.len()) {
            depth.place(slice.start + row, point);
            let channels = (slice.len() - row).div_ceil(self.taps);
            for mut run in columns.whole_runs(block) {
                columns.place(run.start, point);
                let mut first = self.image.at(point);
                while !run.is_empty() {
                    let (to, remaining) = panel(run.start - block.start);
                    let to =
                        View { row_stride: to.row_stride * self.taps as isize, ..to.from(row, 0) };
                    let size = [channels, remaining.min(run.len())];
                    // SAFETY: the rectangle is inside the slice, the run and one panel.
                    unsafe {
                        self.image.copy(tiling.copier, buffers, (first, self.steps), to, size)
                    };
                    first = first + self.steps[1] * size[1];
                    run.start += size[1];
                }
            }
        }
    }
}
