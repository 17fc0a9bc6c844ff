//! A full sort of one row. Each key is packed with its position into an `f64` whose order is theirs.
//!
//! Where both do not fit, the key loses its low bits. Each run that then ties is packed and sorted
//! again, by its own range of keys.

use rexla_host::interrupt::{CHECKPOINT_ELEMENTS, paced, pieces, pieces_mut};
use rexla_host::{Level, Workers, vectorized};

use super::entry::Key;
use super::quicksort;

/// With this added, any number of [`PACKED_BITS`] is the bits of a positive, normal `f64`.
const LEAST: u64 = f64::MIN_POSITIVE.to_bits();
const PACKED_BITS: u32 = 62;

#[derive(Clone, Copy)]
struct Packing {
    least_key: u64,
    dropped_bits: u32,
    position_bits: u32,
}

impl Packing {
    fn new((least_key, greatest): (u64, u64), position_bits: u32) -> Self {
        let key_bits = u64::BITS - (greatest - least_key).leading_zeros();
        let dropped_bits = (key_bits + position_bits).saturating_sub(PACKED_BITS);
        Self { least_key, dropped_bits, position_bits }
    }

    #[inline(always)]
    fn pack(self, key: u64, position: usize) -> f64 {
        let key = (key - self.least_key) >> self.dropped_bits;
        f64::from_bits((key << self.position_bits) + position as u64 + LEAST)
    }

    #[inline(always)]
    fn position(self, packed: f64) -> usize {
        (packed.to_bits() % (1 << self.position_bits)) as usize
    }

    #[inline(always)]
    fn ties(self, a: f64, b: f64) -> bool {
        (a.to_bits() ^ b.to_bits()) >> self.position_bits == 0
    }
}

#[inline(always)]
fn range(keys: impl Iterator<Item = u64>, so_far: (u64, u64)) -> (u64, u64) {
    keys.fold(so_far, |(least, greatest), key| (least.min(key), greatest.max(key)))
}

const NO_RANGE: (u64, u64) = (u64::MAX, 0);

/// Writes the positions of the smallest keys, in order. `scratch` is twice as long as `keys`.
pub(super) fn sort_row<K: Key, P: Send>(
    level: Level,
    keys: &[K],
    scratch: &mut [f64],
    output: &mut [P],
    position: impl Fn(usize) -> P + Sync,
    workers: Workers,
) {
    let position_bits = keys.len().next_power_of_two().ilog2();
    let mut packing = Packing::new((0, K::MAX.into()), position_bits);
    if packing.dropped_bits > 0 {
        let widen = |so_far, keys: &[K]| vectorized!(level, _ => range(keys.iter().map(|&key| key.into()), so_far));
        packing = Packing::new(pieces(keys).fold(NO_RANGE, widen), position_bits);
    }
    let (all, spare) = scratch.split_at_mut(keys.len());
    workers.each(all.chunks_mut(CHECKPOINT_ELEMENTS).enumerate(), |(number, piece)| {
        let start = number * CHECKPOINT_ELEMENTS;
        vectorized!(level, _ => for (at, (to, &key)) in piece.iter_mut().zip(&keys[start..]).enumerate() {
            *to = packing.pack(key.into(), start + at);
        });
    });
    quicksort::sort(level, all, spare, workers);
    break_ties(level, keys, packing, [all, spare], workers);
    let tasks = output.chunks_mut(CHECKPOINT_ELEMENTS).zip(all.chunks(CHECKPOINT_ELEMENTS));
    workers.each(tasks, |(output, all)| {
        vectorized!(level, _ => for (to, &packed) in output.iter_mut().zip(all) {
            *to = position(packing.position(packed));
        });
    });
}

fn break_ties<K: Key>(
    level: Level,
    keys: &[K],
    packing: Packing,
    [all, spare]: [&mut [f64]; 2],
    workers: Workers,
) {
    let has_ties = |(these, next): (&[f64], &[f64])| {
        let pairs = these.iter().zip(next);
        vectorized!(level, _ => pairs.fold(false, |any, (&a, &b)| any | packing.ties(a, b)))
    };
    if packing.dropped_bits == 0
        || !pieces(all).zip(all[1..].chunks(CHECKPOINT_ELEMENTS)).any(has_ties)
    {
        return;
    }
    let key = |packed: f64| keys[packing.position(packed)].into();
    for run in paced(all.chunk_by_mut(|&a, &b| packing.ties(a, b)), 1).filter(|run| run.len() > 1) {
        let widen = |so_far, piece: &[f64]| range(piece.iter().map(|&it| key(it)), so_far);
        let (least, greatest) = pieces(run).fold(NO_RANGE, widen);
        if least == greatest {
            continue;
        }
        let finer = Packing::new((least, greatest), packing.position_bits);
        for packed in pieces_mut(run).flatten() {
            *packed = finer.pack(key(*packed), packing.position(*packed));
        }
        let (spare, workers) = (&mut spare[..run.len()], workers.for_work(16 * run.len()));
        quicksort::sort(level, run, spare, workers);
        break_ties(level, keys, finer, [run, spare], workers);
    }
}
