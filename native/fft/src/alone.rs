//! One row at a time, by `rustfft`.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use num_complex::Complex;
use rexla_host::lanes::*;
use rexla_host::{Result, Room, vectorized};
use rustfft::{Fft, FftDirection, FftNum, FftPlanner};

use crate::Problem;
use crate::halved::untangle;
use crate::points::{Points, root};

pub(crate) struct Plan<R> {
    problem: Problem,
    fft: Arc<dyn Fft<R>>,
    /// For a halved row, runs of its bins from 1 to a quarter of the length: the first, and the roots.
    runs: Vec<(usize, Line)>,
}

impl<R: Real + FftNum> Plan<R> {
    pub fn new(problem: Problem) -> Self {
        let direction = match problem.inverse && !problem.is_halved() {
            true => FftDirection::Inverse,
            false => FftDirection::Forward,
        };
        let quarter = if problem.is_halved() { problem.length / 4 } else { 0 };
        let run = |before: usize| {
            // The last run overlaps the one before it.
            let (first, mut roots) = (before.min(quarter - R::LANES) + 1, Line::ZERO);
            let (re, im) = roots.lanes_mut().split_at_mut(R::LANES);
            for (lane, (re, im)) in re.iter_mut().zip(im).enumerate() {
                Complex { re: *re, im: *im } = root::<R>(first + lane, problem.length);
            }
            (first, roots)
        };
        let fft = FftPlanner::new().plan_fft(problem.points(), direction);
        Self { problem, fft, runs: (0..quarter).step_by(R::LANES).map(run).collect() }
    }

    pub fn run(&self, input: &[R], output: &mut [R], room: &mut Room) -> Result<()> {
        let Problem { length, real, .. } = self.problem;
        let scratch = self.fft.get_inplace_scratch_len();
        if self.problem.is_halved() {
            let (half, scratch) = room.take(length / 2 + scratch)?.split_at_mut(length / 2);
            for (from, to) in input.chunks(length).zip(output.chunks_mut(2 * length)) {
                half.copy_from_slice(cast_slice(from));
                self.fft.process_with_scratch(half, scratch);
                vectorized!(simd => self.unfold(simd, cast_slice(half), to));
            }
        } else {
            let rows: &mut [Complex<R>] = cast_slice_mut(output);
            if real {
                rows.iter_mut().zip(input).for_each(|(to, &re)| *to = Complex::from(re));
            } else {
                rows.copy_from_slice(cast_slice(input));
            }
            self.fft.process_with_scratch(rows, room.take(scratch)?);
        }
        Ok(())
    }

    /// Writes the whole spectrum of a halved row. That of the inverse is the conjugate.
    #[inline(always)]
    fn unfold<S: Simd>(&self, simd: S, half: &[R], spectrum: &mut [R]) {
        let (length, middle, zero) = (self.problem.length, self.problem.length / 2, R::default());
        spectrum[..2].copy_from_slice(&[half[0] + half[1], zero]);
        spectrum[length..][..2].copy_from_slice(&[half[0] - half[1], zero]);
        for (first, roots) in &self.runs {
            let last = first + R::LANES - 1;
            let (low, high) = (read(simd, half, *first), read(simd, half, middle - last));
            let (mut low, mut high) = untangle(low, high.reversed(), Points::of(simd, roots));
            if self.problem.inverse {
                (low, high) = (low.conjugated(), high.conjugated());
            }
            write(low, spectrum, *first);
            write(high.reversed(), spectrum, middle - last);
            write(high.conjugated(), spectrum, middle + first);
            write(low.conjugated().reversed(), spectrum, length - last);
        }
    }
}

#[inline(always)]
fn read<R: Real, S: Simd>(simd: S, parts: &[R], at: usize) -> Points<R, S> {
    let parts = &parts[2 * at..][..2 * R::LANES];
    let (re, im) = R::load(simd, parts).deinterleave(R::load(simd, &parts[R::LANES..]));
    Points { re, im }
}

#[inline(always)]
fn write<R: Real, S: Simd>(points: Points<R, S>, parts: &mut [R], at: usize) {
    let (parts, (low, high)) =
        (&mut parts[2 * at..][..2 * R::LANES], points.re.interleave(points.im));
    R::store(low, parts);
    R::store(high, &mut parts[R::LANES..]);
}
