//! Float vectors of a fixed width, 256 bits, for the routines' loops.
//!
//! The width of a vector decides the order of a sum across it. Fixing it gives the same order at
//! every [`Level`](crate::Level), whose instructions still do the work: at a baseline, one vector
//! is two registers. Only x86-64's baseline rounds between a multiply and an add. GEMM has no sums
//! across a vector, so [`gemm`](crate::gemm) uses each level's full width.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
pub use fearless_simd::f64x8;
pub use fearless_simd::prelude::*;
use fearless_simd::{f32x8, f64x4};

/// The lanes of an `f32` vector, which has the most.
pub const MAX_LANES: usize = 8;

/// `f32` or `f64`.
pub trait Real: SimdFloatElement + Pod + Send + Sync + Into<f64> {
    type Vector<S: Simd>: SimdFloat<S, Element = Self>;
    const LANES: usize = 32 / size_of::<Self>();
    const EPSILON: f64;
    const MIN_POSITIVE: f64;

    fn rounded(number: f64) -> Self;

    /// Transposes the first [`Real::LANES`] vectors.
    fn transpose<S: Simd>(simd: S, tile: &mut [Self::Vector<S>; MAX_LANES]);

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
            #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
            fn transpose<S: Simd>(simd: S, tile: &mut [$vector<S>; MAX_LANES]) {
                #[cfg(target_arch = "x86_64")]
                if let Some(token) = simd.level().as_avx2() {
                    let mut raw = [$vector::splat(token, 0.0).into(); Self::LANES];
                    for row in 0..Self::LANES {
                        raw[row] = tile[row].into();
                    }
                    let raw = avx::$transpose(token, raw);
                    for row in 0..Self::LANES {
                        tile[row] = raw[row].simd_into(simd);
                    }
                    return;
                }
                transpose_by_interleaving(tile)
            }
        }
    };
}
real!(f32, f32x8, transpose_f32);
real!(f64, f64x4, transpose_f64);

/// A transpose as log2(n) perfect shuffles. Each moves one bit of a lane's number into its row's,
/// and one the other way.
#[inline(always)]
fn transpose_by_interleaving<S: Simd, V: SimdBase<S>>(tile: &mut [V; MAX_LANES]) {
    for _ in 0..V::LEN.ilog2() {
        let old = *tile;
        for row in 0..V::LEN / 2 {
            (tile[2 * row], tile[2 * row + 1]) = old[row].interleave(old[row + V::LEN / 2]);
        }
    }
}

/// Shuffles across the halves of a register are slow, so these need only one round of them.
#[cfg(target_arch = "x86_64")]
mod avx {
    use std::arch::x86_64::*;

    fearless_simd::kernel!(
        #[inline(always)]
        pub fn transpose_f32(token: Avx2, rows: [__m256; 8]) -> [__m256; 8] {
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
        pub fn transpose_f64(token: Avx2, rows: [__m256d; 4]) -> [__m256d; 4] {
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

/// Two vectors in memory, aligned to a cache line.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct CacheLine([u64; 8]);

impl CacheLine {
    pub const ZERO: Self = Self([0; 8]);

    #[inline(always)]
    pub fn new<R: Real, S: Simd>([first, second]: [R::Vector<S>; 2]) -> Self {
        let mut line = Self::ZERO;
        R::store(first, line.elements_mut());
        R::store(second, &mut line.elements_mut()[R::LANES..]);
        line
    }

    #[inline(always)]
    pub fn vectors<R: Real, S: Simd>(&self, simd: S) -> [R::Vector<S>; 2] {
        [R::load(simd, self.elements()), R::load(simd, &self.elements()[R::LANES..])]
    }

    #[inline(always)]
    pub fn elements<T: Pod>(&self) -> &[T] {
        cast_slice(&self.0)
    }

    #[inline(always)]
    pub fn elements_mut<T: Pod>(&mut self) -> &mut [T] {
        cast_slice_mut(&mut self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[inline(always)]
    fn assert_transposes<R: Real, S: Simd>(simd: S) {
        let number = |row: usize, lane: usize| R::rounded((10 * row + lane) as f64);
        let mut tile = std::array::from_fn(|row| SimdBase::from_fn(simd, |at| number(row, at)));
        R::transpose(simd, &mut tile);
        for (row, vector) in tile.iter().enumerate().take(R::LANES) {
            assert!((0..R::LANES).all(|lane| vector[lane] == number(lane, row)), "{vector:?}");
        }
    }

    #[test]
    fn tiles_transpose_at_every_level() {
        for level in crate::Level::available() {
            crate::vectorized!(level, simd => assert_transposes::<f32, _>(simd));
            crate::vectorized!(level, simd => assert_transposes::<f64, _>(simd));
        }
    }
}
