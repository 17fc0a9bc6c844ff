//! Kernels and routines to programs.
//!
//! All are written as PTX in parallel. Then each distinct module is found in memory or on disk, or
//! is compiled, in parallel too. `choice` checks and times a kernel's schedules, `routine_check`
//! checks a routine, and whatever fails goes round again on a lower rung of the `ladder`.

mod ban;
mod check;
mod choice;
mod dump;
mod fallback;
mod ladder;
mod routine_check;
mod timing;
mod trial;

use std::collections::HashMap;
use std::sync::Arc;

use rexla_ir::Kernel;
use rexla_ir::custom::Custom;
use rexla_ir::region::Region;
use rexla_ir::routine::Call;
use rexla_ptx::{Emitted, Gpu, Launch, Options};
use rexla_runtime::{Cache, CodeCache, Error, Program, Result, Watch};

pub(crate) use self::fallback::WithFallback;
use self::ladder::{Fallbacks, Rung};
use crate::cause::{Cause, Problem};
use crate::context::Context;
use crate::jit::{self, Compiled, Ptx};
use crate::launch::Launches;
use crate::module::Module;
use crate::store::{Key, Session, Store, Value};
use crate::workers;

/// Modules kept for kernels that no program uses at the moment. Guessed.
const CACHED_MODULES: usize = 4096;

#[derive(Clone)]
pub(crate) enum Source {
    Kernel(Arc<Kernel>),
    Routine(Call),
    Region(Arc<Region>),
}

/// What a caller has asked for, and who is told how it goes.
#[derive(Clone, Copy)]
struct Order<'a> {
    sources: &'a [Source],
    watch: &'a Watch,
}

/// A source, and how to write it.
#[derive(Clone, Copy)]
struct Job<'a> {
    source: &'a Source,
    /// The highest rung that it may use.
    ceiling: Rung,
    options: Options,
}

/// `None` is a routine that runs on the host. The error is a refusal, which another form of the
/// same source may avoid.
type Loaded = Result<Option<Launches>>;

pub(crate) struct Loader {
    context: Arc<Context>,
    /// The card, with the user's cap on the families.
    pub gpu: Gpu,
    pub options: Options,
    modules: Cache<Key, Compiled>,
    /// Bans, and the verdicts of checks and timings.
    findings: Cache<Key, Value>,
    store: Store,
    pub fallbacks: Fallbacks,
}

impl Loader {
    pub fn new(context: Arc<Context>, store: Store) -> Result<Self> {
        Ok(Self {
            gpu: Gpu { max_family: ladder::max_family()?, ..context.card.gpu },
            context,
            options: Options::default(),
            modules: Cache::new(CACHED_MODULES),
            findings: Cache::new(CACHED_MODULES),
            store,
            fallbacks: Fallbacks::default(),
        })
    }

    /// A program for each source, in order.
    pub fn load(
        self: &Arc<Self>,
        sources: Vec<Source>,
        cache: &CodeCache,
        watch: &Watch,
    ) -> Result<Vec<Box<dyn Program>>> {
        self.context.usable()?;
        self.context.unload_retired();
        let session = self.store.session(cache);
        let forms = self.descend(Order { sources: &sources, watch }, self.top(), &session)?;
        session.finish();
        let program = |(source, form)| match (source, form) {
            (source, Some(form)) => {
                Ok(Box::new(WithFallback::new(self, source, cache, form)) as Box<dyn Program>)
            }
            (Source::Routine(call), None) => crate::routine::load(&call, &self.context),
            (Source::Kernel(_) | Source::Region(_), None) => unreachable!("every kernel has PTX"),
        };
        sources.into_iter().zip(forms).map(program).collect()
    }

    /// One kernel exactly as `options` say, with no other form to fall back on.
    pub fn load_with(&self, kernel: &Kernel, options: Options) -> Result<Box<dyn Program>> {
        let session = self.store.session(&CodeCache::Off);
        let sources = [Source::Kernel(Arc::new(kernel.clone()))];
        let order = Order { sources: &sources, watch: &Watch::default() };
        let job = Job { source: &sources[0], ceiling: self.top(), options };
        let launches = self.attempt(&[job], order, &session)?.remove(0)?;
        Ok(Box::new(launches.expect("every kernel has PTX")))
    }

