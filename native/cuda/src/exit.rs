//! Keeps Rexla's threads out of the driver while the process exits.
//!
//! The driver's exit handlers free its state, and the VM calls `exit` while the card's thread and
//! dirty schedulers still run. So every call passes a gate, which a handler of Rexla's closes first.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

/// The calls in progress, plus [`CLOSED`].
static GATE: AtomicUsize = AtomicUsize::new(0);
const CLOSED: usize = 1 << (usize::BITS - 1);

static IS_STUCK: AtomicBool = AtomicBool::new(false);

thread_local! {
    static HAS_PASSED: Cell<bool> = const { Cell::new(false) };
}

/// Makes a call to the driver, or several that an exit should not come between. Once the process is
/// exiting, the thread stops here for good.
pub(crate) fn unless_exiting<T>(call: impl FnOnce() -> T) -> T {
    if HAS_PASSED.replace(true) {
        return call();
    }
    let is_open = GATE.fetch_add(1, Ordering::Acquire) < CLOSED;
    let outcome = is_open.then(call);
    GATE.fetch_sub(1, Ordering::Release);
    HAS_PASSED.set(false);
    outcome.unwrap_or_else(|| {
        loop {
            std::thread::park();
        }
    })
}

/// Says that the card has work that will never end, for which the driver's handlers might wait.
pub(crate) fn skip_the_driver() {
    IS_STUCK.store(true, Ordering::Relaxed);
}

/// Handlers run last first, so this is called again after each step that makes the driver load a
/// library. Windows ends all other threads before it unloads one, and needs no handler.
pub(crate) fn precede_the_driver() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    handler::register();
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod handler {
    use std::ffi::{c_int, c_void};
    use std::ptr::null_mut;
    use std::time::{Duration, Instant};

    use super::*;

    /// Guessed: longer than any call but a compilation or a wait for the card.
    const TIMEOUT: Duration = Duration::from_secs(1);

    unsafe extern "C" {
        /// As `atexit`, but the handler learns the status.
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }

    pub fn register() {
        // SAFETY: all zeros is a `Dl_info`, and the name that it gets is a loaded file's. Nothing takes
        // the handler back, so the flags keep that file loaded.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            if libc::dladdr(close_gate as *const c_void, &mut info) != 0 {
                libc::dlopen(
                    info.dli_fname,
                    libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE,
                );
            }
            on_exit(close_gate, null_mut());
        }
    }

    extern "C" fn close_gate(status: c_int, _: *mut c_void) {
        GATE.fetch_or(CLOSED, Ordering::Relaxed);
        let started = Instant::now();
        loop {
            if IS_STUCK.load(Ordering::Relaxed) || started.elapsed() > TIMEOUT {
                // SAFETY: a null stream means all of them. The system frees the card's resources.
                unsafe {
                    libc::fflush(null_mut());
                    libc::_exit(status);
                }
            }
            if GATE.load(Ordering::Acquire) == CLOSED {
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
