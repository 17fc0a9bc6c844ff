//! The driver's exit handlers. A real one frees its state under any thread that is still inside it,
//! which now and then crashes the process. Here that always ends it, with a status of its own.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use crate::driver::complain;

const CRASHED: i32 = 70;

static EXITING: AtomicBool = AtomicBool::new(false);
static CALLS_IN_PROGRESS: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> i32;
    safe fn _exit(status: i32) -> !;
}

/// A call that is in progress until this is dropped.
pub struct Call;

impl Call {
    pub fn begin(name: &str) -> Call {
        CALLS_IN_PROGRESS.fetch_add(1, SeqCst);
        if EXITING.load(SeqCst) {
            complain(format_args!("{name} was called after the driver's exit handler began"));
            _exit(CRASHED);
        }
        Call
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        CALLS_IN_PROGRESS.fetch_sub(1, SeqCst);
    }
}

pub fn expect_for_driver() {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| _ = atexit(tear_down));
}

/// The compiler is a library of its own, loaded on first use. So its handler runs before any that
/// the caller registered just after `cuInit`.
pub fn expect_for_compiler() {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| _ = atexit(tear_down));
}

extern "C" fn tear_down() {
    EXITING.store(true, SeqCst);
    if CALLS_IN_PROGRESS.load(SeqCst) > 0 {
        complain("a thread is inside the driver as its exit handler begins");
        _exit(CRASHED);
    }
    if let Ok(config) = super::config() {
        std::thread::sleep(config.exit_time);
    }
}
