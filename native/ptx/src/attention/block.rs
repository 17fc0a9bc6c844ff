//! What all attention kernels share: a block's coordinates, the masking of keys past the end, and
//! the output of its rows.

use rexla_ir::kernel::Role;
use rexla_ir::{DType, Index};

use super::partials::{self, Partials};
use super::problem::{Partition, Problem};
use super::softmax::{Row, Softmax, float};
use crate::body::{Body, Point};
use crate::builder::{Guard, Place, Val};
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
    /// Where its rows go if the keys are cut into splits.
    scratch: Option<Partials<'a>>,
}

/// Which scores one thread holds: each of `rows`, with `run` neighbouring keys from each of `runs`.
pub struct ScoreCoords {
    /// From the block's first row, and from an iteration's first key.
    pub rows: Vec<Index>,
    pub runs: Vec<Index>,
    pub run: i64,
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
        Self {
            body,
            problem,
            partition,
            thread,
            entry,
            batch,
            top: tile * partition.rows,
            split_index,
            scratch,
        }
    }

    pub fn first_key(&self, iteration: &Index) -> Index {
        (self.split_index.clone() * self.partition.iterations + iteration.clone())
            * self.partition.keys
    }

    pub fn softmax(&self, is_fused: bool) -> Softmax {
        // Sums of `f16` values cannot overflow, and its weights have no range to spare.
        let is_narrow = self.problem.narrow_type() == Some(DType::F16);
        let headroom = if is_narrow { 0 } else { self.problem.keys.ilog2() + 1 };
        Softmax { scale: self.problem.logit.scale(), is_fused, headroom: headroom.into() }
    }

    /// The logits of an iteration's scores, both by row. A key past the end gets minus infinity.
    pub fn logits(
        &self,
        coords: &ScoreCoords,
        iteration: &Index,
        scores: &[Vec<Val>],
    ) -> Vec<Vec<Val>> {
        let Self { body, problem, .. } = *self;
        let (b, first, run) = (body.b, self.first_key(iteration), coords.run as usize);
        let unguarded = |(at, _): Place| (at, None);
        let rows: Vec<Place> = coords.rows.iter().map(|row| unguarded(self.row(row))).collect();
        let rows = body.spread(std::slice::from_ref(&self.batch), &problem.span(Role::Left), &rows);
        let mut logits = vec![Vec::new(); rows.len()];
        // A run at a time, so that few of a mask's values wait in registers.
        for (nth, start) in coords.runs.iter().enumerate() {
            let group = (first.clone() + start.clone()).quotient(coords.run);
            let keys = b.clamp_vector(&group, coords.run, problem.keys).into_iter().map(unguarded);
            let points = body.spread(&rows, &problem.span(Role::Inner), &keys.collect::<Vec<_>>());
            let own = scores.iter().flat_map(|row| &row[nth * run..][..run]).copied().collect();
            let own = problem.logit.evaluate(body, points, own);
            logits.iter_mut().zip(own.chunks(run)).for_each(|(row, own)| row.extend(own));
        }

        let Some(is_whole) = b.below(&(first.clone() + (self.partition.keys - 1)), problem.keys)
        else {
            return logits;
        };
        let all = logits.concat();
        let cropped = b.when(Some(b.not(is_whole)), &all, || {
            let keys =
                coords.runs.iter().flat_map(|start| (0..coords.run).map(|at| start.clone() + at));
            let exist: Vec<Guard> =
                keys.map(|key| b.below(&(first.clone() + key), problem.keys)).collect();
            let pairs = all.iter().zip(exist.iter().cycle());
            pairs.map(|(&x, &exists)| b.select(exists, x, float(f64::NEG_INFINITY))).collect()
        });
        cropped.chunks(logits[0].len()).map(<[_]>::to_vec).collect()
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
                    let (epilogue, first) =
                        (self.epilogue(), [self.top.clone() + at, group * width]);
                    epilogue.store(epilogue.points(&first, width), &row.quotients(b));
                });
                nothing
            });
        });
    }

    fn row(&self, at: &Index) -> Place {
        self.body.b.clamp(&(self.top.clone() + at.clone()), self.problem.rows)
    }
}
