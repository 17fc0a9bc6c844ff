//! A batched FFT, with one row in each SIMD lane.
//!
//! A [`CacheLine`] holds one point of every row: the real parts, and then the imaginary. So
//! butterflies need no shuffles at any length, and any permutation is free in the transposes on the
//! way in and out. That includes the digit reversal, and the permutation of Rader's algorithm,
//! which turns a prime length into a cyclic convolution of one point fewer.

use num_complex::Complex;
use rexla_host::vector::*;
use rexla_host::{Result, Scratch, vectorized};
use rustfft::FftPlanner;

use crate::complex::{ComplexVector, rounded, twiddle};
use crate::mixed_radix::{MixedRadix, radices};
use crate::problem::Problem;
use crate::real::split_spectrum;

/// Derived: this many lines are 256 KiB, or twice that with Rader's algorithm, and stay in L2.
const MAX_POINTS: usize = 4096;

/// The cache lines of one thread's scratch, or `None` if `rustfft` should take the problem.
pub(crate) fn lines(problem: Problem) -> Option<usize> {
    let points = problem.points();
    if problem.rows < MAX_LANES || !(MAX_LANES..=MAX_POINTS).contains(&points) {
        return None;
    }
    let is_prime = || (2..=points.isqrt()).all(|factor| !points.is_multiple_of(factor));
    match radices(points) {
        Some(_) => (!suits_rustfft(problem)).then_some(points + 1),
        None => (is_prime() && radices(points - 1).is_some()).then_some(2 * points),
    }
}

/// For a length with no factor above 13: whether `rustfft` takes at most about 1.5 times as long.
///
/// Measured on Zen 5, over about 300 lengths of each type. `rustfft` has butterflies for the
/// shortest lengths, and fills its vectors when 8 or 12 divides a longer one, unless 13 does too.
/// With only four `f64` lanes, batching gains little but for short rows and repeated odd factors.
fn suits_rustfft(problem: Problem) -> bool {
    let points = problem.points();
    let has = |factor| points.is_multiple_of(factor);
    match points {
        ..=13 => points != 10,
        _ if (has(8) || has(12)) && !has(13) => true,
        _ => !problem.is_f32 && points >= 30 && ![5 * 5, 7 * 7, 13 * 13].into_iter().any(has),
    }
}

/// Whether only the bins up to the middle are kept, since the others are their conjugates.
fn is_hermitian(problem: Problem) -> bool {
    problem.is_real && problem.length >= 2 * MAX_LANES
}

pub(crate) struct Plan<R> {
    problem: Problem,
    fft: MixedRadix<R>,
    /// The line of each point before the transform.
    input_lines: Vec<u32>,
    /// The line of each bin after it.
    output_lines: Vec<u32>,
    /// For a prime length: the convolution's spectrum, and where each product goes. Else empty.
    convolution: Vec<(Complex<R>, u32)>,
    /// For a real FFT: the lines of two bins that are split together, and their twiddle factor.
    /// Else empty.
    pairs: Vec<([u32; 2], Complex<R>)>,
    lines: usize,
}

impl<R: Real> Plan<R> {
    pub fn new(problem: Problem) -> Self {
        let (length, points) = (problem.length, problem.points());
        let lines = lines(problem).expect("the problem suits the method");
        let (mut input_lines, mut output_lines) =
            (vec![0; points], Vec::from_iter(0..points as u32));
        let mut convolution = Vec::new();
        let fft = if let Some(fft) = MixedRadix::new(points) {
            (0..points).for_each(|at| input_lines[at] = fft.digit_reversed(at) as u32);
            fft
        } else {
            // The lines are the two transforms of the convolution, and then the point 0.
            let (cycle, powers) = (points - 1, generator_powers(points));
            let fft = MixedRadix::new(cycle).expect("the problem suits the method");
            (input_lines[0], output_lines[0]) = (2 * cycle as u32, 2 * cycle as u32);
            for (at, &power) in powers.iter().enumerate() {
                (input_lines[power], output_lines[power]) =
                    (fft.digit_reversed(at) as u32, (cycle + at) as u32);
            }
            let mut roots: Vec<Complex<f64>> =
                (0..cycle).map(|at| twiddle(powers[(cycle - at) % cycle], points)).collect();
            FftPlanner::new().plan_fft_forward(cycle).process(&mut roots);
            let factors = roots.iter().map(|factor| rounded(factor / cycle as f64));
            convolution.extend(factors.zip(powers.iter().map(|&power| input_lines[power])));
            fft
        };
        // The last line is for the middle bin of a real FFT.
        output_lines.push(lines as u32 - 1);
        let pair =
            |bin: usize| ([output_lines[bin], output_lines[points - bin]], twiddle(bin, length));
        let pairs = (0..=points / 2).filter(|_| problem.uses_real_fft()).map(pair).collect();
        if problem.inverse && !is_hermitian(problem) {
            output_lines[1..length].reverse();
        }
        Self { problem, fft, input_lines, convolution, pairs, output_lines, lines }
    }

