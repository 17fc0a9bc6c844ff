//! A plan whose kernels and constants are on a device.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rexla_ir::Plan;
use rexla_ir::plan::Step;

use crate::direct::Direct;
use crate::memory::Memory;
use crate::pace::Pace;
use crate::stretch::Stretch;
use crate::traces::Traces;
use crate::{Buffer, CodeCache, Program, Result, Watch};

/// Scalar operations that take about 200 µs on one slow core, and those that a step is worth.
pub(crate) const BRIEF_WORK: u64 = 1 << 17;
const WORK_OF_A_STEP: u64 = 1 << 7;

/// Scalar operations that take some milliseconds, and up to 50 on one slow core.
const MODERATE_WORK: u64 = 1 << 25;

/// Steps, arguments and results that take about 200 µs to record for a device.
const BRIEF_RECORDING: usize = 1024;

/// Queued work goes on after its caller has been killed, so a loop that the host decides by itself
/// still waits now and then: after this many scalar operations, which take a card from under a
/// millisecond to a few tenths of a second, or this many iterations. Both are guesses.
const RUN_AHEAD_WORK: u64 = 1 << 36;
const MAX_RUN_AHEAD: u64 = 256;

/// About what a step of the plan and its share of the module and the kernels take up.
const BYTES_OF_A_STEP: u64 = 512;

/// How long a run on the host can take, which decides what kind of thread it may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Length {
    /// The whole run is short and cannot wait for a device.
    Brief,
    /// It can be suspended within milliseconds, though its loops may go on for ever.
    Moderate,
    Long,
}

pub struct Executable {
    pub(crate) plan: Plan,
    pub(crate) memory: Arc<Memory>,
    pub(crate) programs: Vec<Box<dyn Program>>,
    pub(crate) routines: Vec<Box<dyn Program>>,
    pub(crate) constants: Vec<Buffer>,
    /// There are none on the host, or where each buffer must be a region.
    pub(crate) traces: Option<Traces>,
    pub(crate) direct: Option<Direct>,
    pace: Option<Pace>,
    length: Length,
    work: u64,
}

impl Executable {
    pub(crate) fn load(
        plan: Plan,
        memory: &Arc<Memory>,
        cache: &CodeCache,
        watch: &Watch,
    ) -> Result<Self> {
        let kernels: Vec<_> = plan.kernels.iter().map(|fused| fused.kernel.clone()).collect();
        let [programs, routines] =
            memory.device.load_plan(&kernels, &plan.routines, cache, watch)?;
        watch.begin("placing constants", 0);
        let constants = plan.constants.iter().map(|data| Buffer::from_bytes(memory, data));
        let constants = constants.collect::<Result<_>>()?;
        let loops =
            plan.steps().any(|step| matches!(step, Step::While { .. } | Step::Repeat { .. }));
        let work = work(&plan);
        let length = match work {
            ..=BRIEF_WORK if memory.device.is_host() && !loops => Length::Brief,
            _ if work <= MODERATE_WORK => Length::Moderate,
            _ => Length::Long,
        };
        let is_in_doubt = memory.device.is_host() && length != Length::Brief;
        let pace = is_in_doubt.then(|| Pace::of(&plan)).flatten();
        let (memory, traces, direct) = (memory.clone(), None, None);
        let mut code = Self {
            plan,
            memory,
            programs,
            routines,
            constants,
            traces,
            direct,
            pace,
            length,
            work,
        };
        code.direct = Direct::find(&code);
        if !code.memory.device.is_host() && !code.memory.device.wants_exact_regions() {
            code.traces = Some(Traces::new(&code));
        }
        Ok(code)
    }

    /// The program that a step launches.
    pub(crate) fn program(&self, step: &Step) -> Option<&dyn Program> {
        match *step {
            Step::Launch { kernel, .. } => Some(&*self.programs[kernel]),
            Step::Routine { routine, .. } => Some(&*self.routines[routine]),
            _ => None,
        }
    }

    /// Whether the whole plan is one short stretch, which [`Run::enqueue`](crate::Run::enqueue) needs.
    pub fn can_be_queued(&self) -> bool {
        self.queueable_stretch().is_some()
    }

    pub(crate) fn queueable_stretch(&self) -> Option<&Arc<Stretch>> {
        let whole = self.traces.as_ref()?.whole.as_ref()?;
        let crossing = self.plan.inputs.len() + self.plan.outputs.len();
        (whole.len() + crossing <= BRIEF_RECORDING).then_some(whole)
    }

    /// How many iterations of loops with no known end a run may queue before it waits for them.
    pub(crate) fn max_run_ahead(&self) -> u64 {
        match self.memory.device.is_host() {
            true => u64::MAX,
            false => (RUN_AHEAD_WORK / self.work.max(1)).clamp(1, MAX_RUN_AHEAD),
        }
    }

    #[inline]
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn length(&self) -> Length {
        self.length
    }

    /// Whether the next run should take no more than [`SHORT_RUN`](crate::SHORT_RUN), whatever its
    /// [length](Self::length), going by those that were [noted](Self::note_run).
    pub fn has_short_runs(&self) -> bool {
        self.pace.as_ref().is_some_and(Pace::is_short)
    }

    /// Does a run, or its part before it is suspended, and notes how long that would take the calling
    /// thread alone. A failure says nothing about that.
    pub fn note_run<T>(&self, run: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(pace) = &self.pace else { return run() };
        let (device, started) = (&self.memory.device, Instant::now());
        let earlier = device.help_received();
        run().inspect(|_| pace.note(started.elapsed() + (device.help_received() - earlier)))
    }

    /// How long one slow core could take, with one trip of each loop.
    #[inline]
    pub fn estimate(&self) -> Duration {
        Duration::from_nanos(self.work.saturating_add(self.work / 2))
    }

    /// An estimate of the memory that this holds: its constants, on the device and in the plan, and
    /// its code.
    pub fn bytes(&self) -> u64 {
        let constants: u64 = self.constants.iter().map(Buffer::bytes).sum();
        2 * constants + BYTES_OF_A_STEP * (1 + self.plan.steps().count() as u64)
    }
}

/// An upper estimate of a run's scalar operations, with one trip of each loop.
fn work(plan: &Plan) -> u64 {
    let kernels: Vec<u64> = plan.kernels.iter().map(|fused| fused.kernel.work()).collect();
    // Taking in or handing out a buffer is worth a step.
    let crossing = |ins: &[_], outs: &[_]| WORK_OF_A_STEP * (ins.len() + outs.len()) as u64;
    let step_work = |step: &Step| match step {
        Step::Launch { kernel, .. } => kernels[*kernel],
        Step::Routine { routine, .. } => plan.routines[*routine].work(),
        Step::Unshare { bytes, .. } => bytes / 4,
        Step::HostCall { args, results, .. } => crossing(args, results),
        _ => 0,
    };
    plan.steps().fold(crossing(&plan.inputs, &plan.outputs), |sum, step| {
        sum.saturating_add(step_work(step)).saturating_add(WORK_OF_A_STEP)
    })
}
