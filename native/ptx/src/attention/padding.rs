//! Finds the keys of a decoding step that are not padding, by a [`PaddingRule`], in the launch that uses them.
//!
//! A block reads the mask of its own split, and keeps the first to the last key that some query does not mask.
//! Before it leaves any out, it looks along the whole row for a key that each query sees, since a row that is
//! masked throughout gives every key a weight.

use std::ops::Range;

use rexla_ir::index::gcd;
use rexla_ir::kernel::Role;
use rexla_ir::{CompareOp, DType, Index};
use rexla_schedule::PaddingRule;

use super::problem::{Partition, Problem};
use super::softmax::{butterfly, float};
use crate::body::{Body, Point};
use crate::builder::{Builder, Place, Pred, Val, WARP};
use crate::index::{div_ceil, split};

/// The evenly spaced keys that each lane tries at once, in the search for one that is seen. Guessed.
const SAMPLES_PER_LANE: i64 = 2;

/// Steps of this share of a circle leave the smallest gaps, however few are taken.
const GOLDEN_SECTION: f64 = 0.618;

/// The keys that a block must read. All its threads hold the same.
pub struct Filled {
    /// These three are `s32`. If there is no key, both ends are the first of the split.
    first: Val,
    last: Val,
    count: Val,
    keys: i64,
}

struct Mask<'a> {
    body: &'a Body<'a>,
    problem: &'a Problem<'a>,
    rule: PaddingRule,
    /// A point in each row that has a mask of its own.
    rows: Vec<Point>,
}

impl Filled {
    /// For the split that starts at the key `start`. Every thread of the block must get here, with nothing in
    /// shared memory.
    pub fn find(
        body: &Body,
        problem: &Problem,
        partition: &Partition,
        batch: &Point,
        [start, thread]: [&Index; 2],
    ) -> Option<Self> {
        let (b, rule, span) = (body.b, problem.decoding_padding()?, problem.mask_rows());
        let places: Vec<Place> = (0..span.extent()).map(|row| (row.into(), None)).collect();
        let rows = body.spread(std::slice::from_ref(batch), &span, &places);
        let mask = Mask { body, problem, rule, rows };
        let length = partition.iterations * partition.keys;
        let key = |at: &Index| b.clamp(&(start.clone() + b.clamp(at, length).0), problem.keys).0;

        let none = [i32::MAX, -1].map(|it| Val::int(DType::S32, it.into()));
        let own = b.fold(div_ceil(length, partition.threads), &none, |round, ends| {
            let key = key(&(round * partition.threads + thread.clone()));
            let (is_masked, key) = (mask.hides(&key), narrow(b, &key));
            let widen = |(end, name)| b.select(is_masked, end, b.extreme(name, end, key));
            ends.into_iter().zip(["min", "max"]).map(widen).collect()
        });
        let found = extremes_of_block(b, [own[0], own[1]], thread, partition.threads);

        // Where `ptxas` cannot tell that a branch is uniform, every later shuffle takes more registers.
        let found = found.map(|end| b.uniform(end));
        let whole = [0, length - 1].map(|at| narrow(b, &key(&at.into())));
        let differs = [0, 1].map(|at| b.compare(CompareOp::NotEqual, found[at], whole[at]));
        let ends = b.when(Some(b.or(differs[0], differs[1])), &whole, || {
            let may_trim = mask.shows_each_row_a_key(&thread.modulo(WARP));
            (0..2).map(|at| b.select(may_trim, found[at], whole[at])).collect()
        });
        let ends = [0, 1].map(|at| b.uniform(ends[at]));
        let exists = b.compare(CompareOp::LessEqual, ends[0], ends[1]);
        let [first, last] = ends.map(|end| b.select(exists, end, whole[0]));
        let count = b.select(exists, b.add(b.sub(last, first), last.like(1)), last.like(0));
        Some(Self { first, last, count, keys: problem.keys })
    }

    /// The iterations of the split that hold these keys, and at least one.
    pub fn iterations(&self, b: &Builder, partition: &Partition) -> Range<Index> {
        let iteration = |end| {
            let index =
                b.variable(end, self.keys).quotient(partition.keys).modulo(partition.iterations);
            b.variable(b.materialize(b.index(&index)), partition.iterations)
        };
        iteration(self.first)..iteration(self.last) + 1
    }

