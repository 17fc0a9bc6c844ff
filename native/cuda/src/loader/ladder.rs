//! The ladder of fallbacks: `wgmma`, `mma`, FMA, and last only what the oldest card has.
//!
//! A tuned kernel rests on assumptions about a card, a driver and its assembler. Whichever of them
//! is wrong, the kernel moves one rung down, and the user loses some speed and gets one warning.
//! Below the last rung, a routine that has a check still has the host.

use std::collections::HashSet;
use std::fmt;

use parking_lot::Mutex;
use rexla_ptx::{Family, Gpu, SharedScores};
use rexla_runtime::{Error, Result};

use super::{Loader, Order, Source};
use crate::launch::Launches;
use crate::store::Session;

/// Bounds the memory of the record. A few causes say all that there is to say. Guessed.
const MAX_CAUSES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rung {
    /// FMA with the instructions and the shared memory of the oldest card.
    Portable,
    Native(Family),
}

impl Rung {
    pub fn below(self) -> Option<Self> {
        match self {
            Self::Native(Family::Wgmma) => Some(Self::Native(Family::Mma)),
            Self::Native(Family::Mma) => Some(Self::Native(Family::Fma)),
            Self::Native(Family::Fma) => Some(Self::Portable),
            Self::Portable => None,
        }
    }

    pub fn family(self) -> Family {
        match self {
            Self::Native(family) => family,
            Self::Portable => Family::Fma,
        }
    }

    /// The card without the families above this rung.
    pub fn limit(self, gpu: Gpu) -> Gpu {
        Gpu { max_family: self.family(), ..gpu }
    }
}

impl fmt::Display for Rung {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Native(family) => family.fmt(f),
            Self::Portable => f.write_str("portable"),
        }
    }
}

/// The highest family that `REXLA_CUDA_MATMUL` allows.
pub(super) fn max_family() -> Result<Family> {
    let Some(value) = std::env::var_os("REXLA_CUDA_MATMUL").filter(|it| !it.is_empty()) else {
        return Ok(Family::Wgmma);
    };
    Family::ALL.into_iter().find(|family| value == family.name()).ok_or_else(|| {
        Error::Invalid(format!("REXLA_CUDA_MATMUL must be wgmma, mma or fma, got: {value:?}"))
    })
}

/// A source's code on one rung.
pub(super) struct Form {
    pub rung: Rung,
    pub launches: Launches,
}

/// The rungs that a device's kernels have had to leave, and why.
#[derive(Default)]
pub(crate) struct Fallbacks(Mutex<Vec<(Rung, String)>>);

impl Fallbacks {
    pub fn causes(&self) -> Vec<String> {
        self.0.lock().iter().map(|(_, cause)| cause.clone()).collect()
    }
}

/// The kernels on the tensor cores that share their scores with one that is not. They must follow it
/// down, since the two would round those scores differently.
fn out_of_step(sources: &[Source], forms: &[Option<Form>]) -> Vec<usize> {
    let sharing = sources.iter().zip(forms).enumerate().filter_map(|(at, (source, form))| {
        let Source::Kernel(kernel) = source else { return None };
        Some((at, SharedScores::of(kernel)?, form.as_ref()?.rung.family()))
    });
    let (plain, tensor): (Vec<_>, Vec<_>) = sharing.partition(|it| it.2 == Family::Fma);
    let plain: HashSet<SharedScores> = plain.into_iter().map(|it| it.1).collect();
    tensor.into_iter().filter(|it| plain.contains(&it.1)).map(|it| it.0).collect()
}

impl Loader {
    pub(super) fn top(&self) -> Rung {
        Rung::Native(self.gpu.max_family)
    }

    /// Each source on the highest rung, from `ceiling` down, on which it works. `None` is a routine
    /// that runs on the host. Fails with the refusal of a portable form that the host cannot replace.
    pub(super) fn descend(
        &self,
        order: Order,
        ceiling: Rung,
        session: &Session,
    ) -> Result<Vec<Option<Form>>> {
        let mut forms: Vec<Option<Form>> = order.sources.iter().map(|_| None).collect();
        let mut first_refusals: Vec<Option<(Rung, Error)>> = vec![None; forms.len()];
        let mut pending: Vec<(usize, Rung)> = (0..forms.len()).map(|at| (at, ceiling)).collect();
        while !pending.is_empty() {
            let outcomes = self.choose(order, &pending, session)?;
            for ((at, _), (rung, loaded)) in std::mem::take(&mut pending).into_iter().zip(outcomes)
            {
                let probe = self.routine_probe(&order.sources[at]);
                let loaded = match (loaded, &probe) {
                    (Ok(launches), Some(probe)) => {
                        self.refusable(self.check_routine(probe, rung, session))?.map(|()| launches)
                    }
                    (loaded, _) => loaded,
                };
                match (loaded, rung.below()) {
                    (Ok(launches), _) => {
                        forms[at] = launches.map(|launches| Form { rung, launches });
                        if let Some((left, refusal)) = &first_refusals[at] {
                            self.report(*left, rung, refusal);
                        }
                    }
                    (Err(refusal), Some(below)) => {
                        first_refusals[at].get_or_insert((rung, refusal));
                        pending.push((at, below));
                    }
                    // A program that is loaded already has been planned as launches.
                    (Err(refusal), None) if probe.is_some() && ceiling == self.top() => {
                        self.report_host(&refusal);
                    }
                    (Err(refusal), None) => return Err(refusal),
                }
            }
            if pending.is_empty() {
                let followers = out_of_step(order.sources, &forms);
                pending.extend(followers.into_iter().map(|at| (at, Rung::Native(Family::Fma))));
            }
        }
        Ok(forms)
    }

    /// Records that a kernel has left a rung, and warns if it is the first to leave that one.
    pub(super) fn report(&self, left: Rung, reached: Rung, refusal: &Error) {
        let kind = if left.family() == Family::Fma { "tuned".into() } else { left.to_string() };
        let card = &self.context.card.name;
        let cause = format!(
            "a {kind} kernel cannot be used on the {card}, so a slower {reached} one runs instead. \
             The cause: {refusal}"
        );
        self.record(left, cause);
    }

    /// The same for a routine that has left the last rung.
    fn report_host(&self, refusal: &Error) {
        let card = &self.context.card.name;
        let cause = format!(
            "a routine's kernels cannot be used on the {card}, so it runs on the host instead, \
             which is slower. The cause: {refusal}"
        );
        self.record(Rung::Portable, cause);
    }

    fn record(&self, left: Rung, cause: String) {
        let mut known = self.fallbacks.0.lock();
        let is_first = known.iter().all(|(rung, _)| *rung != left);
        if is_first {
            tracing::warn!("{cause}\nThis is logged once.");
        }
        if is_first || (known.len() < MAX_CAUSES && known.iter().all(|(_, it)| *it != cause)) {
            known.push((left, cause));
        }
    }
}
