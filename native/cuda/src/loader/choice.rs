//! Which schedule a kernel runs with on one rung of the ladder: one that has passed its check on this
//! card, and the fastest of several if the kernel is large.
//!
//! A kernel's variants give the same bits, and a lower rung other ones. So the first variant's verdict
//! alone decides between the two, and timing cannot change a result.

use std::collections::HashMap;
use std::sync::Arc;

use rexla_ir::Kernel;
use rexla_ptx::{DEADLOCK_TIMEOUT, Family, Options, Probe, Variant};
use rexla_runtime::{Error, Result};

use super::{Job, Loaded, Loader, Order, Rung, Source, check, timing};
use crate::launch::Launches;
use crate::store::{Key, Session};

/// A kernel with fewer operations takes some microseconds, which is less than compiling another
/// schedule could ever save. Guessed.
const WORTH_TIMING: u64 = 1 << 31;

/// The operations from which a kernel is timed, by `REXLA_CUDA_TUNING`.
fn timed_from() -> Result<u64> {
    match std::env::var("REXLA_CUDA_TUNING").unwrap_or_default().as_str() {
        "" | "on" => Ok(WORTH_TIMING),
        "all" => Ok(0),
        "off" => Ok(u64::MAX),
        other => {
            Err(Error::Invalid(format!("REXLA_CUDA_TUNING must be on, off or all, got: {other}")))
        }
    }
}

/// The variants of one source that are in question.
struct Candidates {
    /// The highest rung that has a schedule for the source.
    rung: Rung,
    /// Those to check. Without a sound first one, none is used.
    checked: Vec<Variant>,
    /// Those to load, of which the fastest is kept. `None` is the one schedule off the tensor cores.
    loaded: Vec<Option<Variant>>,
    /// Where the outcome of timing them goes.
    timed: Option<Key>,
}

/// A probe that has not run on this card, and where its verdict goes.
struct Pending {
    probe: Probe,
    source: Source,
    key: Key,
}

/// By a probe's variant, why the variants that it stands for may not be used.
type Verdicts = HashMap<Variant, Result<()>>;

impl Loader {
    /// For each position in the order and its ceiling, the rung that was tried and what came of it.
    pub(super) fn choose(
        &self,
        order: Order,
        wanted: &[(usize, Rung)],
        session: &Session,
    ) -> Result<Vec<(Rung, Loaded)>> {
        let (Order { sources, watch }, timed_from) = (order, timed_from()?);
        let candidates = |&(at, ceiling): &(usize, Rung)| {
            self.candidates(&sources[at], ceiling, timed_from, session)
        };
        let mut all: Vec<Candidates> = wanted.iter().map(candidates).collect();
        let mut bans = self.bans(&all, session);
        for banned in all.iter_mut().filter(|one| bans.contains_key(&one.rung.family())) {
            (banned.checked, banned.loaded) = Default::default();
        }
        let checked = all.iter().flat_map(|one| &one.checked);
        let probes: HashMap<Variant, Probe> = checked.map(|&it| (it, it.probe())).collect();
        let (mut verdicts, unknown) = self.known_verdicts(&probes, session)?;

        // The probes compile beside the kernels, which nearly always turn out to be wanted.
        let mut jobs: Vec<Job> = unknown.iter().flat_map(|it| self.probe_jobs(it)).collect();
        for (&(at, ceiling), candidates) in wanted.iter().zip(&all) {
            let options = |&variant| Options { variant, ..self.options };
            let job = |options| Job { source: &sources[at], ceiling, options };
            jobs.extend(candidates.loaded.iter().map(options).map(job));
        }
        let mut programs = self.attempt(&jobs, order, session)?.into_iter();
        watch.begin("checking kernels on the card", unknown.len());
        for pending in &unknown {
            let pair = programs.by_ref().take(2).collect::<Vec<_>>();
            let pair = pair.into_iter().filter_map(Result::transpose).collect();
            verdicts.insert(pending.probe.variant, self.judge(pending, pair, session)?);
            watch.finish_part();
        }

        // Only a check can have led to another ban, and looking for one reads the disk.
        if !unknown.is_empty() {
            bans.extend(self.bans(&all, session));
        }
        let verdict = |variant: &Variant| verdicts[&probes[variant].variant].clone();
        let choose = |(&(at, _), candidates): (&(usize, Rung), &Candidates)| {
            let Candidates { rung, checked, loaded, timed } = candidates;
            let mut own: Vec<Loaded> = programs.by_ref().take(loaded.len()).collect();
            if let Some(ban) = bans.get(&rung.family()) {
                return Ok((*rung, Err(ban.clone())));
            }
            let mut needed = checked.iter().take(1).chain(&loaded[0]);
            if let Err(fault) = needed.try_for_each(verdict) {
                return Ok((*rung, Err(fault)));
            }
            let (Source::Kernel(kernel), Some(key), Ok(_)) = (&sources[at], timed, &own[0]) else {
                return Ok((*rung, own.swap_remove(0)));
            };
            let sound = loaded.iter().flatten().zip(own).filter(|(it, _)| verdict(it).is_ok());
            let sound = sound.filter_map(|(&variant, program)| Some((variant, program.ok()??)));
            Ok((
                *rung,
                self.refusable(self.autotune(kernel, sound.collect(), *key, session).map(Some))?,
            ))
        };
        watch.begin("timing schedules on the card", wanted.len());
        wanted.iter().zip(&all).map(choose).inspect(|_| watch.finish_part()).collect()
    }

