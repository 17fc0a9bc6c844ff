//! A thread pool for long runs on the host. One kernel can take minutes and the VM has only a dirty
//! scheduler for each core, so there a few long runs would hold up every short one.
//!
//! A thread starts when a job finds none idle, and ends after a while without work.

use std::collections::VecDeque;
use std::thread;
use std::time::Duration;

use once_cell::sync::Lazy;
use parking_lot::{Condvar, Mutex, MutexGuard};
use rexla_runtime::Error;

use crate::failure::{Result, surviving};

/// Guessed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// Past this many at once, jobs take turns: more threads would only crowd out the schedulers.
static MAX_THREADS: Lazy<usize> =
    Lazy::new(|| (2 * thread::available_parallelism().map_or(1, usize::from)).max(16));

struct Pool {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
    busy: usize,
}

static POOL: Mutex<Pool> = Mutex::new(Pool { jobs: VecDeque::new(), threads: 0, busy: 0 });
static POSTED: Condvar = Condvar::new();

/// Runs `job` on another thread, and does not wait.
pub fn submit(job: impl FnOnce() + Send + 'static) -> Result<()> {
    let mut pool = POOL.lock();
    if pool.threads <= pool.busy + pool.jobs.len() && pool.threads < *MAX_THREADS {
        match thread::Builder::new().name("rexla-run".into()).spawn(serve) {
            Ok(_) => pool.threads += 1,
            Err(_) if pool.threads > 0 => {}
            Err(cause) => Err(Error::Device(format!("cannot start a thread: {cause}")))?,
        }
    }
    pool.jobs.push_back(Box::new(job));
    drop(pool);
    POSTED.notify_one();
    Ok(())
}

fn serve() {
    let mut pool = POOL.lock();
    loop {
        if let Some(job) = pool.jobs.pop_front() {
            pool.busy += 1;
            MutexGuard::unlocked(&mut pool, || surviving(job));
            pool.busy -= 1;
        } else if POSTED.wait_for(&mut pool, IDLE_TIMEOUT).timed_out() && pool.jobs.is_empty() {
            pool.threads -= 1;
            return;
        }
    }
}
