//! A fork-join thread pool, with guided self-scheduling over a numbered list of tasks.
//!
//! The caller works too, and can finish alone. It waits only for workers that have joined its own
//! job, so a short call never waits for another caller's long one. Idle workers spin before they
//! sleep, since waking a thread takes longer than many kernels. The one lock guards the queue of
//! open jobs, and is never held while a task runs.
//!
//! A caller wakes at most two workers, and each of those two more, so waking many takes logarithmic time.
//! Only a worker that has just helped spins, so those that small kernels do not need leave their cores to
//! the VM's schedulers.
//!
//! While several jobs are open, a worker stays with one only for a visit, and then goes to that with
//! the fewest. It shares the [cancellation](interrupt) of the caller that it helps.

use std::any::Any;
use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rexla_host::interrupt::{self, Cancellation, checkpoint};

use crate::affinity;

/// The [`rexla_ir::Kernel::work`] that is worth waking a thread for: some microseconds. Guessed.
pub(crate) const WORK_PER_THREAD: u64 = 1 << 17;

/// How long a thread spins before it sleeps. Guessed: enough to span the gap between the kernels of
/// one plan.
const SPIN_TIMEOUT: Duration = Duration::from_micros(200);

/// The sleepers that one thread wakes. Guessed: each takes it a system call.
const WAKE_FAN_OUT: usize = 2;

/// How long a worker stays with a job while another is open. Guessed: setting up again for a GEMM
/// takes under a hundredth of it.
const VISIT: Duration = Duration::from_millis(5);

/// The tasks from one checkpoint to the next. A task that can be long has its own. Guessed.
const TASKS_PER_CHECKPOINT: usize = 16;

thread_local! {
    static HELP: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// The time that workers have ever spent on jobs of the calling thread.
pub(crate) fn help_received() -> Duration {
    HELP.get()
}

/// Called once by each thread that takes part, so that it sets up once for all of its tasks.
type Body<'a> = dyn Fn(Tasks<'_>) + Sync + 'a;

/// The tasks that fall to one thread, claimed as it goes. They may come in any order.
pub(crate) struct Tasks<'a> {
    claimed: Range<usize>,
    more: Source<'a>,
}

enum Source<'a> {
    /// The job's caller makes no visit, and stays to the end.
    Job(&'a Job, Option<&'a Visit<'a>>),
    List(&'a [usize]),
}

impl<'a> Tasks<'a> {
    /// Every task, for a thread that works alone.
    pub fn all(tasks: usize) -> Self {
        Self { claimed: 0..tasks, more: Source::List(&[]) }
    }

    pub fn listed(tasks: &'a [usize]) -> Self {
        Self { claimed: 0..0, more: Source::List(tasks) }
    }

    /// Whether the thread is to take more work. A body that has its own list of tasks asks this.
    pub fn goes_on(&self) -> bool {
        !matches!(self.more, Source::Job(_, Some(visit)) if visit.is_over())
    }
}

impl Iterator for Tasks<'_> {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        if self.claimed.is_empty() {
            match &mut self.more {
                Source::Job(_, Some(visit)) if visit.is_over() => return None,
                Source::Job(job, _) => self.claimed = job.claim()?,
                Source::List(tasks) => return tasks.split_off_first().copied(),
            }
        }
        let task = self.claimed.next()?;
        if (task + 1).is_multiple_of(TASKS_PER_CHECKPOINT) {
            checkpoint();
        }
        Some(task)
    }
}

/// A worker's stay with a job.
struct Visit<'a> {
    start: Instant,
    open_jobs: &'a AtomicUsize,
    has_ended: Cell<bool>,
}

impl Visit<'_> {
    fn is_over(&self) -> bool {
        if self.open_jobs.load(Relaxed) > 1 && self.start.elapsed() >= VISIT {
            self.has_ended.set(true);
        }
        self.has_ended.get()
    }
}

