//! Kernels and routines to programs.
//!
//! All are written as PTX in parallel. Then each distinct module is found in memory or on disk, or
//! is compiled, in parallel too. Whatever the driver refuses, or fails its check, goes round again in
//! its portable form.

mod check;
mod choice;
mod dump;
mod timing;
mod trial;

use std::collections::HashMap;
use std::sync::{Arc, Once};

use rexla_ir::Kernel;
use rexla_ir::routine::Call;
use rexla_ptx::{Emitted, Launch, Options};
use rexla_runtime::{Cache, CodeCache, Error, Program, Result, Watch};

use crate::cause::{Cause, Problem};
use crate::context::Context;
use crate::jit::{self, Compiled};
use crate::launch::Launches;
use crate::store::{Key, Session, Store, Value};
use crate::workers;

/// Modules kept for kernels that no program uses at the moment.
const CACHED_MODULES: usize = 4096;

#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    Kernel(&'a Kernel),
    Routine(&'a Call),
}

/// What a caller has asked for, and who is told how it goes.
#[derive(Clone, Copy)]
struct Order<'a> {
    sources: &'a [Source<'a>],
    watch: &'a Watch,
}

/// A source, and how to write it.
type Job<'a> = (Source<'a>, Options);

/// The error is one that another form of the same source may avoid.
type Loaded = Result<Box<dyn Program>>;

pub(crate) struct Loader {
    context: Arc<Context>,
    pub options: Options,
    modules: Cache<Key, Compiled>,
    /// The verdicts of checks and timings.
    findings: Cache<Key, Value>,
    store: Store,
    fallback_logged: Once,
}

impl Loader {
    pub fn new(context: Arc<Context>, store: Store) -> Self {
        let (options, modules) = (Options::default(), Cache::new(CACHED_MODULES));
        let findings = Cache::new(CACHED_MODULES);
        Self { context, options, modules, findings, store, fallback_logged: Once::new() }
    }

    /// A program for each source, in order.
    pub fn load(
        &self,
        sources: &[Source],
        cache: &CodeCache,
        watch: &Watch,
    ) -> Result<Vec<Box<dyn Program>>> {
        self.context.usable()?;
        self.context.unload_retired();
        let session = self.store.session(cache);
        let order = Order { sources, watch };
        let mut programs = self.choose(order, &session)?;
        let refused = sources.iter().zip(&programs).filter(|(_, program)| program.is_err());
        let options = Options { portable: true, ..self.options };
        let refused: Vec<Job> = refused.map(|(&source, _)| (source, options)).collect();
        let portable = self.attempt(&refused, order, &session)?;
        for (program, portable) in programs.iter_mut().filter(|one| one.is_err()).zip(portable) {
            if let Err(refusal) = std::mem::replace(program, Ok(portable?)) {
                self.fallback_logged.call_once(|| {
                    tracing::warn!(
                        "a kernel written for the {} cannot be used, so a portable and perhaps slower \
                         one runs instead. This is logged once. The cause: {refusal}",
                        self.context.card.name
                    );
                });
            }
        }
        session.finish();
        programs.into_iter().collect()
    }

    /// One kernel exactly as `options` say, with no other form to fall back on.
    pub fn load_with(&self, kernel: &Kernel, options: Options) -> Result<Box<dyn Program>> {
        let session = self.store.session(&CodeCache::Off);
        let order = Order { sources: &[Source::Kernel(kernel)], watch: &Watch::default() };
        self.attempt(&[(order.sources[0], options)], order, &session)?.remove(0)
    }

    fn attempt(&self, jobs: &[Job], order: Order, session: &Session) -> Result<Vec<Loaded>> {
        let watch = order.watch;
        watch.begin("writing PTX", jobs.len());
        let emitted = workers::map(jobs, |&job| self.emit(job).inspect(|_| watch.finish_part()))?;
        dump::write(order, jobs, &emitted)?;
        let launches = emitted.iter().flatten().flat_map(|one| &one.launches);
        let distinct: HashMap<_, _> = launches.map(|launch| (&launch.text, launch)).collect();
        let mut distinct: Vec<_> = distinct.into_values().collect();
        // The longest first, so that no thread starts on it when the others are nearly done.
        distinct.sort_unstable_by(|a, b| (b.text.len(), &b.text).cmp(&(a.text.len(), &a.text)));
        watch.begin("the driver is compiling PTX", distinct.len());
        let modules = workers::map(&distinct, |launch| match self.module(launch, session) {
            Err(problem) if !matches!(problem.cause, Cause::CodeRefused | Cause::Unexplained) => {
                Err(problem.into())
            }
            outcome => {
                watch.finish_part();
                Ok((launch.text.clone(), outcome))
            }
        })?;
        let modules: HashMap<_, _> = modules.into_iter().collect();
        let module = |launch: &Launch| Ok(modules[&launch.text].clone()?.module);

        let program = |(source, emitted)| match (source, emitted) {
            (_, Some(emitted)) => Ok(Launches::new(emitted, module).map(|one| Box::new(one) as _)),
            (&Source::Routine(call), None) => crate::routine::load(call, &self.context).map(Ok),
            (&Source::Kernel(_), None) => unreachable!("every kernel has PTX"),
        };
        jobs.iter().map(|(source, _)| source).zip(emitted).map(program).collect()
    }

    /// `None` for a routine that runs on the host.
    fn emit(&self, (source, options): Job) -> Result<Option<Emitted>> {
        let gpu = &self.context.card.gpu;
        let emitted = match source {
            Source::Kernel(kernel) => rexla_ptx::emit_with(kernel, gpu, options).map(Some),
            Source::Routine(call) => rexla_ptx::emit_routine(call, gpu, options),
        };
        emitted.map_err(|error| Error::Invalid(error.to_string()))
    }

    fn module(&self, launch: &Launch, session: &Session) -> std::result::Result<Compiled, Problem> {
        let key = self.store.key("module", launch.text.as_bytes());
        let compiled = self.modules.get_or_compute(key, || {
            let restored = session.get(key).and_then(|saved| {
                jit::restore(&self.context, launch, saved)
                    .inspect_err(|problem| tracing::debug!("cached code: {}", problem.detail))
                    .ok()
            });
            restored.map(Ok).unwrap_or_else(|| {
                let compiled = jit::compile(&self.context, launch)?;
                compiled.saved.iter().for_each(|saved| session.put(key, saved));
                Ok(compiled)
            })
        })?;
        compiled.saved.iter().for_each(|saved| session.uses(key, saved));
        Ok(compiled)
    }
}
