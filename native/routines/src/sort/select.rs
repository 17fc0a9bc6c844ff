//! The few least keys of a row, in one pass.

use rexla_host::vectorized;

use super::entry::{Entry, GLANCE, Key};

/// The glances that give selection its first bound.
const SAMPLED: usize = 64;

/// Leaves the `count` least entries at the front of `candidates`. Keys within a bound pile up there,
/// and each time that it fills, the better half stays and the bound falls: linear time for any input.
pub(super) fn select_part<K: Key, E: Entry>(
    keys: &[K],
    start: usize,
    count: usize,
    candidates: &mut [E],
) {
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
