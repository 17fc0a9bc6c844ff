//! Starts and resumes runs.
//!
//! A run that is not finished goes back to its process as a resource. If that process dies, the
//! resource is dropped, and with it the run's loops and buffers.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rexla_runtime::{Buffer, Progress, Run};
use rustler::{Encoder, Env, Resource, ResourceArc, Term};

use crate::buffer::{BufferResource, Source};
use crate::compile::ExecutableResource;
use crate::failure::{Result, invalid};
use crate::reply::reply;
use crate::{atoms, terms};

/// How long a run keeps a scheduler before its process can be killed or others get a turn.
const SLICE: Duration = Duration::from_millis(25);

/// A hundredth of a process's time slice.
const PERCENT: Duration = Duration::from_micros(10);

struct RunResource {
    code: ResourceArc<ExecutableResource>,
    /// Taken while the run advances, and for good once it has ended or failed.
    run: Mutex<Option<Run>>,
}

#[rustler::resource_impl]
impl Resource for RunResource {}

/// One call: an executable with its arguments, a run with the results of its host call, or a run
/// that yielded.
struct Step<'a> {
    code: ResourceArc<ExecutableResource>,
    suspended: Option<&'a RunResource>,
    sources: Option<Vec<Source<'a>>>,
}

impl<'a> Step<'a> {
    fn new(target: Term<'a>, sources: Term<'a>) -> Result<Self> {
        let suspended = target.try_get_resource::<RunResource>();
        let code = match suspended {
            Some(suspended) => suspended.code.clone(),
            None => terms::decode(target, "an executable that is alive on this node")?,
        };
        let sources = terms::optional(sources)
            .map(|list| terms::list(list, "a list", Source::new))
            .transpose()?;
        Ok(Self { code, suspended, sources })
    }

    fn is_brief(&self) -> bool {
        let sources = self.sources.as_deref().unwrap_or_default();
        self.code.executable.is_brief() && Source::are_brief(sources, &self.code.client.0)
    }

    fn perform(self, env: Env<'a>) -> Result<Term<'a>> {
        let Self { code, suspended, sources } = self;
        let resumed = suspended.map(|suspended| suspended.run.lock().take());
        let place = |sources: Vec<Source>| -> Result<Vec<Buffer>> {
            sources.into_iter().map(|source| source.place(&code.client.0)).collect()
        };
        let buffers = sources.map(place).transpose()?;
        let mut run = match (resumed, buffers) {
            (None, buffers) => Run::new(code.executable.clone(), buffers.unwrap_or_default())?,
            (Some(None), _) => return Err(invalid("the run is over")),
            (Some(Some(run)), None) => run,
            (Some(Some(mut run)), Some(results)) => run.answer(results).map(|()| run)?,
        };
        let progress = run.advance(SLICE)?;
        let suspend = || ResourceArc::new(RunResource { code, run: Mutex::new(Some(run)) });
        let wrap =
            |list: Vec<Buffer>| list.into_iter().map(BufferResource::wrap).collect::<Vec<_>>();
        Ok(match progress {
            Progress::Done(outputs) => (atoms::done(), wrap(outputs)).encode(env),
            Progress::Yield => (atoms::yield_(), suspend()).encode(env),
            Progress::Call { id, args, signature } => {
                let takes = terms::encode_types(env, &signature.args);
                let returns = terms::encode_types(env, &signature.results);
                (atoms::call(), suspend(), id, wrap(args), takes, returns).encode(env)
            }
        })
    }
}

#[rustler::nif]
fn advance<'a>(env: Env<'a>, target: Term<'a>, sources: Term<'a>) -> Term<'a> {
    reply(env, || {
        let step = Step::new(target, sources)?;
        if !step.is_brief() {
            let on_host = step.code.client.0.device().is_host();
            return Ok(if on_host { atoms::dirty_cpu() } else { atoms::dirty_io() }.encode(env));
        }
        let started = Instant::now();
        let progress = step.perform(env);
        let percent = started.elapsed().as_micros() / PERCENT.as_micros();
        rustler::schedule::consume_timeslice(env, percent.clamp(1, 100) as i32);
        progress
    })
}

#[rustler::nif(schedule = "DirtyCpu")]
fn advance_dirty_cpu<'a>(env: Env<'a>, target: Term<'a>, sources: Term<'a>) -> Term<'a> {
    reply(env, || Step::new(target, sources)?.perform(env))
}

/// For a GPU, where the thread only enqueues and waits.
#[rustler::nif(schedule = "DirtyIo")]
fn advance_dirty_io<'a>(env: Env<'a>, target: Term<'a>, sources: Term<'a>) -> Term<'a> {
    reply(env, || Step::new(target, sources)?.perform(env))
}

#[rustler::nif]
fn abandon(env: Env, suspended: ResourceArc<RunResource>) -> Term {
    reply(env, || {
        let run = suspended.run.lock().take();
        drop(run);
        Ok(atoms::ok())
    })
}
