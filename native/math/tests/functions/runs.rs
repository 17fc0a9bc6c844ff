//! The reference for a whole run of consecutive `f32` values, at about a nanosecond for each.
//!
//! A run is aligned to its length, so its floats have one sign and one spacing. Every value here
//! derives from the catalogue's `f64` references alone, and is within [`TOLERANCE`] of them.

use crate::catalogue::{FUNCTIONS, Function, SINGLE, same};

pub const RUN: usize = 2048;

/// In `f32` ULP.
pub const TOLERANCE: f64 = 1e-4;

/// Fitting costs seven calls of the reference.
const SHORTEST_FIT: usize = 16;

/// A sum of products of sines errs by some 4e-16, which is within the tolerance of this much.
const MIN_SINE: f64 = 2e-4;

pub struct Runs<'a> {
    function: &'a Function,
    /// The spacing of the last run of angles, and the sine and cosine of each multiple of it.
    spacing: f64,
    sines: Vec<f64>,
    cosines: Vec<f64>,
}

pub fn float(first: u32, offset: usize) -> f64 {
    f32::from_bits(first + offset as u32).into()
}

impl<'a> Runs<'a> {
    pub fn new(function: &'a Function) -> Self {
        Self { function, spacing: 0.0, sines: Vec::new(), cosines: Vec::new() }
    }

    /// The function's values at the floats whose bits count up from `first`.
    #[inline(always)]
    pub fn fill(&mut self, first: u32, values: &mut [f64; RUN]) {
        let is_angle = (1.0..f64::INFINITY).contains(&float(first, 0).abs());
        match self.function.name {
            "sin" if is_angle => self.turn(first, values, |sine, _| sine),
            "cos" if is_angle => self.turn(first, values, |_, cosine| cosine),
            "tan" if is_angle => self.turn(first, values, |sine, cosine| sine / cosine),
            _ => {
                let mut done = 0;
                while done < RUN {
                    done += self.longest_fit(first + done as u32, &mut values[done..]);
                }
            }
        }
    }

    fn exact(&self, first: u32, offset: usize) -> f64 {
        (self.function.reference)(float(first, offset), 0.0)
    }

    /// Fills as many leading values as one fit covers, or a few one by one, and gives their count.
    #[inline(always)]
    fn longest_fit(&self, first: u32, values: &mut [f64]) -> usize {
        let mut count = 1 << (first | RUN as u32).trailing_zeros();
        while count >= SHORTEST_FIT {
            if self.fit(first, &mut values[..count]) {
                return count;
            }
            count /= 2;
        }
        for (offset, value) in values[..SHORTEST_FIT].iter_mut().enumerate() {
            *value = self.exact(first, offset);
        }
        SHORTEST_FIT
    }

    /// Draws a cubic through four points, and tries it in the three gaps, where it errs most.
    #[inline(always)]
    fn fit(&self, first: u32, values: &mut [f64]) -> bool {
        let count = values.len();
        let offsets = [0, count / 8, count / 4, count / 2, count / 4 * 3, count / 8 * 7, count - 1];
        let exact = offsets.map(|offset| self.exact(first, offset));
        // Domains, ranges and the steps of `round` are intervals, and both ends are among these.
        let level = |y: f64| if (y as f32).is_finite() { y } else { f64::from(y as f32) };
        if exact.iter().all(|&y| same(level(y), level(exact[0]))) {
            values.fill(exact[0]);
            return true;
        }
        let has_steps = self.function.is_exact() && SINGLE.ulp(float(first, 0)) < 1.0;
        let x = [0, 2, 4, 6].map(|at| offsets[at] as f64);
        let mut c = [0, 2, 4, 6].map(|at| exact[at]);
        for order in 1..4 {
            for at in (order..4).rev() {
                c[at] = (c[at] - c[at - 1]) / (x[at] - x[at - order]);
            }
        }
        let cubic = |t: f64| {
            (c[0] + (t - x[0]) * (c[1] + (t - x[1]) * (c[2] + (t - x[2]) * c[3]))).copysign(c[0])
        };
        let least = exact.iter().fold(f64::INFINITY, |least, y| least.min(y.abs()));
        let allowed = SINGLE.ulp(least) * TOLERANCE / 4.0;
        let agrees = |(&offset, y): (&usize, f64)| {
            (cubic(offset as f64) - y).abs() <= allowed
                && y.is_sign_negative() == c[0].is_sign_negative()
        };
        let fits = !has_steps && offsets.iter().zip(exact).all(agrees);
        if fits {
            (0..count).for_each(|offset| values[offset] = cubic(f64::from(offset as i32)));
        }
        fits
    }

    /// Large neighbours are many turns apart, so these use the sines of a sum of two angles.
    #[inline(always)]
    fn turn(&mut self, first: u32, values: &mut [f64; RUN], combine: impl Fn(f64, f64) -> f64) {
        let spacing = float(first, 1) - float(first, 0);
        if spacing != self.spacing {
            (self.sines, self.cosines) = (0..RUN).map(|k| libm::sincos(k as f64 * spacing)).unzip();
            self.spacing = spacing;
        }
        let (sine, cosine) = libm::sincos(float(first, 0));
        for ((value, s), c) in values.iter_mut().zip(&self.sines).zip(&self.cosines) {
            let (sine, cosine) = (sine * c + cosine * s, cosine * c - sine * s);
            let cancels = (sine * cosine).abs() < MIN_SINE;
            *value = if cancels { f64::NAN } else { combine(sine, cosine) };
        }
        for (at, group) in values.as_chunks_mut::<16>().0.iter_mut().enumerate() {
            if group.iter().fold(false, |any, value| any | value.is_nan()) {
                let open = (16 * at..).zip(group).filter(|(_, value)| value.is_nan());
                open.for_each(|(offset, value)| *value = self.exact(first, offset));
            }
        }
    }
}

#[test]
fn runs_agree_with_the_reference_at_every_point() {
    let mut rng = fastrand::Rng::with_seed(3);
    for function in FUNCTIONS.iter().filter(|function| !function.binary) {
        let (mut runs, mut values) = (Runs::new(function), [0.0; RUN]);
        let edges = crate::special_values::edges(SINGLE).into_iter();
        let seeded = (0..40).map(|_| SINGLE.operands(function, &mut rng).0);
        for x in edges.chain(seeded) {
            let first = (x as f32).to_bits() / RUN as u32 * RUN as u32;
            runs.fill(first, &mut values);
            for (offset, &value) in values.iter().enumerate() {
                let exact = runs.exact(first, offset);
                let agrees = match exact as f32 {
                    nearest if nearest.is_finite() => SINGLE.error(value, exact) <= TOLERANCE,
                    nearest => same((value as f32).into(), nearest.into()),
                };
                assert!(agrees, "{}({:e}) is not {value:e}", function.name, float(first, offset));
            }
        }
    }
}
