//! Runs tensor-core code that has not run before, and bans its family if it hangs or faults.
//!
//! Either loses CUDA for the whole process, so the ban is for the next VM, and goes to the disk cache.
//! A hang can also end with the VM being killed. So the attempt is on disk before the launch.

use std::time::Duration;

use rexla_ptx::Family;
use rexla_runtime::{Error, Result, Stopwatch};

use super::{Loader, Rung};
use crate::cause::Cause;
use crate::events::Events;
use crate::exit;
use crate::store::{Key, Session};

/// Derived: over twice the longest that a kernel waits at a barrier before it gives up by itself.
const DEADLINE: Duration = Duration::from_secs(30);

/// The deadline grows with the work, at a rate that is guessed to be under a hundredth of the
/// slowest tensor cores'.
const FLOPS_A_SECOND: u64 = 50_000_000_000;

impl Loader {
    /// Why `family` may not be used on this model of card and this driver.
    pub(super) fn ban_of(&self, family: Family, session: &Session) -> Option<Error> {
        let abandoned = || {
            let text = "a VM ended while it was first trying one, so it is left out for a day";
            session.was_abandoned(self.attempt_key(family)).then(|| text.into())
        };
        self.recall(self.family_key("ban", family), &session.folder_only())
            .or_else(abandoned)
            .map(Error::Device)
    }

    pub(super) fn ban(&self, family: Family, fault: &str, session: &Session) {
        let reason = format!("{fault}, so {family} is banned until the disk cache is deleted");
        self.remember(self.family_key("ban", family), &reason, &session.folder_only());
    }

    /// Waits, with a deadline, for what `launch` gives the card to do. Gives the card's time for it.
    pub(super) fn supervise(
        &self,
        family: Family,
        flops: u64,
        session: &Session,
        launch: &dyn Fn() -> Result<()>,
    ) -> Result<Duration> {
        let context = &self.context;
        // After this wait, a fault is most likely the launch's.
        context.synchronize()?;
        let mut stopwatch = Events::new(context.clone());
        // An orderly exit lets the attempt end, so that it is not taken for a hang.
        let outcome = exit::unless_exiting(|| {
            let _attempt = session.begin_attempt(self.attempt_key(family));
            // Other threads may have queued long work meanwhile, which the deadline must not cover.
            let (before, launched) = (context.fence()?, stopwatch.lap(launch));
            let after = context.fence()?;
            before.wait()?;
            after.wait_within(DEADLINE + Duration::from_secs(flops / FLOPS_A_SECOND))?;
            launched
        });
        if let Err(lost) = context.usable()
            && matches!(lost.cause, Cause::ContextLost | Cause::KernelHung)
        {
            self.ban(family, &format!("one lost an earlier VM its GPU ({})", lost.detail), session);
            let lower = Rung::Native(family).below().map_or(family, Rung::family);
            return Err(Error::Device(format!(
                "{lost}. This happened in a new {family} kernel. The next VM avoids that family if \
                 it has the same disk cache, or REXLA_CUDA_MATMUL={lower}"
            )));
        }
        outcome?;
        Ok(stopwatch.take_laps()?.iter().map(|lap| lap.end - lap.start).sum())
    }

    /// The number is the version of the attempt's file.
    fn attempt_key(&self, family: Family) -> Key {
        self.family_key("attempt 1", family)
    }

    fn family_key(&self, kind: &str, family: Family) -> Key {
        self.store.key(kind, format!("{}\n{family}", self.context.card.name).as_bytes())
    }
}
