//! Which schedule a kernel runs with: a specialised one that has passed its check on this card, the
//! fastest of several if the kernel is large, and else the portable one.
//!
//! A kernel's variants give the same bits, and the portable schedule other ones. So the first variant's
//! verdict alone decides between the two, and neither timing nor a cache can change a result.

use std::collections::HashMap;

use rexla_ir::Kernel;
use rexla_ptx::{Options, Probe, Variant};
use rexla_runtime::{Error, Program, Result};

use super::{Job, Loaded, Loader, Order, Source, check, timing};
use crate::store::{Key, Session, Value};

/// A kernel with fewer operations takes some microseconds, which is less than compiling another
/// schedule could ever save.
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
#[derive(Default)]
struct Candidates {
    /// Those to check. Without a sound first one, none is used.
    checked: Vec<Variant>,
    /// Those to load, of which the fastest is kept.
    loaded: Vec<Variant>,
    /// Where the outcome of timing them goes.
    timed: Option<Key>,
}

/// Why each variant may not be used, or an empty text.
type Verdicts = HashMap<Variant, Value>;

impl Loader {
    /// A program for each source, or the reason why it needs the portable one.
    pub(super) fn choose(&self, order: Order, session: &Session) -> Result<Vec<Loaded>> {
        let Order { sources, watch } = order;
        let timed_from = timed_from()?;
        let all: Vec<Candidates> =
            sources.iter().map(|&source| self.candidates(source, timed_from, session)).collect();
        let probes: HashMap<Variant, Probe> = all
            .iter()
            .flat_map(|one| &one.checked)
            .map(|&variant| (variant, variant.probe()))
            .collect();
        let (mut verdicts, mut unknown) = (Verdicts::new(), HashMap::new());
        for probe in probes.values() {
            let key = self.verdict_key(probe)?;
            match self.recall(key, session) {
                Some(verdict) => drop(verdicts.insert(probe.variant, verdict)),
                None => drop(unknown.insert(probe.variant, (probe, key))),
            }
        }

        // The probes compile beside the kernels, which nearly always turn out to be wanted.
        let with = |variant| Options { variant, ..self.options };
        let mut jobs: Vec<Job> = Vec::new();
        for (probe, _) in unknown.values() {
            let both = [with(Some(probe.variant)), Options { portable: true, ..self.options }];
            jobs.extend(both.map(|options| (Source::Kernel(&probe.kernel), options)));
        }
        for (&source, candidates) in sources.iter().zip(&all) {
            jobs.extend(candidates.loaded.is_empty().then_some((source, self.options)));
            jobs.extend(candidates.loaded.iter().map(|&variant| (source, with(Some(variant)))));
        }
        let mut programs = self.attempt(&jobs, order, session)?.into_iter();
        watch.begin("checking kernels on the card", unknown.len());
        for (probe, key) in unknown.into_values() {
            let verdict = self.judge(probe, programs.by_ref().take(2).collect(), key, session)?;
            verdicts.insert(probe.variant, verdict);
            watch.finish_part();
        }

        let fault = |variant: &Variant| {
            Some(&verdicts[&probes[variant].variant]).filter(|it| !it.is_empty())
        };
        let choose = |(&source, candidates): (&Source, &Candidates)| {
            let mut own: Vec<Loaded> =
                programs.by_ref().take(candidates.loaded.len().max(1)).collect();
            let needed = candidates.checked.iter().take(1).chain(candidates.loaded.first());
            if let Some(fault) = needed.filter_map(fault).next() {
                return Ok(Err(Error::Device(String::from_utf8_lossy(fault).into_owned())));
            }
            let (Source::Kernel(kernel), Some(key), Ok(_)) = (source, candidates.timed, &own[0])
            else {
                return Ok(own.swap_remove(0));
            };
            let sound =
                candidates.loaded.iter().zip(own).filter(|(variant, _)| fault(variant).is_none());
            let sound = sound.filter_map(|(&variant, program)| Some((variant, program.ok()?)));
            self.race(kernel, sound.collect(), key, session).map(Ok)
        };
        watch.begin("timing schedules on the card", sources.len());
        sources.iter().zip(&all).map(choose).inspect(|_| watch.finish_part()).collect()
    }

