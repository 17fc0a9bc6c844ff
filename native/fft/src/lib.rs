//! The Fourier transform of each row, in O(n log n) for any length.
//!
//! A plan's tables are as long as a row or longer, and a program can name any length in a few bytes.
//! So only a short plan is made on loading, and a very long one lasts no longer than its launch.
//!
//! Nothing public is generic, so `rustfft` is instantiated here and nowhere else. `rexla-routines`
//! has the tests.

#![forbid(unsafe_code)]

mod abreast;
mod alone;
mod butterflies;
mod halved;
mod points;

use std::sync::{Arc, OnceLock};

use bytemuck::{cast_slice, cast_slice_mut};
use rexla_host::lanes::{MOST_LANES, Real};
use rexla_host::{Need, Result, Workers, check_room, rows_per_piece, vectorized};
use rustfft::FftNum;

/// Up to this length a launch may be brief enough for a thread that has no time to plan.
const PLANNED_ON_LOAD: usize = 1 << 11;

/// The longest plan that is kept between launches.
const KEPT: usize = 1 << 20;

/// Bounds on the elements that planning holds at once and that a thread works in, for each element
/// of a row. The worst case is Bluestein's method: a padded transform of under 4 times the length,
/// with its twiddles, its multipliers and the scratch to make those.
const ANY_LENGTH: [usize; 2] = [16, 8];

/// The same for a length whose factors all have butterflies of their own in `rustfft`.
const SMOOTH_LENGTH: [usize; 2] = [4, 2];

/// Below this length, halving a real row saves too little to be worth its further roundings.
const LEAST_HALVED: usize = 32;

#[derive(Clone, Copy, Debug)]
pub struct Problem {
    pub rows: usize,
    pub length: usize,
    /// Whether each part of a number is an `f32` and not an `f64`.
    pub single: bool,
    /// Whether the input is real. The output is always complex.
    pub real: bool,
    /// The inverse divides by the length.
    pub inverse: bool,
}

impl Problem {
    /// Whether the rows are read as half as many complex numbers, as [`halved`] explains.
    fn is_halved(self) -> bool {
        self.real && self.length.is_multiple_of(2) && self.length >= LEAST_HALVED
    }

    /// The length of the complex transform that does the work.
    fn points(self) -> usize {
        if self.is_halved() { self.length / 2 } else { self.length }
    }

    /// The parts in a row of the input, and in one of the output.
    fn parts(self) -> [usize; 2] {
        [if self.real { self.length } else { 2 * self.length }, 2 * self.length]
    }

    fn rows_per_piece(self) -> usize {
        let unit = if abreast::lines(self).is_some() { MOST_LANES } else { 1 };
        rows_per_piece(self.length).next_multiple_of(unit)
    }

    /// The bytes of planning, and of one thread's work.
    fn bounds(self) -> [usize; 2] {
        let rough = [2, 3, 5, 7, 11].into_iter().fold(self.length, |mut rest, factor| {
            while rest.is_multiple_of(factor) {
                rest /= factor;
            }
            rest
        });
        let rows = if rough == 1 { SMOOTH_LENGTH } else { ANY_LENGTH };
        let [plan, work] = rows.map(|rows| rows * self.length * if self.single { 8 } else { 16 });
        [plan, abreast::lines(self).map_or(work, |lines| lines * abreast::LINE_BYTES)]
    }

    fn need(self, threads: usize) -> Need {
        let pieces = self.rows.div_ceil(self.rows_per_piece());
        Need { threads: threads.min(pieces), bytes: self.bounds()[1] }
    }
}

enum Method<R> {
    Abreast(abreast::Plan<R>),
    Alone(alone::Plan<R>),
}

impl<R: Real + FftNum> Method<R> {
    fn new(problem: Problem) -> Self {
        match abreast::lines(problem) {
            Some(_) => Self::Abreast(abreast::Plan::new(problem)),
            None => Self::Alone(alone::Plan::new(problem)),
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
        let [from, to] = problem.parts().map(|parts| parts * problem.rows_per_piece());
        let pieces = cast_slice(input).chunks(from).zip(cast_slice_mut(output).chunks_mut(to));
        let shares = problem.need(workers.threads).divide(lent);
        let start = || shares.next();
        workers.each_with(pieces, start, |room, (from, to): (&[R], &mut [R])| {
            match self {
                Self::Abreast(plan) => plan.run(from, to, room)?,
                Self::Alone(plan) => plan.run(from, to, room)?,
            }
            if problem.inverse {
                let length = R::rounded(problem.length as f64);
                vectorized!(_ => to.iter_mut().for_each(|part| *part /= length));
            }
            Ok(())
        })
    }
}

enum Plan {
    Single(Method<f32>),
    Double(Method<f64>),
}

pub struct Transform {
    problem: Problem,
    kept: OnceLock<Arc<Plan>>,
}

impl Transform {
    pub fn new(problem: Problem) -> Result<Self> {
        let transform = Self { problem, kept: OnceLock::new() };
        if problem.length <= PLANNED_ON_LOAD {
            transform.plan()?;
        }
        Ok(transform)
    }

    /// What the next launch may take to plan.
    pub fn plan_bytes(&self) -> usize {
        if self.kept.get().is_some() { 0 } else { self.problem.bounds()[0] }
    }

    pub fn need(&self, threads: usize) -> Need {
        self.problem.need(threads)
    }

    /// # Panics
    /// Unless the input and the output are aligned, and of the problem's sizes.
    pub fn run(
        &self,
        input: &[u8],
        output: &mut [u8],
        lent: &mut [u8],
        workers: Workers,
    ) -> Result<()> {
        match &*self.plan()? {
            Plan::Single(method) => method.run(self.problem, input, output, lent, workers),
            Plan::Double(method) => method.run(self.problem, input, output, lent, workers),
        }
    }

    /// Launches that start together may each plan: none waits for another.
    fn plan(&self) -> Result<Arc<Plan>> {
        if let Some(plan) = self.kept.get() {
            return Ok(plan.clone());
        }
        check_room(self.plan_bytes())?;
        let plan = Arc::new(match self.problem.single {
            true => Plan::Single(Method::new(self.problem)),
            false => Plan::Double(Method::new(self.problem)),
        });
        Ok(if self.problem.length <= KEPT { self.kept.get_or_init(|| plan).clone() } else { plan })
    }
}
