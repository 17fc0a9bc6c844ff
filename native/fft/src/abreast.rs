//! Several rows at once, one in each lane of a vector.
//!
//! A [`Line`] holds one point of every row: the real parts, and then the imaginary. So butterflies
//! need no shuffles, and any reordering is free in the transpositions on the way in and out. That
//! includes Rader's, by which a prime length becomes a convolution of one point fewer.

use num_complex::Complex;
use rexla_host::lanes::*;
use rexla_host::{Result, Room, vectorized};
use rustfft::FftPlanner;

use crate::Problem;
use crate::butterflies::{Butterflies, radices};
use crate::halved::untangle;
use crate::points::{Points, root, rounded};

pub(crate) const LINE_BYTES: usize = size_of::<Line>();

/// Beyond this many points, the lines leave the second cache.
const MOST_POINTS: usize = 4096;

/// The lines that a thread works in, or `None` if the problem does not suit this method.
pub(crate) fn lines(problem: Problem) -> Option<usize> {
    let points = problem.points();
    if problem.rows < MOST_LANES || !(MOST_LANES..=MOST_POINTS).contains(&points) {
        return None;
    }
    // `rustfft` is as fast or faster at these.
    if !problem.real && points.is_power_of_two() {
        return None;
    }
    let is_prime = || (2..=points.isqrt()).all(|factor| !points.is_multiple_of(factor));
    match radices(points) {
        Some(_) => Some(points + 1),
        None => (is_prime() && radices(points - 1).is_some()).then_some(2 * points),
    }
}

/// Whether only the bins up to the middle are kept, since the others are their conjugates.
fn is_mirrored(problem: Problem) -> bool {
    problem.real && problem.length >= 2 * MOST_LANES
}

pub(crate) struct Plan<R> {
    problem: Problem,
    butterflies: Butterflies<R>,
    /// The line of each point before the transform.
    places: Vec<u32>,
    /// The line of each bin after it.
    bins: Vec<u32>,
    /// For a prime length: the convolution's spectrum, and where each product goes. Else empty.
    convolution: Vec<(Complex<R>, u32)>,
    /// For halved rows: the lines of two bins to untangle, and their root. Else empty.
    pairs: Vec<([u32; 2], Complex<R>)>,
    lines: usize,
}

impl<R: Real> Plan<R> {
    pub fn new(problem: Problem) -> Self {
        let (length, points) = (problem.length, problem.points());
        let lines = lines(problem).expect("the problem suits the method");
        let (mut places, mut bins) = (vec![0; points], Vec::from_iter(0..points as u32));
        let mut convolution = Vec::new();
        let butterflies = if let Some(butterflies) = Butterflies::new(points) {
            (0..points).for_each(|at| places[at] = butterflies.place(at) as u32);
            butterflies
        } else {
            // The lines are the two transforms of the convolution, and then the point 0.
            let (cycle, powers) = (points - 1, generated(points));
            let butterflies = Butterflies::new(cycle).expect("the problem suits the method");
            (places[0], bins[0]) = (2 * cycle as u32, 2 * cycle as u32);
            for (at, &power) in powers.iter().enumerate() {
                (places[power], bins[power]) = (butterflies.place(at) as u32, (cycle + at) as u32);
            }
            let mut roots: Vec<Complex<f64>> =
                (0..cycle).map(|at| root(powers[(cycle - at) % cycle], points)).collect();
            FftPlanner::new().plan_fft_forward(cycle).process(&mut roots);
            let factors = roots.iter().map(|factor| rounded(factor / cycle as f64));
            convolution.extend(factors.zip(powers.iter().map(|&power| places[power])));
            butterflies
        };
        // The last line is for the middle bin of a halved row.
        bins.push(lines as u32 - 1);
        let pair = |bin: usize| ([bins[bin], bins[points - bin]], root(bin, length));
        let pairs = (0..=points / 2).filter(|_| problem.is_halved()).map(pair).collect();
        if problem.inverse && !is_mirrored(problem) {
            bins[1..length].reverse();
        }
        Self { problem, butterflies, places, convolution, pairs, bins, lines }
    }

