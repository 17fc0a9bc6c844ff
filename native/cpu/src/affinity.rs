//! Uses thread affinity to move a worker off the core of the caller that it helps.
//!
//! A VM scheduler spins for a while after it hands a run to another thread. If no core is idle
//! then, that thread may wake on a worker's core. The two would share it until the operating system
//! next balances its load, which is longer than many kernels last. That was measured to cost a run
//! up to 40%.

/// The core that the calling thread is on, where the system says and threads may move.
#[cfg(target_os = "linux")]
pub(crate) fn current_core() -> Option<usize> {
    static MAY_MOVE: std::sync::LazyLock<bool> =
        std::sync::LazyLock::new(|| !is_filtered_service());
    // SAFETY: the call has no arguments and touches no memory.
    MAY_MOVE.then(|| usize::try_from(unsafe { libc::sched_getcpu() }).ok())?
}

/// systemd's seccomp filters may forbid a change of affinity, and by default they kill the
/// process. Those of containers return an error.
#[cfg(target_os = "linux")]
fn is_filtered_service() -> bool {
    // SAFETY: the call only reports the thread's mode.
    std::env::var_os("INVOCATION_ID").is_some() && unsafe { libc::prctl(libc::PR_GET_SECCOMP) } != 0
}

/// Moves the calling thread off a core if it may use another, and leaves its affinity as it was.
#[cfg(target_os = "linux")]
pub(crate) fn leave_core(core: usize) {
    let size = size_of::<libc::cpu_set_t>();
    // SAFETY: zeros are an empty set, each call gets a set's true size, and the core is inside it.
    unsafe {
        let mut allowed: libc::cpu_set_t = std::mem::zeroed();
        if core >= 8 * size || libc::sched_getaffinity(0, size, &mut allowed) != 0 {
            return;
        }
        let mut others = allowed;
        libc::CPU_CLR(core, &mut others);
        // An empty set is refused.
        if libc::sched_setaffinity(0, size, &others) == 0 {
            libc::sched_setaffinity(0, size, &allowed);
        }
    }
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn current_core() -> Option<usize> {
    None
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn leave_core(_: usize) {}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    #[test]
    fn leaving_a_core_changes_no_affinity() {
        let cores = || std::thread::available_parallelism().unwrap();
        let before = cores();
        super::current_core().into_iter().chain([0, usize::MAX]).for_each(super::leave_core);
        assert_eq!(cores(), before);
    }
}
