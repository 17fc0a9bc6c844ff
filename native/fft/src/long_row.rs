//! Very long rows, by Bailey's four-step FFT over short transforms of `rustfft`.
//!
//! Planning such a length whole takes seconds and tables as long as the row, and neither that nor
//! the transform could be interrupted. Here the row is a matrix, whose columns are transformed,
//! twiddled and transposed, and transformed again. A length with no two factors of a like size
//! becomes a convolution of a length that has them, by Bluestein's algorithm.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use num_complex::{Complex, Complex64};
use rexla_host::interrupt::{Pacer, paced, zip_paced};
use rexla_host::vector::Real;
use rexla_host::{Result, Scratch};
use rustfft::{Fft, FftDirection, FftNum};

use crate::complex::{rounded, twiddle};
use crate::problem::Problem;
use crate::single_row::plan_fft;
use crate::{ANY_LENGTH, Memory};

/// Longer rows come here. Guessed: `rustfft` takes some tens of milliseconds for this many.
pub(crate) const MAX_WHOLE_LENGTH: usize = 1 << 20;

/// The longest factor of a lopsided matrix. Guessed: a few milliseconds, even for a prime.
const MAX_FACTOR: usize = 1 << 17;

/// The columns that are gathered together. Derived: a cache line of `c64`, and no more streams than
/// an L1 has ways.
const COLUMNS: usize = 8;

/// The height and the width of the matrix. It is larger than the row if that needs a convolution.
fn shape(length: usize) -> [usize; 2] {
    let split = |length: usize| {
        // A length whose factors are all small has a divisor within 4 of its root.
        let mut heights = ((length / MAX_FACTOR).min(length.isqrt() / 4)..=length.isqrt()).rev();
        heights.find(|&it| length.is_multiple_of(it)).map(|height| [height, length / height])
    };
    split(length).unwrap_or_else(|| {
        let padded = |odd: usize| odd * (2 * length).div_ceil(odd).next_power_of_two();
        let padded = [1, 3, 5, 7].map(padded).into_iter().min();
        padded.and_then(split).expect("a power of two lies near the root")
    })
}

/// In complex numbers.
pub(crate) fn memory(length: usize) -> Memory {
    let [height, width] = shape(length);
    let convolution = if height * width == length { 0 } else { 2 * height * width };
    // The tables of roots are no larger than another plan.
    let plan = 3 * ANY_LENGTH.plan * width;
    Memory { plan, thread: convolution + (COLUMNS + ANY_LENGTH.thread) * width }
}

/// The roots of unity of one order, each as the product of two from short tables.
struct Roots {
    shift: u32,
    coarse: Vec<Complex64>,
    fine: Vec<Complex64>,
}

impl Roots {
    fn new(order: usize) -> Self {
        let (shift, root) = (order.ilog2() / 2, |at| twiddle::<f64>(at, order));
        let coarse = (0..order).step_by(1 << shift).map(root).collect();
        Self { shift, coarse, fine: (0..1 << shift).map(root).collect() }
    }

    #[inline(always)]
    fn get<R: Real>(&self, at: usize) -> Complex<R> {
        rounded(self.coarse[at >> self.shift] * self.fine[at & ((1 << self.shift) - 1)])
    }
}

pub(crate) struct Plan<R> {
    problem: Problem,
    /// Forward transforms of the matrix's height and of its width.
    ffts: [Arc<dyn Fft<R>>; 2],
    roots: Roots,
    /// For a convolution, the roots of twice the row's length.
    chirp: Option<Roots>,
}

impl<R: Real + FftNum> Plan<R> {
    pub fn new(problem: Problem) -> Self {
        let shape @ [height, width] = shape(problem.length);
        Self {
            problem,
            ffts: shape.map(|length| plan_fft(problem.level, length, FftDirection::Forward)),
            roots: Roots::new(height * width),
            chirp: (height * width != problem.length).then(|| Roots::new(2 * problem.length)),
        }
    }

