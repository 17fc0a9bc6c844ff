//! What is to be transformed.

use rexla_host::Level;

/// Below this length, a real FFT saves too little to be worth its further roundings. Derived: its
/// post-processing needs a quarter of the length to fill a vector.
const MIN_REAL_FFT_LENGTH: usize = 32;

#[derive(Clone, Copy, Debug)]
pub struct Problem {
    pub level: Level,
    pub rows: usize,
    pub length: usize,
    /// Whether each part of a number is an `f32` and not an `f64`.
    pub is_f32: bool,
    /// Whether the input is real. The output is always complex.
    pub is_real: bool,
    /// The inverse divides by the length.
    pub inverse: bool,
}

impl Problem {
    /// Whether the rows are read as half as many complex numbers, as [`crate::real`] explains.
    pub(crate) fn uses_real_fft(self) -> bool {
        self.is_real && self.length.is_multiple_of(2) && self.length >= MIN_REAL_FFT_LENGTH
    }

    /// The length of the complex transform that does the work.
    pub(crate) fn points(self) -> usize {
        if self.uses_real_fft() { self.length / 2 } else { self.length }
    }

    /// The floats in a row of the input, and in one of the output.
    pub(crate) fn parts(self) -> [usize; 2] {
        [if self.is_real { self.length } else { 2 * self.length }, 2 * self.length]
    }
}