    /// Whether the driver turned something down, and another form of it may yet work.
    fn is_refusal(&self, error: &Error) -> bool {
        matches!(error, Error::Device(_)) && self.context.usable().is_ok()
    }

    /// Sets a refusal apart from the errors that end the loading.
    fn refusable<T>(&self, outcome: Result<T>) -> Result<Result<T>> {
        match outcome {
            Err(error) if !self.is_refusal(&error) => Err(error),
            outcome => Ok(outcome),
        }
    }

    fn attempt(&self, jobs: &[Job], order: Order, session: &Session) -> Result<Vec<Loaded>> {
        let watch = order.watch;
        watch.begin("writing PTX", jobs.len());
        let emitted = workers::map(jobs, |&job| self.emit(job).inspect(|_| watch.finish_part()))?;
        dump::write(order, self.top(), jobs, &emitted)?;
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

        let load = |emitted: Option<Emitted>| emitted.map(|it| Launches::new(it, module));
        emitted.into_iter().map(|emitted| self.refusable(load(emitted).transpose())).collect()
    }

    /// `None` for a routine that runs on the host.
    fn emit(&self, Job { source, ceiling, options }: Job) -> Result<Option<Emitted>> {
        let gpu = &ceiling.limit(self.gpu);
        let options =
            Options { portable: options.portable || ceiling == Rung::Portable, ..options };
        let emitted = match source {
            Source::Kernel(kernel) => rexla_ptx::emit_with(kernel, gpu, options).map(Some),
            Source::Routine(call) => rexla_ptx::emit_routine(call, gpu, options),
            Source::Region(region) => rexla_ptx::emit_region(region, gpu, options).map(Some),
        };
        emitted.map_err(|error| Error::Invalid(error.to_string()))
    }

    fn module(&self, launch: &Launch, session: &Session) -> std::result::Result<Compiled, Problem> {
        self.compiled(self.store.key("module", launch.text.as_bytes()), launch.into(), session)
    }

    /// The module of a user's kernel, which is cached like any other. This needs a large stack.
    pub fn custom_module(
        &self,
        custom: &Custom,
        cache: &CodeCache,
    ) -> std::result::Result<Arc<Module>, Problem> {
        let entry = &custom.entry;
        let key = self.store.key("custom module", &[entry.as_bytes(), &[0], &custom.code].concat());
        let Some(text) = custom.ptx() else {
            let load = || Module::load(&self.context, &custom.code, entry);
            let load = || load().map(|module| Compiled { module: Arc::new(module), saved: None });
            return Ok(self.modules.get_or_compute(key, load)?.module);
        };
        let session = self.store.session(cache);
        let compiled = self.compiled(key, Ptx { text, entry }, &session)?;
        session.finish();
        Ok(compiled.module)
    }

    fn compiled(
        &self,
        key: Key,
        ptx: Ptx,
        session: &Session,
    ) -> std::result::Result<Compiled, Problem> {
        let compiled = self.modules.get_or_compute(key, || {
            let restore = |saved| jit::optional(jit::restore(&self.context, ptx, saved));
            session.get(key).and_then(restore).unwrap_or_else(|| {
                let compiled = jit::compile(&self.context, ptx)?;
                compiled.saved.iter().for_each(|saved| session.put(key, saved));
                Ok(compiled)
            })
        })?;
        compiled.saved.iter().for_each(|saved| session.uses(key, saved));
        Ok(compiled)
    }

    fn recall(&self, key: Key, session: &Session) -> Option<String> {
        let found = self.findings.get_or_compute(key, || session.get(key).ok_or(())).ok()?;
        session.uses(key, &found);
        Some(String::from_utf8_lossy(&found).into_owned())
    }

    fn remember(&self, key: Key, finding: &str, session: &Session) {
        let value = Value::from(finding.as_bytes());
        session.put(key, &value);
        let _ = self.findings.get_or_compute(key, || Ok::<_, ()>(value));
    }
}