struct Job {
    /// Valid while the job is open or `helpers` is not zero.
    body: &'static Body<'static>,
    tasks: usize,
    threads: usize,
    max_claim: usize,
    opened: Instant,
    cancellation: Option<Cancellation>,
    next: AtomicUsize,
    helpers: AtomicUsize,
    /// Nanoseconds of the helpers that have left.
    help: AtomicU64,
    caller: Thread,
    /// The core that the caller was on.
    core: Option<usize>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Job {
    /// Claims the next tasks. Shares shrink as the work runs out, which gives long sequential reads
    /// at first and an even finish.
    fn claim(&self) -> Option<Range<usize>> {
        let share = |start: usize| (self.tasks - start).div_ceil(2 * self.threads);
        let end = |start: usize| start + share(start).min(self.max_claim);
        let advance = |start: usize| (start < self.tasks).then(|| end(start));
        self.next.fetch_update(Relaxed, Relaxed, advance).ok().map(|start| start..end(start))
    }

    /// How many more helpers it could use.
    fn missing(&self) -> usize {
        let room = self.threads.saturating_sub(self.helpers.load(Relaxed) + 1);
        room.min(self.tasks.saturating_sub(self.next.load(Relaxed)))
    }

    fn work(&self, visit: Option<&Visit>) {
        let body = || (self.body)(Tasks { claimed: 0..0, more: Source::Job(self, visit) });
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| match visit {
            Some(_) => interrupt::assist(self.cancellation.clone(), body),
            None => body(),
        }));
        // However else the body ended, no thread is to join again or to start another task.
        if !visit.is_some_and(|visit| visit.has_ended.get()) {
            self.next.store(self.tasks, Relaxed);
        }
        if let Err(payload) = outcome {
            self.panic.lock().get_or_insert(payload);
        }
    }
}

#[derive(Default)]
struct Queue {
    open: Vec<Arc<Job>>,
    /// The core on which each worker last began to wait.
    cores: Vec<Option<usize>>,
    /// The workers that are looking for a job, and need no waking.
    spinning: usize,
    closed: bool,
}

impl Queue {
    /// The position of the job with the fewest helpers. Among equals, new jobs come first, and the
    /// others take turns.
    fn neediest(&self) -> Option<usize> {
        let wanting = (0..self.open.len()).filter(|&at| self.open[at].missing() > 0);
        wanting.min_by_key(|&at| self.open[at].helpers.load(Relaxed))
    }
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    /// Counts changes to the queue, so that workers can poll without the lock.
    version: AtomicUsize,
    /// The length of the queue, for the same reason.
    open_jobs: AtomicUsize,
    changed: Condvar,
}

impl Shared {
    fn update(&self, change: impl FnOnce(&mut Queue)) {
        let mut queue = self.queue.lock();
        change(&mut queue);
        self.open_jobs.store(queue.open.len(), Relaxed);
        self.version.fetch_add(1, Relaxed);
    }

    fn worker_loop(&self) {
        let mut queue = self.queue.lock();
        let number = queue.cores.len();
        queue.cores.push(None);
        // The end of the last visit to a long job, and whether a short job has been helped just now.
        let (mut left_long_job, mut expects_more) = (Instant::now(), false);
        let mut idle_since = Instant::now();
        while !queue.closed {
            let neediest = queue.neediest();
            let is_long = neediest.is_some_and(|at| queue.open[at].opened.elapsed() >= VISIT);
            // A run of many short kernels is worth a whole visit too, with the gaps between them.
            let lingers = is_long && expects_more && left_long_job.elapsed() < VISIT;
            if let Some(at) = neediest.filter(|_| !lingers) {
                let job = queue.open.remove(at);
                queue.open.push(job.clone());
                job.helpers.fetch_add(1, Relaxed);
                queue.cores[number] = None;
                let missing = job.missing().saturating_sub(queue.spinning);
                drop(queue);
                self.wake(missing);
                self.help(&job);
                idle_since = Instant::now();
                if is_long {
                    left_long_job = Instant::now();
                }
                expects_more = !is_long;
                queue = self.queue.lock();
            } else {
                let seen = self.version.load(Relaxed);
                queue.cores[number] = affinity::current_core();
                queue.spinning += 1;
                drop(queue);
                spin_until(idle_since, || self.version.load(Relaxed) != seen);
                queue = self.queue.lock();
                queue.spinning -= 1;
                expects_more = false;
                // A job may want help again, with no change to the queue, once a worker has left it.
                if !queue.closed
                    && idle_since.elapsed() >= SPIN_TIMEOUT
                    && queue.neediest().is_none()
                {
                    self.changed.wait(&mut queue);
                    idle_since = Instant::now();
                }
            }
        }
    }

