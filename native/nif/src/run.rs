//! Starts and resumes runs, each slice on a kind of thread that can bear its length.
//!
//! A run that is not finished goes back to its process as a resource. If that process dies, the
//! resource is dropped, and with it the run's loops and buffers.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rexla_runtime::{Buffer, Error, Length, Progress, Run, SHORT_RUN};
use rustler::{Encoder, Env, OwnedEnv, Resource, ResourceArc, Term};
use smallvec::SmallVec;

use crate::buffer::BufferResource;
use crate::compile::ExecutableResource;
use crate::failure::{Failure, Result, invalid};
use crate::reply::reply;
use crate::source::Source;
use crate::{atoms, lanes, reaper, terms};

/// How long a run goes on before its process can be killed or others get a turn.
const SLICE: Duration = Duration::from_millis(25);

/// The same on a dirty CPU scheduler, for which short runs wait.
const SHORT_SLICE: Duration = Duration::from_millis(5);

/// A hundredth of a process's time slice.
const PERCENT: Duration = Duration::from_micros(10);

/// The most arguments that a normal scheduler decodes.
const BRIEF_SOURCES: usize = 1024;

/// The most slots that it prepares for a long run.
const BRIEF_SLOTS: usize = 1 << 14;

type Code = ResourceArc<ExecutableResource>;

struct RunResource {
    code: Code,
    /// Taken while the run advances, and for good once it has ended or failed.
    run: Mutex<Option<Run>>,
}

#[rustler::resource_impl]
impl Resource for RunResource {}

impl RunResource {
    fn wrap(code: Code, run: Run) -> ResourceArc<Self> {
        ResourceArc::new(Self { code, run: Mutex::new(Some(run)) })
    }

    fn take(&self) -> Result<Run> {
        self.run.lock().take().ok_or_else(|| invalid("the run is over"))
    }
}

impl Drop for RunResource {
    fn drop(&mut self) {
        if let Some(run) = self.run.get_mut().take() {
            reaper::discard(run);
        }
    }
}

/// What is advanced: an executable, or a run that has started.
struct Target<'a> {
    code: Code,
    suspended: Option<&'a RunResource>,
}

impl<'a> Target<'a> {
    fn new(term: Term<'a>) -> Result<Self> {
        if let Ok(code) = term.decode() {
            return Ok(Self { code, suspended: None });
        }
        let suspended: &RunResource = terms::borrowed(term, "an executable")?;
        Ok(Self { code: suspended.code.clone(), suspended: Some(suspended) })
    }

    /// The run, with its arguments or the results of its host call. If placing one of those fails,
    /// nothing has changed.
    fn prepare(&self, sources: Option<Vec<Source>>) -> Result<Run> {
        let place = |source: &Source| source.place(&self.code.client.0);
        let buffers = sources.iter().flatten().map(place).collect::<Result<Vec<_>>>()?;
        let Some(suspended) = self.suspended else {
            let mut run = Run::new(self.code.executable().clone(), buffers)?;
            self.code.timeline.iter().for_each(|timeline| run.time_with(timeline.clone()));
            for (position, source) in sources.into_iter().flatten().enumerate() {
                if source.give_up() {
                    run.donate(position);
                }
            }
            return Ok(run);
        };
        let mut run = suspended.take()?;
        if sources.is_some() {
            run.answer(buffers)?;
        }
        Ok(run)
    }

    /// The outputs of a run that is left to its GPU's thread, if that needs no waiting.
    fn enqueue(&self, sources: Term) -> Result<Option<Vec<Buffer>>> {
        let (executable, client) = (self.code.executable(), &self.code.client.0);
        let is_short = executable.can_be_queued() && !terms::is_longer_than(sources, BRIEF_SOURCES);
        if self.suspended.is_some() || self.code.timeline.is_some() || !is_short {
            return Ok(None);
        }
        let sources = decode_sources(sources)?.filter(|all| Source::are_light(all, client));
        let inputs = sources.and_then(|all| all.iter().map(|it| it.enqueue(client)).collect());
        Ok(inputs.and_then(|inputs| Run::enqueue(executable, inputs)))
    }

    /// Advances here, unless the run is one for the lanes.
    fn perform(
        self,
        env: Env<'a>,
        sources: Option<Vec<Source>>,
        slice: Duration,
    ) -> Result<Term<'a>> {
        let run = self.prepare(sources)?;
        if self.code.is_on_host() && self.code.executable().length() == Length::Long {
            return Ok((atoms::long(), RunResource::wrap(self.code, run)).encode(env));
        }
        proceed(env, self.code, run, slice)
    }
}

/// `nil` resumes a run that needs nothing.
fn decode_sources(term: Term) -> Result<Option<Vec<Source>>> {
    terms::optional(term).map(|list| terms::list(list, "a list", Source::argument)).transpose()
}

fn wrap(buffers: Vec<Buffer>) -> Vec<ResourceArc<BufferResource>> {
    buffers.into_iter().map(BufferResource::wrap).collect()
}

