//! Flash decoding: attention for a few queries. It is memory-bound, so keys and values are read
//! once, straight into registers.
//!
//! A group of neighbouring lanes takes a key, each lane a few of its features, for all the queries.
//! Every group keeps its own online softmax. They merge within each warp, and then in shared
//! memory.

use rexla_ir::Index;
use rexla_ir::kernel::Role;
use rexla_schedule::{Operand, Span};

use super::block::Block;
use super::partials::{self, Partials};
use super::problem::{KEY, Partition, Problem, QUERY, VALUE};
use super::scores::ScoreCoords;
use super::softmax::{self, Row, butterfly, float};
use crate::access::Accesses;
use crate::body::{Body, Point};
use crate::builder::{Builder, Place, Val, WARP};
use crate::cost;
use crate::index::{div_ceil, power_above, power_dividing, split};

/// The most queries that a thread can hold. Guessed.
pub const MAX_ROWS: i64 = 8;

/// Derived: one 16-byte vector of 16-bit floats.
const FEATURES_PER_LANE: i64 = 8;

/// The most keys that a group has in flight, and the most warps of a block. Guessed.
const MAX_IN_FLIGHT: i64 = 4;

const MAX_WARPS: i64 = 8;

/// The blocks for each multiprocessor that keep memory busy. Guessed.
const BUSY_BLOCKS: i64 = 4;

/// The fewest keys of a split, and for each query. Guessed, to keep partial results a small share
/// of the traffic.
const MIN_SPLIT_KEYS: i64 = 256;
const MIN_KEYS_PER_ROW: i64 = 64;

/// One lane's features of an operand.
struct Share {
    operand: usize,
    span: Span,
    features: Vec<Index>,
    places: Vec<Place>,
}

impl Share {
    /// Lanes alternate a vector at a time.
    fn new(
        b: &Builder,
        problem: &Problem,
        operand: usize,
        member: &Index,
        group_size: i64,
    ) -> Self {
        let kernel = problem.kernel;
        let span = problem.span(if operand == VALUE { Role::Right } else { Role::Depth });
        let loads = Accesses::loads(kernel, kernel.slice([problem.operands[operand]]));
        let width = loads.vector_width(&span, FEATURES_PER_LANE.min(power_dividing(span.extent())));
        let (mut features, mut places) = (Vec::new(), Vec::new());
        for nth in 0..div_ceil(span.extent(), group_size * width) {
            let group = member.clone() + nth * group_size;
            features.extend((0..width).map(|elem| group.clone() * width + elem));
            places.extend(b.clamp_vector(&group, width, span.extent()));
        }
        Self { operand, span, features, places }
    }

    /// The lane's elements of each of `points`.
    fn spread(&self, block: &Block, points: &[Point]) -> Vec<Point> {
        block.body.spread(points, &self.span, &self.places)
    }

    /// An operand at spread points, with zeros where their guards fail.
    fn read(&self, block: &Block, operand: usize, points: &[Point]) -> Vec<Vec<Val>> {
        let (body, id) = (block.body, block.problem.operands[operand]);
        let values = body.evaluate(points, [id]);
        let pairs = values[id].iter().zip(points);
        let all: Vec<Val> = pairs.map(|(&x, at)| body.b.select(at.guard, x, float(0.0))).collect();
        all.chunks(self.places.len()).map(<[_]>::to_vec).collect()
    }

    fn prefetch(&self, block: &Block, points: &[Point]) -> Vec<Point> {
        let points = self.spread(block, points);
        block.body.prefetch(&points, block.problem.operands[self.operand]);
        points
    }

    /// As [`Share::prefetch`], but each load is predicated on its guard, so padding is not read.
    fn fetch_filled(&self, block: &Block, points: &[Point]) -> Vec<Point> {
        let (body, id) = (block.body, block.problem.operands[self.operand]);
        let (kernel, mut points) = (body.kernel, self.spread(block, points));
        let needed = kernel.slice([id]).into_iter();
        for load in needed.filter(|&it| kernel.value(it).scalar.is_direct_load()) {
            let (array, places) = body.sources(&points, load);
            let pairs = points.iter_mut().zip(body.b.load(array, &places));
            pairs.for_each(|(point, element)| point.reduced.push((load, element)));
        }
        // Such a load gives the zeros itself, and a select would take more registers.
        if Operand::direct(kernel, id).is_some() {
            points.iter_mut().for_each(|point| point.guard = None);
        }
        points
    }
}

