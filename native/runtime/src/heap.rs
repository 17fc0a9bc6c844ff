//! Gives the C library's free memory back to the system.
//!
//! A compilation makes millions of small allocations, and the few that last keep glibc from
//! shrinking its arenas. Other C libraries return free pages by themselves.

use std::sync::atomic::{AtomicBool, Ordering};

static IS_DUE: AtomicBool = AtomicBool::new(false);

/// Says that much of the heap may have been freed.
pub(crate) fn note_use() {
    IS_DUE.store(true, Ordering::Relaxed);
}

/// Does nothing unless there was a [`note_use`], since it locks each arena while it visits that.
pub(crate) fn trim() {
    if IS_DUE.swap(false, Ordering::Relaxed) {
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        // SAFETY: it has no preconditions, and touches only free memory.
        unsafe {
            libc::malloc_trim(0)
        };
    }
}
