//! One row at a time, by `rustfft`, which has SIMD within a row and an algorithm for every length.
//! It has no real FFT, so [`crate::real`] is applied around it.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use num_complex::Complex;
use rexla_host::vector::*;
use rexla_host::{Level, Result, Scratch, vectorized};
use rustfft::{Fft, FftDirection, FftNum, FftPlanner, FftPlannerScalar};

use crate::complex::{ComplexVector, twiddle};
use crate::problem::Problem;
use crate::real::split_spectrum;

pub(crate) struct Plan<R> {
    problem: Problem,
    fft: Arc<dyn Fft<R>>,
    /// For a real FFT, its bins from 1 to a quarter of the length, a vector at a time: the first
    /// bin, and the twiddle factors.
    runs: Vec<(usize, CacheLine)>,
}

pub(crate) fn plan_fft<R: FftNum>(
    level: Level,
    points: usize,
    direction: FftDirection,
) -> Arc<dyn Fft<R>> {
    // The usual planner takes AVX wherever the processor has it.
    if cfg!(target_arch = "x86_64") && level == Level::Baseline {
        FftPlannerScalar::new().plan_fft(points, direction)
    } else {
        FftPlanner::new().plan_fft(points, direction)
    }
}

impl<R: Real + FftNum> Plan<R> {
    pub fn new(problem: Problem) -> Self {
        let direction = match problem.inverse && !problem.uses_real_fft() {
            true => FftDirection::Inverse,
            false => FftDirection::Forward,
        };
        let quarter = if problem.uses_real_fft() { problem.length / 4 } else { 0 };
        let run = |before: usize| {
            // The last run overlaps the one before it.
            let (first, mut roots) = (before.min(quarter - R::LANES) + 1, CacheLine::ZERO);
            let (re, im) = roots.elements_mut().split_at_mut(R::LANES);
            for (lane, (re, im)) in re.iter_mut().zip(im).enumerate() {
                Complex { re: *re, im: *im } = twiddle::<R>(first + lane, problem.length);
            }
            (first, roots)
        };
        let fft = plan_fft(problem.level, problem.points(), direction);
        Self { problem, fft, runs: (0..quarter).step_by(R::LANES).map(run).collect() }
    }

    pub fn run(&self, input: &[R], output: &mut [R], scratch: &mut Scratch) -> Result<()> {
        let Problem { level, length, is_real, .. } = self.problem;
        let extra = self.fft.get_inplace_scratch_len();
        if self.problem.uses_real_fft() {
            let (half, scratch) = scratch.resize(length / 2 + extra)?.split_at_mut(length / 2);
            for (from, to) in input.chunks(length).zip(output.chunks_mut(2 * length)) {
                half.copy_from_slice(cast_slice(from));
                self.fft.process_with_scratch(half, scratch);
                vectorized!(level, simd => self.write_spectrum(simd, cast_slice(half), to));
            }
        } else {
            let rows: &mut [Complex<R>] = cast_slice_mut(output);
            if is_real {
                rows.iter_mut().zip(input).for_each(|(to, &re)| *to = Complex::from(re));
            } else {
                rows.copy_from_slice(cast_slice(input));
            }
            self.fft.process_with_scratch(rows, scratch.resize(extra)?);
        }
        Ok(())
    }

    /// Writes the whole spectrum of a real FFT. That of the inverse is the conjugate.
    #[inline(always)]
    fn write_spectrum<S: Simd>(&self, simd: S, half: &[R], spectrum: &mut [R]) {
        let (length, middle, zero) = (self.problem.length, self.problem.length / 2, R::default());
        spectrum[..2].copy_from_slice(&[half[0] + half[1], zero]);
        spectrum[length..][..2].copy_from_slice(&[half[0] - half[1], zero]);
        for (first, roots) in &self.runs {
            let last = first + R::LANES - 1;
            let (low, high) = (read(simd, half, *first), read(simd, half, middle - last));
            let (mut low, mut high) =
                split_spectrum(low, high.reversed(), ComplexVector::load(simd, roots));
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
fn read<R: Real, S: Simd>(simd: S, parts: &[R], at: usize) -> ComplexVector<R, S> {
    let parts = &parts[2 * at..][..2 * R::LANES];
    let (re, im) = R::load(simd, parts).deinterleave(R::load(simd, &parts[R::LANES..]));
    ComplexVector { re, im }
}

#[inline(always)]
fn write<R: Real, S: Simd>(points: ComplexVector<R, S>, parts: &mut [R], at: usize) {
    let (parts, (low, high)) =
        (&mut parts[2 * at..][..2 * R::LANES], points.re.interleave(points.im));
    R::store(low, parts);
    R::store(high, &mut parts[R::LANES..]);
}