    /// Whether a key is one of these.
    pub fn contains(&self, b: &Builder, key: &Index) -> Pred {
        let offset = b.sub(narrow(b, key), self.first);
        b.compare(CompareOp::Less, offset.unsigned(), self.count.unsigned())
    }
}

impl Mask<'_> {
    /// Each row's logit of a key, were its score this.
    fn logits(&self, key: &Index, score: f32) -> Vec<Val> {
        let Self { body, problem, .. } = *self;
        let points = body.spread(&self.rows, &problem.span(Role::Inner), &[(key.clone(), None)]);
        let scores = vec![body.b.materialize(float(score.into())); points.len()];
        problem.logit.evaluate(body, points, scores)
    }

    /// Whether the key is masked in every row.
    fn hides(&self, key: &Index) -> Pred {
        let b = self.body.b;
        let logits = self.rule.extreme_scores().flat_map(|score| self.logits(key, score));
        let are_low =
            logits.map(|x| b.compare(CompareOp::LessEqual, x, float(self.rule.fill.into())));
        are_low.reduce(|p, q| b.and(p, q)).expect("a mask has a row")
    }

    /// Whether every row sees some key. A warp tries a comb of keys at each offset in turn, so a long run of
    /// seen keys is found at once wherever it lies.
    fn shows_each_row_a_key(&self, lane: &Index) -> Pred {
        let (b, keys) = (self.body.b, self.problem.keys);
        let spacing = div_ceil(keys, WARP * SAMPLES_PER_LANE);
        let mut steps = (spacing as f64 * GOLDEN_SECTION) as i64..;
        let step = steps.find(|&step| gcd(step, spacing) == 1).expect("one more is coprime");
        let all_rows = Val::int(DType::U32, (1 << self.rows.len()) - 1);
        // The next round, and a bit for each row that has seen a key.
        let state = b.iterate(&[Val::int(DType::S32, 0), all_rows.like(0)], |state| {
            let offset = (b.variable(state[0], spacing) * step).modulo(spacing);
            let sample = |nth: i64| {
                let key = (lane.clone() + nth * WARP) * spacing + offset.clone();
                self.logits(&b.clamp(&key, keys).0, 0.0)
            };
            let samples: Vec<_> = (0..SAMPLES_PER_LANE).map(sample).collect();
            let seen = (0..self.rows.len()).fold(state[1], |seen, row| {
                let sees = |own: &Vec<Val>| {
                    b.compare(CompareOp::Greater, own[row], float(self.rule.seen.into()))
                };
                let lanes = b.ballot(
                    samples.iter().map(sees).reduce(|p, q| b.or(p, q)).expect("there are samples"),
                );
                let any = b.compare(CompareOp::NotEqual, lanes, lanes.like(0));
                b.select(any, b.bitwise("or", &[seen, seen.like(1 << row)]), seen)
            });
            let next = b.add(state[0], state[0].like(1));
            let has_more = b.compare(CompareOp::Less, next, next.like(spacing));
            (vec![next, seen], b.and(has_more, b.compare(CompareOp::NotEqual, seen, all_rows)))
        });
        b.compare(CompareOp::Equal, state[1], all_rows)
    }
}

fn narrow(b: &Builder, key: &Index) -> Val {
    b.materialize(b.resize(b.materialize(b.index(key)), DType::S32))
}

/// The least of the threads' first values, and the greatest of their second.
fn extremes_of_block(b: &Builder, own: [Val; 2], thread: &Index, threads: i64) -> [Val; 2] {
    let of_warp = |values: &[Val]| {
        [(0, "min"), (1, "max")]
            .map(|(at, name)| butterfly(b, 1..WARP, values[at], |x, y| b.extreme(name, x, y)))
    };
    let (warps, own) = (threads / WARP, of_warp(&own));
    if warps == 1 {
        return own;
    }
    let ([warp, lane], shared) =
        (split(thread, [warps, WARP]), b.shared_array(DType::S32, 2 * warps));
    let cells = |warp: Index, guard| [0, 1].map(|at| (warp.clone() * 2 + at, guard));
    b.store(shared, &cells(warp, b.below(&lane, 1)), &own);
    b.barrier();
    let all = b.load(shared, &cells(lane.modulo(warps), None));
    b.barrier();
    of_warp(&all)
}
