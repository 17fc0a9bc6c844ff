//! Cancels a run when the process that waits for it dies.
//!
//! A cancelled run is dropped whole. It writes only buffers that it alone holds, so nobody sees one
//! that is half written.

use rexla_cpu::interrupt::Cancellation;
use rustler::{Env, LocalPid, Monitor, Resource, ResourceArc};

use crate::failure::{Failure, invalid};
use crate::reaper;
use crate::run::RunResource;

/// Monitors a process for as long as it lasts.
pub struct Caller {
    pub cancellation: Cancellation,
    /// A run that may still be waiting for a thread.
    queued: Option<ResourceArc<RunResource>>,
}

#[rustler::resource_impl]
impl Resource for Caller {
    fn down<'a>(&'a self, _env: Env<'a>, _pid: LocalPid, _monitor: Monitor) {
        self.cancel();
    }
}

impl Caller {
    pub fn monitor(env: Env, queued: Option<ResourceArc<RunResource>>) -> ResourceArc<Self> {
        let caller = ResourceArc::new(Self { cancellation: Cancellation::default(), queued });
        // A process in a dirty NIF may be dead already.
        if env.monitor(&caller, &env.pid()).is_none() {
            caller.cancel();
        }
        caller
    }

    fn cancel(&self) {
        self.cancellation.cancel();
        self.queued.iter().filter_map(|run| run.take().ok()).for_each(reaper::discard);
    }
}

/// The reply to a process that has died, which nobody reads.
pub fn gone() -> Failure {
    invalid("the calling process has died")
}
