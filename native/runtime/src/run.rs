//! The resumable executor.
//!
//! A run is plain data: its slots and its place in the plan. Between two calls of
//! [`Run::advance`] it holds no lock and no thread, so a callback may use the same device, and
//! dropping a run at any point stops its loops and frees its buffers.

mod read;
mod region;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rexla_ir::plan::{Slot, Step, Tensor};
use smallvec::SmallVec;

use crate::cursor::Cursor;
use crate::executable::MAX_RUN_AHEAD;
use crate::memory::Memory;
use crate::queue::{Job, Queue, Ticket, Work};
use crate::recorder::Recorder;
use crate::segment::Segment;
use crate::traces::Traces;
use crate::{Address, Buffer, Error, Executable, Program, Result, Timeline};

/// Why [`Run::advance`] returned.
pub enum Progress {
    /// The outputs. The device may still be computing them; reading one waits.
    Done(Vec<Buffer>),
    /// The plan calls the host: pass the results to [`Run::answer`], then advance again.
    Call { id: u32, args: Vec<Buffer>, signature: Signature },
    /// The time is up: advance again.
    Yield,
}

/// The types of a host call's arguments and of the results that it expects.
pub struct Signature {
    pub args: Vec<rexla_ir::TensorType>,
    pub results: Vec<rexla_ir::TensorType>,
}

pub struct Run {
    executable: Arc<Executable>,
    slots: Vec<Option<Buffer>>,
    cursor: Cursor,
    /// A segment that the cursor has passed, and how many of its steps have been done.
    segment: Option<(Arc<Segment>, usize)>,
    /// The region that is due, if a time slice of it has run.
    region: Option<region::Suspended>,
    is_over: bool,
    /// A share of each input, so that only a donated one can look like the run's own to write.
    inputs: Vec<Option<Buffer>>,
    /// Where the results of the pending host call go.
    awaited: Option<Vec<Tensor>>,
    /// Present inside a segment that is recorded. Its batch is empty between two calls.
    recorder: Option<Recorder>,
    timeline: Option<Arc<Timeline>>,
}

impl Run {
    pub fn new(executable: Arc<Executable>, inputs: Vec<Buffer>) -> Result<Self> {
        inputs.iter().try_for_each(Buffer::issued)?;
        Self::start(executable, inputs)
    }

    /// The outputs of a whole run whose work is left to the device's thread. If that would need any
    /// waiting, or something is wrong, this does nothing: [`Run::new`] is then the way.
    pub fn enqueue(executable: &Arc<Executable>, inputs: Vec<Buffer>) -> Option<Vec<Buffer>> {
        let segment = executable.queueable_segment()?;
        if !executable.memory.device.takes_queued_work() {
            return None;
        }
        let needs = inputs.iter().filter_map(Buffer::doubtful_ticket).cloned().collect();
        let (plan, ticket) = (&executable.plan, Ticket::default());
        let mut run = Self::start(executable.clone(), inputs).ok()?;
        run.recorder = Some(Recorder::queueing(executable, segment, &ticket)?);
        for (at, step) in plan.blocks[plan.entry()].iter().enumerate() {
            run.perform(executable, step, at).ok()?;
        }
        let batch = run.recorder.as_mut()?.take_batch(true);
        let job = Job { work: Work::Run { code: executable.clone(), batch }, needs, ticket };
        // The run holds every buffer until the job has its place.
        Queue::post(&executable.memory, job).then(|| run.shares(&plan.outputs))
    }

    fn start(executable: Arc<Executable>, inputs: Vec<Buffer>) -> Result<Self> {
        let plan = &executable.plan;
        let mut run = Self {
            slots: vec![None; plan.slots],
            cursor: Cursor::new(plan),
            segment: None,
            region: None,
            is_over: false,
            executable: executable.clone(),
            inputs: inputs.iter().cloned().map(Some).collect(),
            awaited: None,
            recorder: None,
            timeline: None,
        };
        run.receive("argument", &plan.inputs, inputs).map(|()| run)
    }

    /// Lets the run free an input after its last use, and write to it if nothing else shares it.
    pub fn donate(&mut self, position: usize) {
        self.inputs.get_mut(position).map(Option::take);
    }

    /// Times each launch from now on, so that no segment is replayed. `timeline` is for this
    /// executable.
    pub fn time_with(&mut self, timeline: Arc<Timeline>) {
        self.timeline = Some(timeline);
    }

    pub(crate) fn memory(&self) -> &Arc<Memory> {
        &self.executable.memory
    }

    pub fn has_begun(&self) -> bool {
        self.is_over || self.cursor.has_moved()
    }

    pub fn is_over(&self) -> bool {
        self.is_over
    }

    /// Runs until the end, a host call, or the first launch or loop iteration that ends after `budget`.
    /// After an error or the end, the run is over.
    pub fn advance(&mut self, budget: Duration) -> Result<Progress> {
        let progress = self.advance_or_stall(budget);
        if matches!(progress, Err(Error::OutOfMemory { .. })) {
            self.end();
        }
        progress
    }

