//! Vectors of 256 bits, and the choice of instructions for them.
//!
//! The width is the same on every processor, so the order of a sum is too. A loop is compiled for
//! AVX2, which AVX-512 processors also run, and for the architecture's baseline, where a vector is two
//! registers. Only the baseline of x86-64 rounds between a multiply and an add.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
pub use fearless_simd::prelude::*;
use fearless_simd::{Level, f32x8, f64x4};

/// Evaluates an expression with the best instructions, whose token gets the name `$simd`. Whatever it
/// calls with the token must be `#[inline(always)]`, closures included.
#[macro_export]
macro_rules! vectorized {
    ($simd:pat_param => $body:expr) => {
        match $crate::lanes::wide() {
            #[cfg(target_arch = "x86_64")]
            Some(token @ $simd) => $crate::lanes::Simd::vectorize(
                token,
                #[inline(always)]
                || $body,
            ),
            _ => $crate::lanes::baseline(
                #[inline(always)]
                |$simd| $body,
            ),
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod tokens {
    pub use fearless_simd::{Avx2 as Wide, Level, Sse2 as Baseline};
    pub const WIDE: fn(Level) -> Option<Wide> = Level::as_avx2;
    pub const BASELINE: fn(Level) -> Option<Baseline> = Level::as_sse2;
}

#[cfg(target_arch = "aarch64")]
mod tokens {
    pub use fearless_simd::{Level, Neon as Baseline, Neon as Wide};
    pub const WIDE: fn(Level) -> Option<Wide> = |_| None;
    pub const BASELINE: fn(Level) -> Option<Baseline> = Level::as_neon;
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod tokens {
    pub use fearless_simd::{Fallback as Baseline, Fallback as Wide, Level};
    pub const WIDE: fn(Level) -> Option<Wide> = |_| None;
    pub const BASELINE: fn(Level) -> Option<Baseline> = |_| Some(Baseline::new());
}

/// The token of AVX2, if the processor has it.
#[inline]
pub fn wide() -> Option<tokens::Wide> {
    tokens::WIDE(Level::new())
}

/// Not inlined, so that the stack never holds the frames of both versions of a loop.
#[inline(never)]
pub fn baseline<T>(body: impl FnOnce(tokens::Baseline) -> T) -> T {
    body(tokens::BASELINE(Level::baseline()).expect("the target guarantees it"))
}

/// The most lanes in a vector.
pub const MOST_LANES: usize = 8;

/// `f32` or `f64`.
pub trait Real: SimdFloatElement + Pod + Send + Sync + Into<f64> {
    type Vector<S: Simd>: SimdFloat<S, Element = Self>;
    const LANES: usize = 32 / size_of::<Self>();
    const EPSILON: f64;
    const MIN_POSITIVE: f64;

    fn rounded(number: f64) -> Self;

    /// Transposes the first [`Real::LANES`] vectors.
    fn transpose<S: Simd>(simd: S, square: &mut [Self::Vector<S>; MOST_LANES]);

    /// Reverses the order of the pairs of lanes, but not that within each.
    fn reverse_pairs<S: Simd>(vector: Self::Vector<S>) -> Self::Vector<S>;

    #[inline(always)]
    fn splat<S: Simd>(self, simd: S) -> Self::Vector<S> {
        SimdBase::splat(simd, self)
    }

    /// The first lanes of a slice.
    #[inline(always)]
    fn load<S: Simd>(simd: S, from: &[Self]) -> Self::Vector<S> {
        SimdBase::from_slice(simd, &from[..Self::LANES])
    }

    #[inline(always)]
    fn store<S: Simd>(vector: Self::Vector<S>, to: &mut [Self]) {
        vector.store_slice(&mut to[..Self::LANES]);
    }
}

macro_rules! real {
    ($real:ident, $vector:ident, $transpose:ident) => {
        impl Real for $real {
            type Vector<S: Simd> = $vector<S>;
            const EPSILON: f64 = $real::EPSILON as f64;
            const MIN_POSITIVE: f64 = $real::MIN_POSITIVE as f64;

            #[inline(always)]
            fn rounded(number: f64) -> Self {
                number as Self
            }

            #[inline(always)]
            fn reverse_pairs<S: Simd>(vector: $vector<S>) -> $vector<S> {
                let words: f64x4<S> = vector.bitcast();
                if Self::LANES == 8 { words.reverse() } else { words.slide::<2>(words) }.bitcast()
            }

            #[inline(always)]
            fn transpose<S: Simd>(simd: S, square: &mut [$vector<S>; MOST_LANES]) {
                match tokens::WIDE(simd.level()) {
                    #[cfg(target_arch = "x86_64")]
                    Some(token) => {
                        let mut raw = [$vector::splat(token, 0.0).into(); Self::LANES];
                        for row in 0..Self::LANES {
                            raw[row] = square[row].into();
                        }
                        let raw = avx::$transpose(token, raw);
                        for row in 0..Self::LANES {
                            square[row] = raw[row].simd_into(simd);
                        }
                    }
                    _ => interleave_rounds(square),
                }
            }
        }
    };
}
real!(f32, f32x8, transpose_singles);
real!(f64, f64x4, transpose_doubles);

/// Each round moves one bit of a lane's number into its row's, and one the other way.
#[inline(always)]
fn interleave_rounds<S: Simd, V: SimdBase<S>>(square: &mut [V; MOST_LANES]) {
    for _ in 0..V::LEN.ilog2() {
        let old = *square;
        for row in 0..V::LEN / 2 {
            (square[2 * row], square[2 * row + 1]) = old[row].interleave(old[row + V::LEN / 2]);
        }
    }
}

/// Shuffles across the halves of a register are slow, so these need only one round of them.
#[cfg(target_arch = "x86_64")]
mod avx {
    use std::arch::x86_64::*;

    fearless_simd::kernel!(
        #[inline(always)]
        pub fn transpose_singles(token: Avx2, rows: [__m256; 8]) -> [__m256; 8] {
            let mut columns = rows;
            for (half, columns) in columns.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                let mut joined = [rows[0]; 4];
                for row in 0..4 {
                    joined[row] = match half {
                        0 => _mm256_permute2f128_ps::<0x20>(rows[row], rows[row + 4]),
                        _ => _mm256_permute2f128_ps::<0x31>(rows[row], rows[row + 4]),
                    };
                }
                let [a, b, c, d] = joined;
                let (low, high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
                let (next_low, next_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
                *columns = [
                    _mm256_shuffle_ps::<0x44>(low, next_low),
                    _mm256_shuffle_ps::<0xee>(low, next_low),
                    _mm256_shuffle_ps::<0x44>(high, next_high),
                    _mm256_shuffle_ps::<0xee>(high, next_high),
                ];
            }
            columns
        }
    );

    fearless_simd::kernel!(
        #[inline(always)]
        pub fn transpose_doubles(token: Avx2, rows: [__m256d; 4]) -> [__m256d; 4] {
            let [a, b, c, d] = rows;
            let low = [_mm256_permute2f128_pd::<0x20>(a, c), _mm256_permute2f128_pd::<0x20>(b, d)];
            let high = [_mm256_permute2f128_pd::<0x31>(a, c), _mm256_permute2f128_pd::<0x31>(b, d)];
            [
                _mm256_unpacklo_pd(low[0], low[1]),
                _mm256_unpackhi_pd(low[0], low[1]),
                _mm256_unpacklo_pd(high[0], high[1]),
                _mm256_unpackhi_pd(high[0], high[1]),
            ]
        }
    );
}

/// Room for two vectors, on a cache line of its own.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Line([u64; 8]);

impl Line {
    pub const ZERO: Self = Self([0; 8]);

    #[inline(always)]
    pub fn new<R: Real, S: Simd>([first, second]: [R::Vector<S>; 2]) -> Self {
        let mut line = Self::ZERO;
        R::store(first, line.lanes_mut());
        R::store(second, &mut line.lanes_mut()[R::LANES..]);
        line
    }

    #[inline(always)]
    pub fn vectors<R: Real, S: Simd>(&self, simd: S) -> [R::Vector<S>; 2] {
        [R::load(simd, self.lanes()), R::load(simd, &self.lanes()[R::LANES..])]
    }

    #[inline(always)]
    pub fn lanes<T: Pod>(&self) -> &[T] {
        cast_slice(&self.0)
    }

    #[inline(always)]
    pub fn lanes_mut<T: Pod>(&mut self) -> &mut [T] {
        cast_slice_mut(&mut self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[inline(always)]
    fn assert_transposes<R: Real, S: Simd>(simd: S) {
        let number = |row: usize, lane: usize| R::rounded((10 * row + lane) as f64);
        let mut square = std::array::from_fn(|row| SimdBase::from_fn(simd, |at| number(row, at)));
        R::transpose(simd, &mut square);
        for (row, vector) in square.iter().enumerate().take(R::LANES) {
            assert!((0..R::LANES).all(|lane| vector[lane] == number(lane, row)), "{vector:?}");
        }
    }

    #[test]
    fn squares_transpose_with_either_instructions() {
        baseline(assert_transposes::<f32, _>);
        baseline(assert_transposes::<f64, _>);
        vectorized!(simd => assert_transposes::<f32, _>(simd));
        vectorized!(simd => assert_transposes::<f64, _>(simd));
    }
}
