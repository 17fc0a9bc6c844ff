//! A thread pool for long runs on the host. One kernel can take minutes and the VM has only a dirty
//! scheduler for each core, so there a few long runs would hold up every short one.
//!
//! A run that waits for a core in the middle of a kernel keeps its thread, so there can be many. A
//! thread starts when a job finds none idle, and ends after a while without work.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use once_cell::sync::Lazy;
use parking_lot::{Condvar, Mutex, MutexGuard};
use rexla_runtime::Error;

use crate::failure::{Result, surviving};

/// Guessed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a thread looks for another job before it sleeps. Guessed: longer than a process takes from one
/// run's reply to its next run, which then waits for no wake-up.
const SPIN_TIMEOUT: Duration = Duration::from_micros(150);

/// Past this many at once, jobs wait for a thread. Short ones may have as many again, so that long
/// ones never keep them waiting. Guessed: well within a container's usual limit on threads.
const MAX_THREADS: usize = 256;

pub static CORE_COUNT: Lazy<usize> =
    Lazy::new(|| thread::available_parallelism().map_or(1, usize::from));

struct Pool {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
    busy: usize,
    /// Whether a thread is looking for a job. One at most does.
    is_watched: bool,
}

static POOL: Mutex<Pool> =
    Mutex::new(Pool { jobs: VecDeque::new(), threads: 0, busy: 0, is_watched: false });
/// Counts the jobs ever posted, so that a thread can poll without the lock.
static POSTS: AtomicUsize = AtomicUsize::new(0);
static POSTED: Condvar = Condvar::new();

/// Runs `job` on another thread, and does not wait.
pub fn submit(is_short: bool, job: impl FnOnce() + Send + 'static) -> Result<()> {
    let max = MAX_THREADS.max(2 * *CORE_COUNT) * if is_short { 2 } else { 1 };
    let mut pool = POOL.lock();
    let mut position = pool.jobs.len();
    if pool.threads <= pool.busy + pool.jobs.len() && pool.threads < max {
        match thread::Builder::new().name("rexla-run".into()).spawn(serve) {
            Ok(_) => (pool.threads, position) = (pool.threads + 1, 0),
            Err(_) if pool.threads > 0 => {}
            Err(cause) => Err(Error::Device(format!("cannot start a thread: {cause}")))?,
        }
    }
    pool.jobs.insert(position, Box::new(job));
    POSTS.fetch_add(1, Relaxed);
    let is_seen = pool.is_watched && pool.jobs.len() == 1;
    drop(pool);
    if !is_seen {
        POSTED.notify_one();
    }
    Ok(())
}

/// The jobs for which there is no thread.
pub fn backlog() -> usize {
    let pool = POOL.lock();
    (pool.busy + pool.jobs.len()).saturating_sub(pool.threads)
}

fn serve() {
    let mut pool = POOL.lock();
    loop {
        if let Some(job) = pool.jobs.pop_front() {
            pool.busy += 1;
            MutexGuard::unlocked(&mut pool, || surviving(job));
            pool.busy -= 1;
            if pool.jobs.is_empty() && !std::mem::replace(&mut pool.is_watched, true) {
                let (seen, start) = (POSTS.load(Relaxed), Instant::now());
                MutexGuard::unlocked(&mut pool, || {
                    while POSTS.load(Relaxed) == seen && start.elapsed() < SPIN_TIMEOUT {
                        thread::yield_now();
                    }
                });
                pool.is_watched = false;
            }
        } else if pool.threads - pool.busy > 2 * *CORE_COUNT
            || (POSTED.wait_for(&mut pool, IDLE_TIMEOUT).timed_out() && pool.jobs.is_empty())
        {
            pool.threads -= 1;
            return;
        }
    }
}