    fn candidates(
        &self,
        source: &Source,
        ceiling: Rung,
        timed_from: u64,
        session: &Session,
    ) -> Candidates {
        let rung = if ceiling == Rung::Portable { ceiling } else { Rung::Native(Family::Fma) };
        let plain = Candidates { rung, checked: Vec::new(), loaded: vec![None], timed: None };
        let Source::Kernel(kernel) = source else { return plain };
        let mut checked = rexla_ptx::variants(kernel, &ceiling.limit(self.gpu));
        let Some(&first) = checked.first() else { return plain };
        if kernel.flops() < timed_from {
            checked.truncate(1);
        }
        let (rung, mut loaded, mut timed) = (Rung::Native(first.family()), checked.clone(), None);
        if checked.len() > 1 {
            let names: Vec<String> = checked.iter().map(Variant::to_string).collect();
            let content = format!("{}\n{kernel}\n{names:?}", self.context.card.name);
            let key = self.store.key("fastest by events", content.as_bytes());
            let known = self.recall(key, session);
            match known.and_then(|known| names.iter().position(|name| *name == known)) {
                Some(at) => (loaded, checked) = (vec![checked[at]], vec![first, checked[at]]),
                None => timed = Some(key),
            }
        }
        Candidates { rung, checked, loaded: loaded.into_iter().map(Some).collect(), timed }
    }

    /// The families among `all` that may not be used, and why.
    fn bans(&self, all: &[Candidates], session: &Session) -> HashMap<Family, Error> {
        let is_wanted = |family: &Family| all.iter().any(|one| one.rung.family() == *family);
        let families = [Family::Mma, Family::Wgmma].into_iter().filter(is_wanted);
        families.filter_map(|family| Some((family, self.ban_of(family, session)?))).collect()
    }

    /// The verdicts that are on record, and the distinct probes that have none.
    fn known_verdicts(
        &self,
        probes: &HashMap<Variant, Probe>,
        session: &Session,
    ) -> Result<(Verdicts, Vec<Pending>)> {
        let distinct: HashMap<Variant, &Probe> =
            probes.values().map(|it| (it.variant, it)).collect();
        let (mut verdicts, mut unknown) = (Verdicts::new(), Vec::new());
        for (variant, probe) in distinct {
            let source = Source::Kernel(Arc::new(probe.kernel.clone()));
            // A verdict holds for one text on one model of card.
            let emitted = self.emit(self.probe_job(&source, variant))?;
            let texts = emitted.iter().flat_map(|all| &all.launches).map(|launch| &launch.text[..]);
            let content: String = [&self.context.card.name[..]].into_iter().chain(texts).collect();
            let key = self.store.key("verdict", content.as_bytes());
            match self.recall(key, session) {
                Some(fault) => drop(verdicts.insert(variant, verdict(fault))),
                None => unknown.push(Pending { probe: probe.clone(), source, key }),
            }
        }
        Ok((verdicts, unknown))
    }

    fn probe_job<'a>(&self, source: &'a Source, variant: Variant) -> Job<'a> {
        let options = Options { variant: Some(variant), exits_on_deadlock: true, ..self.options };
        Job { source, ceiling: self.top(), options }
    }

    /// The probe with its schedule, and with the portable one.
    fn probe_jobs<'a>(&self, Pending { probe, source, .. }: &'a Pending) -> [Job<'a>; 2] {
        let portable = Job { source, ceiling: Rung::Portable, options: self.options };
        [self.probe_job(source, probe.variant), portable]
    }

    /// Runs a probe's two programs. A refusal by the driver may pass, so it is not remembered.
    fn judge(
        &self,
        Pending { probe, key, .. }: &Pending,
        programs: Result<Vec<Launches>>,
        session: &Session,
    ) -> Result<Result<()>> {
        let family = probe.variant.family();
        if let Some(ban) = self.ban_of(family, session) {
            return Ok(Err(ban));
        }
        let supervise =
            |launch: &dyn Fn() -> Result<()>| self.supervise(family, 0, session, launch);
        let check = |programs: Vec<Launches>| {
            check::run(&self.context, probe, [&programs[0], &programs[1]], supervise)
        };
        let (fault, time) = match self.refusable(programs.and_then(check))? {
            Ok(outcome) => outcome,
            Err(refusal) => return Ok(Err(refusal)),
        };
        if fault.is_some() && time >= DEADLOCK_TIMEOUT {
            self.ban(family, &format!("{} deadlocked in its check", probe.variant), session);
        }
        let blame = |fault| format!("{} failed its check: {fault}", probe.variant);
        let fault = fault.map(blame).unwrap_or_default();
        self.remember(*key, &fault, session);
        Ok(verdict(fault))
    }

    /// The fastest of `sound`. Fails if the driver refuses the first.
    fn autotune(
        &self,
        kernel: &Kernel,
        mut sound: Vec<(Variant, Launches)>,
        key: Key,
        session: &Session,
    ) -> Result<Launches> {
        let programs: Vec<&Launches> = sound.iter().map(|(_, program)| program).collect();
        let family = sound[0].0.family();
        let time = |at: usize, launch: &dyn Fn() -> Result<()>| match self.supervise(
            family,
            kernel.flops(),
            session,
            launch,
        ) {
            Err(error) if at > 0 && self.is_refusal(&error) => Ok(std::time::Duration::MAX),
            outcome => outcome,
        };
        let fastest = timing::fastest(&self.context, kernel, &programs, time)?;
        let (variant, program) = sound.swap_remove(fastest.unwrap_or(0));
        if fastest.is_some() {
            tracing::debug!("{variant} is the fastest of {} schedules", sound.len() + 1);
            self.remember(key, &variant.to_string(), session);
        }
        Ok(program)
    }
}

/// A stored verdict is the fault that a check found, or an empty text.
pub(super) fn verdict(fault: String) -> Result<()> {
    if fault.is_empty() { Ok(()) } else { Err(Error::Device(fault)) }
}
