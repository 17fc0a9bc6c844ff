//! A forward transform of lines in place, for a length with small factors: Cooley and Tukey's
//! decimation in time. Each lane is a transform of its own.

use std::f64::consts::FRAC_1_SQRT_2;

use num_complex::Complex;
use rexla_host::lanes::*;
use rexla_host::vectorized;

use crate::points::{Points, root};

/// This many lines stay in the first cache through all of their passes.
const CACHED: usize = 384;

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

/// Joins `radix` neighbouring transforms of `span` lines.
struct Pass<R> {
    radix: usize,
    span: usize,
    /// Those of the radix.
    roots: Vec<Complex<R>>,
    /// For each butterfly of a block, the factors of its inputs.
    twiddles: Vec<Complex<R>>,
}

pub(crate) struct Butterflies<R> {
    passes: Vec<Pass<R>>,
}

impl<R: Real> Butterflies<R> {
    pub fn new(length: usize) -> Option<Self> {
        let mut block = 1;
        let pass = |radix| {
            let span = block;
            block *= radix;
            let roots = (0..radix).map(|at| root(at, radix)).collect();
            let twiddles = (0..block).map(|at| root(at / radix * (at % radix), block)).collect();
            Pass { radix, span, roots, twiddles }
        };
        Some(Self { passes: radices(length)?.into_iter().map(pass).collect() })
    }

    /// The line in which an input must start. Outputs are in order.
    pub fn place(&self, mut input: usize) -> usize {
        self.passes.iter().rev().fold(0, |place, pass| {
            let digit = input % pass.radix;
            input /= pass.radix;
            place + digit * pass.span
        })
    }

    pub fn run(&self, lines: &mut [Line]) {
        run(&self.passes, lines);
    }
}

fn run<R: Real>(passes: &[Pass<R>], lines: &mut [Line]) {
    let Some((last, earlier)) = passes.split_last() else { return };
    let part = if lines.len() > CACHED { last.span } else { lines.len() };
    lines.chunks_mut(part).for_each(|part| run(earlier, part));
    match last.radix {
        2 => last.run::<2>(lines),
        3 => last.run::<3>(lines),
        4 => last.run::<4>(lines),
        5 => last.run::<5>(lines),
        7 => last.run::<7>(lines),
        8 => last.run::<8>(lines),
        11 => last.run::<11>(lines),
        _ => last.run::<13>(lines),
    }
}

impl<R: Real> Pass<R> {
    fn run<const RADIX: usize>(&self, lines: &mut [Line]) {
        let (span, twiddles) = (self.span, self.twiddles.as_chunks::<RADIX>().0);
        let roots = self.roots.first_chunk::<RADIX>().expect("one for each of the radix");
        vectorized!(simd => for block in lines.chunks_exact_mut(RADIX * span) {
            for (at, twiddles) in twiddles.iter().enumerate() {
                let mut x = [Points::zero(simd); RADIX];
                for j in 0..RADIX {
                    x[j] = Points::of(simd, &block[at + j * span]);
                }
                if at > 0 {
                    for j in 1..RADIX {
                        x[j] = x[j].times(Points::splat(simd, twiddles[j]));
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
    x: &mut [Points<R, S>; RADIX],
    roots: &[Complex<R>; RADIX],
) {
    match &mut x[..] {
        [a, b] => (*a, *b) = (*a + *b, *a - *b),
        [a, b, c, d] => [*a, *b, *c, *d] = four([*a, *b, *c, *d]),
        x @ [_, _, _, _, _, _, _, _] => {
            let (even, odd) = (four([x[0], x[2], x[4], x[6]]), four([x[1], x[3], x[5], x[7]]));
            let size = R::rounded(FRAC_1_SQRT_2);
            let first = odd[1].with_turned(odd[1]).0;
            let third = odd[3].with_turned(odd[3]).1;
            (x[0], x[4]) = (even[0] + odd[0], even[0] - odd[0]);
            (x[1], x[5]) = (even[1].plus_scaled(first, size), even[1].plus_scaled(first, -size));
            (x[2], x[6]) = even[2].with_turned(odd[2]);
            (x[3], x[7]) = (even[3].plus_scaled(third, -size), even[3].plus_scaled(third, size));
        }
        _ => odd(x, roots),
    }
}

#[inline(always)]
fn four<R: Real, S: Simd>([a, b, c, d]: [Points<R, S>; 4]) -> [Points<R, S>; 4] {
    let (even, odd, (first, third)) = (a + c, b + d, (a - c).with_turned(b - d));
    [even + odd, first, even - odd, third]
}

/// Opposite inputs meet conjugate roots, so their sums need only cosines and their differences sines.
#[inline(always)]
fn odd<R: Real, S: Simd, const RADIX: usize>(
    x: &mut [Points<R, S>; RADIX],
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
        (x[k], x[RADIX - k]) = cosines.with_turned(sines);
    }
}
