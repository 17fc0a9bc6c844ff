//! All the keys of a row in order, by a radix sort or, if they are few, by comparisons.

use rexla_host::{Result, Room, Workers};

use super::entry::{Entry, Key};

const DIGITS: usize = 1 << u8::BITS;

/// The radix sort beats comparisons once a row has this many keys for each pass that it needs.
const KEYS_PER_PASS: usize = 256;

/// All of the row's entries, in order.
pub(super) fn sort<'a, K: Key, E: Entry>(
    keys: &[K],
    kept: &'a mut Room,
    workers: Workers,
) -> Result<&'a [E]> {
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

fn fill<K: Key, E: Entry>(keys: &[K], start: usize, entries: &mut [E]) {
    for (at, (entry, &key)) in entries.iter_mut().zip(keys).enumerate() {
        *entry = E::new(key.into(), start + at);
    }
}
