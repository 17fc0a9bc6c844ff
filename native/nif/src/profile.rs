//! Recordings, and executables whose runs go to them, launch by launch.

use std::sync::Arc;
use std::time::Duration;

use rexla_runtime::{Recording, Site, TimedLaunch, Timings};
use rustler::{Env, Resource, ResourceArc, Term};

use crate::compile::ExecutableResource;
use crate::reply::reply;
use crate::{reaper, terms};

/// Emptied only by the destructor.
struct RecordingResource(Option<Arc<Recording>>);

#[rustler::resource_impl]
impl Resource for RecordingResource {}

impl Drop for RecordingResource {
    fn drop(&mut self) {
        reaper::discard(self.0.take());
    }
}

fn recording<'a>(term: Term<'a>) -> crate::failure::Result<&'a Arc<Recording>> {
    let resource: &RecordingResource = terms::borrowed(term, "a recording")?;
    Ok(resource.0.as_ref().expect("a live resource has its recording"))
}

#[rustler::nif]
fn profile_start(env: Env) -> Term {
    reply(env, || Ok(ResourceArc::new(RecordingResource(Some(Arc::default())))))
}

/// A twin of the executable, whose runs also go to the recording. `label` is `{program, track}`.
#[rustler::nif]
fn profile_twin<'a>(env: Env<'a>, to: Term<'a>, executable: Term<'a>, label: Term<'a>) -> Term<'a> {
    reply(env, || {
        let code: &ExecutableResource = terms::borrowed(executable, "an executable")?;
        let (program, track) = terms::decode(label, "{program, track}")?;
        let mut timeline = code.timeline.as_deref().cloned().unwrap_or_default();
        timeline.add(recording(to)?.clone(), code.executable(), program, track);
        Ok(ResourceArc::new(code.timed(timeline)))
    })
}

/// Gives `{site, launches, time}` for each site, and `{site, track, start, time}` for the first
/// launches. A site is `{program, position, slot}`, and times are in microseconds.
#[rustler::nif(schedule = "DirtyIo")]
fn profile_read<'a>(env: Env<'a>, from: Term<'a>) -> Term<'a> {
    reply(env, || {
        let Timings { totals, spans } = recording(from)?.timings()?;
        let micros = |time: Duration| time.as_nanos() as f64 / 1e3;
        let tuple = |site: Site| (site.program, site.position, site.slot.map(|slot| slot.0));
        let totals = totals.into_iter().map(|(site, (n, time))| (tuple(site), n, micros(time)));
        let spans = spans.into_iter().map(|TimedLaunch { site, track, time }| {
            (tuple(site), track, micros(time.start), micros(time.end - time.start))
        });
        Ok((totals.collect::<Vec<_>>(), spans.collect::<Vec<_>>()))
    })
}
