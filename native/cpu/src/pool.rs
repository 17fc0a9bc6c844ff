//! A fork-join thread pool, with guided self-scheduling over a numbered list of tasks.
//!
//! The caller works too, and can finish alone. It waits only for workers that have joined its own
//! job, so a short call never waits for another caller's long one. Idle workers spin before they
//! sleep, since waking a thread takes longer than many kernels. The one lock guards the queue of
//! open jobs, and is never held while a task runs.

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

use crate::affinity;

/// The [`rexla_ir::Kernel::work`] that is worth waking a thread for: some microseconds. Guessed.
pub(crate) const WORK_PER_THREAD: u64 = 1 << 17;

/// How long a thread spins before it sleeps. Guessed: enough to span the gap between the kernels of
/// one plan.
const SPIN_TIMEOUT: Duration = Duration::from_micros(200);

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
    Job(&'a Job),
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
}

impl Iterator for Tasks<'_> {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        if self.claimed.is_empty() {
            match &mut self.more {
                Source::Job(job) => self.claimed = job.claim()?,
                Source::List(tasks) => return tasks.split_off_first().copied(),
            }
        }
        self.claimed.next()
    }
}

struct Job {
    /// Valid while the job is open or `helpers` is not zero.
    body: &'static Body<'static>,
    tasks: usize,
    threads: usize,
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
        let end = |start: usize| start + (self.tasks - start).div_ceil(2 * self.threads);
        let advance = |start: usize| (start < self.tasks).then(|| end(start));
        self.next.fetch_update(Relaxed, Relaxed, advance).ok().map(|start| start..end(start))
    }

    fn wants_help(&self) -> bool {
        self.next.load(Relaxed) < self.tasks && self.helpers.load(Relaxed) + 1 < self.threads
    }

    fn work(&self) {
        let tasks = Tasks { claimed: 0..0, more: Source::Job(self) };
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| (self.body)(tasks)));
        // However the body ended, no thread is to join again or to start another task.
        self.next.store(self.tasks, Relaxed);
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
    closed: bool,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    /// Counts changes to the queue, so that workers can poll without the lock.
    version: AtomicUsize,
    changed: Condvar,
}

impl Shared {
    fn update(&self, change: impl FnOnce(&mut Queue)) {
        let mut queue = self.queue.lock();
        change(&mut queue);
        self.version.fetch_add(1, Relaxed);
    }

    fn worker_loop(&self) {
        let mut queue = self.queue.lock();
        let number = queue.cores.len();
        queue.cores.push(None);
        while !queue.closed {
            if let Some(job) = queue.open.iter().find(|job| job.wants_help()).cloned() {
                job.helpers.fetch_add(1, Relaxed);
                queue.cores[number] = None;
                drop(queue);
                let joined = Instant::now();
                job.core
                    .filter(|_| job.core == affinity::current_core())
                    .into_iter()
                    .for_each(affinity::leave_core);
                job.work();
                job.help.fetch_add(joined.elapsed().as_nanos() as u64, Relaxed);
                if job.helpers.fetch_sub(1, Release) == 1 {
                    job.caller.unpark();
                }
                queue = self.queue.lock();
            } else {
                let seen = self.version.load(Relaxed);
                queue.cores[number] = affinity::current_core();
                drop(queue);
                spin_until(|| self.version.load(Relaxed) != seen);
                queue = self.queue.lock();
                if self.version.load(Relaxed) == seen {
                    self.changed.wait(&mut queue);
                }
            }
        }
    }
}

/// Returns once `ready` holds or the spin timeout passes. It yields, so that it does not keep a core
/// from the thread that it is waiting for.
fn spin_until(ready: impl Fn() -> bool) {
    let start = Instant::now();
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
            next: AtomicUsize::new(0),
            helpers: AtomicUsize::new(0),
            help: AtomicU64::new(0),
            caller: thread::current(),
            core: affinity::current_core(),
            panic: Mutex::new(None),
        });
        let mut shares_core = false;
        self.shared.update(|queue| {
            queue.open.push(job.clone());
            shares_core = job.core.is_some() && queue.cores.contains(&job.core);
        });
        for _ in 1..threads {
            if !self.shared.changed.notify_one() {
                break;
            }
        }
        // A worker on this core has to run before it can leave.
        if shares_core {
            thread::yield_now();
        }
        job.work();
        self.shared.queue.lock().open.retain(|open| !Arc::ptr_eq(open, &job));
        let is_finished = || job.helpers.load(Acquire) == 0;
        spin_until(is_finished);
        while !is_finished() {
            thread::park();
        }
        HELP.set(HELP.get() + Duration::from_nanos(job.help.load(Relaxed)));
        if let Some(payload) = job.panic.lock().take() {
            panic::resume_unwind(payload);
        }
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
