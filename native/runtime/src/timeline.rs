//! The times of launches, by each device's own clock.
//!
//! A [`Recording`] takes the launches of any number of runs, on any devices and at once. Totals count
//! every launch. Only the first spans are kept, so an endless loop takes no more memory.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rexla_ir::plan::Slot;
use rustc_hash::FxHashMap;

use crate::memory::Memory;
use crate::{Executable, Result, Stopwatch};

/// Guessed.
const MAX_SPANS: usize = 100_000;

/// A GPU is waited for after this many launches, so that its events can be used again. Guessed.
const MAX_UNREAD: usize = 1024;

/// A step of a plan that launches something.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Site {
    /// The caller's number for the executable.
    pub program: u64,
    /// As in [`Plan::launches`](rexla_ir::Plan::launches): kernels, then routines. Regions follow.
    pub position: usize,
    /// The last slot that it writes, which tells apart the steps that share a kernel.
    pub slot: Option<Slot>,
}

/// One launch.
#[derive(Clone)]
pub struct TimedLaunch {
    pub site: Site,
    /// The caller's number for whoever started the run.
    pub track: u64,
    /// From the start of the recording.
    pub time: Range<Duration>,
}

#[derive(Clone, Default)]
pub struct Timings {
    /// The number of launches and their time together.
    pub totals: FxHashMap<Site, (u64, Duration)>,
    pub spans: Vec<TimedLaunch>,
}

impl Timings {
    fn add(&mut self, span: TimedLaunch) {
        let (launches, time) = self.totals.entry(span.site).or_default();
        (*launches, *time) = (*launches + 1, *time + (span.time.end - span.time.start));
        if self.spans.len() < MAX_SPANS {
            self.spans.push(span);
        }
    }
}

pub struct Recording {
    began: Instant,
    timings: Mutex<Timings>,
    gpus: Mutex<Vec<Arc<Gpu>>>,
}

/// A device whose launches go on after they return.
struct Gpu {
    memory: Arc<Memory>,
    /// Locked during each launch. All runs share a stream, so another's kernel could otherwise come
    /// between the two events of a lap.
    laps: Mutex<Laps>,
}

struct Laps {
    stopwatch: Box<dyn Stopwatch>,
    /// The site and the track of each lap that the stopwatch has.
    unread: Vec<(Site, u64)>,
    /// When the stopwatch's clock began, by the recording's.
    offset: Option<Duration>,
}

impl Default for Recording {
    fn default() -> Self {
        Self { began: Instant::now(), timings: Mutex::default(), gpus: Mutex::default() }
    }
}

impl Recording {
    /// Waits for the launches so far. The spans are in the order of their starts.
    pub fn timings(&self) -> Result<Timings> {
        let gpus = self.gpus.lock().clone();
        gpus.iter().try_for_each(|gpu| self.read(&mut gpu.laps.lock()))?;
        let mut timings = self.timings.lock().clone();
        timings.spans.sort_by_key(|span| span.time.start);
        Ok(timings)
    }

    fn gpu(&self, memory: &Arc<Memory>) -> Option<Arc<Gpu>> {
        let mut gpus = self.gpus.lock();
        gpus.iter().find(|gpu| Arc::ptr_eq(&gpu.memory, memory)).cloned().or_else(|| {
            let stopwatch = memory.device.stopwatch()?;
            let laps = Mutex::new(Laps { stopwatch, unread: Vec::new(), offset: None });
            gpus.push(Arc::new(Gpu { memory: memory.clone(), laps }));
            gpus.last().cloned()
        })
    }

    fn read(&self, laps: &mut Laps) -> Result<()> {
        let (taken, offset) = (laps.stopwatch.take_laps()?, laps.offset.unwrap_or_default());
        let mut timings = self.timings.lock();
        for ((site, track), lap) in laps.unread.drain(..).zip(taken) {
            timings.add(TimedLaunch { site, track, time: offset + lap.start..offset + lap.end });
        }
        Ok(())
    }
}

/// The recordings that the runs of one executable go to.
#[derive(Clone, Default)]
pub struct Timeline(Vec<Sink>);

#[derive(Clone)]
struct Sink {
    recording: Arc<Recording>,
    gpu: Option<Arc<Gpu>>,
    program: u64,
    track: u64,
}

impl Timeline {
    /// Adds a recording. Timelines that share several must add them in one order, since their locks
    /// nest.
    pub fn add(&mut self, recording: Arc<Recording>, code: &Executable, program: u64, track: u64) {
        self.0.push(Sink { gpu: recording.gpu(&code.memory), recording, program, track });
    }

    pub(crate) fn time(
        &self,
        position: usize,
        slots: &[Slot],
        launch: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        time_for(&self.0, position, slots.last().copied(), launch)
    }
}

fn time_for(
    sinks: &[Sink],
    position: usize,
    slot: Option<Slot>,
    launch: &dyn Fn() -> Result<()>,
) -> Result<()> {
    let [Sink { recording, gpu, program, track }, others @ ..] = sinks else { return launch() };
    let launch = || time_for(others, position, slot, launch);
    let (site, start) = (Site { program: *program, position, slot }, recording.began.elapsed());
    let Some(gpu) = gpu else {
        launch()?;
        let span = TimedLaunch { site, track: *track, time: start..recording.began.elapsed() };
        recording.timings.lock().add(span);
        return Ok(());
    };
    let mut laps = gpu.laps.lock();
    laps.stopwatch.lap(&launch)?;
    laps.offset.get_or_insert(start);
    laps.unread.push((site, *track));
    if laps.unread.len() < MAX_UNREAD { Ok(()) } else { recording.read(&mut laps) }
}