    pub fn run(&self, input: &[R], output: &mut [R], room: &mut Room) -> Result<()> {
        let lines = room.take(self.lines)?;
        let [from, to] = self.problem.parts().map(|parts| parts * R::LANES);
        for (from, to) in input.chunks(from).zip(output.chunks_mut(to)) {
            vectorized!(simd => self.read(simd, from, lines));
            if self.convolution.is_empty() {
                self.butterflies.run(&mut lines[..self.places.len()]);
            } else {
                self.convolve(lines);
            }
            vectorized!(simd => self.untangle(simd, lines));
            match is_mirrored(self.problem) {
                true => vectorized!(simd => self.write::<_, true>(simd, lines, to)),
                false => vectorized!(simd => self.write::<_, false>(simd, lines, to)),
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn read<S: Simd>(&self, simd: S, rows: &[R], lines: &mut [Line]) {
        let ([parts, _], zero) = (self.problem.parts(), R::default().splat(simd));
        let starts = starts(rows, parts);
        for square in 0..parts.div_ceil(R::LANES) {
            // The last square overlaps the one before it.
            let (at, mut square) = ((square * R::LANES).min(parts - R::LANES), [zero; MOST_LANES]);
            for lane in 0..R::LANES {
                square[lane] = R::load(simd, &rows[starts[lane] + at..][..R::LANES]);
            }
            R::transpose(simd, &mut square);
            if parts == self.places.len() {
                for (&place, re) in self.places[at..][..R::LANES].iter().zip(square) {
                    lines[place as usize] = Line::new::<R, S>([re, zero]);
                }
            } else {
                let places = &self.places[at / 2..][..R::LANES / 2];
                for (&place, &parts) in places.iter().zip(square.as_chunks().0) {
                    lines[place as usize] = Line::new::<R, S>(parts);
                }
            }
        }
    }

    /// A second forward transform serves as the inverse, since the bins are found backwards.
    fn convolve(&self, lines: &mut [Line]) {
        let (first, rest) = lines.split_at_mut(self.convolution.len());
        let (second, rest) = rest.split_at_mut(first.len());
        self.butterflies.run(first);
        vectorized!(simd => {
            for (line, &(factor, place)) in first.iter().zip(&self.convolution) {
                let product = Points::of(simd, line).times(Points::splat(simd, factor));
                second[place as usize] = product.line();
            }
            let origin = Points::<R, _>::of(simd, &rest[0]);
            second[0] = (origin + Points::of(simd, &second[0])).line();
            rest[0] = (origin + Points::of(simd, &first[0])).line();
        });
        self.butterflies.run(second);
    }

    #[inline(always)]
    fn untangle<S: Simd>(&self, simd: S, lines: &mut [Line]) {
        let Some(&([first, middle], _)) = self.pairs.first() else { return };
        lines[middle as usize] = lines[first as usize];
        for &([low, high], root) in &self.pairs {
            let (low, high) = (low as usize, high as usize);
            let tangled = (Points::of(simd, &lines[low]), Points::of(simd, &lines[high]));
            let bins = untangle(tangled.0, tangled.1, Points::splat(simd, root));
            (lines[low], lines[high]) = (bins.0.line(), bins.1.line());
        }
    }

    #[inline(always)]
    fn write<S: Simd, const MIRRORED: bool>(&self, simd: S, lines: &[Line], rows: &mut [R]) {
        let (length, zero, run) = (self.problem.length, R::default().splat(simd), R::LANES / 2);
        let starts = starts(rows, 2 * length);
        let (first, end) = if MIRRORED { (1, length / 2 + 1) } else { (0, length) };
        // The inverse of a real row is the conjugate of its transform.
        let sign = R::from(if MIRRORED && self.problem.inverse { -1i8 } else { 1 });
        let conjugate = R::Vector::from_fn(simd, |lane| R::from([1i8, -1][lane % 2]));
        if MIRRORED {
            for (&start, &re) in
                starts.iter().zip(&lines[self.bins[0] as usize].lanes()[..R::LANES])
            {
                rows[start..][..2].copy_from_slice(&[re, R::default()]);
            }
        }
        for number in 0..(end - first).div_ceil(run) {
            let (at, mut square) = ((first + number * run).min(end - run), [zero; MOST_LANES]);
            for (parts, &line) in square.as_chunks_mut().0.iter_mut().zip(&self.bins[at..][..run]) {
                let Points { re, im } = Points::<R, S>::of(simd, &lines[line as usize]);
                *parts = [re, if MIRRORED { im.mul_add(sign, zero) } else { im }];
            }
            R::transpose(simd, &mut square);
            for lane in 0..R::LANES {
                let row = &mut rows[starts[lane]..][..2 * length];
                R::store(square[lane], &mut row[2 * at..]);
                if MIRRORED {
                    let mirrored = R::reverse_pairs(square[lane]).mul_add(conjugate, zero);
                    R::store(mirrored, &mut row[2 * (length + 1 - at - run)..]);
                }
            }
        }
    }
}

/// Where the row of each lane starts. Lanes with no row of their own repeat the last.
fn starts<R>(rows: &[R], parts: usize) -> [usize; MOST_LANES] {
    std::array::from_fn(|lane| (lane * parts).min(rows.len() - parts))
}

/// The numbers from 1 to below a prime, as the powers of a generator.
fn generated(prime: usize) -> Vec<usize> {
    let powers = |base: usize| {
        let next = |&power: &usize| Some(power * base % prime).filter(|&next| next != 1);
        std::iter::successors(Some(1), next).collect::<Vec<_>>()
    };
    (2..prime).map(powers).find(|powers| powers.len() == prime - 1).expect("a prime has one")
}
