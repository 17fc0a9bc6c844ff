//! One run on each device of a mesh, all advanced by the calling thread.
//!
//! Each goes on to its next host call. When all have come to the same one, a collective is done and they
//! go on. A GPU's work is only queued, so the cards run side by side, and none ever waits for work that
//! has yet to be issued. Like a [`Run`] this is plain data: dropping it stops every device.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rexla_shard::{Call, Partition};

use crate::{Buffer, Error, Progress, Result, Run, collective};

pub struct MeshRun {
    partition: Arc<Partition>,
    /// Empty once it is over.
    runs: Vec<Run>,
    /// Where each run waits for the others, if it has come so far.
    arrivals: Vec<Option<Progress>>,
}

impl MeshRun {
    /// Takes a run of the partition's module for each device, in the order of the mesh.
    pub fn new(partition: Arc<Partition>, runs: Vec<Run>) -> Result<Self> {
        let (wanted, found) = (partition.mesh.devices(), runs.len());
        if found != wanted {
            return Err(Error::Invalid(format!(
                "a mesh of {wanted} devices was given {found} runs"
            )));
        }
        Ok(Self { partition, arrivals: runs.iter().map(|_| None).collect(), runs })
    }

    pub fn is_over(&self) -> bool {
        self.runs.is_empty()
    }

    /// As [`Run::advance_or_stall`]. The outputs are those of each device in turn, and the arguments of a
    /// host call are the first device's. An error that ends one run ends all.
    pub fn advance_or_stall(&mut self, budget: Duration) -> Result<Progress> {
        if self.is_over() {
            return Err(Error::Invalid("the run is over".into()));
        }
        let progress = self.step_for(budget);
        let goes_on = match progress {
            Ok(Progress::Yield | Progress::Call { .. }) => true,
            Err(Error::OutOfMemory { .. }) => !self.runs.iter().any(Run::is_over),
            Ok(Progress::Done(_)) | Err(_) => false,
        };
        if !goes_on {
            self.runs.clear();
            self.arrivals.clear();
        }
        progress
    }

    /// Gives every device the results of the pending host call.
    pub fn answer(&mut self, results: Vec<Buffer>) -> Result<()> {
        let place = |run: &Run| results.iter().map(|it| it.share_in(run.memory())).collect();
        let placed = self.runs.iter().map(place).collect::<Result<Vec<_>>>()?;
        self.runs.iter_mut().zip(placed).try_for_each(|(run, results)| run.answer(results))
    }

    fn step_for(&mut self, budget: Duration) -> Result<Progress> {
        let started = Instant::now();
        loop {
            for (run, arrival) in self.runs.iter_mut().zip(&mut self.arrivals) {
                if arrival.is_none() {
                    // Cards take turns after each piece of work, so that one's wait holds up no other.
                    let is_host = run.memory().device.is_host();
                    let left = budget.saturating_sub(started.elapsed());
                    let progress =
                        run.advance_or_stall(if is_host { left } else { Duration::ZERO })?;
                    *arrival = (!matches!(progress, Progress::Yield)).then_some(progress);
                }
            }
            if self.arrivals.iter().all(Option::is_some)
                && let Some(progress) = self.meet()?
            {
                return Ok(progress);
            }
            if started.elapsed() >= budget {
                return Ok(Progress::Yield);
            }
        }
    }

    /// Does what all have arrived at. Gives `None` if that was a collective.
    fn meet(&mut self) -> Result<Option<Progress>> {
        let (ids, buffers): (Vec<_>, Vec<_>) = (self.arrivals.iter().flatten())
            .map(|arrival| match arrival {
                Progress::Call { id, args, .. } => (Some(*id), &args[..]),
                Progress::Done(outputs) => (None, &outputs[..]),
                Progress::Yield => unreachable!("a run that yields has not arrived"),
            })
            .unzip();
        if let Some(other) = ids.iter().position(|id| *id != ids[0]) {
            return Err(Error::Invalid(format!(
                "devices 0 and {other} of the mesh took different paths through a loop or a branch. \
                 An argument that is replicated must be the same on each device"
            )));
        }
        let Some(id) = ids[0] else { return Ok(Some(Progress::Done(buffers.concat()))) };
        match self.partition.calls.get(id as usize) {
            Some(Call::Collective(kind, axes)) => {
                let memories: Vec<_> = self.runs.iter().map(Run::memory).collect();
                let groups = |device| self.partition.mesh.group(device, axes);
                let results = collective::perform(*kind, &memories, groups, &buffers)?;
                self.arrivals.fill_with(|| None);
                self.runs.iter_mut().zip(results).try_for_each(|(run, it)| run.answer(it))?;
                Ok(None)
            }
            Some(&Call::Host(own)) => {
                let mut first = self.arrivals[0].take();
                self.arrivals.fill_with(|| None);
                if let Some(Progress::Call { id, .. }) = &mut first {
                    *id = own;
                }
                Ok(first)
            }
            None => Err(Error::Invalid("the runs are not those of the partition".into())),
        }
    }
}
