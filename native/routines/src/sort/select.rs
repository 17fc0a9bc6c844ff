//! Top-k in one pass, by threshold filtering: SIMD comparisons discard nearly all keys, and
//! quickselect prunes the few that pass.

use rexla_host::interrupt::paced;
use rexla_host::{Level, vectorized};

use super::entry::{BLOCK, Entry, Key};

/// The blocks that are sampled for the first threshold. Guessed.
const SAMPLED_BLOCKS: usize = 64;

/// Leaves the `count` smallest entries at the front of `candidates`. Keys within the bound collect
/// there. Each time that it fills, the better half stays and the bound falls, so the time is linear
/// for any input.
pub(super) fn select_part<K: Key, E: Entry>(
    level: Level,
    keys: &[K],
    start: usize,
    count: usize,
    candidates: &mut [E],
) {
    let prune = |candidates: &mut [E]| {
        let (_, worst, _) = candidates.select_nth_unstable(count - 1);
        keys[worst.position() - start]
    };
    vectorized!(level, simd => {
        let (mut bound, mut held) = (first_bound(keys, count), 0);
        let ((blocks, rest), mut last) = (keys.as_chunks(), [K::MAX; BLOCK]);
        last[..rest.len()].copy_from_slice(rest);
        for number in paced(0..keys.len().div_ceil(BLOCK), BLOCK) {
            let (block, real) = blocks.get(number).map_or((&last, rest.len()), |it| (it, BLOCK));
            let mut hits = K::at_most(simd, block, bound) & ((1 << real) - 1);
            while hits != 0 {
                let at = number * BLOCK + hits.trailing_zeros() as usize;
                candidates[held] = E::new(keys[at].into(), start + at);
                (held, hits) = (held + 1, hits & (hits - 1));
            }
            if held + BLOCK > candidates.len() {
                // A later key that equals the worst one loses to it.
                let lower = prune(&mut candidates[..held]).predecessor();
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

/// An upper bound on the `count`th smallest key: the `count`th smallest of the lanes' minima over a
/// sample.
#[inline(always)]
fn first_bound<K: Key>(keys: &[K], count: usize) -> K {
    if count > BLOCK {
        return K::MAX;
    }
    let mut minima = [K::MAX; BLOCK];
    for block in keys.as_chunks::<BLOCK>().0.iter().take(SAMPLED_BLOCKS) {
        for (minima, &key) in minima.iter_mut().zip(block) {
            *minima = key.min(*minima);
        }
    }
    let mut ranks = [0; BLOCK];
    for other in minima {
        for (rank, &key) in ranks.iter_mut().zip(&minima) {
            *rank += u32::from(other <= key);
        }
    }
    let enough = |(key, rank)| if rank >= count as u32 { key } else { K::MAX };
    minima.into_iter().zip(ranks).map(enough).fold(K::MAX, K::min)
}
