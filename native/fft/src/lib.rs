//! The FFT of each row, in O(n log n) for any length.
//!
//! `rustfft` transforms one row at a time (`single_row`). Where a SIMD lane for each row is much
//! faster, `batched` does that instead. `long_row` cuts a very long row into short transforms.
//!
//! A plan's tables can be as long as a row or longer, and a program can name any length in a few
//! bytes. So only a short plan is made on loading.
//!
//! Nothing public is generic, so `rustfft` is instantiated here and nowhere else. `rexla-routines`
//! has the tests.

#![forbid(unsafe_code)]

mod batched;
mod complex;
mod long_row;
mod mixed_radix;
mod problem;
mod real;
mod single_row;

use std::sync::OnceLock;

use bytemuck::{cast_slice, cast_slice_mut};
use rexla_host::interrupt::pieces_mut;
use rexla_host::vector::{CacheLine, MAX_LANES, Real};
use rexla_host::{Result, ScratchSize, Workers, probe_heap, rows_per_task, vectorized};
use rustfft::FftNum;

use long_row::MAX_WHOLE_LENGTH;
pub use problem::Problem;

/// Up to this length the plan is made on loading, since a launch may be brief enough to run on a
/// thread that has no time to plan. Guessed.
const MAX_PLANNED_ON_LOAD: usize = 1 << 11;

/// Upper bounds on memory.
struct Memory {
    /// What planning holds at once.
    plan: usize,
    /// One thread's scratch.
    thread: usize,
}

/// In complex rows. Derived from the worst case, Bluestein's algorithm: a padded transform of under
/// 4 times the length, with its twiddles, its multipliers and the scratch to make those.
const ANY_LENGTH: Memory = Memory { plan: 16, thread: 8 };

/// The same for a length whose factors all have butterflies in `rustfft`, which pads nothing.
/// Derived.
const SMOOTH_LENGTH: Memory = Memory { plan: 4, thread: 2 };

impl Problem {
    fn rows_per_task(self) -> usize {
        let unit = if batched::lines(self).is_some() { MAX_LANES } else { 1 };
        rows_per_task(self.length).next_multiple_of(unit)
    }

    fn memory_bytes(self) -> Memory {
        let number = if self.is_f32 { 8 } else { 16 };
        if self.length > MAX_WHOLE_LENGTH {
            let Memory { plan, thread } = long_row::memory(self.length);
            return Memory { plan: plan * number, thread: thread * number };
        }
        let rough = [2, 3, 5, 7, 11].into_iter().fold(self.length, |mut rest, factor| {
            while rest.is_multiple_of(factor) {
                rest /= factor;
            }
            rest
        });
        let rows = if rough == 1 { SMOOTH_LENGTH } else { ANY_LENGTH };
        let row = self.length * number;
        let lines = batched::lines(self).map(|lines| lines * size_of::<CacheLine>());
        Memory { plan: rows.plan * row, thread: lines.unwrap_or(rows.thread * row) }
    }

    fn scratch_size(self, threads: usize) -> ScratchSize {
        let tasks = self.rows.div_ceil(self.rows_per_task());
        ScratchSize { threads: threads.min(tasks), bytes: self.memory_bytes().thread }
    }
}

enum Method<R> {
    Batched(batched::Plan<R>),
    SingleRow(single_row::Plan<R>),
    LongRow(long_row::Plan<R>),
}

impl<R: Real + FftNum> Method<R> {
    fn new(problem: Problem) -> Self {
        match batched::lines(problem) {
            Some(_) => Self::Batched(batched::Plan::new(problem)),
            None if problem.length > MAX_WHOLE_LENGTH => {
                Self::LongRow(long_row::Plan::new(problem))
            }
            None => Self::SingleRow(single_row::Plan::new(problem)),
        }
    }

    fn run(
        &self,
        problem: Problem,
        input: &[u8],
        output: &mut [u8],
        lent: &mut [u8],
        workers: Workers,
    ) -> Result<()> {
        let [from, to] = problem.parts().map(|parts| parts * problem.rows_per_task());
        let tasks = cast_slice(input).chunks(from).zip(cast_slice_mut(output).chunks_mut(to));
        let share = problem.scratch_size(workers.threads).divide(lent);
        workers.each_with(tasks, share, |scratch, (from, to): (&[R], &mut [R])| {
            match self {
                Self::Batched(plan) => plan.run(from, to, scratch)?,
                Self::SingleRow(plan) => plan.run(from, to, scratch)?,
                Self::LongRow(plan) => plan.run(from, to, scratch)?,
            }
            if problem.inverse {
                let length = R::rounded(problem.length as f64);
                for to in pieces_mut(to) {
                    vectorized!(problem.level, _ => to.iter_mut().for_each(|part| *part /= length));
                }
            }
            Ok(())
        })
    }
}

enum Plan {
    F32(Method<f32>),
    F64(Method<f64>),
}

pub struct Transform {
    problem: Problem,
    cached: OnceLock<Plan>,
}

impl Transform {
    pub fn new(problem: Problem) -> Result<Self> {
        let transform = Self { problem, cached: OnceLock::new() };
        if problem.length <= MAX_PLANNED_ON_LOAD {
            transform.plan()?;
        }
        Ok(transform)
    }

    /// What the next launch may take to plan.
    pub fn plan_bytes(&self) -> usize {
        if self.cached.get().is_some() { 0 } else { self.problem.memory_bytes().plan }
    }

    pub fn scratch_size(&self, threads: usize) -> ScratchSize {
        self.problem.scratch_size(threads)
    }

    /// Transforms the rows, with `lent` as scratch memory as far as it goes.
    ///
    /// # Panics
    /// Unless the processor has the level, and the input and the output are aligned, and of the
    /// problem's sizes.
    pub fn run(
        &self,
        input: &[u8],
        output: &mut [u8],
        lent: &mut [u8],
        workers: Workers,
    ) -> Result<()> {
        match self.plan()? {
            Plan::F32(method) => method.run(self.problem, input, output, lent, workers),
            Plan::F64(method) => method.run(self.problem, input, output, lent, workers),
        }
    }

    /// Launches that start together may each plan: none waits for another.
    fn plan(&self) -> Result<&Plan> {
        if let Some(plan) = self.cached.get() {
            return Ok(plan);
        }
        probe_heap(self.plan_bytes())?;
        let plan = match self.problem.is_f32 {
            true => Plan::F32(Method::new(self.problem)),
            false => Plan::F64(Method::new(self.problem)),
        };
        Ok(self.cached.get_or_init(|| plan))
    }
}
