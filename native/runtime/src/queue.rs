//! Work for a device from callers that must not wait, and the thread that issues it.
//!
//! Jobs reach the device in order, from that thread or from any caller of [`Queue::drain`]. A job
//! holds no buffer. So whoever calls the device directly drains the queue first: before it reads a
//! job's result or writes to a block that a job may have used. A region goes back only if it has
//! none of the [`Queue::addresses`].
//!
//! A job's outcome is in its [`Ticket`], which each of its results has. A job whose input has failed
//! is not issued, and fails likewise.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use once_cell::sync::OnceCell;
use parking_lot::{Condvar, Mutex};
use smallvec::SmallVec;

use crate::batch::Batch;
use crate::memory::Memory;
use crate::{Address, Device, Error, Executable, Result, stack};

/// Guessed.
const MAX_JOBS: usize = 1024;

/// How long the thread looks for more work before it sleeps. Waking it costs a caller microseconds.
/// Guessed.
const SPIN_TIMEOUT: Duration = Duration::from_micros(50);

/// Set once its job has been issued, or has failed.
pub(crate) type Ticket = Arc<OnceCell<Result<()>>>;

pub(crate) enum Work {
    Write { to: Address, data: Vec<u8> },
    Run { code: Arc<Executable>, batch: Batch },
}

pub(crate) struct Job {
    pub work: Work,
    /// The earlier jobs whose results it reads.
    pub needs: SmallVec<[Ticket; 2]>,
    pub ticket: Ticket,
}

#[derive(Default)]
struct Waiting {
    jobs: Vec<Job>,
    /// Those that are being issued.
    taken: Option<Arc<Vec<Job>>>,
    has_thread: bool,
    stopping: bool,
}

#[derive(Default)]
pub(crate) struct Queue {
    waiting: Mutex<Waiting>,
    posted: Condvar,
    stopped: Condvar,
    /// Jobs that are waiting or being issued.
    unfinished: AtomicUsize,
    /// Held while jobs are being issued. It has the first failure since [`Queue::take_failure`].
    issuing: Mutex<Option<Error>>,
}

impl Queue {
    /// Gives `false` if the queue is full or has no thread. Never waits for the device.
    pub fn post(memory: &Arc<Memory>, job: Job) -> bool {
        let queue = &memory.queue;
        let mut waiting = queue.waiting.lock();
        if !waiting.has_thread {
            let (queue, memory) = (queue.clone(), Arc::downgrade(memory));
            waiting.has_thread = stack::detach("rexla-queue", move || queue.serve(&memory));
        }
        if !waiting.has_thread || queue.unfinished.load(Ordering::Relaxed) >= MAX_JOBS {
            return false;
        }
        queue.unfinished.fetch_add(1, Ordering::Relaxed);
        waiting.jobs.push(job);
        drop(waiting);
        queue.posted.notify_one();
        true
    }

    /// Returns when each job that was posted before the call has been issued or has failed.
    pub fn drain(&self, memory: &Memory) {
        if self.is_idle() {
            return;
        }
        let mut failure = self.issuing.lock();
        let mut waiting = self.waiting.lock();
        let jobs = Arc::new(std::mem::take(&mut waiting.jobs));
        waiting.taken = Some(jobs.clone());
        drop(waiting);
        for job in jobs.iter() {
            let inherited = job.needs.iter().find_map(|need| need.get()?.clone().err());
            let outcome = inherited.map(Err).unwrap_or_else(|| {
                issue(&job.work, &*memory.device).map_err(|it| memory.explain(it)).inspect_err(
                    |error| {
                        failure.get_or_insert_with(|| {
                            tracing::warn!(
                                "queued work failed, and using its results raises: {error}"
                            );
                            error.clone()
                        });
                    },
                )
            });
            let _ = job.ticket.set(outcome);
            self.unfinished.fetch_sub(1, Ordering::Release);
        }
        self.waiting.lock().taken = None;
    }

    /// Where each buffer starts that a job has yet to give the device, in ascending order.
    pub fn addresses(&self) -> Vec<Address> {
        let (waiting, mut addresses) = (self.waiting.lock(), Vec::new());
        let jobs = waiting.taken.iter().flat_map(|jobs| jobs.iter()).chain(&waiting.jobs);
        for job in jobs.filter(|job| job.ticket.get().is_none()) {
            match &job.work {
                Work::Write { to, .. } => addresses.push(*to),
                Work::Run { batch, .. } => addresses.extend(batch.addresses()),
            }
        }
        drop(waiting);
        addresses.sort_unstable();
        addresses
    }

    /// The first job to have failed since the call before.
    pub fn take_failure(&self) -> Result<()> {
        self.issuing.lock().take().map_or(Ok(()), Err)
    }

    /// Ends the thread once no job is waiting, and waits `timeout` at most for that.
    pub fn stop(&self, timeout: Duration) {
        let mut waiting = self.waiting.lock();
        waiting.stopping = waiting.has_thread;
        self.posted.notify_one();
        self.stopped.wait_while_for(&mut waiting, |it| it.stopping, timeout);
    }

    fn is_idle(&self) -> bool {
        self.unfinished.load(Ordering::Acquire) == 0
    }

    fn serve(&self, memory: &Weak<Memory>) {
        loop {
            let since = Instant::now();
            while self.is_idle() && since.elapsed() < SPIN_TIMEOUT {
                std::hint::spin_loop();
            }
            let mut waiting = self.waiting.lock();
            self.posted.wait_while(&mut waiting, |it| it.jobs.is_empty() && !it.stopping);
            let Some(memory) = (!waiting.jobs.is_empty()).then(|| memory.upgrade()).flatten()
            else {
                (waiting.has_thread, waiting.stopping) = (false, false);
                self.stopped.notify_all();
                return;
            };
            drop(waiting);
            memory.drain();
        }
    }
}

fn issue(work: &Work, device: &dyn Device) -> Result<()> {
    // SAFETY: the job's memory was its own when it was posted. Later users are behind it in the
    // queue, or drain it first.
    let issue = || unsafe {
        match work {
            Work::Write { to, data } => device.write(*to, data),
            Work::Run { code, batch } => batch.issue(code),
        }
    };
    let bug = |_| Err(Error::Device("a bug in Rexla: a panic in queued work".into()));
    catch_unwind(AssertUnwindSafe(issue)).unwrap_or_else(bug)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Buffer;
    use crate::memory_tests::open;

    #[test]
    fn a_full_queue_refuses_and_each_job_that_it_took_has_an_outcome() {
        let memory = Arc::new(open(false).1);
        memory.grant(1 << 20, true).unwrap();
        let stalled = memory.queue.issuing.lock();
        let taken: Vec<_> = (0..2000).map_while(|_| Buffer::enqueue_bytes(&memory, &[1])).collect();
        assert_eq!((taken.len(), memory.statistics().in_use), (MAX_JOBS, 256 * MAX_JOBS as u64));
        drop(stalled);
        // This device fails every write.
        assert!(taken.iter().all(|buffer| buffer.issued().is_err()));
        assert!(memory.queue.take_failure().is_err() && memory.queue.take_failure().is_ok());
    }
}