    /// As [`Run::advance`], but a step that finds no room for a buffer leaves the run as it was, to
    /// be advanced again when there may be some.
    pub fn advance_or_stall(&mut self, budget: Duration) -> Result<Progress> {
        if self.awaited.is_some() {
            return Err(Error::Invalid("the run is waiting for a host call's results".into()));
        }
        if self.is_over() {
            return Err(Error::Invalid("the run is over".into()));
        }
        // Reading the clock is a good part of a small run.
        let deadline = (budget < Duration::MAX).then(|| Instant::now().checked_add(budget));
        let progress = self.step_until(deadline.flatten());
        if matches!(progress, Err(Error::Invalid(_) | Error::Device(_)) | Ok(Progress::Done(_))) {
            self.end();
        }
        progress
    }

    fn end(&mut self) {
        self.is_over = true;
        self.segment = None;
        self.region = None;
        self.slots.clear();
        self.inputs.clear();
        self.recorder = None;
    }

    /// Gives the results of the pending host call. If they are refused, the call is still pending.
    pub fn answer(&mut self, results: Vec<Buffer>) -> Result<()> {
        let Some(awaited) = self.awaited.clone() else {
            return Err(Error::Invalid("the run has made no host call".into()));
        };
        results.iter().try_for_each(Buffer::issued)?;
        self.receive("result", &awaited, results)?;
        self.awaited = None;
        Ok(())
    }

    fn receive(&mut self, kind: &str, wanted: &[Tensor], buffers: Vec<Buffer>) -> Result<()> {
        let refuse = |message: String| Err(Error::Invalid(message));
        if buffers.len() != wanted.len() {
            return refuse(format!("expected {} {kind}s, got {}", wanted.len(), buffers.len()));
        }
        for (at, (Tensor { slot, ty }, buffer)) in wanted.iter().zip(buffers).enumerate() {
            if !buffer.is_in(&self.executable.memory) {
                return refuse(format!("{kind} {at} is on another device"));
            }
            if buffer.bytes() != ty.bytes() {
                let (found, wanted) = (buffer.bytes(), ty.bytes());
                return refuse(format!("{kind} {at} has {found} bytes, but a {ty} has {wanted}"));
            }
            self.fill(*slot, buffer);
        }
        Ok(())
    }

