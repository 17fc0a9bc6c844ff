//! Linear algebra across a batch. Threads share the matrices, and any left over help within each.

use rexla_host::{Level, Result, Workers, rows_per_task};
use rexla_ir::routine::Call;
use rexla_ir::{DType, TensorType};
use rexla_linalg::{Operation, Problem};
use smallvec::SmallVec;

/// The fixed cost of a matrix, in elements. Guessed.
const OVERHEAD_ELEMENTS: usize = 256;

pub(crate) struct Batch {
    problem: Problem,
    count: usize,
    /// The size of one matrix's operands and results.
    bytes: usize,
}

impl Batch {
    pub fn new(operation: Operation, call: &Call, level: Level) -> Self {
        let TensorType { dtype, dims } = &call.args[call.args.len() - 1];
        let (batch, &[rows, columns]) = dims.split_last_chunk().expect("a checked call");
        let problem = Problem {
            operation,
            level,
            is_complex: dtype.is_complex(),
            is_f32: dtype.real() == DType::F32,
            rows: rows as usize,
            columns: columns as usize,
        };
        let count = batch.iter().product::<i64>() as usize;
        let bytes =
            call.args.iter().chain(&call.results).map(|ty| ty.bytes() as usize / count).sum();
        Self { problem, count, bytes }
    }

    /// A bound on the scratch matrices of all threads.
    pub fn heap_bytes(&self, threads: usize) -> usize {
        self.problem.heap_bytes(self.bytes).saturating_mul(threads.min(self.count))
    }

    pub fn run(&self, inputs: &[&[u8]], results: &mut [&mut [u8]], workers: Workers) -> Result<()> {
        let Self { problem: problem @ Problem { rows, columns, .. }, count, .. } = *self;
        let group =
            rows_per_task(OVERHEAD_ELEMENTS + (rows * columns).saturating_mul(rows.min(columns)));
        let mut rest: SmallVec<[_; 3]> =
            results.iter_mut().map(|result| (result.len() / count, &mut **result)).collect();
        let tasks = (0..count).step_by(group).map(|first| {
            let numbers = first..count.min(first + group);
            let results: SmallVec<[_; 3]> = (rest.iter_mut())
                .map(|(bytes, rest)| {
                    rest.split_off_mut(..*bytes * numbers.len())
                        .expect("counted")
                        .chunks_mut(*bytes)
                })
                .collect();
            (numbers, results)
        });
        let within = Workers { threads: (workers.threads / count).max(1), ..workers };
        workers.try_each(tasks, |(numbers, mut results)| {
            numbers.into_iter().try_for_each(|number| {
                let from: SmallVec<[&[u8]; 2]> = (inputs.iter())
                    .filter_map(|input| input.chunks(input.len() / count).nth(number))
                    .collect();
                let mut to: SmallVec<[_; 3]> =
                    results.iter_mut().filter_map(Iterator::next).collect();
                problem.run(&from, &mut to, within)
            })
        })
    }
}
