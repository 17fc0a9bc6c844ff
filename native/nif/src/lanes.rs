//! Threads for long runs on the host. One kernel can take minutes and the VM has only a dirty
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

const LINGER: Duration = Duration::from_secs(10);

/// Past this many at once, jobs take turns: more threads would only crowd out the schedulers.
static MOST_THREADS: Lazy<usize> =
    Lazy::new(|| (2 * thread::available_parallelism().map_or(1, usize::from)).max(16));

struct Lanes {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
    busy: usize,
}

static LANES: Mutex<Lanes> = Mutex::new(Lanes { jobs: VecDeque::new(), threads: 0, busy: 0 });
static POSTED: Condvar = Condvar::new();

/// Runs `job` on another thread, and does not wait.
pub fn submit(job: impl FnOnce() + Send + 'static) -> Result<()> {
    let mut lanes = LANES.lock();
    if lanes.threads <= lanes.busy + lanes.jobs.len() && lanes.threads < *MOST_THREADS {
        match thread::Builder::new().name("rexla-run".into()).spawn(serve) {
            Ok(_) => lanes.threads += 1,
            Err(_) if lanes.threads > 0 => {}
            Err(cause) => Err(Error::Device(format!("cannot start a thread: {cause}")))?,
        }
    }
    lanes.jobs.push_back(Box::new(job));
    drop(lanes);
    POSTED.notify_one();
    Ok(())
}

fn serve() {
    let mut lanes = LANES.lock();
    loop {
        if let Some(job) = lanes.jobs.pop_front() {
            lanes.busy += 1;
            MutexGuard::unlocked(&mut lanes, || surviving(job));
            lanes.busy -= 1;
        } else if POSTED.wait_for(&mut lanes, LINGER).timed_out() && lanes.jobs.is_empty() {
            lanes.threads -= 1;
            return;
        }
    }
}
