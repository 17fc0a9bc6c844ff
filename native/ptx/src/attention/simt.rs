//! Attention's two GEMMs by `f32` multiply-adds with register tiling, for every card and type.
//!
//! A warp is 4 by 8 threads. The eight threads of a row each hold every eighth of its scores, and
//! then an eighth of its features, so the weights pass between them through the warp's own shared
//! memory.
//!
//! A score adds its terms in the order of the depth, whatever the layout and whichever operand has
//! the rows. A gradient's kernels count on that to get the forward pass's bits.

use rexla_ir::{DType, Index};

use super::scores::{ByRow, ScoreCoords, rows_of};
use super::softmax::float;
use crate::Gpu;
use crate::builder::{Builder, Place, Val, WARP};
use crate::index::{div_ceil, padded, power_above, power_dividing, split};
use crate::tensor::Tile;

/// A warp's threads along the rows, and along the keys or the features.
const DOWN: i64 = 4;
pub const ACROSS: i64 = 8;

/// The elements in the widest access.
const VECTOR: i64 = 4;

/// The registers for a thread's scores and sums, and for the elements that it stages. Guessed.
pub const MAX_HELD: i64 = 128;
pub const MAX_STAGED: i64 = 32;

/// How far the loop of `Q Kᵀ` over the depth is unrolled. Guessed.
const MAX_UNROLL: i64 = 16;

#[derive(Clone, Copy)]
pub struct Layout {
    pub warps: i64,
    /// The rows and the keys of one thread.
    pub rows: i64,
    pub keys: i64,
    /// The head's sizes with their padding, and the neighbouring features that a thread holds.
    pub depth: i64,
    pub features: i64,
    pub run: i64,
}

impl Layout {
    /// The one with the least `time`, which is `None` for those that do not fit. `is_contiguous` says
    /// whether the values' features are so in their tile.
    pub fn fastest(
        [depth, features]: [i64; 2],
        is_contiguous: bool,
        time: impl Fn(&Self) -> Option<f64>,
    ) -> Self {
        let run =
            if is_contiguous { power_above(div_ceil(features, ACROSS)).min(VECTOR) } else { 1 };
        let (depth, features) = (padded(depth, 2 * VECTOR), padded(features, ACROSS * run));
        let sizes = [8, 4, 2, 1];
        let thread_tiles = sizes.into_iter().flat_map(|rows| sizes.map(|keys| (rows, keys)));
        let all = thread_tiles.flat_map(|(rows, keys)| {
            [4, 8, 2, 1].map(|warps| Self { warps, rows, keys, depth, features, run })
        });
        let timed = all.filter_map(|it| Some((time(&it)?, it)));
        // Where nothing fits, finishing the module says how much shared memory is missing.
        let least = Self { warps: 2, rows: 1, keys: 1, depth, features, run };
        timed.min_by(|x, y| x.0.total_cmp(&y.0)).map_or(least, |(_, layout)| layout)
    }

    pub fn block(&self) -> [i64; 2] {
        [self.warps * DOWN * self.rows, ACROSS * self.keys]
    }

    /// The features of one thread.
    pub fn own_features(&self) -> i64 {
        self.features / ACROSS
    }

    /// A thread's share of one iteration's keys, if each has so many elements.
    pub fn staged(&self, elements: i64) -> i64 {
        div_ceil(self.block()[1] * elements, self.warps * WARP)
    }

    /// The shared memory through which the weights pass.
    pub fn weights_bytes(&self) -> i64 {
        self.block()[0] * self.pitch() * 4
    }

    /// A rough count of one iteration's instructions for a score, and for a weighted sum.
    pub fn instructions(&self) -> [i64; 2] {
        let Self { rows, keys, depth, features, .. } = *self;
        let loads = [(rows + keys) * depth, self.block()[1] * (rows + self.own_features())];
        [(depth, loads[0]), (features, loads[1])]
            .map(|(terms, loads)| rows * keys * terms + 6 * loads / VECTOR)
    }

    /// In proportion to the time of so many blocks, whose threads each run `instructions`.
    pub fn time(&self, gpu: &Gpu, blocks: i64, shared_bytes: i64, instructions: i64) -> f64 {
        let queued = div_ceil(blocks, gpu.multiprocessors.max(1).into());
        let resident = self.warps * queued.min(i64::from(gpu.shared_bytes) / shared_bytes);
        // Each of the four warp schedulers needs a warp, and more hide its latency.
        let rate = 4 * resident.min(4) + resident.min(12);
        (queued * self.warps) as f64 * instructions as f64 / rate as f64
    }

