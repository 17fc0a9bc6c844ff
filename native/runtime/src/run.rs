//! The resumable executor.
//!
//! A run is plain data: its slots and a stack of positions in the plan. Between two calls of
//! [`Run::advance`] it holds no lock and no thread, so a callback may use the same device, and
//! dropping a run at any point stops its loops and frees its buffers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rexla_ir::plan::{BlockId, Slot, Step, Tensor};
use smallvec::SmallVec;

use crate::queue::{Job, Queue, Ticket, Work};
use crate::recorder::Recorder;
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

/// A position in a block.
struct Frame {
    block: BlockId,
    next: usize,
    /// How many blocks the step at `next` has entered so far.
    entered: u64,
}

pub struct Run {
    executable: Arc<Executable>,
    slots: Vec<Option<Buffer>>,
    frames: Vec<Frame>,
    /// A share of each input, so that only a donated one can look like the run's own to write.
    inputs: Vec<Option<Buffer>>,
    /// Where the results of the pending host call go.
    awaited: Option<Vec<Tensor>>,
    /// Present inside a stretch that is recorded. Its batch is empty between two calls.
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
        if !executable.can_be_queued() || !executable.memory.device.takes_queued_work() {
            return None;
        }
        let needs = inputs.iter().filter_map(Buffer::doubtful_ticket).cloned().collect();
        let (plan, ticket) = (&executable.plan, Ticket::default());
        let mut run = Self::start(executable.clone(), inputs).ok()?;
        run.recorder = Some(Recorder::queueing(executable, &ticket)?);
        for (at, step) in plan.blocks[plan.entry()].iter().enumerate() {
            run.perform(executable, step, at, 0).ok()?;
        }
        let batch = run.recorder.as_mut()?.take_batch(executable, true);
        let job = Job { work: Work::Run { code: executable.clone(), batch }, needs, ticket };
        // The run holds every buffer until the job has its place.
        Queue::post(&executable.memory, job).then(|| run.shares(&plan.outputs))
    }

    fn start(executable: Arc<Executable>, inputs: Vec<Buffer>) -> Result<Self> {
        let plan = &executable.plan;
        let mut run = Self {
            slots: vec![None; plan.slots],
            frames: vec![Frame { block: plan.entry(), next: 0, entered: 0 }],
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

    /// Times each launch from now on, so that no stretch is replayed. `timeline` is for this executable.
    pub fn time_with(&mut self, timeline: Arc<Timeline>) {
        self.timeline = Some(timeline);
    }

    pub fn has_begun(&self) -> bool {
        !matches!(self.frames[..], [Frame { next: 0, entered: 0, .. }])
    }

    pub fn is_over(&self) -> bool {
        self.frames.is_empty()
    }

    /// Runs until the end, a host call, or the first launch or loop trip that ends after `budget`.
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
        self.frames.clear();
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
        let plan = &executable.plan;
        while let Some(frame) = self.frames.last() {
            let Frame { block, next, entered } = *frame;
            let Some(step) = plan.blocks[block].get(next) else {
                self.frames.pop();
                continue;
            };
            if self.recorder.is_none() && self.timeline.is_none() {
                self.recorder = Recorder::replaying(&executable, block, next);
            }
            let performed = self.perform(&executable, step, next, entered);
            let issued = self.issue(&executable, next, performed.is_err())?;
            let inner = performed?;
            let frame = self.frames.last_mut().expect("a step leaves the frames alone");
            match inner {
                Some(block) => {
                    frame.entered += 1;
                    self.frames.push(Frame { block, next: 0, entered: 0 });
                }
                None => (frame.next, frame.entered) = (frame.next + 1, 0),
            }
            if let Step::HostCall { id, args, results } = step {
                self.awaited = Some(results.clone());
                let types = |list: &[Tensor]| list.iter().map(|tensor| tensor.ty.clone()).collect();
                let signature = Signature { args: types(args), results: types(results) };
                return Ok(Progress::Call { id: *id, args: self.shares(args), signature });
            }
            let took_time = issued
                || inner.is_some()
                || (self.recorder.is_none() && executable.program(step).is_some());
            if took_time && deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(Progress::Yield);
            }
        }
        Ok(Progress::Done(self.shares(&plan.outputs)))
    }

    /// Issues the batch after its stretch's last step, or at a step that failed, since the run may
    /// then be suspended. Says whether it did.
    fn issue(&mut self, code: &Executable, at: usize, failed: bool) -> Result<bool> {
        let Some(recorder) = self.recorder.as_mut().filter(|it| failed || it.end == at + 1) else {
            return Ok(false);
        };
        recorder.issue(code, !failed).inspect_err(|_| self.end())?;
        if !failed {
            self.recorder = None;
        }
        Ok(true)
    }

    /// Does a step's work. A step that returns a block is performed again after that block.
    fn perform(
        &mut self,
        code: &Executable,
        step: &Step,
        at: usize,
        entered: u64,
    ) -> Result<Option<BlockId>> {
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
            Step::While { test, .. } if entered.is_multiple_of(2) => return Ok(Some(test)),
            Step::While { flag, body, .. } => return Ok(self.take_flag(flag)?.then_some(body)),
            Step::Repeat { trips, body } => return Ok((entered < trips).then_some(body)),
            Step::Cond { flag, then, otherwise } if entered == 0 => {
                return Ok(Some(if self.take_flag(flag)? { then } else { otherwise }));
            }
            Step::Cond { .. } | Step::HostCall { .. } => {}
        }
        Ok(None)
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
            Some(timeline) => timeline.time(position, &launch),
            None => launch(),
        };
        // The program may have written some of its buffers, so it cannot be tried again.
        launched.inspect_err(|_| self.end())
    }

    fn take_flag(&mut self, slot: Slot) -> Result<bool> {
        let mut flag = [0];
        self.slots[slot.index()].take().expect(FILLED).read(0, &mut flag)?;
        Ok(flag != [0])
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
