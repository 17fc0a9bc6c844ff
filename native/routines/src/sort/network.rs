//! A bitonic sorting network over up to 16 vectors, in registers.
//!
//! The network numbers an element by its lane first and its vector second. So most of its stages
//! compare whole vectors and need no shuffle, and one transposition at the end gives memory order.

use rexla_host::vector::{Select, Simd, SimdBase, SimdMask};

const MAX_VECTORS: usize = 16;

/// Those of AVX-512.
const MAX_LANES: usize = 8;

#[inline(always)]
pub(super) fn capacity<S: Simd>() -> usize {
    MAX_VECTORS * S::f64s::LEN
}

/// Sorts up to [`capacity`] finite numbers. The result goes into `to`, or else stays in place.
#[inline(always)]
pub(super) fn sort<S: Simd>(simd: S, all: &mut [f64], to: Option<&mut [f64]>) {
    match all.len().div_ceil(S::f64s::LEN) {
        ..=2 => sort_in::<S, 2>(simd, all, to),
        3..=4 => sort_in::<S, 4>(simd, all, to),
        5..=8 => sort_in::<S, 8>(simd, all, to),
        _ => sort_in::<S, MAX_VECTORS>(simd, all, to),
    }
}

#[inline(always)]
fn sort_in<S: Simd, const N: usize>(simd: S, all: &mut [f64], to: Option<&mut [f64]>) {
    let (lanes, length) = (S::f64s::LEN, all.len());
    let mut padded = [[f64::INFINITY; MAX_LANES]; N];
    let padded = &mut padded.as_flattened_mut()[..N * lanes];
    padded[..length].copy_from_slice(all);
    let mut vectors = [S::f64s::splat(simd, 0.0); N];
    for at in 0..N {
        vectors[at] = S::f64s::from_slice(simd, &padded[at * lanes..][..lanes]);
    }
    // Each merge compares mirrored halves, and then halves the distance.
    macro_rules! merges {
        ($([$size:literal: $($distance:literal)*])*) => {$(
            if $size <= N * lanes {
                stage(simd, &mut vectors, $size - 1);
                $(stage(simd, &mut vectors, $distance);)*
            }
        )*};
    }
    merges!([2:] [4: 1] [8: 2 1] [16: 4 2 1] [32: 8 4 2 1] [64: 16 8 4 2 1] [128: 32 16 8 4 2 1]);
    for _ in 0..N.ilog2() {
        let old = vectors;
        for at in 0..N / 2 {
            (vectors[2 * at], vectors[2 * at + 1]) = old[at].interleave(old[at + N / 2]);
        }
    }
    for at in 0..N {
        vectors[at].store_slice(&mut padded[at * lanes..][..lanes]);
    }
    to.unwrap_or(all).copy_from_slice(&padded[..length]);
}

/// Orders each element `i` with the element `i ^ flip`.
#[inline(always)]
fn stage<S: Simd, const N: usize>(simd: S, vectors: &mut [S::f64s; N], flip: usize) {
    let (vector_flip, lane_flip, old) = (flip % N, flip / N, *vectors);
    if lane_flip == 0 {
        for at in 0..N {
            let other = old[at ^ vector_flip];
            vectors[at] =
                if at < at ^ vector_flip { old[at].min(other) } else { old[at].max(other) };
        }
        return;
    }
    let sources = &FLIPPED_LANES[lane_flip][..size_of::<f64>() * S::f64s::LEN];
    let sources = <S::f64s as SimdBase<S>>::ByteVector::from_slice(simd, sources);
    let upper_lanes = [0xaa, 0xcc, 0xf0][lane_flip.ilog2() as usize];
    let is_upper = <S::f64s as SimdBase<S>>::Mask::from_bitmask(simd, upper_lanes);
    for at in 0..N {
        let other = old[at ^ vector_flip].swizzle_dyn(sources);
        vectors[at] = is_upper.select(old[at].max(other), old[at].min(other));
    }
}

/// For each `flip`, the byte shuffle that gives lane `i` the lane `i ^ flip`.
const FLIPPED_LANES: [[u8; 64]; MAX_LANES] = {
    let (mut table, mut at) = ([[0; 64]; MAX_LANES], 0);
    while at < 64 * MAX_LANES {
        table[at / 64][at % 64] = ((at % 64) ^ (at / 64 * 8)) as u8;
        at += 1;
    }
    table
};