    pub fn run(&self, input: &[R], output: &mut [R], scratch: &mut Scratch) -> Result<()> {
        let level = self.problem.level;
        let lines = scratch.resize(self.lines)?;
        let [from, to] = self.problem.parts().map(|parts| parts * R::LANES);
        for (from, to) in input.chunks(from).zip(output.chunks_mut(to)) {
            vectorized!(level, simd => self.read(simd, from, lines));
            if self.convolution.is_empty() {
                self.fft.run(level, &mut lines[..self.input_lines.len()]);
            } else {
                self.convolve(lines);
            }
            vectorized!(level, simd => self.split_spectrum(simd, lines));
            match is_hermitian(self.problem) {
                true => vectorized!(level, simd => self.write::<_, true>(simd, lines, to)),
                false => vectorized!(level, simd => self.write::<_, false>(simd, lines, to)),
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, rows: &[R], lines: &mut [CacheLine]) {
        let ([parts, _], zero) = (self.problem.parts(), R::default().splat(simd));
        let starts = starts(rows, parts);
        for tile in 0..parts.div_ceil(R::LANES) {
            // The last tile overlaps the one before it.
            let (at, mut tile) = ((tile * R::LANES).min(parts - R::LANES), [zero; MAX_LANES]);
            for lane in 0..R::LANES {
                tile[lane] = R::load(simd, &rows[starts[lane] + at..][..R::LANES]);
            }
            R::transpose(simd, &mut tile);
            if parts == self.input_lines.len() {
                for (&place, re) in self.input_lines[at..][..R::LANES].iter().zip(tile) {
                    lines[place as usize] = CacheLine::new::<R, S>([re, zero]);
                }
            } else {
                let input_lines = &self.input_lines[at / 2..][..R::LANES / 2];
                for (&place, &parts) in input_lines.iter().zip(tile.as_chunks().0) {
                    lines[place as usize] = CacheLine::new::<R, S>(parts);
                }
            }
        }
    }

    /// Rader's convolution. A second forward transform serves as the inverse, since the bins are
    /// read in reverse.
    fn convolve(&self, lines: &mut [CacheLine]) {
        let level = self.problem.level;
        let (first, rest) = lines.split_at_mut(self.convolution.len());
        let (second, rest) = rest.split_at_mut(first.len());
        self.fft.run(level, first);
        vectorized!(level, simd => {
            for (line, &(factor, place)) in first.iter().zip(&self.convolution) {
                let product = ComplexVector::load(simd, line).times(ComplexVector::splat(simd, factor));
                second[place as usize] = product.line();
            }
            let origin = ComplexVector::<R, _>::load(simd, &rest[0]);
            second[0] = (origin + ComplexVector::load(simd, &second[0])).line();
            rest[0] = (origin + ComplexVector::load(simd, &first[0])).line();
        });
        self.fft.run(level, second);
    }

    #[inline(always)]
    fn split_spectrum<S: Simd>(&self, simd: S, lines: &mut [CacheLine]) {
        let Some(&([first, middle], _)) = self.pairs.first() else { return };
        lines[middle as usize] = lines[first as usize];
        for &([low, high], twiddle) in &self.pairs {
            let (low, high) = (low as usize, high as usize);
            let packed =
                (ComplexVector::load(simd, &lines[low]), ComplexVector::load(simd, &lines[high]));
            let bins = split_spectrum(packed.0, packed.1, ComplexVector::splat(simd, twiddle));
            (lines[low], lines[high]) = (bins.0.line(), bins.1.line());
        }
    }

    #[inline(always)]
    fn write<S: Simd, const HERMITIAN: bool>(&self, simd: S, lines: &[CacheLine], rows: &mut [R]) {
        let (length, zero, run) = (self.problem.length, R::default().splat(simd), R::LANES / 2);
        let starts = starts(rows, 2 * length);
        let (first, end) = if HERMITIAN { (1, length / 2 + 1) } else { (0, length) };
        // The inverse of a real row is the conjugate of its transform.
        let sign = R::from(if HERMITIAN && self.problem.inverse { -1i8 } else { 1 });
        let conjugate = R::Vector::from_fn(simd, |lane| R::from([1i8, -1][lane % 2]));
        if HERMITIAN {
            for (&start, &re) in
                starts.iter().zip(&lines[self.output_lines[0] as usize].elements()[..R::LANES])
            {
                rows[start..][..2].copy_from_slice(&[re, R::default()]);
            }
        }
        for number in 0..(end - first).div_ceil(run) {
            let (at, mut tile) = ((first + number * run).min(end - run), [zero; MAX_LANES]);
            for (parts, &line) in
                tile.as_chunks_mut().0.iter_mut().zip(&self.output_lines[at..][..run])
            {
                let ComplexVector { re, im } =
                    ComplexVector::<R, S>::load(simd, &lines[line as usize]);
                *parts = [re, if HERMITIAN { im.mul_add(sign, zero) } else { im }];
            }
            R::transpose(simd, &mut tile);
            for lane in 0..R::LANES {
                let row = &mut rows[starts[lane]..][..2 * length];
                R::store(tile[lane], &mut row[2 * at..]);
                if HERMITIAN {
                    let mirrored = R::reverse_pairs(tile[lane]).mul_add(conjugate, zero);
                    R::store(mirrored, &mut row[2 * (length + 1 - at - run)..]);
                }
            }
        }
    }
}

/// Where the row of each lane starts. Lanes with no row of their own repeat the last.
fn starts<R>(rows: &[R], parts: usize) -> [usize; MAX_LANES] {
    std::array::from_fn(|lane| (lane * parts).min(rows.len() - parts))
}

/// The numbers from 1 to below a prime, as the powers of a generator.
fn generator_powers(prime: usize) -> Vec<usize> {
    let powers = |base: usize| {
        let next = |&power: &usize| Some(power * base % prime).filter(|&next| next != 1);
        std::iter::successors(Some(1), next).collect::<Vec<_>>()
    };
    (2..prime).map(powers).find(|powers| powers.len() == prime - 1).expect("a prime has one")
}
