//! Programs to executables. A program crosses in one call.

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use rexla_ir::Module;
use rexla_ir::plan::Tensor;
use rexla_runtime::{Client, CodeCache, Executable, Timeline, Watch, on_large_stack_ticking};
use rustler::{Binary, Env, Resource, ResourceArc, Term};

use crate::client::{self, ClientRef};
use crate::failure::Result;
use crate::in_flight::InFlight;
use crate::reply::reply;
use crate::{reaper, terms};

/// The time between two reports of a compilation's progress. Guessed.
const REPORT_PERIOD: Duration = Duration::from_secs(5);

/// Shared by compilations, unless one has found no room for its thread beside the others.
static COMPILING: RwLock<()> = RwLock::new(());

pub struct ExecutableResource {
    /// Taken only by the destructor.
    executable: Option<Arc<Executable>>,
    pub client: ClientRef,
    /// Where its runs are timed, if it is one for a profile.
    pub timeline: Option<Arc<Timeline>>,
}

#[rustler::resource_impl]
impl Resource for ExecutableResource {}

impl ExecutableResource {
    fn new(executable: Arc<Executable>, client: ClientRef) -> Self {
        Self { executable: Some(executable), client, timeline: None }
    }

    pub fn timed(&self, timeline: Timeline) -> Self {
        let mut twin = Self::new(self.executable().clone(), self.client.clone());
        twin.timeline = Some(Arc::new(timeline));
        twin
    }

    pub fn executable(&self) -> &Arc<Executable> {
        self.executable.as_ref().expect("a live resource has its executable")
    }

    pub fn is_on_host(&self) -> bool {
        self.client.0.device().is_host()
    }
}

impl Drop for ExecutableResource {
    fn drop(&mut self) {
        reaper::discard((self.executable.take(), self.timeline.take()));
    }
}

fn code_cache(term: Term) -> Result<CodeCache> {
    if let Ok(path) = term.decode::<Binary>() {
        #[cfg(unix)]
        let path = <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(&path);
        #[cfg(not(unix))]
        let path = str::from_utf8(&path).map_err(|_| terms::refuse(term, "a path in UTF-8"))?;
        return Ok(CodeCache::File(path.into()));
    }
    let shared = terms::decode(term, "a boolean or a path")?;
    Ok(if shared { CodeCache::Shared } else { CodeCache::Off })
}

/// Gives the executable, the types of its inputs and outputs, and the bytes that it holds. `watching`
/// is the milliseconds after which progress is logged, and the folder for dumps or `nil`.
///
/// It waits for another thread, so it takes an I/O scheduler and leaves the few CPU ones to runs.
#[rustler::nif(schedule = "DirtyIo")]
fn compile<'a>(
    env: Env<'a>,
    client: Term<'a>,
    program: Term<'a>,
    cache: Term<'a>,
    watching: Term<'a>,
) -> Term<'a> {
    reply(env, || {
        let (client, cache) = (client::client(client)?, code_cache(cache)?);
        let (report_after, dumps): (u32, Option<&str>) =
            terms::decode(watching, "a time and a folder")?;
        let module = Arc::new(terms::module(program)?);
        let in_flight =
            (cache == CodeCache::Shared).then(|| InFlight::begin(env, &client.0, &module));
        let in_flight = in_flight.transpose()?;
        let executable = match in_flight.as_ref().and_then(|_| client.0.cached(&module)) {
            Some(executable) => executable,
            None => compile_anew(
                &client.0,
                &module,
                &cache,
                Duration::from_millis(report_after.into()),
                dumps,
            )?,
        };
        let types = |list: &[Tensor]| terms::encode_types(env, list.iter().map(|item| &item.ty));
        let (inputs, outputs) =
            (types(&executable.plan().inputs), types(&executable.plan().outputs));
        let bytes = executable.bytes();
        Ok((ResourceArc::new(ExecutableResource::new(executable, client)), inputs, outputs, bytes))
    })
}

fn compile_anew(
    client: &Client,
    module: &Arc<Module>,
    cache: &CodeCache,
    report_after: Duration,
    dumps: Option<&str>,
) -> Result<Arc<Executable>> {
    let platform = if client.device().is_host() { "host" } else { "cuda" };
    let watch =
        dumps.map_or_else(Watch::default, |root| Watch::dumping(root.as_ref(), platform, module));
    let nodes: usize = module.graphs().iter().map(|graph| graph.node_count()).sum();
    let started = Instant::now();
    let report = |state: &dyn Display| {
        let seconds = started.elapsed().as_secs_f64();
        tracing::info!("{seconds:.1} s into compiling {nodes} ops for {platform}: {state}");
    };
    let compile = || client.compile_watched(module, cache, &watch);
    let on_thread =
        || on_large_stack_ticking(compile, [report_after, REPORT_PERIOD], || report(&watch));
    let beside_others = COMPILING.read();
    let outcome = on_thread();
    drop(beside_others);
    let executable = outcome.or_else(|_no_thread| {
        let _alone = COMPILING.write();
        client.release_idle_memory();
        on_thread()
    })??;
    if started.elapsed() >= report_after {
        let plan = executable.plan();
        report(&format_args!("done, in {} kernels", plan.kernels.len() + plan.routines.len()));
    }
    Ok(executable)
}
