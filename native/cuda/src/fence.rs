//! Waiting for the card.
//!
//! No thread waits inside the driver. Its waits spin, unless a flag says otherwise that would also
//! change them for every library that shares the context, and nothing can interrupt one. Instead an
//! event is polled: without pause at first, then between sleeps. So a wait ends when CUDA is lost.

use std::ptr::null_mut;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{CUevent, CUevent_flags, CUstream};
use parking_lot::Mutex;

use crate::cause::{Cause, Problem};
use crate::context::{Context, Handle};

/// A wait this short does not sleep. Guessed: a token of a model that fills a card takes less.
const SPIN_TIMEOUT: Duration = Duration::from_millis(10);

/// Between polls, so that a launch seldom finds the driver's lock taken. Guessed: about as long as
/// a poll.
const SPIN_PAUSE: Duration = Duration::from_micros(1);

/// A sleep is this part of the wait so far, which bounds what sleeping adds to it.
const SLEEP_DIVISOR: u32 = 100;
const MAX_SLEEP: Duration = Duration::from_millis(2);

/// The events that no fence is using.
#[derive(Default)]
pub(crate) struct Fences(Mutex<Vec<Handle<CUevent>>>);

impl Fences {
    /// `context` is the one that owns `self`.
    pub fn free(&self, context: &Context) {
        for event in std::mem::take(&mut *self.0.lock()) {
            // SAFETY: no fence has the event. The driver keeps one that is still queued.
            context.clean_up(|api| unsafe { api.cuEventDestroy_v2(event.0) });
        }
    }
}

/// A point in a stream. Dropping it does not call the driver.
pub(crate) struct Fence<'a> {
    context: &'a Context,
    event: Handle<CUevent>,
}

impl<'a> Fence<'a> {
    /// The end of what one of the context's streams holds now.
    pub fn after(context: &'a Context, stream: Handle<CUstream>) -> Result<Self, Problem> {
        let api = context.enter()?;
        let mut event = context.fences.0.lock().pop().unwrap_or(Handle(null_mut()));
        if event.0.is_null() {
            let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
            // SAFETY: the pointer is valid for a write.
            unsafe { api.cuEventCreate(&mut event.0, flags) }?;
        }
        let fence = Self { context, event };
        // SAFETY: the event and the stream live as long as the context.
        unsafe { api.cuEventRecord(event.0, stream.0) }.map(|()| fence)
    }

    pub fn wait(&self) -> Result<(), Problem> {
        self.wait_within(Duration::MAX)
    }

    /// Past `limit`, CUDA is lost to the process: nothing but its end stops a kernel.
    pub fn wait_within(&self, limit: Duration) -> Result<(), Problem> {
        let (api, started) = (self.context.enter()?, Instant::now());
        loop {
            // Read before the poll, so that a process that was suspended does not blame the card.
            let waited = started.elapsed();
            // SAFETY: the event lives as long as the context.
            if unsafe { api.has_happened(self.event.0) }? {
                return Ok(());
            }
            if waited > limit {
                let detail =
                    format!("the {} was still busy after {limit:?}", self.context.card.name);
                return Err(api.lose(Problem::new(Cause::KernelHung, detail)));
            }
            pause(waited);
            api.usable()?;
        }
    }
}

impl Drop for Fence<'_> {
    fn drop(&mut self) {
        self.context.fences.0.lock().push(self.event);
    }
}

fn pause(waited: Duration) {
    if waited > SPIN_TIMEOUT {
        return std::thread::sleep((waited / SLEEP_DIVISOR).min(MAX_SLEEP));
    }
    let started = Instant::now();
    while started.elapsed() < SPIN_PAUSE {
        std::hint::spin_loop();
    }
}
