//! The checks and measurements behind `Rexla.Doctor.full_report/1`.

use std::sync::Arc;

use rexla_cuda::Driver;
use rexla_selftest::{FAMILIES, Fault, Session, Size, measurements};
use rustler::{Env, LocalPid, NifMap, NifTaggedEnum, OwnedEnv, Term};

use crate::failure::{Failure, Result, catching, invalid, on_large_stack};
use crate::reply::reply;
use crate::{atoms, terms};

/// Sent as they happen, so that the listener keeps them if a later case never ends.
#[derive(NifTaggedEnum)]
enum Event {
    Compiled(Vec<String>),
    Began(String),
    Wrong(String),
}

#[derive(NifMap)]
struct Outcome {
    fallbacks: Vec<String>,
    lost: bool,
}

fn size(quick: Term) -> Result<Size> {
    Ok(if terms::decode(quick, "a boolean")? { Size::Quick } else { Size::Full })
}

fn driver() -> Result<Arc<Driver>> {
    Driver::load().map_err(|cause| Failure::Unavailable(cause.to_string()))
}

/// The names of the families, and the name and unit of each measurement.
#[rustler::nif]
fn selftest_names<'a>(env: Env<'a>, quick: Term<'a>) -> Term<'a> {
    reply(env, || {
        let families: Vec<_> = FAMILIES.iter().map(|family| family.name).collect();
        let measurements = measurements(size(quick)?).into_iter().map(|it| (it.name, it.unit));
        Ok((families, measurements.collect::<Vec<_>>()))
    })
}

/// Sends `listener` each [`Event`], and `{:error, reason}` for a case that did not run. Ends early if
/// the card is lost, or the listener is gone.
#[rustler::nif(schedule = "DirtyIo")]
fn selftest_family<'a>(
    env: Env<'a>,
    ordinal: Term<'a>,
    name: Term<'a>,
    quick: Term<'a>,
    listener: Term<'a>,
) -> Term<'a> {
    reply(env, || {
        let (ordinal, size) = (terms::size(ordinal)?, size(quick)?);
        let listener: LocalPid = terms::decode(listener, "a local process")?;
        let family = FAMILIES.iter().find(|it| name.decode::<&str>().is_ok_and(|n| n == it.name));
        let family = family.ok_or_else(|| terms::refuse(name, "a family of kernels"))?;
        on_large_stack(|| check(&Session::open(&driver()?, ordinal, family, size)?, &listener))
    })
}

fn check(session: &Session, listener: &LocalPid) -> Result<Outcome> {
    let tell = |event: Event| OwnedEnv::new().send_and_clear(listener, |_| event).is_ok();
    let tell_failure = |failure: Failure| {
        OwnedEnv::new().send_and_clear(listener, |_| (atoms::error(), failure)).is_ok()
    };
    tell(Event::Compiled(session.compile()?.into_iter().collect()));
    let mut lost = false;
    for case in &session.cases {
        if lost || !tell(Event::Began(case.name())) {
            break;
        }
        match catching(|| Ok(session.check(case))) {
            Ok(Ok(())) => continue,
            Ok(Err(Fault::Wrong(difference))) => tell(Event::Wrong(difference)),
            Ok(Err(Fault::Failed(error))) => tell_failure(error.into()),
            Err(panic) => tell_failure(panic),
        };
        lost = session.is_lost();
    }
    Ok(Outcome { fallbacks: session.fallbacks(), lost })
}

#[rustler::nif(schedule = "DirtyIo")]
fn selftest_measure<'a>(
    env: Env<'a>,
    ordinal: Term<'a>,
    name: Term<'a>,
    quick: Term<'a>,
) -> Term<'a> {
    reply(env, || {
        let (ordinal, name): (_, &str) = (terms::size(ordinal)?, terms::decode(name, "a text")?);
        let measurement = measurements(size(quick)?).into_iter().find(|it| it.name == name);
        let measurement =
            measurement.ok_or_else(|| invalid(format!("no measurement is {name}")))?;
        on_large_stack(|| Ok(measurement.take(&driver()?, ordinal)?))
    })
}
