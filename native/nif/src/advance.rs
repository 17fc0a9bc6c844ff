//! Advances runs, each slice on a kind of thread that can bear its length.
//!
//! `advance` does the work if a normal scheduler may, and else only says which twin to call.

use std::time::{Duration, Instant};

use rexla_runtime::{Buffer, Length, Run, SHORT_RUN};
use rustler::{Encoder, Env, Term};
use smallvec::SmallVec;

use crate::buffer_resource::BufferResource;
use crate::caller::{self, Caller};
use crate::compile::ExecutableResource;
use crate::failure::Result;
use crate::reply::reply;
use crate::run::{AnyRun, Code, RunResource, Target, done, proceed};
use crate::source::Source;
use crate::{atoms, terms};

/// How long a run goes on before its process can be killed or others get a turn. Guessed.
const SLICE: Duration = Duration::from_millis(25);

/// The same on a dirty CPU scheduler, for which short runs wait. Guessed.
pub const SHORT_SLICE: Duration = Duration::from_millis(5);

/// A run on a dirty scheduler that cannot take longer is not worth a monitor on its process. Guessed.
const MAX_UNMONITORED: Duration = Duration::from_millis(10);

/// A hundredth of a process's time slice.
const PERCENT: Duration = Duration::from_micros(10);

/// The reductions of the Elixir code around a call pay for this much. Guessed.
const UNCHARGED: Duration = Duration::from_micros(2);

/// The most arguments that a normal scheduler decodes. Guessed.
const BRIEF_SOURCES: usize = 1024;

/// The most slots that it prepares for a long run. Guessed.
const BRIEF_SLOTS: usize = 1 << 14;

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
            let outputs = timed(env, || enqueue(&target, sources))?;
            return Ok(outputs.map_or_else(|| atoms::dirty_io().encode(env), |it| done(env, it)));
        }
        let executable = target.code.executable();
        let is_short = target.suspended.is_none() && executable.has_short_runs();
        let is_quick = is_short
            || match executable.length() {
                Length::Brief => true,
                Length::Moderate => false,
                Length::Long => executable.plan().slots <= BRIEF_SLOTS,
            };
        // The plan of one device does not tell what a mesh computes and copies.
        let is_on_mesh = target.suspended.is_some_and(|run| run.is_on_mesh);
        if !is_quick || is_on_mesh || terms::is_longer_than(sources, BRIEF_SOURCES) {
            return Ok(atoms::dirty_cpu().encode(env));
        }
        let sources = decode_sources(sources)?;
        if !Source::are_brief(sources.as_deref().unwrap_or_default(), &target.code.client.0) {
            // Copies can be large, or wait for a GPU.
            return Ok(atoms::dirty_io().encode(env));
        }
        timed(env, || match is_short {
            true => proceed(env, target.code.clone(), target.prepare(sources)?, SHORT_RUN),
            false => perform(target, env, sources, Duration::MAX),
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
    if time > UNCHARGED {
        let percent = time.as_nanos() as u64 / PERCENT.as_nanos() as u64;
        rustler::schedule::consume_timeslice(env, percent.clamp(1, 100) as i32);
    }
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
    reply(env, || perform(Target::new(target)?, env, decode_sources(sources)?, SHORT_SLICE))
}

/// For a GPU, where the thread only calls the driver and waits.
#[rustler::nif(schedule = "DirtyIo")]
fn advance_dirty_io<'a>(env: Env<'a>, target: Term<'a>, sources: Term<'a>) -> Term<'a> {
    reply(env, || perform(Target::new(target)?, env, decode_sources(sources)?, SLICE))
}

/// The outputs of a run that is left to its GPU's thread, if that needs no waiting.
fn enqueue(target: &Target, sources: Term) -> Result<Option<Vec<Buffer>>> {
    let (executable, client) = (target.code.executable(), &target.code.client.0);
    let is_short = executable.can_be_queued() && !terms::is_longer_than(sources, BRIEF_SOURCES);
    if target.suspended.is_some() || target.code.timeline.is_some() || !is_short {
        return Ok(None);
    }
    let sources = decode_sources(sources)?.filter(|all| Source::are_light(all, client));
    let inputs = sources.and_then(|all| all.iter().map(|it| it.enqueue(client)).collect());
    Ok(inputs.and_then(|inputs| Run::enqueue(executable, inputs)))
}

fn perform<'a>(
    target: Target<'a>,
    env: Env<'a>,
    sources: Option<Vec<Source>>,
    slice: Duration,
) -> Result<Term<'a>> {
    let run = target.prepare(sources)?;
    drive(env, target.code, run, slice)
}

/// Advances here, unless the run is one for the thread pool.
pub fn drive(env: Env, code: Code, run: AnyRun, slice: Duration) -> Result<Term> {
    let (executable, is_on_host) = (code.executable(), code.is_on_host());
    if is_on_host && executable.length() == Length::Long {
        return Ok((atoms::long(), RunResource::wrap(code, run)).encode(env));
    }
    // A GPU leaves some routines to the host.
    let computes_here = is_on_host || !executable.plan().routines.is_empty();
    if !computes_here || executable.estimate() <= MAX_UNMONITORED {
        return proceed(env, code, run, slice);
    }
    let caller = Caller::monitor(env, None);
    caller.cancellation.run(None, || proceed(env, code, run, slice)).ok_or_else(caller::gone)?
}

/// `nil` resumes a run that needs nothing.
fn decode_sources(term: Term) -> Result<Option<Vec<Source>>> {
    terms::optional(term).map(|list| terms::list(list, "a list", Source::argument)).transpose()
}
