//! The trailing update: a GEMM no deeper than a panel, subtracted in place.
//!
//! At that depth it is bound by memory, so the tuned GEMMs would gain little, and each extent would
//! be another module of theirs.

use rexla_ir::Index;

use super::PANEL;
use super::view::{Launcher, View};
use crate::Error;
use crate::builder::Val;
use crate::index::div_ceil;
use crate::routine::THREADS;

/// The rows and the columns of a block's tile, and of a thread's part of it.
const TILE: i64 = 64;
const PART: i64 = 4;
const _: () = assert!((TILE / PART).pow(2) == THREADS);

/// Keeps a part's vector aligned, and spreads a column of the tile over the banks.
const LINE: i64 = TILE + PART;

impl Launcher<'_> {
    /// `to = from - left right` for views in the order `left`, `right`, `from`, `to`. If
    /// `is_symmetric`, `right` is `left` transposed, and only the lower triangle is touched.
    pub fn update(
        &mut self,
        views: [View; 4],
        [rows, columns, depth]: [i64; 3],
        is_symmetric: bool,
    ) -> Result<(), Error> {
        let ([down, across], dtype) = ([rows, columns].map(|it| div_ceil(it, TILE)), self.dtype);
        let (blocks, extents) = (self.batch * down * across, [down, across, rows, columns, depth]);
        self.launch("update", blocks, views, extents, |thread, views, extents| {
            let ([left, right, from, to], [down, across, rows, columns, depth]) = (views, extents);
            let (b, (rest, tile_column)) = (thread.b, thread.block.div_rem(across));
            let (matrix, tile_row) = rest.div_rem(down);
            let [top, first] = [tile_row, tile_column].map(|tile| tile * TILE);
            let shared = b.shared_array(dtype, 2 * PANEL * LINE);
            b.only_if(is_symmetric.then(|| first.le(top)), || {
                let mut staged = Vec::new();
                for element in (0..TILE * PANEL).step_by(THREADS as usize) {
                    let (at, k) = (thread.number + element).split(PANEL);
                    let value =
                        left.load([matrix, top + at, k], b.and((top + at).lt(rows), k.lt(depth)));
                    staged.push((k * LINE + at, value));
                    // Neighbouring threads read neighbouring elements.
                    let (k, at) =
                        if is_symmetric { (k, at) } else { (thread.number + element).split(TILE) };
                    let value = right.load(
                        [matrix, k, first + at],
                        b.and((first + at).lt(columns), k.lt(depth)),
                    );
                    // A thread's columns are far apart, so that its neighbours' are adjacent.
                    let (nth, owner) = at.split(TILE / PART);
                    staged.push(((k + PANEL) * LINE + owner * PART + nth, value));
                }
                staged
                    .iter()
                    .for_each(|(at, value)| b.store(shared, &at.places(1, None), &[*value]));
                b.barrier();

                let (y, x) = thread.number.split(TILE / PART);
                let zeros = [Val::float(dtype, 0.0); (PART * PART) as usize];
                let sums = b.fold(PANEL, &zeros, |k, sums| {
                    let part = |line: Index, start: Index| {
                        let place = |at| (line.clone() * LINE + start.clone() + at, None);
                        b.load(shared, &(0..PART).map(place).collect::<Vec<_>>())
                    };
                    let within = |part| b.variable(part, TILE / PART) * PART;
                    let left = part(k.clone(), within(y.value));
                    let right = part(k + PANEL, within(x.value));
                    let pairs = left.iter().flat_map(|&l| right.iter().map(move |&r| (l, r)));
                    pairs.zip(sums).map(|((l, r), sum)| b.mul_add(l, r, sum)).collect()
                });

                let place = |at: i64| {
                    let (i, j) =
                        (top + y * PART + at / PART, first + x + at % PART * (TILE / PART));
                    let is_in_row = if is_symmetric { j.le(i) } else { j.lt(columns) };
                    ([matrix, i, j], b.and(i.lt(rows), is_in_row))
                };
                let places: Vec<_> = (0..PART * PART).map(place).collect();
                let old: Vec<Val> =
                    places.iter().map(|&(at, guard)| from.load(at, guard)).collect();
                for (((at, guard), old), sum) in places.into_iter().zip(old).zip(sums) {
                    to.store(at, guard, b.sub(old, sum));
                }
            });
        })
    }
}