    /// The cells between two rows of weights. Those that a warp reads at once start in different banks.
    fn pitch(&self) -> i64 {
        self.block()[1] + if self.keys >= VECTOR { VECTOR } else { 0 }
    }
}

/// One thread's scores and features.
pub struct ThreadTile<'a> {
    b: &'a Builder,
    layout: Layout,
    /// The byte of shared memory where the weights start.
    weights: i64,
    pub coords: ScoreCoords,
    /// Its place among the threads of its rows, and its features.
    pub column: Index,
    pub features: Vec<Index>,
}

impl<'a> ThreadTile<'a> {
    pub fn new(b: &'a Builder, layout: Layout, thread: &Index, weights: i64) -> Self {
        let [warp, down, column] = split(thread, [layout.warps, DOWN, ACROSS]);
        let row = |nth: i64| (warp.clone() * layout.rows + nth) * DOWN + down.clone();
        let coords = ScoreCoords {
            rows: (0..layout.rows).map(row).collect(),
            runs: (0..layout.keys).map(|nth| column.clone() + nth * ACROSS).collect(),
            run: 1,
        };
        let run = layout.run;
        let feature = |at: i64| (column.clone() + at / run * ACROSS) * run + at % run;
        let features = (0..layout.own_features()).map(feature).collect();
        Self { b, layout, weights, coords, column, features }
    }

    pub fn scores(&self, queries: &Tile, keys: &Tile) -> ByRow {
        let (b, layout) = (self.b, self.layout);
        let unrolled = power_dividing(layout.depth).min(MAX_UNROLL);
        let zeros = vec![float(0.0); (layout.rows * layout.keys) as usize];
        let scores = b.fold(layout.depth / unrolled, &zeros, |iteration, mut scores| {
            for first in (0..unrolled).step_by(VECTOR as usize) {
                let depths: Vec<Index> =
                    (0..VECTOR).map(|at| iteration.clone() * unrolled + first + at).collect();
                let queries = self.read(queries, &self.coords.rows, &depths);
                let keys = self.read(keys, &self.coords.runs, &depths);
                for at in 0..depths.len() {
                    let [queries, keys] = [&queries, &keys].map(|it| it.chunks(depths.len()));
                    let pairs = queries.flat_map(|x| keys.clone().map(move |y| (x[at], y[at])));
                    scores.iter_mut().zip(pairs).for_each(|(s, (x, y))| *s = b.mul_add(x, y, *s));
                }
            }
            scores
        });
        rows_of(&scores, layout.rows as usize)
    }

    /// `sums + weights · values`. The warp must have synchronised since its last call. Each iteration
    /// takes the keys of one thread of the row, which lie together among the weights.
    pub fn add_values(&self, weights: &ByRow, values: &Tile, sums: &ByRow) -> ByRow {
        let (b, layout) = (self.b, self.layout);
        let array = b.shared_array(DType::F32, (self.weights + layout.weights_bytes()) / 4);
        let run = layout.keys.min(VECTOR);
        let cells = |column: &Index| -> Vec<Place> {
            let cell = |row: &Index, nth: i64| {
                let along = (column.clone() + nth / run * ACROSS) * run + nth % run;
                (row.clone() * layout.pitch() + along + self.weights / 4, None)
            };
            let rows = self.coords.rows.iter();
            rows.flat_map(|row| (0..layout.keys).map(move |nth| cell(row, nth))).collect()
        };
        b.store(array, &cells(&self.column), &weights.concat());
        b.sync_warp();
        let added = b.fold(ACROSS, &sums.concat(), |column, mut sums| {
            let weights = b.load(array, &cells(&column));
            for nth in 0..layout.keys {
                let value = self.read(values, &self.features, &[column.clone() + nth * ACROSS]);
                let weights = weights.chunks(layout.keys as usize).map(|row| row[nth as usize]);
                let pairs = weights.flat_map(|weight| value.iter().map(move |&x| (weight, x)));
                sums.iter_mut().zip(pairs).for_each(|(s, (w, x))| *s = b.mul_add(w, x, *s));
            }
            sums
        });
        rows_of(&added, sums.len())
    }

    /// A tile's elements at each of `sides`, each for all of `depths`.
    fn read(&self, tile: &Tile, sides: &[Index], depths: &[Index]) -> Vec<Val> {
        let cell = |side: &Index, deep: &Index| {
            (tile.cell(self.b, &0.into(), [side.clone(), deep.clone()]), None)
        };
        let cells = sides.iter().flat_map(|side| depths.iter().map(move |deep| cell(side, deep)));
        self.b.load(tile.array(self.b), &cells.collect::<Vec<_>>())
    }
}