fn proceed(env: Env, code: Code, mut run: Run, slice: Duration) -> Result<Term> {
    let (is_whole, started) = (!run.has_begun(), Instant::now());
    let progress = run.advance_or_stall(slice);
    if is_whole && progress.is_ok() {
        code.executable().note_run(started.elapsed());
    }
    Ok(match progress {
        Ok(Progress::Done(outputs)) => (atoms::done(), wrap(outputs)).encode(env),
        Ok(Progress::Yield) => {
            let next = if code.is_on_host() { atoms::long() } else { atoms::yield_() };
            (next, RunResource::wrap(code, run)).encode(env)
        }
        Ok(Progress::Call { id, args, signature }) => {
            let takes = terms::encode_types(env, &signature.args);
            let returns = terms::encode_types(env, &signature.results);
            let run = RunResource::wrap(code, run);
            (atoms::call(), run, id, wrap(args), takes, returns).encode(env)
        }
        Err(error @ Error::OutOfMemory { .. }) if !run.is_over() => {
            (atoms::stalled(), RunResource::wrap(code, run), Failure::from(error)).encode(env)
        }
        // There is nothing left to try again.
        Err(error @ Error::OutOfMemory { .. }) => {
            (atoms::failed(), Failure::from(error)).encode(env)
        }
        Err(error) => return Err(error.into()),
    })
}

#[rustler::nif]
fn advance<'a>(env: Env<'a>, target: Term<'a>, sources: Term<'a>) -> Term<'a> {
    reply(env, || {
        if let Some(output) = target.try_get_resource().and_then(|code| direct(env, code, sources))
        {
            let outputs = Term::list_new_empty(env).list_prepend(BufferResource::wrap(output?));
            return Ok((atoms::done(), outputs).encode(env));
        }
        let target = Target::new(target)?;
        if !target.code.is_on_host() {
            let outputs = timed(env, || target.enqueue(sources))?;
            let done = outputs.map(|outputs| (atoms::done(), wrap(outputs)).encode(env));
            return Ok(done.unwrap_or_else(|| atoms::dirty_io().encode(env)));
        }
        let executable = target.code.executable();
        let is_short = target.suspended.is_none() && executable.has_short_runs();
        let is_quick = is_short
            || match executable.length() {
                Length::Brief => true,
                Length::Moderate => false,
                Length::Long => executable.plan().slots <= BRIEF_SLOTS,
            };
        if !is_quick || terms::is_longer_than(sources, BRIEF_SOURCES) {
            return Ok(atoms::dirty_cpu().encode(env));
        }
        let sources = decode_sources(sources)?;
        if !Source::are_brief(sources.as_deref().unwrap_or_default(), &target.code.client.0) {
            // Copies can be large, or wait for a GPU.
            return Ok(atoms::dirty_io().encode(env));
        }
        timed(env, || match is_short {
            true => proceed(env, target.code.clone(), target.prepare(sources)?, SHORT_RUN),
            false => target.perform(env, sources, Duration::MAX),
        })
    })
}

/// The output of a plan that needs no [`Run`]. If anything is unusual, this does nothing.
#[inline]
fn direct(
    env: Env,
    code: &ExecutableResource,
    mut sources: Term,
) -> Option<rexla_runtime::Result<Buffer>> {
    let executable = code.executable();
    if !executable.is_direct() || code.timeline.is_some() {
        return None;
    }
    let mut inputs = SmallVec::<[Buffer; 4]>::new();
    for _ in &executable.plan().inputs {
        let (source, rest) = sources.list_get_cell().ok()?;
        inputs.push(Source::at_hand(source, &code.client.0)?);
        sources = rest;
    }
    // Reading the clock twice would take longer than many such kernels.
    charge(env, executable.estimate());
    sources.is_empty_list().then(|| executable.run_directly(&inputs))?
}

fn charge(env: Env, time: Duration) {
    let percent = time.as_nanos() as u64 / PERCENT.as_nanos() as u64;
    rustler::schedule::consume_timeslice(env, percent.clamp(1, 100) as i32);
}

/// Charges the calling process for the time that `work` takes.
fn timed<T>(env: Env, work: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let outcome = work();
    charge(env, started.elapsed());
    outcome
}

#[rustler::nif(schedule = "DirtyCpu")]
fn advance_dirty_cpu<'a>(env: Env<'a>, target: Term<'a>, sources: Term<'a>) -> Term<'a> {
    reply(env, || Target::new(target)?.perform(env, decode_sources(sources)?, SHORT_SLICE))
}

/// For a GPU, where the thread only calls the driver and waits.
#[rustler::nif(schedule = "DirtyIo")]
fn advance_dirty_io<'a>(env: Env<'a>, target: Term<'a>, sources: Term<'a>) -> Term<'a> {
    reply(env, || Target::new(target)?.perform(env, decode_sources(sources)?, SLICE))
}

/// Advances a run on a lane, which sends `{tag, reply}` to the caller.
#[rustler::nif]
fn advance_apart<'a>(env: Env<'a>, run: Term<'a>, tag: Term<'a>) -> Term<'a> {
    reply(env, || {
        let suspended: ResourceArc<RunResource> = terms::resource(run, "a run")?;
        if !tag.is_ref() {
            return Err(terms::refuse(tag, "a reference"));
        }
        let (caller, mut message) = (env.pid(), OwnedEnv::new());
        let tag = message.save(tag);
        lanes::submit(move || {
            // If the caller has died, the run goes with the message.
            let _ = message.send_and_clear(&caller, |env| {
                let slice = || proceed(env, suspended.code.clone(), suspended.take()?, SLICE);
                (tag.load(env), reply(env, slice))
            });
        })?;
        Ok(atoms::ok())
    })
}

#[rustler::nif(schedule = "DirtyIo")]
fn abandon<'a>(env: Env<'a>, run: Term<'a>) -> Term<'a> {
    reply(env, || {
        drop(terms::resource::<RunResource>(run, "a run")?.take());
        Ok(atoms::ok())
    })
}
