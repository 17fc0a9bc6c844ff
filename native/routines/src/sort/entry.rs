//! Keys, and what is sorted in their place.
//!
//! A key and its position make one integer, an *entry*. No two entries are equal, so there is one
//! right answer, whichever method finds it and however the row is shared among threads.

use bytemuck::Pod;
use rexla_host::vector::{Select, Simd, SimdBase, SimdMask};

/// Keys that selection rules out with one test of a mask. Derived: a cache line of 32-bit keys, and
/// whole vectors at every level.
pub(super) const BLOCK: usize = 16;

pub(super) trait Key: Pod + Ord + Into<u64> + Send + Sync {
    const MAX: Self;

    fn predecessor(self) -> Option<Self>;
    /// A bit for each key that does not exceed the bound.
    fn at_most<S: Simd>(simd: S, keys: &[Self; BLOCK], bound: Self) -> u64;
    /// A bit for each key that is not `other`.
    fn differ<S: Simd>(simd: S, keys: &[Self; BLOCK], other: Self) -> u64;
    /// For each lane, how many keys come before that of `keys` in a stable sort.
    fn ranks<S: Simd>(
        simd: S,
        earlier: &[[Self; BLOCK]],
        keys: &[Self; BLOCK],
        later: &[[Self; BLOCK]],
    ) -> [Self; BLOCK];
}

macro_rules! key {
    ($key:ty, $vector:ident) => {
        impl Key for $key {
            const MAX: Self = Self::MAX;

            fn predecessor(self) -> Option<Self> {
                self.checked_sub(1)
            }

            #[inline(always)]
            fn at_most<S: Simd>(simd: S, keys: &[Self; BLOCK], bound: Self) -> u64 {
                let mut bits = 0;
                for (at, keys) in keys.chunks_exact(S::$vector::LEN).enumerate() {
                    let hits = S::$vector::from_slice(simd, keys).simd_le(bound);
                    bits |= hits.to_bitmask() << (at * keys.len());
                }
                bits
            }

            #[inline(always)]
            fn differ<S: Simd>(simd: S, keys: &[Self; BLOCK], other: Self) -> u64 {
                let mut bits = (1 << BLOCK) - 1;
                for (at, keys) in keys.chunks_exact(S::$vector::LEN).enumerate() {
                    let hits = S::$vector::from_slice(simd, keys).simd_eq(other);
                    bits ^= hits.to_bitmask() << (at * keys.len());
                }
                bits
            }

            #[inline(always)]
            fn ranks<S: Simd>(
                simd: S,
                earlier: &[[Self; BLOCK]],
                keys: &[Self; BLOCK],
                later: &[[Self; BLOCK]],
            ) -> [Self; BLOCK] {
                let mut ranks = [0; BLOCK];
                for first in (0..BLOCK).step_by(S::$vector::LEN) {
                    let lanes = first..first + S::$vector::LEN;
                    let keys = S::$vector::from_slice(simd, &keys[lanes.clone()]);
                    let [zero, one] = [S::$vector::splat(simd, 0), S::$vector::splat(simd, 1)];
                    let mut count = zero;
                    for others in earlier {
                        let others = S::$vector::from_slice(simd, &others[lanes.clone()]);
                        count += others.simd_le(keys).select(one, zero);
                    }
                    for others in later {
                        let others = S::$vector::from_slice(simd, &others[lanes.clone()]);
                        count += others.simd_lt(keys).select(one, zero);
                    }
                    ranks[lanes].copy_from_slice(count.as_slice());
                }
                ranks
            }
        }
    };
}
key!(u32, u32s);
key!(u64, u64s);

/// The key in the upper half, and the position in the lower.
pub(super) trait Entry: Pod + Ord + Send + Sync {
    fn new(key: u64, position: usize) -> Self;
    fn position(self) -> usize;
}

macro_rules! entry {
    ($entry:ty, $half:ty) => {
        impl Entry for $entry {
            fn new(key: u64, position: usize) -> Self {
                (key as Self) << <$half>::BITS | position as Self
            }

            fn position(self) -> usize {
                self as $half as usize
            }
        }
    };
}
entry!(u64, u32);
entry!(u128, u64);
