//! A forward mixed-radix FFT in place, by Cooley and Tukey's decimation in time. Each SIMD lane is
//! a transform of its own, and a [`CacheLine`] holds one point of each.
//!
//! The passes recurse depth first until a block fits L1, and go breadth first within it.

use std::f64::consts::FRAC_1_SQRT_2;

use num_complex::Complex;
use rexla_host::vector::*;
use rexla_host::{Level, vectorized};

use crate::complex::{ComplexVector, twiddle};

/// Derived: this many lines are 24 KiB, and stay in a 32 KiB L1 through all of their passes.
const MAX_L1_LINES: usize = 384;

/// The radices of the passes in order, or `None` if the length has a factor with no butterfly.
pub(crate) fn radices(mut length: usize) -> Option<Vec<usize>> {
    // The first pass has no twiddles, and so has registers to spare for the odd power of two.
    let twos = length.trailing_zeros();
    let mut radices = Vec::from_iter((twos >= 3 && twos % 2 == 1).then_some(8));
    length /= radices.iter().product::<usize>();
    for radix in [13, 11, 7, 5, 4, 3, 2] {
        while length.is_multiple_of(radix) {
            radices.push(radix);
            length /= radix;
        }
    }
    (length == 1).then_some(radices)
}

/// Combines `radix` neighbouring transforms of `span` lines.
struct Pass<R> {
    radix: usize,
    span: usize,
    /// The roots of unity of the radix.
    roots: Vec<Complex<R>>,
    /// For each butterfly of a block, the twiddle factors of its inputs.
    twiddles: Vec<Complex<R>>,
}

pub(crate) struct MixedRadix<R> {
    passes: Vec<Pass<R>>,
}

impl<R: Real> MixedRadix<R> {
    pub fn new(length: usize) -> Option<Self> {
        let mut block = 1;
        let pass = |radix| {
            let span = block;
            block *= radix;
            let roots = (0..radix).map(|at| twiddle(at, radix)).collect();
            let twiddles = (0..block).map(|at| twiddle(at / radix * (at % radix), block)).collect();
            Pass { radix, span, roots, twiddles }
        };
        Some(Self { passes: radices(length)?.into_iter().map(pass).collect() })
    }

    /// The line in which an input must start, so that the outputs are in order.
    pub fn digit_reversed(&self, mut input: usize) -> usize {
        self.passes.iter().rev().fold(0, |place, pass| {
            let digit = input % pass.radix;
            input /= pass.radix;
            place + digit * pass.span
        })
    }

    pub fn run(&self, level: Level, lines: &mut [CacheLine]) {
        run(level, &self.passes, lines);
    }
}

fn run<R: Real>(level: Level, passes: &[Pass<R>], lines: &mut [CacheLine]) {
    let Some((last, earlier)) = passes.split_last() else { return };
    let block_lines = if lines.len() > MAX_L1_LINES { last.span } else { lines.len() };
    lines.chunks_mut(block_lines).for_each(|block| run(level, earlier, block));
    match last.radix {
        2 => last.run::<2>(level, lines),
        3 => last.run::<3>(level, lines),
        4 => last.run::<4>(level, lines),
        5 => last.run::<5>(level, lines),
        7 => last.run::<7>(level, lines),
        8 => last.run::<8>(level, lines),
        11 => last.run::<11>(level, lines),
        _ => last.run::<13>(level, lines),
    }
}

impl<R: Real> Pass<R> {
    fn run<const RADIX: usize>(&self, level: Level, lines: &mut [CacheLine]) {
        let (span, twiddles) = (self.span, self.twiddles.as_chunks::<RADIX>().0);
        let roots = self.roots.first_chunk::<RADIX>().expect("one for each of the radix");
        vectorized!(level, simd => for block in lines.chunks_exact_mut(RADIX * span) {
            for (at, twiddles) in twiddles.iter().enumerate() {
                let mut x = [ComplexVector::zero(simd); RADIX];
                for j in 0..RADIX {
                    x[j] = ComplexVector::load(simd, &block[at + j * span]);
                }
                if at > 0 {
                    for j in 1..RADIX {
                        x[j] = x[j].times(ComplexVector::splat(simd, twiddles[j]));
                    }
                }
                butterfly(&mut x, roots);
                for j in 0..RADIX {
                    block[at + j * span] = x[j].line();
                }
            }
        });
    }
}

#[inline(always)]
fn butterfly<R: Real, S: Simd, const RADIX: usize>(
    x: &mut [ComplexVector<R, S>; RADIX],
    roots: &[Complex<R>; RADIX],
) {
    match &mut x[..] {
        [a, b] => (*a, *b) = (*a + *b, *a - *b),
        [a, b, c, d] => [*a, *b, *c, *d] = radix_4([*a, *b, *c, *d]),
        x @ [_, _, _, _, _, _, _, _] => {
            let (even, odd) =
                (radix_4([x[0], x[2], x[4], x[6]]), radix_4([x[1], x[3], x[5], x[7]]));
            let size = R::rounded(FRAC_1_SQRT_2);
            let first = odd[1].rotate_add_sub(odd[1]).0;
            let third = odd[3].rotate_add_sub(odd[3]).1;
            (x[0], x[4]) = (even[0] + odd[0], even[0] - odd[0]);
            (x[1], x[5]) = (even[1].plus_scaled(first, size), even[1].plus_scaled(first, -size));
            (x[2], x[6]) = even[2].rotate_add_sub(odd[2]);
            (x[3], x[7]) = (even[3].plus_scaled(third, -size), even[3].plus_scaled(third, size));
        }
        _ => odd_radix(x, roots),
    }
}

#[inline(always)]
fn radix_4<R: Real, S: Simd>([a, b, c, d]: [ComplexVector<R, S>; 4]) -> [ComplexVector<R, S>; 4] {
    let (even, odd, (first, third)) = (a + c, b + d, (a - c).rotate_add_sub(b - d));
    [even + odd, first, even - odd, third]
}

/// Opposite inputs meet conjugate roots, so their sums need only cosines and their differences sines.
#[inline(always)]
fn odd_radix<R: Real, S: Simd, const RADIX: usize>(
    x: &mut [ComplexVector<R, S>; RADIX],
    roots: &[Complex<R>; RADIX],
) {
    let mut paired = *x;
    for j in 1..RADIX.div_ceil(2) {
        (paired[j], paired[RADIX - j]) = (x[j] + x[RADIX - j], x[RADIX - j] - x[j]);
        x[0] = x[0] + paired[j];
    }
    for k in 1..RADIX.div_ceil(2) {
        let mut cosines = paired[0].plus_scaled(paired[1], roots[k].re);
        let mut sines = paired[RADIX - 1].scaled(roots[k].im);
        for j in 2..RADIX.div_ceil(2) {
            cosines = cosines.plus_scaled(paired[j], roots[j * k % RADIX].re);
            sines = sines.plus_scaled(paired[RADIX - j], roots[j * k % RADIX].im);
        }
        (x[k], x[RADIX - k]) = cosines.rotate_add_sub(sines);
    }
}
