//! A rank sort of short rows, with a row in each SIMD lane. A key's place is the number of keys that
//! precede it. That is quadratic, but it has no branch to mispredict and no set-up for each row.

use rexla_host::{Level, vectorized};

use super::entry::{BLOCK, Key};

/// The longest row. Guessed: the sorting network catches up at about this length.
const MAX_LENGTH: usize = 32;

/// Whether it beats sorting each row by itself. It takes as long for one row as for a block of them.
pub(super) fn suits<K: Key>(rows: usize, length: usize) -> bool {
    let words = length * size_of::<K>() / size_of::<u32>();
    rows > 1 && words * BLOCK <= MAX_LENGTH * rows.min(BLOCK)
}

/// Writes the positions of each row's `count` smallest keys, for rows that it [`suits`].
pub(super) fn sort_rows<K: Key, P>(
    level: Level,
    keys: &[K],
    [length, count]: [usize; 2],
    output: &mut [P],
    position: impl Fn(usize) -> P,
) {
    let mut columns = [[K::MAX; BLOCK]; MAX_LENGTH];
    let (columns, mut places) = (&mut columns[..length], [[0u8; BLOCK]; MAX_LENGTH]);
    // The inner loops run over the lanes, since a row may be too short to pay for a loop.
    vectorized!(level, simd => {
        for (rows, output) in keys.chunks(BLOCK * length).zip(output.chunks_mut(BLOCK * count)) {
            for (at, column) in columns.iter_mut().enumerate() {
                for (lane, key) in column.iter_mut().enumerate() {
                    let Some(&found) = rows.get(lane * length + at) else { break };
                    *key = found;
                }
            }
            for at in 0..length {
                let ranks = K::ranks(simd, &columns[..at], &columns[at], &columns[at + 1..]);
                for (lane, rank) in ranks.into_iter().enumerate() {
                    // The remainder changes nothing, and spares a bounds check.
                    places[rank.into() as usize % MAX_LENGTH][lane] = at as u8;
                }
            }
            for (rank, places) in places[..count].iter().enumerate() {
                for (lane, &at) in places.iter().enumerate() {
                    let Some(to) = output.get_mut(lane * count + rank) else { break };
                    *to = position(at.into());
                }
            }
        }
    });
}
