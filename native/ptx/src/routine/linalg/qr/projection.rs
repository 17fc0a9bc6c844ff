//! The products of a panel's reflectors with the columns of a matrix: a GEMM as tall as a panel is wide.

use rexla_ir::Index;

use crate::Error;
use crate::builder::Val;
use crate::index::div_ceil;
use crate::routine::THREADS;
use crate::routine::linalg::PANEL;
use crate::routine::linalg::view::{Launcher, View};

/// A block's tiles are square, so that a narrow matrix still has many. Each thread has this many rows of
/// one column of the result.
const PART: i64 = PANEL * PANEL / THREADS;

impl Launcher<'_> {
    /// `to = leftᵀ right` for views in the order `left`, `right`, `to`. `rows` is at most a panel's width.
    pub(super) fn project(
        &mut self,
        views: [View; 3],
        [rows, columns, depth]: [i64; 3],
    ) -> Result<(), Error> {
        let (across, dtype) = (div_ceil(columns, PANEL), self.dtype);
        let (blocks, extents) = (self.batch * across, [across, rows, columns, depth]);
        self.launch("project", blocks, views, extents, |thread, [left, right, to], extents| {
            let (b, [across, rows, columns, depth]) = (thread.b, extents);
            let ((matrix, tile), (y, x)) =
                (thread.block.div_rem(across), thread.number.split(PANEL));
            let (j, shared) = (tile * PANEL + x, b.shared_array(dtype, 2 * PANEL * PANEL));
            let zeros = [Val::float(dtype, 0.0); PART as usize];
            let totals = depth.like(0).count_to(depth, PANEL, &zeros, |first, totals| {
                let mut staged = Vec::new();
                for line in (0..PART).map(|nth| y * PART + nth) {
                    let (i, at) = (first + line, line * PANEL + x);
                    let [has_left, has_right] =
                        [x.lt(rows), j.lt(columns)].map(|guard| b.and(guard, i.lt(depth)));
                    staged.push((at, left.load([matrix, i, x], has_left)));
                    staged.push((at + PANEL * PANEL, right.load([matrix, i, j], has_right)));
                }
                staged.iter().for_each(|(at, it)| b.store(shared, &at.places(1, None), &[*it]));
                b.barrier();
                // Each K tile is summed apart, which bounds the rounding error of a long column.
                let sums = b.fold(PANEL, &zeros, |k, sums| {
                    let place = |line: Index, at: Index| (line * PANEL + at, None);
                    let part = b.variable(y.value, PANEL / PART) * PART;
                    let places = (0..PART).map(|nth| place(k.clone(), part.clone() + nth));
                    let left = b.load(shared, &Vec::from_iter(places));
                    let right = b.load(shared, &[place(k + PANEL, b.variable(x.value, PANEL))])[0];
                    left.into_iter().zip(sums).map(|(l, sum)| b.mul_add(l, right, sum)).collect()
                });
                b.barrier();
                totals.into_iter().zip(sums).map(|(total, sum)| b.add(total, sum)).collect()
            });
            for (total, nth) in totals.into_iter().zip(0..) {
                let i = y * PART + nth;
                to.store([matrix, i, j], b.and(i.lt(rows), j.lt(columns)), total);
            }
        })
    }
}