    fn step_until(&mut self, deadline: Option<Instant>) -> Result<Progress> {
        let executable = self.executable.clone();
        let (code, plan) = (&*executable, &executable.plan);
        let traces = self.traces(code);
        loop {
            if let Some(traces) = traces.filter(|_| self.segment.is_none()) {
                self.begin_segment(code, traces);
            }
            let took_time = match self.segment.take() {
                Some((segment, done)) => {
                    self.continue_segment(code, segment, done).map(|()| true)?
                }
                None => match self.cursor.step(plan) {
                    None => return Ok(Progress::Done(self.shares(&plan.outputs))),
                    Some(Step::HostCall { id, args, results }) => {
                        self.cursor.skip(1);
                        return Ok(self.call(*id, args, results));
                    }
                    Some(&Step::Read { slot, dtype, to }) => self.read(code, slot, dtype, to)?,
                    Some(step) if let Some(region) = code.region(step) => {
                        self.run_region(code, region).map(|()| true)?
                    }
                    Some(
                        step @ (Step::Compute { .. }
                        | Step::While { .. }
                        | Step::Repeat { .. }
                        | Step::Cond { .. }),
                    ) => self.cursor.follow(code, step),
                    Some(step) => {
                        self.perform(code, step, 0)?;
                        self.cursor.skip(1);
                        matches!(step, Step::Launch { .. } | Step::Routine { .. })
                    }
                },
            };
            if took_time {
                self.limit_run_ahead(code)?;
                if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                    return Ok(Progress::Yield);
                }
            }
        }
    }

    fn call(&mut self, id: u32, args: &[Tensor], results: &[Tensor]) -> Progress {
        self.awaited = Some(results.to_vec());
        let types = |list: &[Tensor]| list.iter().map(|tensor| tensor.ty.clone()).collect();
        let signature = Signature { args: types(args), results: types(results) };
        Progress::Call { id, args: self.shares(args), signature }
    }

    #[inline]
    fn limit_run_ahead(&mut self, code: &Executable) -> Result<()> {
        if self.cursor.run_ahead >= MAX_RUN_AHEAD {
            self.cursor.run_ahead = 0;
            code.memory.device.synchronize()?;
        }
        Ok(())
    }

    /// A run that is timed goes step by step.
    fn traces<'c>(&self, code: &'c Executable) -> Option<&'c Traces> {
        code.traces.as_ref().filter(|_| self.timeline.is_none())
    }

    fn begin_segment(&mut self, code: &Executable, traces: &Traces) {
        let Some(segment) = traces.next(code, &mut self.cursor) else { return };
        self.recorder = Recorder::replaying(code, &segment);
        segment.has_run.store(true, Ordering::Relaxed);
        self.segment = Some((segment, 0));
    }

    /// Goes on until the device has been given something, or the segment has ended.
    fn continue_segment(
        &mut self,
        code: &Executable,
        segment: Arc<Segment>,
        done: usize,
    ) -> Result<()> {
        for at in done..segment.len() {
            let step = segment.step(code, at);
            if let Err(error) = self.perform(code, step, at) {
                // The run may now be suspended, and a batch holds its buffers only until it is issued.
                self.segment = (!self.is_over).then_some((segment, at));
                return self.issue(code, false).and(Err(error));
            }
            if self.recorder.is_none() && code.program(step).is_some() {
                self.segment = Some((segment, at + 1));
                return Ok(());
            }
        }
        self.issue(code, true)
    }

    /// Gives the device what has been recorded, if anything.
    fn issue(&mut self, code: &Executable, is_complete: bool) -> Result<()> {
        let Some(recorder) = &mut self.recorder else { return Ok(()) };
        recorder.issue(code, is_complete).inspect_err(|_| self.end())?;
        if is_complete {
            self.recorder = None;
        }
        Ok(())
    }

    /// Does what a step does to buffers. `at` is its place in the segment, if one is being recorded.
    #[inline(always)]
    fn perform(&mut self, code: &Executable, step: &Step, at: usize) -> Result<()> {
        match *step {
            Step::Allocate { slot, bytes } => {
                self.fill(slot, self.allocate(code, at, bytes)?);
            }
            Step::Constant { slot, constant } => self.fill(slot, code.constants[constant].clone()),
            Step::Share { from, to } => self.fill(to, self.buffer(from).clone()),
            Step::Release(slot) => self.replace(slot, None),
            Step::Unshare { slot, .. } => {
                let buffer = self.slots[slot.index()].as_mut().expect(FILLED);
                match &mut self.recorder {
                    Some(recorder) => recorder.unshare(code, at, buffer)?,
                    None => buffer.unshare()?,
                }
            }
            Step::Launch { kernel, ref slots } => {
                self.launch(code, (kernel, &*code.programs[kernel]), slots, at)?;
            }
            Step::Routine { routine, ref slots } => {
                let position = code.programs.len() + routine;
                self.launch(code, (position, &*code.routines[routine]), slots, at)?;
            }
            Step::Read { .. }
            | Step::Compute { .. }
            | Step::While { .. }
            | Step::Repeat { .. }
            | Step::Cond { .. }
            | Step::HostCall { .. } => {}
        }
        Ok(())
    }

    fn allocate(&self, code: &Executable, at: usize, bytes: u64) -> Result<Buffer> {
        match &self.recorder {
            Some(recorder) => recorder.allocate(code, at, bytes),
            None => Buffer::uninitialized(&code.memory, bytes),
        }
    }

    fn launch(
        &mut self,
        code: &Executable,
        (position, program): (usize, &dyn Program),
        slots: &[Slot],
        at: usize,
    ) -> Result<()> {
        let scratch = match program.scratch_bytes() {
            0 => None,
            bytes => Some(self.allocate(code, at, bytes)?),
        };
        let buffers = slots.iter().map(|&slot| self.buffer(slot)).chain(&scratch);
        let addresses: SmallVec<[Address; 8]> = buffers.map(Buffer::address).collect();
        if let Some(recorder) = &mut self.recorder {
            recorder.batch.launch(at, &addresses);
            scratch.into_iter().for_each(|scratch| recorder.hold(scratch));
            return Ok(());
        }
        // SAFETY: the planner gives each program buffers of its sizes, sizes from outside were checked
        // in `receive`, and a written buffer is new or was just unshared.
        let launch = || unsafe { program.launch(&addresses) };
        let launched = match &self.timeline {
            Some(timeline) => timeline.time(position, slots, &launch),
            None => launch(),
        };
        // The program may have written some of its buffers, so it cannot be tried again.
        launched.inspect_err(|_| self.end())
    }

    fn fill(&mut self, slot: Slot, buffer: Buffer) {
        self.replace(slot, Some(buffer));
    }

    fn replace(&mut self, slot: Slot, buffer: Option<Buffer>) {
        let old = std::mem::replace(&mut self.slots[slot.index()], buffer);
        if let (Some(old), Some(recorder)) = (old, &mut self.recorder) {
            recorder.hold(old);
        }
    }

    fn buffer(&self, slot: Slot) -> &Buffer {
        self.slots[slot.index()].as_ref().expect(FILLED)
    }

    fn shares(&self, tensors: &[Tensor]) -> Vec<Buffer> {
        tensors.iter().map(|tensor| self.buffer(tensor.slot).clone()).collect()
    }
}

const FILLED: &str = "a plan fills each slot before it uses it";
