//! What all attention kernels share: a block's coordinates, the masking of keys past the end, and
//! the output of its rows.

use std::ops::Range;

use rexla_ir::Index;
use rexla_ir::kernel::Role;

use super::padding::Filled;
use super::partials::{self, Partials};
use super::problem::{Partition, Problem};
use super::scores::{ByRow, ScoreCoords, ScoreTile};
use super::softmax::{Row, Softmax};
use super::statistics;
use crate::body::{Body, Point};
use crate::builder::{Guard, Place};
use crate::index::{div_ceil, split};
use crate::tensor::Epilogue;

pub struct Block<'a> {
    pub body: &'a Body<'a>,
    pub problem: &'a Problem<'a>,
    pub partition: Partition,
    pub thread: Index,
    /// The position along the `Outer` axes, and the point there.
    pub entry: Index,
    pub batch: Point,
    /// The first row.
    pub top: Index,
    split_index: Index,
    /// Those of its split, without any at either end that a mask leaves empty.
    pub iterations: Range<Index>,
    /// In a decoding step, its keys that are not padding.
    filled: Option<Filled>,
    /// Where its rows go if the keys are cut into splits.
    scratch: Option<Partials<'a>>,
}

impl<'a> Block<'a> {
    /// Neighbouring blocks have the same keys, and so find them in the cache.
    pub fn new(body: &'a Body<'a>, problem: &'a Problem<'a>, partition: Partition) -> Self {
        let (number, thread) = body.b.block_and_thread(partition.grid(problem));
        let [entry, split_index, tile] = split(
            &number,
            [problem.batches, partition.splits, div_ceil(problem.rows, partition.rows)],
        );
        let batch = body.moved(&body.origin(), &problem.span(Role::Outer), &(entry.clone(), None));
        let scratch =
            (partition.splits > 1).then(|| Partials::in_scratch(body.b, problem, partition.splits));
        let start = split_index.clone() * (partition.iterations * partition.keys);
        let filled = Filled::find(body, problem, &partition, &batch, [&start, &thread]);
        let iterations = match problem.empty_tiles(&partition) {
            _ if let Some(filled) = &filled => filled.iterations(body.b, &partition),
            Some(tiles) => {
                let corner = [tile.clone(), split_index.clone() * partition.iterations];
                tiles.trim(body, &batch, corner, partition.iterations, &thread)
            }
            None => 0.into()..partition.iterations.into(),
        };
        Self {
            body,
            problem,
            partition,
            thread,
            entry,
            batch,
            top: tile * partition.rows,
            split_index,
            iterations,
            filled,
            scratch,
        }
    }

    pub fn first_key(&self, iteration: &Index) -> Index {
        (self.split_index.clone() * self.partition.iterations + iteration.clone())
            * self.partition.keys
    }

    /// A key held inside the domain, and whether it is neither padding nor past the end.
    pub fn key_to_read(&self, key: &Index) -> Place {
        let (b, (inside, exists)) = (self.body.b, self.body.b.clamp(key, self.problem.keys));
        (inside, self.filled.as_ref().map_or(exists, |filled| Some(filled.contains(b, key))))
    }

    /// How many iterations the block has run before this one.
    pub fn iterations_before(&self, iteration: &Index) -> Index {
        let difference = iteration.clone() + self.iterations.start.clone() * -1;
        match self.iterations.start.as_constant() {
            Some(_) => difference,
            None => self.body.b.variable(self.body.b.index(&difference), self.partition.iterations),
        }
    }

    pub fn softmax(&self, is_fused: bool) -> Softmax {
        let Self { problem, .. } = self;
        // A fused exponent rounds, by a factor that would stay in the stored total.
        let is_fused = is_fused && !problem.has_statistics();
        Softmax { scale: problem.logit.scale(), is_fused, headroom: problem.headroom() }
    }

    /// The logits of an iteration's scores. A key past the end gets minus infinity.
    pub fn logits(&self, coords: &ScoreCoords, iteration: &Index, scores: ByRow) -> ByRow {
        let tile = self.score_tile(coords, iteration);
        let mut logits = tile.map(&[scores], false, |points, mut scores| {
            vec![self.problem.logit.evaluate(self.body, points, scores.remove(0))]
        });
        tile.crop(logits.remove(0), f64::NEG_INFINITY)
    }

    /// An iteration's weights times dropout's factor, if there is one.
    pub fn apply_factor(&self, coords: &ScoreCoords, iteration: &Index, weights: ByRow) -> ByRow {
        let Some(factor) = self.problem.factor else { return weights };
        let multiply = |points: Vec<Point>, weights: ByRow| {
            let values = self.body.evaluate(&points, [factor]);
            let pairs = weights[0].iter().zip(&values[factor]);
            vec![pairs.map(|(&weight, &factor)| self.body.b.mul(weight, factor)).collect()]
        };
        self.score_tile(coords, iteration).map(&[weights], false, multiply).remove(0)
    }

    /// Stores the statistics of the block's row `at`, if the kernel has any.
    pub fn store_statistics(&self, at: &Index, row: &Row, leads: Guard) {
        let at = self.top.clone() + at.clone();
        statistics::store(self.body, self.problem, &self.batch, &at, row, leads);
    }

    pub fn epilogue(&self) -> Epilogue<'a> {
        Epilogue { body: self.body, batch: self.batch.clone(), value: self.problem.attend }
    }

    /// Writes a finalized row to scratch memory, for the launch that merges the splits. Its sums
    /// are of these features, and `leads` holds in one of the threads that share it.
    pub fn write_partial(&self, at: &Index, row: &Row, features: &[Index], leads: Guard) {
        let (at, exists) = self.row(at);
        let at = (self.entry.clone() * self.problem.rows + at, exists);
        let scratch = self.scratch.as_ref().expect("the keys are cut into parts");
        scratch.write(&self.split_index, &at, row, features, leads);
    }

    /// Merges the block's partial rows in shared memory, and stores them as results or as a
    /// split's.
    pub fn merge_and_store(&self, held: &Partials) {
        let (b, Partition { threads, rows, splits, .. }) = (self.body.b, self.partition);
        let width = partials::vector_width(self.problem);
        let shape = [rows.min(self.problem.rows), self.problem.features / width];
        b.barrier();
        b.without_hoisting(|| {
            b.fold(div_ceil(shape[0] * shape[1], threads), &[], |iteration, nothing| {
                let (slot, is_own) =
                    b.clamp(&(iteration * threads + self.thread.clone()), shape[0] * shape[1]);
                let [at, group] = split(&slot, shape);
                let features: Vec<Index> =
                    (0..width).map(|it| group.clone() * width + it).collect();
                b.only_if(is_own, || {
                    let row = held.merge(&at, &features);
                    if splits > 1 {
                        return self.write_partial(&at, &row, &features, b.below(&group, 1));
                    }
                    self.store_statistics(&at, &row, b.below(&group, 1));
                    let (epilogue, first) =
                        (self.epilogue(), [self.top.clone() + at, group * width]);
                    epilogue.store(epilogue.points(&first, width), &row.quotients(b));
                });
                nothing
            });
        });
    }

    fn score_tile<'t>(&'t self, coords: &'t ScoreCoords, iteration: &Index) -> ScoreTile<'t> {
        let corner = [self.top.clone(), self.first_key(iteration)];
        ScoreTile { body: self.body, coords, batch: &self.batch, corner, keys: self.partition.keys }
    }

    fn row(&self, at: &Index) -> Place {
        self.body.b.clamp(&(self.top.clone() + at.clone()), self.problem.rows)
    }
}