    fn wake(&self, wanted: usize) {
        for _ in 0..wanted.min(WAKE_FAN_OUT) {
            self.changed.notify_one();
        }
    }

    /// Visits a job that has counted this thread among its helpers.
    fn help(&self, job: &Job) {
        let (start, open_jobs) = (Instant::now(), &self.open_jobs);
        job.core
            .filter(|_| job.core == affinity::current_core())
            .into_iter()
            .for_each(affinity::leave_core);
        job.work(Some(&Visit { start, open_jobs, has_ended: Cell::new(false) }));
        job.help.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
        if job.helpers.fetch_sub(1, Release) == 1 {
            job.caller.unpark();
        }
    }
}

/// Returns once `ready` holds or the spin timeout from `start` passes. It yields, so that it does not keep a core
/// from the thread that it is waiting for.
fn spin_until(start: Instant, ready: impl Fn() -> bool) {
    while start.elapsed() < SPIN_TIMEOUT {
        for _ in 0..64 {
            if ready() {
                return;
            }
            std::hint::spin_loop();
        }
        thread::yield_now();
    }
}

pub(crate) struct Pool {
    shared: Arc<Shared>,
    threads: usize,
}

impl Pool {
    /// A pool in which callers do all the work.
    pub fn without_workers() -> Self {
        Self { shared: Arc::default(), threads: 1 }
    }

    /// Starts one more worker. If that fails, the pool is as it was.
    pub fn spawn(&mut self, worker: thread::Builder) -> io::Result<()> {
        let shared = self.shared.clone();
        worker.spawn(move || shared.worker_loop())?;
        self.threads += 1;
        Ok(())
    }

    /// The workers and one caller.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Runs the tasks `0..tasks`, each once, on at most `threads` threads. A panic in any of them
    /// resumes here, after the others have stopped.
    pub fn run(&self, threads: usize, tasks: usize, body: &Body<'_>) {
        self.run_in_claims(threads, tasks, usize::MAX, body);
    }

