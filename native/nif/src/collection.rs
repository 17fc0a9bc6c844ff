//! Garbage collections that native code waits for.
//!
//! A NIF that finds no room returns, and its process collects and calls it again. A launch cannot:
//! it may be one of several, or have no process behind it. So it sends `:collect` to the sweeper.

use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use rustler::{Env, LocalPid, OwnedEnv, Term};

use crate::reply::reply;
use crate::{atoms, reaper, terms};

/// The sweeper may itself be waiting for a dirty scheduler that waits for the launch. Guessed: far
/// more than collecting a large VM takes.
const TIMEOUT: Duration = Duration::from_secs(5);

static SWEEPER: Mutex<Option<LocalPid>> = Mutex::new(None);

/// How many collections have ended.
static ENDED: Mutex<u64> = Mutex::new(0);
static ENDING: Condvar = Condvar::new();

/// Replaces the sweeper.
#[rustler::nif]
fn memory_collect_with<'a>(env: Env<'a>, pid: Term<'a>) -> Term<'a> {
    reply(env, || {
        *SWEEPER.lock() = Some(terms::decode(pid, "a local process")?);
        rexla_runtime::collect_with(collect);
        Ok(atoms::ok())
    })
}

/// Ends a collection: waits until the executables and runs whose resources are gone have freed their
/// buffers.
#[rustler::nif(schedule = "DirtyIo")]
fn memory_settle(env: Env) -> Term {
    reply(env, || {
        reaper::wait();
        *ENDED.lock() += 1;
        ENDING.notify_all();
        Ok(atoms::ok())
    })
}

fn collect() {
    let Some(sweeper) = *SWEEPER.lock() else { return };
    let before = *ENDED.lock();
    // A scheduler may only send with its NIF's environment, which is out of reach here.
    let send = move || OwnedEnv::new().send_and_clear(&sweeper, |_| atoms::collect()).is_ok();
    if std::thread::Builder::new().spawn(send).is_ok_and(|thread| thread.join().unwrap_or(false)) {
        ENDING.wait_while_for(&mut ENDED.lock(), |ended| *ended == before, TIMEOUT);
    }
}
