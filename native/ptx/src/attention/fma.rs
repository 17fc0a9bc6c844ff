//! SIMT flash attention by `f32` multiply-adds with register tiling, for every card and type.
//!
//! A warp is 4 by 8 threads. The eight threads of a row each hold every eighth of its scores, and
//! then an eighth of its features, so the weights pass between them through the warp's own shared
//! memory.

use rexla_ir::{DType, Index};

use super::block::{Block, ScoreCoords};
use super::mainloop::{self, Mainloop};
use super::partials::{self, Partials};
use super::problem::{KEY, Partition, Problem, QUERY, VALUE};
use super::softmax::{self, Row, float};
use crate::body::Body;
use crate::builder::{Builder, Place, Val, WARP};
use crate::index::{div_ceil, padded, power_above, power_dividing, split};
use crate::tensor::{Major, Tile, Transfer};

/// A warp's threads along the rows, and along the keys or the features.
const DOWN: i64 = 4;
const ACROSS: i64 = 8;

/// The elements in the widest access.
const VECTOR: i64 = 4;

/// The registers for a thread's scores and sums, and for the elements that it stages. Guessed.
const MAX_HELD: i64 = 128;
const MAX_STAGED: i64 = 32;

/// How far the loop of `Q Kᵀ` over the depth is unrolled. Guessed.
const MAX_UNROLL: i64 = 16;

#[derive(Clone, Copy)]
struct Layout {
    transfers: [Transfer; 3],
    warps: i64,
    /// The rows and the keys of one thread.
    rows: i64,
    keys: i64,
    /// The head's sizes with their padding, and the neighbouring features that a thread holds.
    depth: i64,
    features: i64,
    run: i64,
}

impl Layout {
    /// The fastest by a rough count of instructions.
    fn choose(problem: &Problem, b: &Builder) -> Self {
        let transfers = problem.sources(DType::F32).map(|source| source.transfer(false));
        let run = match transfers[VALUE].major {
            Major::Mn => power_above(div_ceil(problem.features, ACROSS)).min(VECTOR),
            Major::K => 1,
        };
        let depth = padded(problem.depth, 2 * VECTOR);
        let features = padded(problem.features, ACROSS * run);
        let sizes = [8, 4, 2, 1];
        let thread_tiles = sizes.into_iter().flat_map(|rows| sizes.map(|keys| (rows, keys)));
        let all = thread_tiles.flat_map(|(rows, keys)| {
            [4, 8, 2, 1].map(|warps| Self { transfers, warps, rows, keys, depth, features, run })
        });
        let fits = |it: &Self| {
            it.rows * (it.keys + features / ACROSS) <= MAX_HELD
                && it.staged(depth.max(features)) <= MAX_STAGED
                && it.rows * it.keys <= problem.logit.max_unroll
                && it.shared_bytes(problem) <= b.shared_limit()
        };
        let timed = all.filter(fits).map(|it| (it.time(problem, b), it));
        // Where nothing fits, finishing the module says how much shared memory is missing.
        let least = Self { transfers, warps: 2, rows: 1, keys: 1, depth, features, run };
        timed.min_by(|x, y| x.0.total_cmp(&y.0)).map_or(least, |(_, layout)| layout)
    }

    fn block(&self) -> [i64; 2] {
        [self.warps * DOWN * self.rows, ACROSS * self.keys]
    }

    fn partition(&self, problem: &Problem, b: &Builder) -> Partition {
        let splits = problem.tiled_splits(self.block()[0], self.warps, &b.gpu);
        problem.partition(self.warps * WARP, self.block(), splits)
    }

    fn tiles(&self) -> [Tile; 3] {
        let [rows, keys] = self.block();
        mainloop::tiles(DType::F32, self.transfers, [rows, keys, self.depth, self.features], 1)
    }

    /// A thread's share of one iteration's keys, if each has so many elements.
    fn staged(&self, elements: i64) -> i64 {
        div_ceil(self.block()[1] * elements, self.warps * WARP)
    }

    /// The cells between two rows of weights. Those that a warp reads at once start in different banks.
    fn pitch(&self) -> i64 {
        self.block()[1] + if self.keys >= VECTOR { VECTOR } else { 0 }
    }

    /// The cell after the weights, which follow the tiles.
    fn end(&self) -> i64 {
        self.tiles()[VALUE].end() / 4 + self.block()[0] * self.pitch()
    }

    fn shared_bytes(&self, problem: &Problem) -> i64 {
        (self.end() * 4).max(partials::bytes(problem, self.block()[0]))
    }

    fn time(&self, problem: &Problem, b: &Builder) -> f64 {
        let Self { rows, keys, depth, features, warps, .. } = *self;
        let (partition, own) = (self.partition(problem, b), features / ACROSS);
        let loads = ((rows + keys) * depth + partition.keys * (rows + own)) / VECTOR;
        let softmax = rows * (12 * keys + own + 16);
        let iteration = rows * keys * (depth + features)
            + 6 * loads
            + softmax
            + 3 * self.staged(depth + features)
            + 100;
        let queued = div_ceil(partition.grid(problem).blocks, b.gpu.multiprocessors.max(1).into());
        let resident =
            warps * queued.min(i64::from(b.gpu.shared_bytes) / self.shared_bytes(problem));
        // Each of the four warp schedulers needs a warp, and more hide its latency.
        let rate = 4 * resident.min(4) + resident.min(12);
        (queued * warps) as f64 * (partition.iterations * iteration) as f64 / rate as f64
    }
}

