//! A plan whose kernels and constants are on a device.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rexla_ir::Plan;
use rexla_ir::plan::{Step, Tensor};

use crate::direct::Direct;
use crate::memory::Memory;
use crate::run_history::{BRIEF_WORK, RunHistory};
use crate::segment::Segment;
use crate::traces::Traces;
use crate::{Buffer, CodeCache, Program, Programs, Result, Watch};

/// What a step costs, in scalar operations. Guessed.
const WORK_OF_A_STEP: u64 = 1 << 7;

/// Scalar operations that take some milliseconds, and up to 50 on one slow core. Guessed.
const MODERATE_WORK: u64 = 1 << 25;

/// Steps, arguments and results that take about 200 µs to record for a device. Guessed.
const BRIEF_RECORDING: usize = 1024;

/// Queued work goes on after its caller has been killed, so a loop that the host decides by itself
/// still waits now and then: after this many scalar operations, which take a card from under a
/// millisecond to about a second, or this many iterations. Both are guesses.
pub(crate) const MAX_RUN_AHEAD: u64 = 1 << 37;
const MAX_ITERATIONS_AHEAD: u64 = 256;

/// About what a step of the plan and its share of the module and the kernels take up. Guessed.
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
    pub(crate) regions: Vec<Option<Box<dyn Program>>>,
    /// For the body of each loop that runs as a region, its position among the plan's loops.
    region_of: Vec<Option<usize>>,
    pub(crate) constants: Vec<Buffer>,
    /// There are none on the host, or where each buffer must be a region.
    pub(crate) traces: Option<Traces>,
    /// For the body of each loop that never waits, what an iteration counts towards [`MAX_RUN_AHEAD`].
    pub(crate) run_ahead: Vec<u64>,
    pub(crate) direct: Option<Direct>,
    history: Option<RunHistory>,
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
        let Programs { kernels: programs, routines, regions } =
            memory.device.load_plan(&plan, cache, watch)?;
        let mut region_of = vec![None; plan.blocks.len()];
        for (at, compiled) in plan.loops.iter().enumerate().filter(|(at, _)| regions[*at].is_some())
        {
            region_of[compiled.body] = Some(at);
        }
        watch.begin("placing constants", 0);
        let constants = plan.constants.iter().map(|data| Buffer::from_bytes(memory, data));
        let constants = constants.collect::<Result<_>>()?;
        let loops =
            plan.steps().any(|step| matches!(step, Step::While { .. } | Step::Repeat { .. }));
        let blocks = work_of_blocks(&plan);
        let work = blocks[plan.entry()].saturating_add(crossing(&plan.inputs, &plan.outputs));
        let run_ahead = run_ahead(&plan, &blocks, memory.device.is_host());
        let length = match work {
            ..=BRIEF_WORK if memory.device.is_host() && !loops => Length::Brief,
            _ if work <= MODERATE_WORK => Length::Moderate,
            _ => Length::Long,
        };
        let is_in_doubt = memory.device.is_host() && length != Length::Brief;
        let history = is_in_doubt.then(|| RunHistory::of(&plan)).flatten();
        let (memory, traces, direct) = (memory.clone(), None, None);
        let mut code = Self {
            plan,
            memory,
            programs,
            routines,
            regions,
            region_of,
            constants,
            traces,
            run_ahead,
            direct,
            history,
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

    /// The region that runs in place of a step, if there is one.
    #[inline]
    pub(crate) fn region(&self, step: &Step) -> Option<usize> {
        match *step {
            Step::While { body, .. } | Step::Repeat { body, .. } => self.region_of[body],
            _ => None,
        }
    }

    /// Whether the whole plan is one short segment, which [`Run::enqueue`](crate::Run::enqueue) needs.
    pub fn can_be_queued(&self) -> bool {
        self.queueable_segment().is_some()
    }

    pub(crate) fn queueable_segment(&self) -> Option<&Arc<Segment>> {
        let whole = self.traces.as_ref()?.whole.as_ref()?;
        let crossing = self.plan.inputs.len() + self.plan.outputs.len();
        (whole.len() + crossing <= BRIEF_RECORDING).then_some(whole)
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
        self.history.as_ref().is_some_and(RunHistory::is_short)
    }

    /// Does a run, or its part before it is suspended, and notes how long that would take the calling
    /// thread alone. A failure says nothing about that.
    pub fn note_run<T>(&self, run: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(history) = &self.history else { return run() };
        let (device, started) = (&self.memory.device, Instant::now());
        let earlier = device.help_received();
        run().inspect(|_| history.note(started.elapsed() + (device.help_received() - earlier)))
    }

    /// How long one slow core could take, with one iteration of each loop.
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

/// Taking in or handing out a buffer is worth a step.
fn crossing(ins: &[Tensor], outs: &[Tensor]) -> u64 {
    WORK_OF_A_STEP * (ins.len() + outs.len()) as u64
}

/// An upper estimate of each block's scalar operations, with one iteration of each loop in it.
fn work_of_blocks(plan: &Plan) -> Vec<u64> {
    let kernels: Vec<u64> = plan.kernels.iter().map(|fused| fused.kernel.work()).collect();
    let mut blocks: Vec<u64> = Vec::with_capacity(plan.blocks.len());
    for block in &plan.blocks {
        let step_work = |step: &Step| match *step {
            Step::Launch { kernel, .. } => kernels[kernel],
            Step::Routine { routine, .. } => plan.routines[routine].work(),
            Step::Unshare { bytes, .. } => bytes / 4,
            Step::HostCall { ref args, ref results, .. } => crossing(args, results),
            Step::Repeat { body, .. } => blocks[body],
            Step::While { test: a, body: b, .. } | Step::Cond { then: a, otherwise: b, .. } => {
                blocks[a].saturating_add(blocks[b])
            }
            _ => 0,
        };
        let steps = block.iter().map(|step| step_work(step).saturating_add(WORK_OF_A_STEP));
        blocks.push(steps.fold(0, u64::saturating_add));
    }
    blocks
}

fn run_ahead(plan: &Plan, work: &[u64], is_host: bool) -> Vec<u64> {
    let reads = |block: usize| plan.blocks[block].iter().any(|it| matches!(it, Step::Read { .. }));
    let mut counted = vec![0; work.len()];
    for step in plan.steps() {
        if let Step::While { test, body, .. } = *step
            && !(is_host || reads(test) || reads(body))
        {
            counted[body] = work[body].clamp(MAX_RUN_AHEAD / MAX_ITERATIONS_AHEAD, MAX_RUN_AHEAD);
        }
    }
    counted
}