    /// As [`Pool::run`], for a job that may be long. A thread claims at most `max_claim` tasks at a
    /// time, since a worker can leave only when it has done those.
    pub fn run_in_claims(&self, threads: usize, tasks: usize, max_claim: usize, body: &Body<'_>) {
        let threads = threads.min(tasks).min(self.threads);
        if threads <= 1 {
            return body(Tasks::all(tasks));
        }
        let job = Arc::new(Job {
            // SAFETY: workers join only while the job is on the queue, and this call neither
            // returns nor unwinds until it is off the queue and all of them have left.
            body: unsafe { std::mem::transmute::<&Body<'_>, &'static Body<'static>>(body) },
            tasks,
            threads,
            max_claim,
            opened: Instant::now(),
            cancellation: Cancellation::current(),
            next: AtomicUsize::new(0),
            helpers: AtomicUsize::new(0),
            help: AtomicU64::new(0),
            caller: thread::current(),
            core: affinity::current_core(),
            panic: Mutex::new(None),
        });
        let (mut shares_core, mut spinning) = (false, 0);
        self.shared.update(|queue| {
            // Those that spin are this job's only if no other is open.
            spinning = if queue.open.is_empty() { queue.spinning } else { 0 };
            queue.open.insert(0, job.clone());
            shares_core = job.core.is_some() && queue.cores.contains(&job.core);
        });
        self.shared.wake((threads - 1).saturating_sub(spinning));
        // A worker on this core has to run before it can leave.
        if shares_core {
            thread::yield_now();
        }
        job.work(None);
        let mut queue = self.shared.queue.lock();
        queue.open.retain(|open| !Arc::ptr_eq(open, &job));
        self.shared.open_jobs.store(queue.open.len(), Relaxed);
        drop(queue);
        let is_finished = || job.helpers.load(Acquire) == 0;
        spin_until(Instant::now(), is_finished);
        while !is_finished() {
            thread::park_timeout(VISIT);
            interrupt::preemption_point();
        }
        HELP.set(HELP.get() + Duration::from_nanos(job.help.load(Relaxed)));
        if let Some(payload) = job.panic.lock().take() {
            panic::resume_unwind(payload);
        }
        // A worker that was cancelled has left its tasks undone.
        checkpoint();
    }
}

/// Workers end by themselves: the last program may be dropped on a thread that must not block.
impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.update(|queue| queue.closed = true);
        self.shared.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    fn pool(threads: usize) -> Pool {
        let mut pool = Pool::without_workers();
        (1..threads).for_each(|_| pool.spawn(thread::Builder::new()).unwrap());
        pool
    }

    fn assert_runs_each_once(pool: &Pool, tasks: usize) {
        let runs: Vec<AtomicUsize> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
        pool.run(4, tasks, &|tasks| tasks.for_each(|task| _ = runs[task].fetch_add(1, Relaxed)));
        assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
    }

    #[test]
    fn concurrent_callers_each_get_every_task_once() {
        let pool = pool(4);
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| (0..300).for_each(|tasks| assert_runs_each_once(&pool, tasks)));
            }
        });
    }

    #[test]
    fn a_workers_time_is_counted_for_its_caller() {
        let (pool, both, nap) = (pool(2), Barrier::new(2), Duration::from_millis(2));
        pool.run(1, 2, &|_| thread::sleep(nap));
        assert_eq!(help_received(), Duration::ZERO);
        pool.run(2, 2, &|_| _ = (both.wait(), thread::sleep(nap)));
        assert!(help_received() >= nap);
    }

    #[test]
    fn a_workers_panic_reaches_the_caller_and_the_worker_lives_on() {
        let pool = pool(2);
        let (caller, both) = (thread::current().id(), Barrier::new(2));
        for _ in 0..2 {
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
                pool.run(2, 2, &|_| {
                    both.wait();
                    assert!(thread::current().id() == caller, "from the worker");
                })
            }));
            assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&"from the worker"));
        }
    }

    #[test]
    fn a_worker_leaves_a_long_job_to_help_another() {
        let (pool, cancellation) = (pool(2), Cancellation::default());
        let (inside, both) = (AtomicUsize::new(0), Barrier::new(2));
        let endless = |tasks: Tasks| {
            inside.fetch_add(1, Relaxed);
            tasks.for_each(|_| thread::yield_now());
        };
        thread::scope(|scope| {
            let long = || cancellation.run(None, || pool.run_in_claims(2, 1 << 60, 1, &endless));
            let long = scope.spawn(long);
            while inside.load(Relaxed) < 2 {
                thread::yield_now();
            }
            pool.run(2, 2, &|_| _ = both.wait());
            cancellation.cancel();
            assert_eq!(long.join().unwrap(), None);
        });
    }

    #[test]
    fn a_call_finishes_while_another_holds_every_worker() {
        let pool = pool(2);
        let all = Barrier::new(3);
        thread::scope(|scope| {
            scope.spawn(|| pool.run(2, 2, &|_| (0..2).for_each(|_| _ = all.wait())));
            all.wait();
            assert_runs_each_once(&pool, 100);
            all.wait();
        });
    }
}
