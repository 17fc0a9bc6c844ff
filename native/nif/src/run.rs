//! A run as a process sees it: how it starts, and the term that each slice of it ends in.
//!
//! A run that is not finished goes back to its process as a resource. If that process dies, the
//! resource is dropped, and with it the run's loops and buffers.

use std::time::Duration;

use parking_lot::Mutex;
use rexla_runtime::{Buffer, Error, MeshRun, Progress, Run};
use rustler::{Encoder, Env, Resource, ResourceArc, Term};

use crate::buffer_resource::BufferResource;
use crate::compile::ExecutableResource;
use crate::failure::{Failure, Result, invalid};
use crate::reply::reply;
use crate::source::Source;
use crate::{atoms, reaper, terms};

pub type Code = ResourceArc<ExecutableResource>;

/// A run on one device or on a mesh.
#[expect(
    clippy::large_enum_variant,
    reason = "a run on one device must not cost an allocation more"
)]
pub enum AnyRun {
    Single(Run),
    Mesh(MeshRun),
}

impl AnyRun {
    pub fn is_over(&self) -> bool {
        match self {
            Self::Single(run) => run.is_over(),
            Self::Mesh(run) => run.is_over(),
        }
    }
}

pub struct RunResource {
    /// On a mesh, that of the first device.
    pub code: Code,
    pub is_on_mesh: bool,
    /// Taken while the run advances, and for good once it has ended or failed.
    run: Mutex<Option<AnyRun>>,
}

#[rustler::resource_impl]
impl Resource for RunResource {}

impl RunResource {
    pub fn wrap(code: Code, run: AnyRun) -> ResourceArc<Self> {
        let is_on_mesh = matches!(run, AnyRun::Mesh(_));
        ResourceArc::new(Self { code, is_on_mesh, run: Mutex::new(Some(run)) })
    }

    pub fn take(&self) -> Result<AnyRun> {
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
pub struct Target<'a> {
    pub code: Code,
    pub suspended: Option<&'a RunResource>,
}

impl<'a> Target<'a> {
    pub fn new(term: Term<'a>) -> Result<Self> {
        if let Ok(code) = term.decode() {
            return Ok(Self { code, suspended: None });
        }
        let suspended: &RunResource = terms::borrowed(term, "an executable")?;
        Ok(Self { code: suspended.code.clone(), suspended: Some(suspended) })
    }

    /// The run, with its arguments or the results of its host call. If placing one of those fails,
    /// nothing has changed.
    pub fn prepare(&self, sources: Option<Vec<Source>>) -> Result<AnyRun> {
        let place = |source: &Source| source.place(&self.code.client.0);
        let buffers = sources.iter().flatten().map(place).collect::<Result<Vec<_>>>()?;
        let Some(suspended) = self.suspended else {
            return start(&self.code, buffers, sources.unwrap_or_default()).map(AnyRun::Single);
        };
        let mut run = suspended.take()?;
        match &mut run {
            _ if sources.is_none() => {}
            AnyRun::Single(run) => run.answer(buffers)?,
            AnyRun::Mesh(run) => run.answer(buffers)?,
        }
        Ok(run)
    }
}

/// `buffers` are the `sources` on the device. Those that are donated are given up here.
pub fn start(code: &Code, buffers: Vec<Buffer>, sources: Vec<Source>) -> Result<Run> {
    let mut run = Run::new(code.executable().clone(), buffers)?;
    code.timeline.iter().for_each(|timeline| run.time_with(timeline.clone()));
    for (position, source) in sources.into_iter().enumerate() {
        if source.give_up() {
            run.donate(position);
        }
    }
    Ok(run)
}

fn wrap(buffers: Vec<Buffer>) -> Vec<ResourceArc<BufferResource>> {
    buffers.into_iter().map(BufferResource::wrap).collect()
}

pub fn done(env: Env, outputs: Vec<Buffer>) -> Term {
    (atoms::done(), wrap(outputs)).encode(env)
}

pub fn proceed(env: Env, code: Code, mut run: AnyRun, slice: Duration) -> Result<Term> {
    let progress = step(&code, &mut run, slice);
    report(env, code, run, progress)
}

pub fn step(code: &Code, run: &mut AnyRun, slice: Duration) -> rexla_runtime::Result<Progress> {
    match run {
        AnyRun::Mesh(run) => run.advance_or_stall(slice),
        AnyRun::Single(run) if run.has_begun() => run.advance_or_stall(slice),
        AnyRun::Single(run) => code.executable().note_run(|| run.advance_or_stall(slice)),
    }
}

/// The term that tells a run's process how far it has come.
pub fn report(
    env: Env,
    code: Code,
    run: AnyRun,
    progress: rexla_runtime::Result<Progress>,
) -> Result<Term> {
    Ok(match progress {
        Ok(Progress::Done(outputs)) => done(env, outputs),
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
            (atoms::failed(), Failure::from(code.client.0.explain(error))).encode(env)
        }
        Err(error) => return Err(error.into()),
    })
}

#[rustler::nif(schedule = "DirtyIo")]
fn abandon<'a>(env: Env<'a>, run: Term<'a>) -> Term<'a> {
    reply(env, || {
        drop(terms::resource::<RunResource>(run, "a run")?.take());
        Ok(atoms::ok())
    })
}
