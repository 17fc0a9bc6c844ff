//! Linear algebra across a batch. Threads share the matrices, and any left over help within each.

use rexla_host::{Level, Result, Workers, rows_per_task};
use rexla_ir::routine::Call;
use rexla_ir::{DType, TensorType};
use rexla_linalg::{LANES, Operation, Problem};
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
        let work = (rows * columns).saturating_mul(rows.min(columns));
        let is_batched = problem.suits_batch(count);
        let group = match is_batched {
            true => LANES * rows_per_task(OVERHEAD_ELEMENTS + LANES * work),
            false => rows_per_task(OVERHEAD_ELEMENTS + work),
        };
        let mut rest: SmallVec<[_; 3]> =
            results.iter_mut().map(|result| (result.len() / count, &mut **result)).collect();
        let tasks = (0..count).step_by(group).map(|first| {
            let length = group.min(count - first);
            let from: SmallVec<[&[u8]; 2]> = (inputs.iter())
                .map(|input| &input[input.len() / count * first..][..input.len() / count * length])
                .collect();
            let to: SmallVec<[&mut [u8]; 3]> = (rest.iter_mut())
                .map(|(bytes, rest)| rest.split_off_mut(..*bytes * length).expect("counted"))
                .collect();
            (length, from, to)
        });
        let within = Workers { threads: (workers.threads / count).max(1), ..workers };
        workers.try_each(tasks, |(length, from, mut to)| {
            if is_batched {
                problem.run_batch(&from, &mut to);
                return Ok(());
            }
            (0..length).try_for_each(|number| {
                let part = |bytes: usize| bytes / length * number..bytes / length * (number + 1);
                let from: SmallVec<[_; 2]> = from.iter().map(|it| &it[part(it.len())]).collect();
                let mut to: SmallVec<[_; 3]> = (to.iter_mut())
                    .map(|it| {
                        let part = part(it.len());
                        &mut it[part]
                    })
                    .collect();
                problem.run(&from, &mut to, within)
            })
        })
    }
}
