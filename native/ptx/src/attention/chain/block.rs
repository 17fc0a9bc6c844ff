//! What both forms of a GEMM chain share: a block's coordinates, its loop over the columns, and the
//! elementwise work between its GEMMs.

use std::ops::Range;

use rexla_ir::Index;
use rexla_ir::kernel::Role;
use rexla_schedule::Span;

use super::problem::Problem;
use super::staging::{Route, Staging};
use crate::attention::mainloop::copy;
use crate::attention::scores::{ByRow, ScoreCoords, ScoreTile, rows_of};
use crate::attention::softmax::float;
use crate::body::{Body, Point};
use crate::builder::{Guard, WARP};
use crate::index::{div_ceil, split};
use crate::tensor::{Epilogue, Tile, TileLoader, TileRequest};

pub struct Block<'a> {
    body: &'a Body<'a>,
    problem: &'a Problem<'a>,
    staging: Staging,
    routes: &'a [Route],
    pub tiles: Vec<Tile>,
    pub thread: Index,
    batch: Point,
    /// The first row, and which part of the features it has.
    pub top: Index,
    pub part: Index,
    /// Without any at either end that a mask leaves empty.
    iterations: Range<Index>,
}

impl<'a> Block<'a> {
    /// Neighbouring blocks have the same columns, and so find them in the cache.
    pub fn new(
        body: &'a Body,
        problem: &'a Problem,
        staging: Staging,
        routes: &'a [Route],
    ) -> Self {
        body.b.min_blocks_per_sm(1);
        let (number, thread) = body.b.block_and_thread(staging.grid(problem));
        let [entry, tile, part] =
            split(&number, [problem.batches, div_ceil(problem.rows, staging.rows), staging.parts]);
        let batch = body.moved(&body.origin(), &Span::of(body.kernel, Role::Outer), &(entry, None));
        let all = staging.iterations(problem);
        let iterations = match problem.empty_tiles(&staging) {
            Some(tiles) => tiles.trim(body, &batch, [tile.clone(), 0.into()], all, &thread),
            None => 0.into()..all.into(),
        };
        let (tiles, top) = (staging.tiles(problem, routes), tile * staging.rows);
        Self { body, problem, staging, routes, tiles, thread, batch, top, part, iterations }
    }

    /// Takes a thread's sums of so many features through the columns. `score` gives the score at a
    /// position, and `add` adds a sum's weighted values. Both are told the iteration, whose stage they
    /// may read. Afterwards shared memory is free.
    pub fn run(
        &self,
        coords: &ScoreCoords,
        features: i64,
        score: impl Fn(usize, &Index) -> ByRow,
        add: impl Fn(usize, &Index, &ByRow, &ByRow) -> ByRow,
    ) -> Vec<ByRow> {
        let Self { body: &Body { b, .. }, problem, .. } = *self;
        let (iterations, rows) = (self.staging.iterations(problem), coords.rows.len());
        let all: Vec<usize> = (0..problem.operands.len()).collect();
        let mut streamed = all.clone();
        streamed.retain(|&at| iterations > 1 && problem.operands[at].roles[0] == Role::Inner);
        b.without_hoisting(|| self.stage(&all, &self.iterations.start, None, || ()));
        b.barrier();

        let by_sum = |state: &[_]| -> Vec<ByRow> {
            state.chunks(rows * features as usize).map(|sums| rows_of(sums, rows)).collect()
        };
        let zeros = vec![float(0.0); problem.sums.len() * rows * features as usize];
        by_sum(&b.fold_range(&self.iterations, &zeros, |iteration, state| {
            let compute = || {
                let scores = (0..problem.scores.len()).map(|at| score(at, &iteration));
                let weights = self.weights(coords, &iteration, &scores.collect::<Vec<_>>());
                let sums = by_sum(&state).into_iter().zip(weights).enumerate();
                let added = sums.map(|(at, (sums, weights))| add(at, &iteration, &weights, &sums));
                let state = added.flatten().flatten().collect();
                // A tile of one stage is overwritten next.
                if streamed.iter().any(|&at| self.tiles[at].stages == 1) {
                    b.barrier();
                }
                state
            };
            let (next, exists) = b.successor(&iteration, &self.iterations.end);
            let state = if self.staging.prefetches {
                self.stage(&streamed, &next, exists, compute)
            } else {
                let state = compute();
                b.without_hoisting(|| self.stage(&streamed, &next, exists, || ()));
                state
            };
            b.barrier();
            state
        }))
    }

    pub fn epilogue(&self, sum: usize) -> Epilogue<'a> {
        Epilogue { body: self.body, batch: self.batch.clone(), value: self.problem.sums[sum].id }
    }

    /// Each sum's weights, which are 0 past the last column. Performs the stores that need no sum.
    fn weights(&self, coords: &ScoreCoords, iteration: &Index, scores: &[ByRow]) -> Vec<ByRow> {
        let Self { body, problem, staging: Staging { columns, .. }, .. } = *self;
        let corner = [self.top.clone(), iteration.clone() * columns];
        let tile = ScoreTile { body, coords, batch: &self.batch, corner, keys: columns };
        let stores: Vec<_> = problem.weight_stores().collect();
        let weights = tile.map(scores, !stores.is_empty(), |mut points, scores| {
            for (at, point) in points.iter_mut().enumerate() {
                let known = problem.scores.iter().zip(&scores).map(|(it, all)| (it.id, all[at]));
                point.reduced.extend(known);
                if !stores.is_empty() {
                    point.guard = body.b.both(point.guard, body.b.below(&self.part, 1));
                }
            }
            body.store(&points, stores.iter().copied());
            let values = body.evaluate(&points, problem.sums.iter().map(|sum| sum.weight));
            problem.sums.iter().map(|sum| values[sum.weight].to_vec()).collect()
        });
        weights.into_iter().map(|weights| tile.crop(weights, 0.0)).collect()
    }

    /// Runs `meanwhile` between asking for an iteration's share of `operands` and having it.
    fn stage<T>(
        &self,
        operands: &[usize],
        iteration: &Index,
        wanted: Guard,
        meanwhile: impl FnOnce() -> T,
    ) -> T {
        let Self { body, problem, staging, .. } = *self;
        let source = |&at: &usize| problem.source(at, self.routes[at].element);
        let sources: Vec<_> = operands.iter().map(source).collect();
        let jobs = operands.iter().zip(&sources).map(|(&at, source)| {
            let (transfer, tile) = (self.routes[at].transfer, self.tiles[at]);
            let side = match problem.operands[at].roles[0] {
                Role::Left => self.top.clone(),
                _ => iteration.clone() * staging.columns,
            };
            let (thread, threads) = (self.thread.clone(), staging.warps * WARP);
            let (batch, stage) = (self.batch.clone(), iteration.modulo(tile.stages));
            (
                TileLoader { body, source, transfer, tile, thread, threads },
                TileRequest { batch, corner: [side, 0.into()], stage, wanted },
            )
        });
        copy(body.b, &jobs.collect::<Vec<_>>(), meanwhile)
    }
}
