//! Long runs on the host. Each has a thread of the pool and takes turns at the cores, while its
//! process waits for a message.

use std::time::Duration;

use once_cell::sync::Lazy;
use rexla_cpu::Cores;
use rexla_cpu::interrupt::checkpoint;
use rexla_runtime::{Error, Progress};
use rustler::{Env, OwnedEnv, ResourceArc, Term};

use crate::caller::{self, Caller};
use crate::failure::catching;
use crate::reply::reply;
use crate::run::{AnyRun, Code, RunResource, report, step};
use crate::{atoms, terms, thread_pool};

/// The time between two checkpoints of a run whose kernels are too small to have any. Guessed.
const SLICE: Duration = Duration::from_millis(3);

/// The most by which an executable's estimate, which is for a slow core, is too long. Derived: a GEMM
/// at 200 GFLOP/s on one core.
const MAX_OVERESTIMATE: u32 = 300;

static CORES: Lazy<Cores> = Lazy::new(|| Cores::new(*thread_pool::CORE_COUNT));

/// Advances a run on a thread of the pool, which sends `{tag, reply}` to the caller.
#[rustler::nif]
fn advance_apart<'a>(env: Env<'a>, run: Term<'a>, tag: Term<'a>) -> Term<'a> {
    reply(env, || {
        let suspended: ResourceArc<RunResource> = terms::resource(run, "a run")?;
        if !tag.is_ref() {
            return Err(terms::refuse(tag, "a reference"));
        }
        let (pid, mut message) = (env.pid(), OwnedEnv::new());
        let (tag, caller) = (message.save(tag), Caller::monitor(env, Some(suspended.clone())));
        let least = suspended.code.executable().estimate() / MAX_OVERESTIMATE;
        thread_pool::submit(Cores::is_short(least), move || {
            let code = suspended.code.clone();
            let outcome = catching(|| {
                let mut run = suspended.take()?;
                let progress = CORES.run(&caller.cancellation, least, || advance(&code, &mut run));
                Ok((progress.ok_or_else(caller::gone)?, run))
            });
            // If the caller has died, the run goes with the message.
            let _ = message.send_and_clear(&pid, |env| {
                let report =
                    || outcome.and_then(|(progress, run)| report(env, code, run, progress));
                (tag.load(env), reply(env, report))
            });
        })?;
        Ok(atoms::ok())
    })
}

/// Goes on until the run needs its process, or another needs its thread.
fn advance(code: &Code, run: &mut AnyRun) -> rexla_runtime::Result<Progress> {
    let mut has_advanced = false;
    loop {
        match step(code, run, SLICE) {
            Ok(Progress::Yield) if thread_pool::backlog() == 0 => has_advanced = true,
            // The process must see the progress first, or it would take this for the last shortage.
            Err(Error::OutOfMemory { .. }) if has_advanced && !run.is_over() => {
                return Ok(Progress::Yield);
            }
            progress => return progress,
        }
        checkpoint();
    }
}

/// Gives the number of long runs that have a core, and of those that wait for one.
#[rustler::nif]
fn long_runs(env: Env) -> Term {
    let [running, waiting] = CORES.counts();
    reply(env, || Ok((running, waiting + thread_pool::backlog())))
}
