//! The times of a run's launches, by the device's own clock.
//!
//! Totals count every launch. Only the first spans are kept, so an endless loop takes no more memory.

use std::ops::Range;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::{Executable, Result, Stopwatch};

/// Guessed.
const MAX_SPANS: usize = 100_000;

/// A GPU is waited for after this many launches, so that its events can be used again. Guessed.
const MAX_UNREAD: usize = 1024;

/// Positions are those of [`Plan::launches`](rexla_ir::Plan::launches): kernels, then routines.
#[derive(Clone)]
pub struct Timings {
    /// By position, the number of launches and their time together.
    pub totals: Vec<(u64, Duration)>,
    /// In order, each launch's position and when it ran.
    pub spans: Vec<(usize, Range<Duration>)>,
}

/// It is locked during each launch, so it should serve one run at a time.
pub struct Timeline(Mutex<State>);

struct State {
    stopwatch: Box<dyn Stopwatch>,
    /// The position of each lap that the stopwatch has.
    unread: Vec<usize>,
    timings: Timings,
}

impl Timeline {
    pub fn new(code: &Executable) -> Self {
        let totals = vec![(0, Duration::ZERO); code.programs.len() + code.routines.len()];
        let (stopwatch, timings) =
            (code.memory.device.stopwatch(), Timings { totals, spans: Vec::new() });
        Self(Mutex::new(State { stopwatch, unread: Vec::new(), timings }))
    }

    pub(crate) fn time(&self, position: usize, launch: &dyn Fn() -> Result<()>) -> Result<()> {
        let mut state = self.0.lock();
        state.stopwatch.lap(launch)?;
        state.unread.push(position);
        if state.unread.len() < MAX_UNREAD { Ok(()) } else { state.read() }
    }

    /// Waits for the launches so far.
    pub fn timings(&self) -> Result<Timings> {
        let mut state = self.0.lock();
        state.read().map(|()| state.timings.clone())
    }
}

impl State {
    fn read(&mut self) -> Result<()> {
        let laps = self.stopwatch.take_laps()?;
        for (position, lap) in self.unread.drain(..).zip(laps) {
            let (launches, time) = &mut self.timings.totals[position];
            (*launches, *time) = (*launches + 1, *time + (lap.end - lap.start));
            if self.timings.spans.len() < MAX_SPANS {
                self.timings.spans.push((position, lap));
            }
        }
        Ok(())
    }
}

/// For a device whose launches have finished when they return.
#[derive(Default)]
pub(crate) struct HostStopwatch {
    origin: Option<Instant>,
    laps: Vec<Range<Duration>>,
}

impl Stopwatch for HostStopwatch {
    fn lap(&mut self, launch: &dyn Fn() -> Result<()>) -> Result<()> {
        let origin = *self.origin.get_or_insert_with(Instant::now);
        let start = origin.elapsed();
        launch().map(|()| self.laps.push(start..origin.elapsed()))
    }

    fn take_laps(&mut self) -> Result<Vec<Range<Duration>>> {
        Ok(std::mem::take(&mut self.laps))
    }
}
