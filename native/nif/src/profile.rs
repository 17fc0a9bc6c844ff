//! Executables whose runs are timed, launch by launch.

use std::time::Duration;

use rexla_runtime::Timings;
use rustler::{Env, ResourceArc, Term};

use crate::compile::ExecutableResource;
use crate::failure::invalid;
use crate::reply::reply;
use crate::terms;

/// A twin of the executable, whose runs go on a timeline of its own.
#[rustler::nif(schedule = "DirtyIo")]
fn profile_start<'a>(env: Env<'a>, executable: Term<'a>) -> Term<'a> {
    reply(env, || {
        let code: &ExecutableResource = terms::borrowed(executable, "an executable")?;
        Ok(ResourceArc::new(code.timed()))
    })
}

/// Gives `{launches, time}` for each kernel and routine, and `{position, start, time}` for the first
/// launches. Times are in microseconds.
#[rustler::nif(schedule = "DirtyIo")]
fn profile_read<'a>(env: Env<'a>, executable: Term<'a>) -> Term<'a> {
    reply(env, || {
        let code: &ExecutableResource = terms::borrowed(executable, "an executable")?;
        let timeline =
            code.timeline.as_ref().ok_or_else(|| invalid("the executable is not timed"))?;
        let Timings { totals, spans } = timeline.timings()?;
        let micros = |time: Duration| time.as_nanos() as f64 / 1e3;
        let totals = totals.into_iter().map(|(launches, time)| (launches, micros(time)));
        let spans =
            spans.into_iter().map(|(at, it)| (at, micros(it.start), micros(it.end - it.start)));
        Ok((totals.collect::<Vec<_>>(), spans.collect::<Vec<_>>()))
    })
}
