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
use crate::exit;

/// A wait this short does not sleep. Guessed: a token of a model that fills a card takes less.
const SPIN_TIMEOUT: Duration = Duration::from_millis(10);

/// Between polls, so that a launch seldom finds the driver's lock taken. Guessed: about as long as
/// a poll.
const SPIN_PAUSE: Duration = Duration::from_micros(1);

/// A sleep is this part of the wait so far, which bounds what sleeping adds to it. Guessed.
const SLEEP_DIVISOR: u32 = 100;
const MAX_SLEEP: Duration = Duration::from_millis(2);

/// It must be given to [`Event::destroy`]. Every method takes the context that made it, or its
/// stream. One that has never been recorded counts as having happened.
#[derive(Clone, Copy)]
pub(crate) struct Event(Handle<CUevent>);

impl Event {
    pub fn new(context: &Context) -> Result<Self, Problem> {
        let (mut event, flags) = (null_mut(), CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: the pointer is valid for a write.
        unsafe { context.enter()?.cuEventCreate(&mut event, flags) }.map(|()| Self(Handle(event)))
    }

    /// Moves it to the end of what `stream` holds now. Earlier waits for it are not affected.
    pub fn record(self, context: &Context, stream: Handle<CUstream>) -> Result<(), Problem> {
        // SAFETY: the event and the stream are alive.
        unsafe { context.enter()?.cuEventRecord(self.0.0, stream.0) }
    }

    /// Makes the later work of `stream` wait for it.
    pub fn hold_up(self, context: &Context, stream: Handle<CUstream>) -> Result<(), Problem> {
        // SAFETY: the event and the stream are alive.
        unsafe { context.enter()?.cuStreamWaitEvent(stream.0, self.0.0, 0) }
    }

    pub fn wait(self, context: &Context) -> Result<(), Problem> {
        self.wait_within(context, Duration::MAX)
    }

    fn wait_within(self, context: &Context, limit: Duration) -> Result<(), Problem> {
        let (api, started) = (context.enter()?, Instant::now());
        loop {
            // Read before the poll, so that a process that was suspended does not blame the card.
            let waited = started.elapsed();
            // SAFETY: the event is alive.
            if unsafe { api.has_happened(self.0.0) }? {
                return Ok(());
            }
            if waited > limit {
                let detail = format!("the {} was still busy after {limit:?}", context.card.name);
                exit::skip_the_driver();
                return Err(api.lose(Problem::new(Cause::KernelHung, detail)));
            }
            pause(waited);
            api.usable()?;
        }
    }

    /// # Safety
    /// No copy of it is used again. The driver keeps one that is still queued.
    pub unsafe fn destroy(self, context: &Context) {
        // SAFETY: the caller vouches for it.
        context.clean_up(|api| unsafe { api.cuEventDestroy_v2(self.0.0) });
    }
}

/// The events that no fence is using.
#[derive(Default)]
pub(crate) struct Fences(Mutex<Vec<Event>>);

impl Fences {
    /// `context` is the one that owns `self`.
    pub fn free(&self, context: &Context) {
        for event in std::mem::take(&mut *self.0.lock()) {
            // SAFETY: no fence has the event.
            unsafe { event.destroy(context) };
        }
    }
}

/// A point in a stream. Dropping it does not call the driver.
pub(crate) struct Fence<'a> {
    context: &'a Context,
    event: Event,
}

impl<'a> Fence<'a> {
    /// The end of what one of the context's streams holds now.
    pub fn after(context: &'a Context, stream: Handle<CUstream>) -> Result<Self, Problem> {
        let spare = context.fences.0.lock().pop();
        let fence = Self { context, event: spare.map_or_else(|| Event::new(context), Ok)? };
        fence.event.record(context, stream).map(|()| fence)
    }

    /// Makes the later work of a card's main stream wait for it. That may be another card.
    pub fn hold_up(&self, context: &Context) -> Result<(), Problem> {
        self.event.hold_up(context, context.stream)
    }

    pub fn wait(&self) -> Result<(), Problem> {
        self.event.wait(self.context)
    }

    /// Past `limit`, CUDA is lost to the process: nothing but its end stops a kernel.
    pub fn wait_within(&self, limit: Duration) -> Result<(), Problem> {
        self.event.wait_within(self.context, limit)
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
