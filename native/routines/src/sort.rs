//! Stable argsort and top-k.
//!
//! A key and its position make one integer, an *entry*. No two entries are equal, so there is one
//! right answer, whichever method finds it and however the row is shared among threads.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use rexla_host::lanes::{Simd, SimdBase, SimdMask};
use rexla_host::{Need, PIECE, Result, Room, Workers, rows_per_piece, vectorized};
use rexla_ir::{DType, TensorType};

use crate::last_extent;

/// Selection is used when a row is at least this many times as long as the count.
const SELECTIVE: usize = 16;

/// Keys that selection rules out with one vector comparison.
const GLANCE: usize = 16;

/// The glances that give selection its first bound.
const SAMPLED: usize = 64;

const DIGITS: usize = 1 << u8::BITS;

/// The radix sort beats comparisons once a row has this many keys for each pass that it needs.
const KEYS_PER_PASS: usize = 256;

trait Key: Pod + Ord + Into<u64> + Send + Sync {
    const MAX: Self;

    fn before(self) -> Option<Self>;
    /// A bit for each key that does not exceed the bound.
    fn at_most<S: Simd>(simd: S, keys: &[Self; GLANCE], bound: Self) -> u64;
}

macro_rules! key {
    ($key:ty, $vector:ident) => {
        impl Key for $key {
            const MAX: Self = Self::MAX;

            fn before(self) -> Option<Self> {
                self.checked_sub(1)
            }

            #[inline(always)]
            fn at_most<S: Simd>(simd: S, keys: &[Self; GLANCE], bound: Self) -> u64 {
                let mut bits = 0;
                for (at, keys) in keys.chunks_exact(S::$vector::LEN).enumerate() {
                    let hits = S::$vector::from_slice(simd, keys).simd_le(bound);
                    bits |= hits.to_bitmask() << (at * keys.len());
                }
                bits
            }
        }
    };
}
key!(u32, u32s);
key!(u64, u64s);

/// The key in the upper half, and the position in the lower.
trait Entry: Pod + Ord + Send + Sync {
    fn new(key: u64, position: usize) -> Self;
    fn key(self) -> u64;
    fn position(self) -> usize;
}

macro_rules! entry {
    ($entry:ty, $half:ty) => {
        impl Entry for $entry {
            fn new(key: u64, position: usize) -> Self {
                (key as Self) << <$half>::BITS | position as Self
            }

            fn key(self) -> u64 {
                (self >> <$half>::BITS) as u64
            }

            fn position(self) -> usize {
                self as $half as usize
            }
        }
    };
}
entry!(u64, u32);
entry!(u128, u64);

#[derive(Clone, Copy)]
pub(crate) struct Sort {
    rows: usize,
    length: usize,
    count: usize,
    /// Those of the keys, and of the positions.
    types: [DType; 2],
}

impl Sort {
    pub fn new(keys: &TensorType, positions: &TensorType) -> Self {
        let (length, count) = (last_extent(keys), last_extent(positions));
        Self {
            rows: keys.elements() as usize / length,
            length,
            count,
            types: [keys.dtype, positions.dtype],
        }
    }

    pub fn run(
        self,
        input: &[u8],
        output: &mut [u8],
        lent: &mut [u8],
        workers: Workers,
    ) -> Result<()> {
        let (narrow, wide) = (|at| at as i32, |at| at as i64);
        match self.types {
            [DType::U32, DType::S32] => {
                self.rows::<u32, u64, _>(input, output, lent, narrow, workers)
            }
            [DType::U32, _] => self.rows::<u32, u128, _>(input, output, lent, wide, workers),
            [_, DType::S32] => self.rows::<u64, u128, _>(input, output, lent, narrow, workers),
            _ => self.rows::<u64, u128, _>(input, output, lent, wide, workers),
        }
    }

