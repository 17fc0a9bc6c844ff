//! Times launches on the card, by an event in the stream before and after each.
//!
//! The host does not wait between launches. Each time is the distance of two neighbouring events,
//! since the driver gives it in 24 bits.

use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{CUevent, CUevent_flags};
use rexla_runtime::{Result, Stopwatch};

use crate::context::{Context, Handle};

pub(crate) struct Events {
    context: Arc<Context>,
    /// The end of the last lap that was taken, then the start and the end of each later one.
    events: Vec<Handle<CUevent>>,
    laps: usize,
    /// The time of the first event, once there has been a lap to take.
    clock: Option<Duration>,
}

impl Events {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, events: Vec::new(), laps: 0, clock: None }
    }

    fn record(&self, at: usize) -> Result<()> {
        let (event, stream) = (self.events[at].0, self.context.stream.0);
        // SAFETY: the event and the stream live as long as `self`.
        Ok(unsafe { self.context.enter()?.cuEventRecord(event, stream) }?)
    }

    /// The time to an event that has happened, from the one before it.
    fn time_to(&self, at: usize) -> Result<Duration> {
        let (mut milliseconds, start, end) = (0.0, self.events[at - 1].0, self.events[at].0);
        // SAFETY: the pointer is valid for a write, and the events live as long as `self`.
        unsafe { self.context.enter()?.cuEventElapsedTime(&mut milliseconds, start, end) }?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }
}

impl Stopwatch for Events {
    fn lap(&mut self, launch: &dyn Fn() -> Result<()>) -> Result<()> {
        let start = 2 * self.laps + 1;
        while self.events.len() < start + 2 {
            let (mut event, flags) = (null_mut(), CUevent_flags::CU_EVENT_DEFAULT as u32);
            // SAFETY: the pointer is valid for a write.
            unsafe { self.context.enter()?.cuEventCreate(&mut event, flags) }?;
            self.events.push(Handle(event));
        }
        self.record(start)?;
        launch()?;
        self.record(start + 1).map(|()| self.laps += 1)
    }

    fn take_laps(&mut self) -> Result<Vec<Range<Duration>>> {
        self.context.synchronize()?;
        let (mut laps, mut clock) = (Vec::new(), self.clock);
        for at in (1..2 * self.laps).step_by(2) {
            let start = match clock {
                Some(clock) => clock + self.time_to(at)?,
                None => Duration::ZERO,
            };
            laps.push(start..*clock.insert(start + self.time_to(at + 1)?));
        }
        if self.laps > 0 {
            self.events.swap(0, 2 * self.laps);
        }
        (self.laps, self.clock) = (0, clock);
        Ok(laps)
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        for event in &self.events {
            // SAFETY: the event is this stopwatch's. The driver keeps one that is still queued.
            self.context.clean_up(|api| unsafe { api.cuEventDestroy_v2(event.0) });
        }
    }
}
