//! One block's rows and keys: where they are, what their logits are, and where its results go.

use rexla_ir::kernel::Role;
use rexla_ir::{DType, Index};

use super::partials::{self, Partials};
use super::problem::{Cut, Problem};
use super::softmax::{Row, Softmax, float};
use crate::body::{Body, Point};
use crate::builder::{Guard, Place, Val};
use crate::index::{div_ceil, split};
use crate::tensor::Results;

pub struct Block<'a> {
    pub body: &'a Body<'a>,
    pub problem: &'a Problem<'a>,
    pub cut: Cut,
    pub thread: Index,
    /// The position along the `Outer` axes, and the point there.
    pub entry: Index,
    pub batch: Point,
    /// The first row.
    pub top: Index,
    part: Index,
    /// Where its rows go if the keys are cut into parts.
    scratch: Option<Partials<'a>>,
}

/// The scores that one thread holds: each of some rows with each of some runs of neighbouring keys.
pub struct Seat {
    /// From the block's first row, and from a trip's first key.
    pub rows: Vec<Index>,
    pub runs: Vec<Index>,
    pub run: i64,
}

impl<'a> Block<'a> {
    /// Neighbouring blocks have the same keys, and so find them in the cache.
    pub fn new(body: &'a Body<'a>, problem: &'a Problem<'a>, cut: Cut) -> Self {
        let (number, thread) = body.b.block_and_thread(cut.grid(problem));
        let [entry, part, tile] =
            split(&number, [problem.batches, cut.parts, div_ceil(problem.rows, cut.rows)]);
        let batch = body.moved(&body.origin(), &problem.span(Role::Outer), &(entry.clone(), None));
        let scratch = (cut.parts > 1).then(|| Partials::in_scratch(body.b, problem, cut.parts));
        Self { body, problem, cut, thread, entry, batch, top: tile * cut.rows, part, scratch }
    }

    pub fn first_key(&self, trip: &Index) -> Index {
        (self.part.clone() * self.cut.trips + trip.clone()) * self.cut.keys
    }

    pub fn softmax(&self, is_fused: bool) -> Softmax {
        // Sums of `f16` values cannot overflow, and its weights have no range to spare.
        let is_narrow = self.problem.narrow_type() == Some(DType::F16);
        let headroom = if is_narrow { 0 } else { self.problem.keys.ilog2() + 1 };
        Softmax { scale: self.problem.logit.scale(), is_fused, headroom: headroom.into() }
    }

    /// The logits of a trip's scores, both by row. A key past the end gets minus infinity.
    pub fn logits(&self, seat: &Seat, trip: &Index, scores: &[Vec<Val>]) -> Vec<Vec<Val>> {
        let Self { body, problem, .. } = *self;
        let (b, first, run) = (body.b, self.first_key(trip), seat.run as usize);
        let unguarded = |(at, _): Place| (at, None);
        let rows: Vec<Place> = seat.rows.iter().map(|row| unguarded(self.row(row))).collect();
        let rows = body.spread(std::slice::from_ref(&self.batch), &problem.span(Role::Left), &rows);
        let mut logits = vec![Vec::new(); rows.len()];
        // A run at a time, so that few of a mask's values wait in registers.
        for (nth, start) in seat.runs.iter().enumerate() {
            let group = (first.clone() + start.clone()).quotient(seat.run);
            let keys = b.clamp_lanes(&group, seat.run, problem.keys).into_iter().map(unguarded);
            let points = body.spread(&rows, &problem.span(Role::Inner), &keys.collect::<Vec<_>>());
            let own = scores.iter().flat_map(|row| &row[nth * run..][..run]).copied().collect();
            let own = problem.logit.evaluate(body, points, own);
            logits.iter_mut().zip(own.chunks(run)).for_each(|(row, own)| row.extend(own));
        }

        let Some(is_whole) = b.below(&(first.clone() + (self.cut.keys - 1)), problem.keys) else {
            return logits;
        };
        let all = logits.concat();
        let cropped = b.when(Some(b.not(is_whole)), &all, || {
            let keys =
                seat.runs.iter().flat_map(|start| (0..seat.run).map(|at| start.clone() + at));
            let exist: Vec<Guard> =
                keys.map(|key| b.below(&(first.clone() + key), problem.keys)).collect();
            let pairs = all.iter().zip(exist.iter().cycle());
            pairs.map(|(&x, &exists)| b.select(exists, x, float(f64::NEG_INFINITY))).collect()
        });
        cropped.chunks(logits[0].len()).map(<[_]>::to_vec).collect()
    }

    pub fn results(&self) -> Results<'a> {
        Results { body: self.body, batch: self.batch.clone(), value: self.problem.attend }
    }

    /// Leaves a settled row to the launch that joins the parts. Its sums are of these features, and
    /// one of the threads that hold it `leads`.
    pub fn hand_on(&self, at: &Index, row: &Row, features: &[Index], leads: Guard) {
        let (at, exists) = self.row(at);
        let at = (self.entry.clone() * self.problem.rows + at, exists);
        let scratch = self.scratch.as_ref().expect("the keys are cut into parts");
        scratch.write(&self.part, &at, row, features, leads);
    }

    /// Merges the block's rows, which it has written to shared memory, and stores or hands them on.
    pub fn conclude(&self, held: &Partials) {
        let (b, Cut { threads, rows, parts, .. }) = (self.body.b, self.cut);
        let lanes = partials::lanes(self.problem);
        let shape = [rows.min(self.problem.rows), self.problem.features / lanes];
        b.barrier();
        b.apart(|| {
            b.fold(div_ceil(shape[0] * shape[1], threads), &[], |trip, nothing| {
                let (slot, is_own) =
                    b.clamp(&(trip * threads + self.thread.clone()), shape[0] * shape[1]);
                let [at, group] = split(&slot, shape);
                let features: Vec<Index> =
                    (0..lanes).map(|it| group.clone() * lanes + it).collect();
                b.only_if(is_own, || {
                    let row = held.merge(&at, &features);
                    if parts > 1 {
                        return self.hand_on(&at, &row, &features, b.below(&group, 1));
                    }
                    let (results, first) = (self.results(), [self.top.clone() + at, group * lanes]);
                    results.store(results.points(&first, lanes), &row.quotients(b));
                });
                nothing
            });
        });
    }

    fn row(&self, at: &Index) -> Place {
        self.body.b.clamp(&(self.top.clone() + at.clone()), self.problem.rows)
    }
}