pub fn emit(body: &Body, problem: &Problem) -> Partition {
    let b = body.b;
    let group_size = power_above(div_ceil(problem.depth.max(problem.features), FEATURES_PER_LANE));
    let block = Block::new(body, problem, partition(b, problem, group_size));
    let (groups, warps) = (block.partition.threads / group_size, block.partition.threads / WARP);
    // With a light body and few rows there is room for a block that loads while the other computes.
    b.min_blocks_per_sm(if block.partition.keys == groups * MAX_IN_FLIGHT { 2 } else { 1 });
    let [number, member] = split(&block.thread, [groups, group_size]);
    let [keys, values] = [KEY, VALUE].map(|at| Share::new(b, problem, at, &member, group_size));
    let coords = ScoreCoords {
        rows: (0..problem.rows).map(Index::from).collect(),
        runs: (0..block.partition.keys / groups).map(|nth| number.clone() + nth * groups).collect(),
        run: 1,
    };
    let along = |role, places: Vec<Place>| {
        body.spread(std::slice::from_ref(&block.batch), &problem.span(role), &places)
    };
    let rows = along(Role::Left, coords.rows.iter().map(|row| (row.clone(), None)).collect());
    let (queries, softmax) =
        (keys.read(&block, QUERY, &keys.spread(&block, &rows)), block.softmax(false));

    let start = vec![Row::new(values.features.len() as i64); rows.len()];
    let mut rows = softmax::fold(b, &block.iterations, &start, |iteration, rows| {
        let place = |run: &Index| block.key_to_read(&(block.first_key(&iteration) + run.clone()));
        let points = along(Role::Inner, coords.runs.iter().map(place).collect());
        let [of_keys, of_values] = if problem.decoding_padding().is_some() {
            [&keys, &values].map(|share| share.fetch_filled(&block, &points))
        } else {
            let [_, of_values] = [&keys, &values].map(|share| share.prefetch(&block, &points));
            // The score of a key past the end is replaced anyway.
            let unguarded = points.into_iter().map(|mut point| {
                point.guard = None;
                point
            });
            [keys.spread(&block, &unguarded.collect::<Vec<_>>()), of_values]
        };
        let values = values.read(&block, VALUE, &of_values);
        let keys = keys.read(&block, KEY, &of_keys);
        let score = |query: &[Val], key: &[Val]| {
            let own = query.iter().zip(key).fold(float(0.0), |sum, (&x, &y)| b.mul_add(x, y, sum));
            butterfly(b, 1..group_size, own, |x, y| b.add(x, y))
        };
        let scores: Vec<Vec<Val>> = queries
            .iter()
            .map(|query| keys.iter().map(|key| score(query, key)).collect())
            .collect();
        for (row, logits) in rows.iter_mut().zip(block.logits(&coords, &iteration, scores)) {
            let weights = softmax.advance(b, row, &logits, 1);
            weights.into_iter().zip(&values).for_each(|(weight, value)| row.add(b, weight, value));
        }
    });

    let held = Partials::in_shared(b, problem, warps, problem.rows);
    let [warp, in_warp] = split(&number, [warps, WARP / group_size]);
    for (row, at) in rows.iter_mut().zip(&coords.rows) {
        softmax.raise(
            b,
            row,
            butterfly(b, group_size..WARP, row.max, |x, y| b.typed("max", &[x, y])),
        );
        for sum in row.sums.iter_mut().chain([&mut row.total]) {
            *sum = butterfly(b, group_size..WARP, *sum, |x, y| b.add(x, y));
        }
        softmax.finalize(b, row);
        let at = (at.clone(), b.below(&in_warp, 1));
        held.write(&warp, &at, row, &values.features, b.below(&member, 1));
    }
    block.merge_and_store(&held);
    block.partition
}

fn partition(b: &Builder, problem: &Problem, group_size: i64) -> Partition {
    let (kernel, rows) = (problem.kernel, problem.rows);
    let fitting = (b.shared_limit() / partials::bytes(problem, rows)).clamp(1, MAX_WARPS);
    let warps = (1 << fitting.ilog2()).min(power_above(div_ceil(problem.keys * group_size, WARP)));
    let groups = warps * WARP / group_size;
    let copies = cost::max_unroll(kernel, kernel.slice(problem.operands[KEY..].iter().copied()));
    // The scores of many rows need the registers.
    let limit =
        (copies / FEATURES_PER_LANE).min(problem.logit.max_unroll / rows).min(2 * MAX_ROWS / rows);
    let in_flight = limit.min(div_ceil(problem.keys, groups)).clamp(1, MAX_IN_FLIGHT);
    let blocks = BUSY_BLOCKS * i64::from(b.gpu.multiprocessors);
    let splits = problem.splits(rows, blocks, MIN_SPLIT_KEYS.max(MIN_KEYS_PER_ROW * rows));
    problem.partition(warps * WARP, [rows, groups * in_flight], splits)
}
