//! Zeroed, page-aligned memory straight from the system, which a failure to get does not abort.

use std::ptr::{self, NonNull};

/// `None` if the system has no room.
pub(crate) fn map(bytes: usize) -> Option<NonNull<u8>> {
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
    // SAFETY: a new anonymous mapping touches no existing memory.
    let start = unsafe { libc::mmap(ptr::null_mut(), bytes.max(1), access, kind, -1, 0) };
    if start == libc::MAP_FAILED {
        return None;
    }
    // Huge pages save page faults and TLB misses. The advice may be refused, which is harmless.
    #[cfg(target_os = "linux")]
    if bytes >= 2 << 20 {
        // SAFETY: the range is the mapping just made, and the advice does not change its contents.
        unsafe { libc::madvise(start, bytes, libc::MADV_HUGEPAGE) };
    }
    NonNull::new(start.cast())
}

/// # Safety
/// The region came from [`map`] with this size, and is not used again.
pub(crate) unsafe fn unmap(start: *mut u8, bytes: usize) {
    // SAFETY: the caller's promise.
    unsafe { libc::munmap(start.cast(), bytes.max(1)) };
}
