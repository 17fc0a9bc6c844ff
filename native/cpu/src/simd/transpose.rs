//! Transposes blocks of four-byte elements in registers, in squares, so that every load and store is a
//! whole vector. A square of a cache line each way touches each line once, so no stride can make its
//! rows evict each other.

use fearless_simd::prelude::*;
use fearless_simd::{u32x4, u32x16};

use super::{CHUNK, CopyArgs, Prefetcher, View, load, store};
use crate::Level;
use rexla_host::level::Isa;

/// A block of at least a chunk each way.
pub(crate) struct TransposeArgs {
    /// The lanes of `to` and the rows of `from` are contiguous.
    pub block: CopyArgs,
    /// Advanced meanwhile, each at about the pace of the copy.
    pub prefetchers: *mut [Prefetcher],
}

/// Needs what a [`super::CopyFn`] does.
pub(crate) type TransposeFn = unsafe fn(&TransposeArgs);

pub(crate) fn transpose_fn(level: Level) -> TransposeFn {
    at_level!(level, S => compiled!(S, |_, args| by_lines::<S>(args)))
}

/// The last squares each way overlap those before them.
///
/// # Safety
/// As for [`TransposeFn`].
#[inline(always)]
pub(super) unsafe fn by_lines<S: Isa>(args: &TransposeArgs) {
    let CopyArgs { to, from, rows, lanes } = args.block;
    for lane in (0..lanes.div_ceil(CHUNK)).map(|at| (at * CHUNK).min(lanes - CHUNK)) {
        for row in (0..rows.div_ceil(CHUNK)).map(|at| (at * CHUNK).min(rows - CHUNK)) {
            // SAFETY: the caller's promise, and the square lies inside the block.
            unsafe {
                for own in &mut *args.prefetchers {
                    let mut prefetcher = *own;
                    // Rows that are not aligned have parts of more lines.
                    for _ in 0..CHUNK + CHUNK / 4 {
                        if !prefetcher.is_done() {
                            prefetcher.advance();
                        }
                    }
                    *own = prefetcher;
                }
                transpose_16x16::<S>(to.from(row, lane), from.from(row, lane));
            }
        }
    }
}

/// # Safety
/// As for [`transpose`], with a block of a chunk each way.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
unsafe fn transpose_16x16<S: Isa>(to: View, from: View) {
    // SAFETY: the caller's promise, and any bits are a vector.
    unsafe {
        let mut lines: [u32x16<S>; CHUNK] = std::mem::zeroed();
        for lane in 0..CHUNK {
            lines[lane] = load(from.at(0, lane), 0);
        }
        if S::u32s::LEN == CHUNK {
            // Each perfect shuffle rotates the bits of an element's position by one.
            for _ in 0..CHUNK.ilog2() {
                let before = lines;
                for at in 0..CHUNK / 2 {
                    (lines[2 * at], lines[2 * at + 1]) =
                        before[at].interleave(before[at + CHUNK / 2]);
                }
            }
        } else {
            let mut before = lines;
            let [to, from] =
                [&raw mut lines, &raw mut before].map(|it| View::new(it.cast(), 4 * CHUNK, 4));
            transpose::<S>(to, from.transposed(), CHUNK, CHUNK);
        }
        for row in 0..CHUNK {
            store(to.at(row, 0), 0, lines[row]);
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
/// As for [`transpose`], with a block of four rows by eight lanes.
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
