//! A full sort of one row. An LSD radix sort takes a byte of the keys in each pass, so it is
//! linear, and threads can share a pass through per-thread histograms. Short rows use a comparison
//! sort.

use rexla_host::interrupt::{CHECKPOINT_ELEMENTS, pieces, pieces_mut};
use rexla_host::{Result, Scratch, Workers};

use super::entry::{Entry, Key};

const DIGITS: usize = 1 << u8::BITS;

/// The radix sort is used once a row has this many keys for each pass that it needs. Guessed: about
/// one key for each bucket.
const KEYS_PER_PASS: usize = 256;

/// All of the row's entries, in order.
pub(super) fn sort<'a, K: Key, E: Entry>(
    keys: &[K],
    scratch: &'a mut Scratch,
    workers: Workers,
) -> Result<&'a [E]> {
    let length = keys.len();
    // A byte in which all keys agree needs no pass.
    let differing =
        |part: &[K]| part.iter().fold(0, |bits, &key| bits | (key.into() ^ keys[0].into()));
    let varying = match length {
        ..=CHECKPOINT_ELEMENTS => differing(keys),
        _ => pieces(keys).fold(0, |bits, piece| bits | differing(piece)),
    };
    let shifts = (0..u64::BITS).step_by(8).filter(|shift| (varying >> shift) as u8 != 0);
    if length < KEYS_PER_PASS * shifts.clone().count() {
        let entries: &mut [E] = scratch.resize(length)?;
        fill(keys, 0, entries);
        entries.sort_unstable();
        return Ok(entries);
    }
    let (mut from, mut to) = scratch.resize(2 * length)?.split_at_mut(length);
    let share = length.div_ceil(workers.threads);
    let parts = keys.chunks(share).zip(from.chunks_mut(share)).enumerate();
    workers.each(parts, |(part, (keys, entries))| {
        for (number, entries) in pieces_mut(entries).enumerate() {
            let start = number * CHECKPOINT_ELEMENTS;
            fill(&keys[start..], part * share + start, entries);
        }
    });
    // The first pass writes in 256 places, so it could fault in as many huge pages between two
    // checkpoints.
    workers.each(to.chunks_mut(CHECKPOINT_ELEMENTS), |piece| piece[0] = E::new(0, 0));
    for shift in shifts {
        radix_pass(from, to, shift, workers);
        (from, to) = (to, from);
    }
    Ok(from)
}

/// A stable counting sort by one byte of the keys.
fn radix_pass<E: Entry>(from: &[E], mut to: &mut [E], shift: u32, workers: Workers) {
    let digit = move |entry: E| usize::from((entry.key() >> shift) as u8);
    let parts = from.chunks(from.len().div_ceil(workers.threads));
    let mut counts = vec![[0; DIGITS]; parts.len()];
    workers.each(parts.clone().zip(&mut counts), |(part, counts)| {
        for piece in pieces(part) {
            piece.iter().for_each(|&entry| counts[digit(entry)] += 1);
        }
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
        for piece in pieces(part) {
            piece.iter().for_each(|&entry| *places[digit(entry)].next().expect("counted") = entry);
        }
    })
}

fn fill<K: Key, E: Entry>(keys: &[K], start: usize, entries: &mut [E]) {
    for (at, (entry, &key)) in entries.iter_mut().zip(keys).enumerate() {
        *entry = E::new(key.into(), start + at);
    }
}
