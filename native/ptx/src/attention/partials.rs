//! The merge of split-KV: rows that have each seen some of the keys, in shared or scratch memory.
//!
//! The memory holds the sums of every split of every row, and then their maxima and totals. Those
//! two are not combined into a log-sum-exp, since beside a mask's fill the total's logarithm would
//! be lost.

use rexla_ir::kernel::Role;
use rexla_ir::{DType, Index};

use super::problem::Problem;
use super::softmax::{self, Row, Softmax, float};
use super::statistics;
use crate::access::Accesses;
use crate::body::Body;
use crate::builder::{Array, Builder, Grid, Guard, Place};
use crate::index::{div_ceil, padded, power_dividing, split};
use crate::tensor::{Epilogue, epilogue_values};
use crate::{Argument, cost};

/// The sums in the widest access.
const VECTOR: i64 = 4;

/// The splits whose loads are in flight together, and the merging launch's block size. Guessed.
const AT_ONCE: i64 = 16;

const JOINING_THREADS: i64 = 128;

pub struct Partials<'a> {
    b: &'a Builder,
    array: Array,
    splits: i64,
    rows: i64,
    pitch: i64,
}

/// The memory for so many rows, with each split counted.
pub fn bytes(problem: &Problem, rows: i64) -> i64 {
    rows * (padded(problem.features, VECTOR) + 2) * 4
}

/// The neighbouring results that one thread should finish.
pub fn vector_width(problem: &Problem) -> i64 {
    let kernel = problem.kernel;

    let limit = cost::max_unroll(kernel, epilogue_values(kernel))
        .min(VECTOR)
        .min(power_dividing(problem.features));
    Accesses::stores(kernel).vector_width(&problem.span(Role::Right), limit)
}

impl<'a> Partials<'a> {
    /// From the start of the block's shared memory.
    pub fn in_shared(b: &'a Builder, problem: &Problem, splits: i64, rows: i64) -> Self {
        let array = b.shared_array(DType::F32, bytes(problem, splits * rows) / 4);
        Self { b, array, splits, rows, pitch: padded(problem.features, VECTOR) }
    }

    /// For the rows of all batch entries.
    pub fn in_scratch(b: &'a Builder, problem: &Problem, splits: i64) -> Self {
        let array = b.buffer_parameter(Argument::Scratch(0), DType::F32);
        Self { b, array, splits, rows: problem.all_rows(), pitch: padded(problem.features, VECTOR) }
    }

    /// Writes a finalized row's sums of these features, and its maximum and total if the thread
    /// `leads`.
    pub fn write(
        &self,
        split_index: &Index,
        at: &Place,
        row: &Row,
        features: &[Index],
        leads: Guard,
    ) {
        let (b, (at, guard)) = (self.b, at);
        let place = |feature: &Index| {
            (self.sum(split_index, at, feature), b.both(*guard, b.below(feature, self.pitch)))
        };
        b.store(self.array, &features.iter().map(place).collect::<Vec<_>>(), &row.sums);
        b.store(
            self.array,
            &self.header(split_index, at, b.both(*guard, leads)),
            &[row.max, row.total],
        );
    }

    /// The whole of a row, with the sums of these features.
    pub fn merge(&self, at: &Index, features: &[Index]) -> Row {
        let (b, at_once) = (self.b, self.splits.min(AT_ONCE));
        let read = |(split_index, exists): Place| {
            let sums: Vec<Place> =
                features.iter().map(|it| (self.sum(&split_index, at, it), exists)).collect();
            let header = b.load(self.array, &self.header(&split_index, at, exists));
            let max = b.select(exists, header[0], float(f64::NEG_INFINITY));
            Row { max, total: header[1], sums: b.load(self.array, &sums) }
        };
        if self.splits == 1 {
            return read((0.into(), None));
        }
        // Each split is a key whose logit is its maximum, and whose value has its total as a last
        // feature.
        let start = [Row::new(features.len() as i64 + 1)];
        let iterations = 0.into()..div_ceil(self.splits, at_once).into();
        let mut rows = softmax::fold(b, &iterations, &start, |iteration, rows| {
            let places =
                (0..at_once).map(|nth| b.clamp(&(iteration.clone() * at_once + nth), self.splits));
            let splits: Vec<Row> = places.map(read).collect();
            let maxima: Vec<_> = splits.iter().map(|split_index| split_index.max).collect();
            let weights = Softmax::PLAIN.advance(b, &mut rows[0], &maxima, 1);
            for (split_index, weight) in splits.iter().zip(weights) {
                rows[0].add(b, weight, &[&split_index.sums[..], &[split_index.total]].concat());
            }
        });
        let mut row = rows.remove(0);
        row.total = row.sums.remove(features.len());
        row
    }

    fn sum(&self, split_index: &Index, at: &Index, feature: &Index) -> Index {
        (split_index.clone() * self.rows + at.clone()) * self.pitch + feature.clone()
    }

    fn header(&self, split_index: &Index, at: &Index, guard: Guard) -> [Place; 2] {
        let first = (split_index.clone() * self.rows + at.clone()) * 2
            + self.splits * self.rows * self.pitch;
        [(first.clone(), guard), (first + 1, guard)]
    }
}

/// The launch that merges the splits in scratch memory, and runs the epilogue.
pub fn join(body: &Body, problem: &Problem, splits: i64) -> Grid {
    let (b, width) = (body.b, vector_width(problem));
    let shape = [problem.batches, problem.rows, problem.features / width];
    let slots = shape.iter().product();
    let grid = Grid { blocks: div_ceil(slots, JOINING_THREADS), threads: JOINING_THREADS };
    let (block, thread) = b.block_and_thread(grid);
    let (slot, is_own) = b.clamp(&(block * JOINING_THREADS + thread), slots);
    let [entry, at, group] = split(&slot, shape);
    let features: Vec<Index> = (0..width).map(|elem| group.clone() * width + elem).collect();
    let row = Partials::in_scratch(b, problem, splits)
        .merge(&(entry.clone() * problem.rows + at.clone()), &features);
    let batch = body.moved(&body.origin(), &problem.span(Role::Outer), &(entry, is_own));
    statistics::store(body, problem, &batch, &at, &row, b.below(&group, 1));
    let epilogue = Epilogue { body, batch, value: problem.attend };
    epilogue.store(epilogue.points(&[at, group * width], width), &row.quotients(b));
    grid
}