    pub fn need(self, threads: usize) -> Need {
        let [across, within] = self.sharing(threads);
        let entries = match self.selection(within) {
            Some((parts, room)) => parts * room,
            None => 2 * self.length,
        };
        let pieces = self.rows.div_ceil(rows_per_piece(self.length));
        let entry_bytes = 2 * self.types[0].bytes().max(self.types[1].bytes());
        Need { threads: across.min(pieces), bytes: entries * entry_bytes }
    }

    /// Threads share the rows or, if those are few and long, each row in turn. Gives the threads
    /// across the rows, and those within one.
    fn sharing(self, threads: usize) -> [usize; 2] {
        let within = threads.min(self.length / PIECE);
        if self.rows < within { [1, within] } else { [threads, 1] }
    }

    /// If selection is used: the parts of a row, and the candidates that each has room for.
    fn selection(self, threads: usize) -> Option<(usize, usize)> {
        let room = 2 * self.count + GLANCE;
        let parts = threads.min(self.length / room).max(1);
        (self.count <= self.length / SELECTIVE).then_some((parts, room))
    }

    fn rows<K: Key, E: Entry, P: Pod + Send>(
        self,
        input: &[u8],
        output: &mut [u8],
        lent: &mut [u8],
        position: impl Fn(usize) -> P + Sync,
        workers: Workers,
    ) -> Result<()> {
        let Self { length, count, .. } = self;
        let (keys, output): (&[K], &mut [P]) = (cast_slice(input), cast_slice_mut(output));
        let [across, within] =
            self.sharing(workers.threads).map(|threads| Workers { threads, ..workers });
        let shares = self.need(workers.threads).divide(lent);
        let rows = rows_per_piece(length);
        let pieces = keys.chunks(rows * length).zip(output.chunks_mut(rows * count));
        let start = || shares.next();
        across.each_with(pieces, start, |kept, (keys, output)| {
            for (keys, output) in keys.chunks(length).zip(output.chunks_mut(count)) {
                let least: &[E] = match self.selection(within.threads) {
                    Some((parts, room)) => {
                        self.select(keys, kept.take(parts * room)?, room, within)
                    }
                    None => sort(keys, kept, within)?,
                };
                output.iter_mut().zip(least).for_each(|(to, from)| *to = position(from.position()));
            }
            Ok(())
        })
    }

    /// The row's `count` least entries, in order.
    fn select<'a, K: Key, E: Entry>(
        self,
        keys: &[K],
        candidates: &'a mut [E],
        room: usize,
        workers: Workers,
    ) -> &'a [E] {
        let Self { length, count, .. } = self;
        let parts = candidates.len() / room;
        workers.each(candidates.chunks_mut(room).enumerate(), |(part, candidates)| {
            let start = part * (length / parts);
            let end = if part + 1 == parts { length } else { start + length / parts };
            select_part(&keys[start..end], start, count, candidates);
        });
        for part in 1..parts {
            candidates.copy_within(part * room..part * room + count, part * count);
        }
        if parts > 1 {
            candidates[..parts * count].select_nth_unstable(count - 1);
        }
        candidates[..count].sort_unstable();
        &candidates[..count]
    }
}

/// Leaves the `count` least entries at the front of `candidates`. Keys within a bound pile up there,
/// and each time that it fills, the better half stays and the bound falls: linear time for any input.
fn select_part<K: Key, E: Entry>(keys: &[K], start: usize, count: usize, candidates: &mut [E]) {
    let prune = |candidates: &mut [E]| {
        let (_, worst, _) = candidates.select_nth_unstable(count - 1);
        keys[worst.position() - start]
    };
    vectorized!(simd => {
        let (mut bound, mut held) = (first_bound(keys, count), 0);
        let ((glances, rest), mut last) = (keys.as_chunks(), [K::MAX; GLANCE]);
        last[..rest.len()].copy_from_slice(rest);
        for number in 0..keys.len().div_ceil(GLANCE) {
            let (glance, real) = glances.get(number).map_or((&last, rest.len()), |it| (it, GLANCE));
            let mut hits = K::at_most(simd, glance, bound) & ((1 << real) - 1);
            while hits != 0 {
                let at = number * GLANCE + hits.trailing_zeros() as usize;
                candidates[held] = E::new(keys[at].into(), start + at);
                (held, hits) = (held + 1, hits & (hits - 1));
            }
            if held + GLANCE > candidates.len() {
                // A later key that equals the worst one loses to it.
                let lower = prune(&mut candidates[..held]).before();
                held = count;
                let Some(lower) = lower else { break };
                bound = lower;
            }
        }
        if held > count {
            prune(&mut candidates[..held]);
        }
    });
}