    fn candidates(&self, source: Source, timed_from: u64, session: &Session) -> Candidates {
        let (Source::Kernel(kernel), None, false) =
            (source, self.options.variant, self.options.portable)
        else {
            return Candidates::default();
        };
        let mut variants = rexla_ptx::variants(kernel, &self.context.card.gpu);
        if kernel.flops() < timed_from {
            variants.truncate(1);
        }
        if variants.len() <= 1 {
            return Candidates { checked: variants.clone(), loaded: variants, timed: None };
        }
        let names: Vec<String> = variants.iter().map(Variant::to_string).collect();
        let content = format!("{}\n{kernel}\n{names:?}", self.context.card.name);
        let key = self.store.key("fastest", content.as_bytes());
        let known = self.recall(key, session);
        match known.and_then(|known| names.iter().position(|name| *name.as_bytes() == *known)) {
            Some(at) => Candidates {
                checked: vec![variants[0], variants[at]],
                loaded: vec![variants[at]],
                timed: None,
            },
            None => Candidates { checked: variants.clone(), loaded: variants, timed: Some(key) },
        }
    }

    /// A verdict holds for one text on one model of card.
    fn verdict_key(&self, probe: &Probe) -> Result<Key> {
        let options = Options { variant: Some(probe.variant), ..self.options };
        let emitted = self.emit((Source::Kernel(&probe.kernel), options))?;
        let texts = emitted.iter().flat_map(|all| &all.launches).map(|launch| &launch.text[..]);
        let content: String = [&self.context.card.name[..]].into_iter().chain(texts).collect();
        Ok(self.store.key("verdict", content.as_bytes()))
    }

    /// Runs a probe's two programs. A refusal by the driver may pass, so it is not remembered.
    fn judge(
        &self,
        probe: &Probe,
        programs: Result<Vec<Box<dyn Program>>>,
        key: Key,
        session: &Session,
    ) -> Result<Value> {
        let programs = match programs {
            Ok(programs) => programs,
            Err(refusal) => return Ok(refusal.to_string().as_bytes().into()),
        };
        let blame = |fault: &str| format!("{} failed its check: {fault}", probe.variant);
        // After this wait, a fault is most likely the probe's.
        self.context.synchronize()?;
        let fault = check::fault(&self.context, probe, [&*programs[0], &*programs[1]])
            .inspect_err(|_| {
                if self.context.usable().is_err() {
                    self.remember(key, &blame("it made an earlier VM lose the GPU"), session);
                }
            })?;
        Ok(self.remember(key, &fault.as_deref().map(blame).unwrap_or_default(), session))
    }

    fn race(
        &self,
        kernel: &Kernel,
        mut sound: Vec<(Variant, Box<dyn Program>)>,
        key: Key,
        session: &Session,
    ) -> Result<Box<dyn Program>> {
        let programs: Vec<&dyn Program> = sound.iter().map(|(_, program)| &**program).collect();
        let fastest = timing::fastest(&self.context, kernel, &programs)?;
        let (variant, program) = sound.swap_remove(fastest.unwrap_or(0));
        if fastest.is_some() {
            tracing::debug!("{variant} is the fastest of {} schedules", sound.len() + 1);
            self.remember(key, &variant.to_string(), session);
        }
        Ok(program)
    }

    fn recall(&self, key: Key, session: &Session) -> Option<Value> {
        let found = self.findings.get_or_compute(key, || session.get(key).ok_or(()));
        found.inspect(|value| session.uses(key, value)).ok()
    }

    fn remember(&self, key: Key, finding: &str, session: &Session) -> Value {
        let value = Value::from(finding.as_bytes());
        session.put(key, &value);
        self.findings.get_or_compute(key, || Ok::<_, ()>(value.clone())).unwrap_or(value)
    }
}
