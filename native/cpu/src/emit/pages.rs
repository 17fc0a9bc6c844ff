//! Executable memory under W^X: it is writable first and executable afterwards, never both.

use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rexla_host::pages;

/// Derived: a quarter of Linux's default limit of 65,530 mappings, since the VM needs its share.
const MAX_MAPPINGS: usize = 16_384;

static MAPPINGS: AtomicUsize = AtomicUsize::new(0);

#[cfg(all(target_arch = "aarch64", unix))]
unsafe extern "C" {
    /// An Arm core's instruction cache does not follow what is written.
    fn __clear_cache(start: *mut u8, end: *mut u8);
}

pub(crate) struct Pages {
    start: NonNull<u8>,
    bytes: usize,
}

// SAFETY: the pages are owned, and nothing writes them after `new`.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    /// `None` if the system refuses, or the process holds too much code already.
    pub fn new(code: &[u8]) -> Option<Self> {
        if MAPPINGS.load(Relaxed) >= MAX_MAPPINGS {
            return None;
        }
        let pages = Self { start: pages::map(code.len())?, bytes: code.len() };
        MAPPINGS.fetch_add(1, Relaxed);
        let start = pages.start.as_ptr();
        // SAFETY: the mapping is new, writable and of this size.
        let executable = unsafe {
            start.copy_from_nonoverlapping(code.as_ptr(), code.len());
            #[cfg(all(target_arch = "aarch64", unix))]
            __clear_cache(start, start.add(code.len()));
            pages::make_executable(start, code.len())
        };
        executable.then_some(pages)
    }

    pub fn start(&self) -> *const u8 {
        self.start.as_ptr()
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        MAPPINGS.fetch_sub(1, Relaxed);
        // SAFETY: the mapping is this value's own, and a call to its code borrows the value.
        unsafe { pages::unmap(self.start.as_ptr(), self.bytes) }
    }
}
