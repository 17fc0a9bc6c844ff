//! Autotuning: times the schedules of one kernel against each other, on operands of its real size.
//!
//! The verdict is kept on disk, so it must not be noise. Times come from events on the card, and the
//! programs take turns until the card, whose clock is low after idling, has stopped speeding up.

use std::time::Duration;

use rexla_ir::Kernel;
use rexla_runtime::{Error, Result};

use super::trial::{Layout, Trial};
use crate::context::Context;
use crate::launch::Launches;

/// The most memory that a trial takes, and the largest part of what is free. Guessed.
const MAX_BYTES: u64 = 2 << 30;
const PART_OF_FREE: u64 = 4;

/// Launches are timed in batches of about this long, beside which the delay of the first is small.
/// Guessed.
const BATCH: Duration = Duration::from_millis(1);
const MAX_LAUNCHES: u128 = 64;

/// The rounds in a row that must improve no program's time. Guessed.
const STEADY_ROUNDS: usize = 2;

/// No round starts after the card has spent this long. Guessed: about one kernel's compilation.
const BUDGET: Duration = Duration::from_millis(100);

/// A time must be under this part of another to count as better, so that noise does not overrule the
/// emitter's estimate. Guessed.
const MARGIN: f64 = 0.97;

/// The position of the fastest program, or `None` if the card has too little room to find out.
/// `time` gives the card's time for some launches of the program at a position.
pub(super) fn fastest(
    context: &Context,
    kernel: &Kernel,
    programs: &[&Launches],
    time: impl Fn(usize, &dyn Fn() -> Result<()>) -> Result<Duration>,
) -> Result<Option<usize>> {
    let layout = Layout::new(kernel, programs);
    if layout.bytes as u64 > MAX_BYTES.min(context.free_memory()? / PART_OF_FREE) {
        return Ok(None);
    }
    let trial = match Trial::new(context, &layout) {
        Err(Error::OutOfMemory { .. }) => return Ok(None),
        trial => trial?,
    };
    // Such bytes make an ordinary number in every type. Zeros would let the card run faster than it does.
    let mut rng = fastrand::Rng::with_seed(1);
    trial.fill(&(0..1 << 16).map(|_| rng.u8(0x38..0x40)).collect::<Vec<_>>())?;
    race(programs.len(), |at, launches| time(at, &|| trial.launch(programs[at], launches)))
        .map(Some)
}

/// `time` takes a program's position and a number of launches. A refused one takes for ever.
fn race(count: usize, mut time: impl FnMut(usize, u32) -> Result<Duration>) -> Result<usize> {
    // A first launch also loads the code and fills the caches, so it only sets the size of a batch.
    let mut first = Vec::new();
    for at in 0..count {
        first.push(time(at, 1)?);
        if first[0] > BUDGET {
            return Ok(0);
        }
    }
    let quickest = first.iter().min().map_or(1, |it| it.as_nanos().max(1));
    let launches = (BATCH.as_nanos() / quickest).clamp(1, MAX_LAUNCHES) as u32;
    let runners: Vec<usize> = (0..count).filter(|&at| first[at] != Duration::MAX).collect();
    let (mut best, mut spent, mut steady) = (vec![f64::INFINITY; count], Duration::ZERO, 0);
    while steady < STEADY_ROUNDS && spent < BUDGET {
        steady += 1;
        for &at in &runners {
            let lap = time(at, launches)?;
            spent = spent.saturating_add(lap);
            if lap.as_secs_f64() < best[at] * MARGIN {
                steady = 0;
            }
            best[at] = best[at].min(lap.as_secs_f64());
        }
    }
    Ok((1..count).fold(0, |winner, at| if best[at] < best[winner] * MARGIN { at } else { winner }))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The winner on a card that is `slowdown` times slower in its nth batch.
    fn winner(micros: &[u64], slowdown: impl Fn(u32) -> f64) -> usize {
        let mut batch = 0;
        let time = |at: usize, launches: u32| {
            batch += 1;
            Ok((Duration::from_micros(micros[at]) * launches).mul_f64(slowdown(batch)))
        };
        race(micros.len(), time).unwrap()
    }

    #[test]
    fn a_later_schedule_wins_only_by_a_clear_margin() {
        let all: [&[u64]; 4] = [&[100, 99, 98], &[100, 90, 89], &[100, 120, 80], &[5]];
        assert_eq!(all.map(|micros| winner(micros, |_| 1.0)), [0, 1, 2, 0]);
    }

    #[test]
    fn a_card_that_is_still_speeding_up_does_not_favour_the_last() {
        let cold = |batch| (4.0 * 0.93f64.powi(batch as i32)).max(1.0);
        assert_eq!(winner(&[100, 103, 106], cold), 0);
    }

    #[test]
    fn a_refused_schedule_is_tried_once_and_loses() {
        let mut tries = 0;
        let time = |at: usize, launches: u32| {
            tries += usize::from(at == 1);
            Ok([200, 0, 100].map(Duration::from_micros)[at] * launches)
                .map(|lap| if at == 1 { Duration::MAX } else { lap })
        };
        assert_eq!((race(3, time), tries), (Ok(2), 1));
    }
}
