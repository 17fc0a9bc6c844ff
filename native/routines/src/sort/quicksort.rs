//! A vectorized quicksort of distinct finite `f64`, since every SIMD level has their `min` and `max`.
//!
//! A partition copies from one buffer to the other: one shuffle puts a vector's low elements first and
//! its high ones last, and it is stored at both ends. Short parts go to a sorting network.

use bytemuck::cast_slice_mut;
use rexla_host::interrupt::{Pacer, pieces, zip_paced};
use rexla_host::vector::{Simd, SimdBase, SimdMask};
use rexla_host::{Level, TASK_ELEMENTS, Workers, vectorized};

use super::{network, sort_entries};

/// Parts are uneven, so threads get several each. Guessed.
const PARTS_PER_THREAD: usize = 4;

struct Part<'a> {
    all: &'a mut [f64],
    /// The same range of the other buffer.
    spare: &'a mut [f64],
    /// Whether the result belongs in `all`.
    is_home: bool,
    /// The partitions that are left before pivots count as unlucky, as in introsort.
    depth: u32,
}

/// `spare` is as long as `all`.
pub(super) fn sort(level: Level, all: &mut [f64], spare: &mut [f64], workers: Workers) {
    let depth = 2 * all.len().ilog2() + 4;
    let whole = Part { all, spare, is_home: true, depth };
    if workers.threads == 1 {
        return whole.sort(level, &mut Pacer::default());
    }
    let mut parts = vec![whole];
    for _ in 0..(PARTS_PER_THREAD * workers.threads).ilog2() {
        let mut slots: Vec<_> = parts.into_iter().map(|part| [Some(part), None]).collect();
        workers.each(slots.iter_mut(), |slot| {
            if let Some(part) = slot[0].take_if(|part| part.all.len() > TASK_ELEMENTS / 4) {
                *slot = part.split(level).map(Some);
            }
        });
        parts = slots.into_iter().flatten().flatten().collect();
    }
    parts.sort_by_key(|part| !part.all.len());
    workers.each(parts.into_iter(), |part| part.sort(level, &mut Pacer::default()));
}

impl Part<'_> {
    fn sort(self, level: Level, pacer: &mut Pacer) {
        let Self { all, spare, is_home, depth } = self;
        pacer.step(all.len());
        let is_done = vectorized!(level, simd => fits(simd, all.len()) && {
            network::sort(simd, all, (!is_home).then_some(&mut *spare));
            true
        });
        if is_done {
            return;
        }
        if depth > 0 {
            let halves = Self { all, spare, is_home, depth }.split(level);
            return halves.into_iter().for_each(|half| half.sort(level, pacer));
        }
        sort_entries::<u64>(cast_slice_mut(all));
        if !is_home {
            zip_paced(spare, all, |to, from| *to = *from);
        }
    }

    fn split(self, level: Level) -> [Self; 2] {
        let Self { all, spare, is_home, depth } = self;
        let low = vectorized!(level, simd => partition(simd, all, pivot(all), spare));
        let (to, from) = (spare.split_at_mut(low), all.split_at_mut(low));
        let (is_home, depth) = (!is_home, depth.saturating_sub(1));
        [(to.0, from.0), (to.1, from.1)].map(|(all, spare)| Self { all, spare, is_home, depth })
    }
}

#[inline(always)]
fn fits<S: Simd>(_: S, length: usize) -> bool {
    length <= network::capacity::<S>()
}

/// Tukey's ninther.
#[inline(always)]
fn pivot(all: &[f64]) -> f64 {
    let median = |[a, b, c]: [u64; 3]| a.min(b).max(a.max(b).min(c));
    let sample = |at: usize| all[all.len() / 18 + at * (all.len() / 9)].to_bits();
    f64::from_bits(median([0, 1, 2].map(|first| median([0, 3, 6].map(|at| sample(first + at))))))
}

/// Puts what is below the pivot first in `to`, and gives how many those are.
#[inline(always)]
fn partition<S: Simd>(simd: S, from: &[f64], pivot: f64, to: &mut [f64]) -> usize {
    let lanes = S::f64s::LEN;
    let shuffles: &[u8] = match lanes {
        2 => &const { shuffles::<{ 16 << 2 }>(2) },
        4 => &const { shuffles::<{ 32 << 4 }>(4) },
        _ => &const { shuffles::<{ 64 << 8 }>(8) },
    };
    let (mut low, mut high) = (0, to.len());
    // After these the gap is whole vectors, so the two stores either miss each other or coincide.
    let (odd, whole) = from.split_at(from.len() % lanes);
    for &x in odd {
        (to[low], to[high - 1]) = (x, x);
        (low, high) = (low + usize::from(x < pivot), high - usize::from(x >= pivot));
    }
    for piece in pieces(whole) {
        for vector in piece.chunks_exact(lanes) {
            let vector = S::f64s::from_slice(simd, vector);
            let is_low = vector.simd_lt(pivot).to_bitmask() as usize % (1 << lanes);
            let sources = &shuffles[is_low * 8 * lanes..][..8 * lanes];
            let sources = <S::f64s as SimdBase<S>>::ByteVector::from_slice(simd, sources);
            let (vector, count) = (vector.swizzle_dyn(sources), is_low.count_ones() as usize);
            vector.store_slice(&mut to[low..low + lanes]);
            vector.store_slice(&mut to[high - lanes..high]);
            (low, high) = (low + count, high + count - lanes);
        }
    }
    low
}

/// For each mask of `lanes` bits, the byte shuffle that moves the mask's lanes to the front.
const fn shuffles<const BYTES: usize>(lanes: usize) -> [u8; BYTES] {
    let (mut table, mut at) = ([0; BYTES], 0);
    while at < BYTES {
        let (mask, lane) = (at / 8 / lanes, at / 8 % lanes);
        let before = (mask % (1 << lane)).count_ones() as usize;
        let place = match mask >> lane & 1 {
            1 => before,
            _ => mask.count_ones() as usize + lane - before,
        };
        table[(mask * lanes + place) * 8 + at % 8] = (lane * 8 + at % 8) as u8;
        at += 1;
    }
    table
}
