//! Attention for a few queries, which memory bounds: keys and values go straight to registers, once.
//!
//! A team of neighbouring lanes takes a key, each lane a few of its features, for all the queries.
//! Every team keeps a softmax of its own. They merge within each warp, and then in shared memory.

use rexla_ir::Index;
use rexla_ir::kernel::Role;
use rexla_schedule::Span;

use super::block::{Block, Seat};
use super::partials::{self, Partials};
use super::problem::{Cut, KEY, Problem, QUERY, VALUE};
use super::softmax::{self, Row, among, float};
use crate::access::Accesses;
use crate::body::{Body, Point};
use crate::builder::{Builder, Place, Val, WARP};
use crate::cost;
use crate::index::{div_ceil, power_above, power_dividing, split};

/// The most queries that a thread can hold.
pub const MOST_ROWS: i64 = 8;

/// The features of a key or a value that one lane takes: a vector of 16-bit floats.
const SHARE: i64 = 8;

/// The most keys that a team has in flight.
const IN_FLIGHT: i64 = 4;

const MOST_WARPS: i64 = 8;

/// The blocks for each multiprocessor that keep memory busy.
const BUSY_BLOCKS: i64 = 4;

/// The fewest keys of a part, and for each query. Its results are then a small share of the traffic.
const SHORTEST_PART: i64 = 256;
const KEYS_A_ROW: i64 = 64;

/// One lane's features of an operand.
struct Share {
    operand: usize,
    span: Span,
    features: Vec<Index>,
    places: Vec<Place>,
}

impl Share {
    /// Lanes alternate a vector at a time.
    fn new(b: &Builder, problem: &Problem, operand: usize, member: &Index, team: i64) -> Self {
        let kernel = problem.kernel;
        let span = problem.span(if operand == VALUE { Role::Right } else { Role::Depth });
        let loads = Accesses::loads(kernel, kernel.slice([problem.operands[operand]]));
        let lanes = loads.lanes(&span, SHARE.min(power_dividing(span.extent())));
        let (mut features, mut places) = (Vec::new(), Vec::new());
        for nth in 0..div_ceil(span.extent(), team * lanes) {
            let group = member.clone() + nth * team;
            features.extend((0..lanes).map(|lane| group.clone() * lanes + lane));
            places.extend(b.clamp_lanes(&group, lanes, span.extent()));
        }
        Self { operand, span, features, places }
    }

    /// The elements at each of `points`, with zeros past either edge.
    fn read(&self, block: &Block, operand: usize, points: &[Point]) -> Vec<Vec<Val>> {
        let (body, id) = (block.body, block.problem.operands[operand]);
        let points = body.spread(points, &self.span, &self.places);
        let values = body.evaluate(&points, [id]);
        let pairs = values[id].iter().zip(&points);
        let all: Vec<Val> = pairs.map(|(&x, at)| body.b.select(at.guard, x, float(0.0))).collect();
        all.chunks(self.places.len()).map(<[_]>::to_vec).collect()
    }

    fn prefetch(&self, block: &Block, points: &[Point]) {
        let points = block.body.spread(points, &self.span, &self.places);
        block.body.prefetch(&points, block.problem.operands[self.operand]);
    }
}

pub fn emit(body: &Body, problem: &Problem) -> Cut {
    let b = body.b;
    let team = power_above(div_ceil(problem.depth.max(problem.features), SHARE));
    let block = Block::new(body, problem, cut(b, problem, team));
    let (teams, warps) = (block.cut.threads / team, block.cut.threads / WARP);
    // With a light body and few rows there is room for a block that loads while the other computes.
    b.fit_blocks(if block.cut.keys == teams * IN_FLIGHT { 2 } else { 1 });
    let [number, member] = split(&block.thread, [teams, team]);
    let [keys, values] = [KEY, VALUE].map(|at| Share::new(b, problem, at, &member, team));
    let seat = Seat {
        rows: (0..problem.rows).map(Index::from).collect(),
        runs: (0..block.cut.keys / teams).map(|nth| number.clone() + nth * teams).collect(),
        run: 1,
    };
    let along = |role, places: Vec<Place>| {
        body.spread(std::slice::from_ref(&block.batch), &problem.span(role), &places)
    };
    let rows = along(Role::Left, seat.rows.iter().map(|row| (row.clone(), None)).collect());
    let (queries, softmax) = (keys.read(&block, QUERY, &rows), block.softmax(false));

    let start = vec![Row::new(values.features.len() as i64); rows.len()];
    let mut rows = softmax::fold(b, block.cut.trips, &start, |trip, rows| {
        let place = |run: &Index| b.clamp(&(block.first_key(&trip) + run.clone()), problem.keys);
        let mut points = along(Role::Inner, seat.runs.iter().map(place).collect());
        [&keys, &values].iter().for_each(|share| share.prefetch(&block, &points));
        let values = values.read(&block, VALUE, &points);
        // The score of a key past the end is replaced anyway.
        points.iter_mut().for_each(|point| point.guard = None);
        let keys = keys.read(&block, KEY, &points);
        let score = |query: &[Val], key: &[Val]| {
            let own = query.iter().zip(key).fold(float(0.0), |sum, (&x, &y)| b.mul_add(x, y, sum));
            among(b, 1..team, own, |x, y| b.add(x, y))
        };
        let scores: Vec<Vec<Val>> = queries
            .iter()
            .map(|query| keys.iter().map(|key| score(query, key)).collect())
            .collect();
        for (row, logits) in rows.iter_mut().zip(block.logits(&seat, &trip, &scores)) {
            let weights = softmax.advance(b, row, &logits, 1);
            weights.into_iter().zip(&values).for_each(|(weight, value)| row.add(b, weight, value));
        }
    });

    let held = Partials::in_shared(b, problem, warps, problem.rows);
    let [warp, in_warp] = split(&number, [warps, WARP / team]);
    for (row, at) in rows.iter_mut().zip(&seat.rows) {
        softmax.raise(b, row, among(b, team..WARP, row.peak, |x, y| b.typed("max", &[x, y])));
        for sum in row.sums.iter_mut().chain([&mut row.total]) {
            *sum = among(b, team..WARP, *sum, |x, y| b.add(x, y));
        }
        softmax.settle(b, row);
        let at = (at.clone(), b.below(&in_warp, 1));
        held.write(&warp, &at, row, &values.features, b.below(&member, 1));
    }
    block.conclude(&held);
    block.cut
}

fn cut(b: &Builder, problem: &Problem, team: i64) -> Cut {
    let (kernel, rows) = (problem.kernel, problem.rows);
    let fitting = (b.shared_limit() / partials::bytes(problem, rows)).clamp(1, MOST_WARPS);
    let warps = (1 << fitting.ilog2()).min(power_above(div_ceil(problem.keys * team, WARP)));
    let teams = warps * WARP / team;
    let copies = cost::copies(kernel, kernel.slice(problem.operands[KEY..].iter().copied()));
    // The scores of many rows need the registers.
    let most = (copies / SHARE).min(problem.logit.most_copies / rows).min(2 * MOST_ROWS / rows);
    let in_flight = most.min(div_ceil(problem.keys, teams)).clamp(1, IN_FLIGHT);
    let blocks = BUSY_BLOCKS * i64::from(b.gpu.multiprocessors);
    let parts = problem.parts(rows, blocks, SHORTEST_PART.max(KEYS_A_ROW * rows));
    problem.cut(warps * WARP, [rows, teams * in_flight], parts)
}