    /// Transforms one row.
    pub fn run(&self, input: &[R], output: &mut [R], scratch: &mut Scratch) -> Result<()> {
        let Problem { length, is_real, inverse, .. } = self.problem;
        let numbers: &[Complex<R>] = if is_real { &[] } else { cast_slice(input) };
        // The inverse is the transform of the row read backwards from its first point.
        let point = |at: usize| {
            let at = if inverse && at > 0 { length - at } else { at };
            if is_real { Complex::from(input[at]) } else { numbers[at] }
        };
        let output: &mut [Complex<R>] = cast_slice_mut(output);
        let [height, width] = self.ffts.each_ref().map(|fft| fft.len());
        let extra = self.ffts.iter().map(|fft| fft.get_inplace_scratch_len()).fold(0, usize::max);
        let (size, working) = (height * width, COLUMNS * width + extra);
        let Some(roots) = &self.chirp else {
            self.four_step(&point, output, scratch.resize(working)?);
            return Ok(());
        };
        let (signal, rest) = scratch.resize(2 * size + working)?.split_at_mut(size);
        let (filter, working) = rest.split_at_mut(size);
        let chirp =
            |at: usize| roots.get::<R>(((at as u128).pow(2) % (2 * length as u128)) as usize);
        // The output holds the chirp until the end.
        for (at, to) in paced(output.iter_mut().enumerate(), 1) {
            *to = chirp(at);
        }
        let (zero, scale) = (Complex::from(R::default()), R::rounded((size as f64).recip()));
        let chirped = |at: usize| output.get(at).map_or(zero, |&chirp| point(at) * chirp);
        self.four_step(&chirped, signal, working);
        let wrapped = |at: usize| output.get(at.min(size - at)).map_or(zero, Complex::conj);
        self.four_step(&wrapped, filter, working);
        zip_paced(signal, filter, |to, factor| *to *= factor.scale(scale));
        self.four_step(&|at| signal[if at > 0 { size - at } else { 0 }], filter, working);
        zip_paced(output, &filter[..length], |to, &sum| *to *= sum);
        Ok(())
    }

    /// The forward transform of the matrix whose elements `point` gives in row-major order.
    fn four_step(
        &self,
        point: &impl Fn(usize) -> Complex<R>,
        output: &mut [Complex<R>],
        working: &mut [Complex<R>],
    ) {
        let [down, across] = &self.ffts;
        let (height, width, mut pacer) = (down.len(), across.len(), Pacer::default());
        let (gathered, extra) = working.split_at_mut(COLUMNS * width);
        // Each column becomes a row of the output.
        for (first, rows) in (0..).step_by(COLUMNS).zip(output.chunks_mut(COLUMNS * height)) {
            let count = rows.len() / height;
            for at in 0..height {
                (0..count)
                    .for_each(|row| rows[row * height + at] = point(at * width + first + row));
            }
            for (number, row) in (first..).zip(rows.chunks_mut(height)) {
                pacer.step(height);
                down.process_with_scratch(row, extra);
                (0..).zip(row).for_each(|(at, to)| *to *= self.roots.get(number * at));
            }
        }
        // The output's columns are transformed where they are, which leaves the bins in order.
        for first in (0..height).step_by(COLUMNS) {
            let columns = first..height.min(first + COLUMNS);
            for (at, row) in output.chunks(height).enumerate() {
                (0..).zip(&row[columns.clone()]).for_each(|(it, &z)| gathered[it * width + at] = z);
            }
            for column in gathered.chunks_mut(width).take(columns.len()) {
                pacer.step(width);
                across.process_with_scratch(column, extra);
            }
            for (at, row) in output.chunks_mut(height).enumerate() {
                let row = &mut row[columns.clone()];
                (0..).zip(row).for_each(|(it, to)| *to = gathered[it * width + at]);
            }
        }
    }
}