/// One thread's scores and features.
struct ThreadTile<'a> {
    b: &'a Builder,
    layout: Layout,
    tiles: [Tile; 3],
    coords: ScoreCoords,
    /// Its place among the threads of its rows, and its features.
    column: Index,
    features: Vec<Index>,
}

pub fn emit(body: &Body, problem: &Problem) -> Partition {
    let (b, layout) = (body.b, Layout::choose(problem, body.b));
    let block = Block::new(body, problem, layout.partition(problem, b));
    b.min_blocks_per_sm(1);
    let [warp, down, column] = split(&block.thread, [layout.warps, DOWN, ACROSS]);
    let row = |nth: i64| (warp.clone() * layout.rows + nth) * DOWN + down.clone();
    let coords = ScoreCoords {
        rows: (0..layout.rows).map(row).collect(),
        runs: (0..layout.keys).map(|nth| column.clone() + nth * ACROSS).collect(),
        run: 1,
    };
    let (own, run) = (layout.features / ACROSS, layout.run);
    let features =
        (0..own).map(|at| (column.clone() + at / run * ACROSS) * run + at % run).collect();
    let thread_tile = ThreadTile { b, layout, tiles: layout.tiles(), coords, column, features };

    let (mainloop, softmax) =
        (Mainloop::new(&block, layout.transfers, thread_tile.tiles), block.softmax(false));
    mainloop.prologue(&[QUERY, KEY]);
    b.barrier();
    let mut rows = mainloop.run(
        &vec![Row::new(own); layout.rows as usize],
        |iteration| block.logits(&thread_tile.coords, iteration, &thread_tile.scores()),
        |logits, rows| {
            let weigh = |(row, logits): (_, &Vec<Val>)| softmax.advance(b, row, logits, ACROSS);
            let weights: Vec<Vec<Val>> = rows.iter_mut().zip(&logits).map(weigh).collect();
            thread_tile.add_values(&weights, rows);
        },
    );

    let held = Partials::in_shared(b, problem, 1, block.partition.rows);
    b.without_hoisting(|| {
        for (row, at) in rows.iter_mut().zip(&thread_tile.coords.rows) {
            row.reduce_total(b, ACROSS);
            softmax.finalize(b, row);
            let leads = b.below(&thread_tile.column, 1);
            held.write(&0.into(), &(at.clone(), None), row, &thread_tile.features, leads);
        }
    });
    block.merge_and_store(&held);
    block.partition
}

impl ThreadTile<'_> {
    /// An operand's elements at each of `sides`, each for all of `depths`.
    fn read(&self, operand: usize, sides: &[Index], depths: &[Index]) -> Vec<Val> {
        let tile = &self.tiles[operand];
        let cell = |side: &Index, deep: &Index| {
            (tile.cell(self.b, &0.into(), [side.clone(), deep.clone()]), None)
        };
        let cells = sides.iter().flat_map(|side| depths.iter().map(move |deep| cell(side, deep)));
        self.b.load(tile.array(self.b), &cells.collect::<Vec<_>>())
    }

    fn scores(&self) -> Vec<Vec<Val>> {
        let (b, Layout { rows, keys, depth, .. }) = (self.b, self.layout);
        let (unrolled, zeros) =
            (power_dividing(depth).min(MAX_UNROLL), vec![float(0.0); (rows * keys) as usize]);
        let scores = b.fold(depth / unrolled, &zeros, |iteration, mut scores| {
            for first in (0..unrolled).step_by(VECTOR as usize) {
                let depths: Vec<Index> =
                    (0..VECTOR).map(|at| iteration.clone() * unrolled + first + at).collect();
                let queries = self.read(QUERY, &self.coords.rows, &depths);
                let keys = self.read(KEY, &self.coords.runs, &depths);
                for at in 0..depths.len() {
                    let [queries, keys] = [&queries, &keys].map(|it| it.chunks(depths.len()));
                    let pairs = queries.flat_map(|x| keys.clone().map(move |y| (x[at], y[at])));
                    scores.iter_mut().zip(pairs).for_each(|(s, (x, y))| *s = b.mul_add(x, y, *s));
                }
            }
            scores
        });
        scores.chunks(keys as usize).map(<[_]>::to_vec).collect()
    }

    /// Each iteration takes the keys of one thread of the row, which lie together among the weights.
    fn add_values(&self, weights: &[Vec<Val>], rows: &mut [Row]) {
        let (b, layout) = (self.b, self.layout);
        let (array, run) = (b.shared_array(DType::F32, layout.end()), layout.keys.min(VECTOR));
        let cells = |column: &Index| -> Vec<Place> {
            let cell = |row: &Index, nth: i64| {
                let along = (column.clone() + nth / run * ACROSS) * run + nth % run;
                (row.clone() * layout.pitch() + along + self.tiles[VALUE].end() / 4, None)
            };
            let rows = self.coords.rows.iter();
            rows.flat_map(|row| (0..layout.keys).map(move |nth| cell(row, nth))).collect()
        };
        b.store(array, &cells(&self.column), &weights.concat());
        b.sync_warp();
        let added = softmax::fold(b, ACROSS, rows, |column, rows| {
            let weights = b.load(array, &cells(&column));
            for nth in 0..layout.keys {
                let value = self.read(VALUE, &self.features, &[column.clone() + nth * ACROSS]);
                for (row, weights) in rows.iter_mut().zip(weights.chunks(layout.keys as usize)) {
                    row.add(b, weights[nth as usize], &value);
                }
            }
        });
        rows.clone_from_slice(&added);
    }
}
