//! Threads with large stacks, for Rexla's compiler and the CUDA driver's.
//!
//! Overflowing a scheduler's stack would kill the VM. A panic on one of these threads goes on in
//! the caller.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::Duration;

use crate::{Error, Result};

/// Only address space until it is touched. A dirty scheduler's own stack is 320 KiB. Guessed.
const STACK_BYTES: usize = 64 << 20;

/// Runs `body` on a new thread and waits for it.
pub fn on_large_stack<T: Send>(body: impl FnOnce() -> T + Send) -> Result<T> {
    thread::scope(|scope| spawn(scope, body).map(join))
}

/// As [`on_large_stack`]. While `body` lasts, the caller calls `tick` after the `first` wait and
/// after each `later` one.
pub fn on_large_stack_ticking<T: Send>(
    body: impl FnOnce() -> T + Send,
    [first, later]: [Duration; 2],
    mut tick: impl FnMut(),
) -> Result<T> {
    thread::scope(|scope| {
        let (alive, ended) = channel::<()>();
        let worker = spawn(scope, move || {
            let _until_it_ends = alive;
            body()
        })?;
        let mut wait = first;
        while ended.recv_timeout(wait) == Err(RecvTimeoutError::Timeout) {
            tick();
            wait = later;
        }
        Ok(join(worker))
    })
}

/// Runs `work` on up to `threads` new threads, and succeeds if one started and none failed.
pub fn on_large_stacks(threads: usize, work: impl Fn() -> Result<()> + Sync) -> Result<()> {
    thread::scope(|scope| {
        let mut workers = Vec::new();
        for _ in 0..threads {
            match spawn(scope, &work) {
                Ok(worker) => workers.push(worker),
                Err(error) if workers.is_empty() => return Err(error),
                Err(_) => break,
            }
        }
        workers.into_iter().map(join).fold(Ok(()), Result::and)
    })
}

/// Starts a thread that nobody waits for, and says whether it could.
pub(crate) fn detach(name: &str, body: impl FnOnce() + Send + 'static) -> bool {
    thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(body).is_ok()
}

fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    body: impl FnOnce() -> T + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, T>> {
    let builder = thread::Builder::new().name("rexla-compile".into()).stack_size(STACK_BYTES);
    let spawned = builder.spawn_scoped(scope, body);
    // The system gives the same error for too many threads and for no room for the stack.
    spawned.map_err(|error| match crate::host::admit(STACK_BYTES as u64) {
        Ok(()) => Error::Device(format!("cannot start a thread: {error}")),
        Err(shortage) => shortage,
    })
}

fn join<T>(thread: ScopedJoinHandle<T>) -> T {
    let outcome = thread.join();
    crate::heap::note_use();
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
