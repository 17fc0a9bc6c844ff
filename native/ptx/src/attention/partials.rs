//! Rows that have each seen a part of the keys, in shared or working memory, and how they merge.
//!
//! The memory holds the sums of every part of every row, and then their peaks and totals. A peak
//! and a total stay apart, since beside a mask's fill the total's logarithm would be lost.

use rexla_ir::kernel::Role;
use rexla_ir::{DType, Index};

use super::problem::Problem;
use super::softmax::{self, Row, Softmax, float};
use crate::access::Accesses;
use crate::body::Body;
use crate::builder::{Array, Builder, Grid, Guard, Place};
use crate::index::{div_ceil, padded, power_dividing, split};
use crate::tensor::{Results, epilogue};
use crate::{Argument, cost};

/// The sums in the widest access.
const VECTOR: i64 = 4;

/// The parts whose loads are in flight together.
const AT_ONCE: i64 = 16;

const JOINING_THREADS: i64 = 128;

pub struct Partials<'a> {
    b: &'a Builder,
    array: Array,
    parts: i64,
    rows: i64,
    pitch: i64,
}

/// The memory for so many rows, with each part counted.
pub fn bytes(problem: &Problem, rows: i64) -> i64 {
    rows * (padded(problem.features, VECTOR) + 2) * 4
}

/// The neighbouring results that one thread should finish.
pub fn lanes(problem: &Problem) -> i64 {
    let kernel = problem.kernel;

    let most =
        cost::copies(kernel, epilogue(kernel)).min(VECTOR).min(power_dividing(problem.features));
    Accesses::stores(kernel).lanes(&problem.span(Role::Right), most)
}

impl<'a> Partials<'a> {
    /// From the start of the block's shared memory.
    pub fn in_shared(b: &'a Builder, problem: &Problem, parts: i64, rows: i64) -> Self {
        let array = b.shared_array(DType::F32, bytes(problem, parts * rows) / 4);
        Self { b, array, parts, rows, pitch: padded(problem.features, VECTOR) }
    }

    /// For the rows of all batch entries.
    pub fn in_scratch(b: &'a Builder, problem: &Problem, parts: i64) -> Self {
        let array = b.buffer_parameter(Argument::Scratch(0), DType::F32);
        Self { b, array, parts, rows: problem.all_rows(), pitch: padded(problem.features, VECTOR) }
    }

    /// Writes a settled row's sums of these features, and its peak and total if the thread `leads`.
    pub fn write(&self, part: &Index, at: &Place, row: &Row, features: &[Index], leads: Guard) {
        let (b, (at, guard)) = (self.b, at);
        let place = |feature: &Index| {
            (self.sum(part, at, feature), b.both(*guard, b.below(feature, self.pitch)))
        };
        b.store(self.array, &features.iter().map(place).collect::<Vec<_>>(), &row.sums);
        b.store(self.array, &self.header(part, at, b.both(*guard, leads)), &[row.peak, row.total]);
    }

    /// The whole of a row, with the sums of these features.
    pub fn merge(&self, at: &Index, features: &[Index]) -> Row {
        let (b, at_once) = (self.b, self.parts.min(AT_ONCE));
        let read = |(part, exists): Place| {
            let sums: Vec<Place> =
                features.iter().map(|it| (self.sum(&part, at, it), exists)).collect();
            let header = b.load(self.array, &self.header(&part, at, exists));
            let peak = b.select(exists, header[0], float(f64::NEG_INFINITY));
            Row { peak, total: header[1], sums: b.load(self.array, &sums) }
        };
        if self.parts == 1 {
            return read((0.into(), None));
        }
        // Each part is a key whose logit is its peak, and whose value has its total as a last feature.
        let start = [Row::new(features.len() as i64 + 1)];
        let mut rows = softmax::fold(b, div_ceil(self.parts, at_once), &start, |trip, rows| {
            let places =
                (0..at_once).map(|nth| b.clamp(&(trip.clone() * at_once + nth), self.parts));
            let parts: Vec<Row> = places.map(read).collect();
            let peaks: Vec<_> = parts.iter().map(|part| part.peak).collect();
            let weights = Softmax::PLAIN.advance(b, &mut rows[0], &peaks, 1);
            for (part, weight) in parts.iter().zip(weights) {
                rows[0].add(b, weight, &[&part.sums[..], &[part.total]].concat());
            }
        });
        let mut row = rows.remove(0);
        row.total = row.sums.remove(features.len());
        row
    }

    fn sum(&self, part: &Index, at: &Index, feature: &Index) -> Index {
        (part.clone() * self.rows + at.clone()) * self.pitch + feature.clone()
    }

    fn header(&self, part: &Index, at: &Index, guard: Guard) -> [Place; 2] {
        let first =
            (part.clone() * self.rows + at.clone()) * 2 + self.parts * self.rows * self.pitch;
        [(first.clone(), guard), (first + 1, guard)]
    }
}

/// The launch that merges the parts in working memory, and runs the epilogue.
pub fn join(body: &Body, problem: &Problem, parts: i64) -> Grid {
    let (b, lanes) = (body.b, lanes(problem));
    let shape = [problem.batches, problem.rows, problem.features / lanes];
    let slots = shape.iter().product();
    let grid = Grid { blocks: div_ceil(slots, JOINING_THREADS), threads: JOINING_THREADS };
    let (block, thread) = b.block_and_thread(grid);
    let (slot, is_own) = b.clamp(&(block * JOINING_THREADS + thread), slots);
    let [entry, at, group] = split(&slot, shape);
    let features: Vec<Index> = (0..lanes).map(|lane| group.clone() * lanes + lane).collect();
    let row = Partials::in_scratch(b, problem, parts)
        .merge(&(entry.clone() * problem.rows + at.clone()), &features);
    let batch = body.moved(&body.origin(), &problem.span(Role::Outer), &(entry, is_own));
    let results = Results { body, batch, value: problem.attend };
    results.store(results.points(&[at, group * lanes], lanes), &row.quotients(b));
    grid
}
