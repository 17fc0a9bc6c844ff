//! Transposes blocks of four-byte elements in registers, as 4 x 4 squares, so that every load and
//! store is a whole vector.

use fearless_simd::prelude::*;
use fearless_simd::u32x4;

use super::{CopyArgs, Prefetcher, View, load, store};
use crate::Level;
use rexla_host::level::Isa;

/// The rows and lanes that move together. Derived: two squares fill AVX registers.
pub(crate) const TRANSPOSE_TILE: [usize; 2] = [4, 8];

/// A block of at least [`TRANSPOSE_TILE`], too large to be in L2.
pub(crate) struct TransposeArgs {
    /// The lanes of `to` and the rows of `from` are contiguous.
    pub block: CopyArgs,
    /// Whether to finish rows of `to` one after another, and not rows of `from`.
    pub writes_in_order: bool,
    /// Advanced meanwhile, each at about the pace of the copy.
    pub prefetchers: [Prefetcher; 2],
}

/// Needs what a [`super::CopyFn`] does.
pub(crate) type TransposeFn = unsafe fn(&TransposeArgs);

pub(crate) fn transpose_fn(level: Level) -> TransposeFn {
    at_level!(level, S => compiled!(S, |_, args| large::<S>(args)))
}

/// The last squares each way overlap those before them.
///
/// # Safety
/// As for [`TransposeFn`].
#[inline(always)]
unsafe fn large<S: Isa>(args: &TransposeArgs) {
    let TransposeArgs {
        block: CopyArgs { to, from, rows, lanes },
        writes_in_order,
        mut prefetchers,
    } = *args;
    let [height, width] = TRANSPOSE_TILE;
    macro_rules! step {
        ($down:expr, $across:expr) => {
            // Two squares are two cache lines, or parts of three.
            for prefetcher in &mut prefetchers {
                if !prefetcher.is_done() {
                    (0..2 + ($down + $across) % 2).for_each(|_| prefetcher.advance());
                }
            }
            let (row, lane) =
                ((height * $down).min(rows - height), (width * $across).min(lanes - width));
            // SAFETY: the squares lie inside the block.
            unsafe { transpose_4x8::<S>(to.from(row, lane), from.from(row, lane)) }
        };
    }
    let (downs, acrosses) = (0..rows.div_ceil(height), 0..lanes.div_ceil(width));
    if writes_in_order {
        for down in downs {
            for across in acrosses.clone() {
                step!(down, across);
            }
        }
    } else {
        for across in acrosses {
            for down in downs.clone() {
                step!(down, across);
            }
        }
    }
}

/// # Safety
/// As for [`super::CopyFn`]; the lanes of `to` and the rows of `from` are contiguous, and both counts
/// are multiples of four.
#[inline(always)]
pub(super) unsafe fn transpose<S: Isa>(to: View, from: View, rows: usize, lanes: usize) {
    // SAFETY: the squares lie inside the block.
    unsafe {
        for lane in (0..lanes / 8).map(|pair| pair * 8) {
            for row in (0..rows / 4).map(|square| square * 4) {
                transpose_4x8::<S>(to.from(row, lane), from.from(row, lane));
            }
        }
        if !lanes.is_multiple_of(8) {
            for row in (0..rows / 4).map(|square| square * 4) {
                transpose_4x4::<S>(to.from(row, lanes - 4), from.from(row, lanes - 4));
            }
        }
    }
}

/// # Safety
/// As for [`transpose`], with a block of [`TRANSPOSE_TILE`].
#[inline(always)]
unsafe fn transpose_4x8<S: Isa>(to: View, from: View) {
    // SAFETY: the caller's promise, and every x86 level with FMA has AVX.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if S::HAS_FMA {
            return transpose_4x8_avx(to, from);
        }
        transpose_4x4::<S>(to, from);
        transpose_4x4::<S>(to.from(0, 4), from.from(0, 4));
    }
}

/// # Safety
/// As for [`transpose`], with a block of four by four.
#[inline(always)]
unsafe fn transpose_4x4<S: Isa>(to: View, from: View) {
    // SAFETY: the caller's promise.
    unsafe {
        let column = |lane| load::<u32x4<S>>(from.at(0, lane), 0);
        let (a, b) = column(0).interleave(column(2));
        let (c, d) = column(1).interleave(column(3));
        let ((first, second), (third, fourth)) = (a.interleave(c), b.interleave(d));
        store(to.at(0, 0), 0, first);
        store(to.at(1, 0), 0, second);
        store(to.at(2, 0), 0, third);
        store(to.at(3, 0), 0, fourth);
    }
}

/// Four rows of eight lanes, a square in each half of the vectors, so no shuffle crosses the halves.
///
/// # Safety
/// As for [`transpose_4x8`], and the processor has AVX.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn transpose_4x8_avx(to: View, from: View) {
    use std::arch::x86_64::{
        _mm256_loadu2_m128, _mm256_shuffle_ps, _mm256_unpackhi_ps, _mm256_unpacklo_ps,
    };
    // SAFETY: the caller's promise.
    unsafe {
        let a = _mm256_loadu2_m128(from.at(0, 4).cast(), from.at(0, 0).cast());
        let b = _mm256_loadu2_m128(from.at(0, 5).cast(), from.at(0, 1).cast());
        let c = _mm256_loadu2_m128(from.at(0, 6).cast(), from.at(0, 2).cast());
        let d = _mm256_loadu2_m128(from.at(0, 7).cast(), from.at(0, 3).cast());
        let (low, high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
        let (next_low, next_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
        store(to.at(0, 0), 0, _mm256_shuffle_ps::<0x44>(low, next_low));
        store(to.at(1, 0), 0, _mm256_shuffle_ps::<0xee>(low, next_low));
        store(to.at(2, 0), 0, _mm256_shuffle_ps::<0x44>(high, next_high));
        store(to.at(3, 0), 0, _mm256_shuffle_ps::<0xee>(high, next_high));
    }
}