/// A key that `count` of the row's do not exceed. The least key of each lane is one such, and the
/// bound from those lets few others in.
#[inline(always)]
fn first_bound<K: Key>(keys: &[K], count: usize) -> K {
    if count > GLANCE {
        return K::MAX;
    }
    let mut least = [K::MAX; GLANCE];
    for glance in keys.as_chunks::<GLANCE>().0.iter().take(SAMPLED) {
        for (least, &key) in least.iter_mut().zip(glance) {
            *least = key.min(*least);
        }
    }
    let mut ranks = [0; GLANCE];
    for other in least {
        for (rank, &key) in ranks.iter_mut().zip(&least) {
            *rank += u32::from(other <= key);
        }
    }
    let enough = |(key, rank)| if rank >= count as u32 { key } else { K::MAX };
    least.into_iter().zip(ranks).map(enough).fold(K::MAX, K::min)
}

fn fill<K: Key, E: Entry>(keys: &[K], start: usize, entries: &mut [E]) {
    for (at, (entry, &key)) in entries.iter_mut().zip(keys).enumerate() {
        *entry = E::new(key.into(), start + at);
    }
}

/// All of the row's entries, in order.
fn sort<'a, K: Key, E: Entry>(keys: &[K], kept: &'a mut Room, workers: Workers) -> Result<&'a [E]> {
    let length = keys.len();
    // A byte in which all keys agree needs no pass.
    let varying = keys.iter().fold(0, |bits, &key| bits | (key.into() ^ keys[0].into()));
    let shifts = (0..u64::BITS).step_by(8).filter(|shift| (varying >> shift) as u8 != 0);
    if length < KEYS_PER_PASS * shifts.clone().count() {
        let entries: &mut [E] = kept.take(length)?;
        fill(keys, 0, entries);
        entries.sort_unstable();
        return Ok(entries);
    }
    let (mut from, mut to) = kept.take(2 * length)?.split_at_mut(length);
    let share = length.div_ceil(workers.threads);
    let parts = keys.chunks(share).zip(from.chunks_mut(share)).enumerate();
    workers.each(parts, |(part, (keys, entries))| fill(keys, part * share, entries));
    for shift in shifts {
        radix_pass(from, to, shift, workers);
        (from, to) = (to, from);
    }
    Ok(from)
}

/// Moves the entries into the order of one byte of their keys, keeping the order within each value.
fn radix_pass<E: Entry>(from: &[E], mut to: &mut [E], shift: u32, workers: Workers) {
    let digit = move |entry: E| usize::from((entry.key() >> shift) as u8);
    let parts = from.chunks(from.len().div_ceil(workers.threads));
    let mut counts = vec![[0; DIGITS]; parts.len()];
    workers.each(parts.clone().zip(&mut counts), |(part, counts)| {
        part.iter().for_each(|&entry| counts[digit(entry)] += 1);
    });
    // Each part gets a range of its own for each digit, so no two threads write the same place.
    let mut places: Vec<[_; DIGITS]> =
        counts.iter().map(|_| std::array::from_fn(|_| [].iter_mut())).collect();
    for digit in 0..DIGITS {
        for (places, counts) in places.iter_mut().zip(&counts) {
            places[digit] = to.split_off_mut(..counts[digit]).expect("counted").iter_mut();
        }
    }
    workers.each(parts.zip(&mut places), |(part, places)| {
        part.iter().for_each(|&entry| *places[digit(entry)].next().expect("counted") = entry);
    })
}
