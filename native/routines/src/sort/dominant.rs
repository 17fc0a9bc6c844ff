//! A full sort of a row in which nearly all keys are one value, as when a top-k has masked the rest of a
//! vocabulary. Equal keys are in their order already, so only the others are sorted.

use rexla_host::interrupt::{paced, pieces_mut, zip_paced};
use rexla_host::vector::Simd;
use rexla_host::{Level, vectorized};

use super::entry::{BLOCK, Entry, Key};
use super::sort_entries;

/// Shorter rows would not repay the sample. Guessed.
const MIN_LENGTH: usize = 512;

/// The keys that are sampled, and how many of them may differ. Guessed.
const SAMPLES: usize = 32;
const MAX_OTHER_SAMPLES: usize = 2;

/// The others are sorted without vectors, which pays for up to one key in this many. Guessed.
const MIN_RATIO: usize = 16;

/// Writes the positions of the smallest keys, in order, or gives `false` if no key is that common.
/// `scratch` has an entry for each key.
pub(super) fn sort_row<K: Key, E: Entry, P>(
    level: Level,
    keys: &[K],
    scratch: &mut [E],
    output: &mut [P],
    position: impl Fn(usize) -> P,
) -> bool {
    let Some(common) = sample(keys) else { return false };
    let room = &mut scratch[..keys.len() / MIN_RATIO + BLOCK];
    let Some(others) = vectorized!(level, simd => collect_others(simd, keys, common, room)) else {
        return false;
    };
    // By position, the others part the runs of the common key.
    let lower = others.iter().filter(|it| keys[it.position()] < common).count().min(output.len());
    let (mut rest, mut start) = (&mut output[lower..], 0);
    for end in paced(others.iter().map(|it| it.position()).chain([keys.len()]), 1) {
        let run;
        (run, rest) = rest.split_at_mut((end - start).min(rest.len()));
        for piece in pieces_mut(run) {
            vectorized!(level, _ => for (at, to) in piece.iter_mut().enumerate() {
                *to = position(start + at);
            });
            start += piece.len();
        }
        start = end + 1;
    }
    sort_entries(others);
    zip_paced(rest, &others[lower..], |to, from| *to = position(from.position()));
    zip_paced(&mut output[..lower], others, |to, from| *to = position(from.position()));
    true
}

/// The key that nearly all of an evenly spaced sample have.
fn sample<K: Key>(keys: &[K]) -> Option<K> {
    let spacing = (keys.len() >= MIN_LENGTH).then_some(keys.len() / SAMPLES)?;
    let samples = || keys.iter().copied().step_by(spacing).take(SAMPLES);
    let is_common = |key: &K| samples().filter(|it| it != key).nth(MAX_OTHER_SAMPLES).is_none();
    samples().take(MAX_OTHER_SAMPLES + 1).find(is_common)
}

/// The entries of the keys that are not `common`, unless they are too many for `room`.
#[inline(always)]
fn collect_others<'a, S: Simd, K: Key, E: Entry>(
    simd: S,
    keys: &[K],
    common: K,
    room: &'a mut [E],
) -> Option<&'a mut [E]> {
    let ((blocks, rest), mut last) = (keys.as_chunks(), [common; BLOCK]);
    last[..rest.len()].copy_from_slice(rest);
    let mut held = 0;
    for number in paced(0..=blocks.len(), BLOCK) {
        let mut others = K::differ(simd, blocks.get(number).unwrap_or(&last), common);
        while others != 0 {
            let at = number * BLOCK + others.trailing_zeros() as usize;
            *room.get_mut(held)? = E::new(keys[at].into(), at);
            (held, others) = (held + 1, others & (others - 1));
        }
    }
    Some(&mut room[..held])
}
