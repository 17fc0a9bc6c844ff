//! Zeroed, page-aligned memory straight from the operating system.
//!
//! Unlike the heap, a mapping can ask for huge pages or become executable, costs nothing until it
//! is touched, and reports failure instead of aborting.

use std::ptr::{self, NonNull};

#[cfg(windows)]
use windows_sys::Win32::System::Memory as win;

/// `None` if the system is out of memory.
#[cfg(unix)]
pub fn map(bytes: usize) -> Option<NonNull<u8>> {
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

/// `None` if the system is out of memory.
#[cfg(windows)]
pub fn map(bytes: usize) -> Option<NonNull<u8>> {
    let kind = win::MEM_RESERVE | win::MEM_COMMIT;
    // SAFETY: the system chooses the place, so no existing memory is touched.
    let start = unsafe { win::VirtualAlloc(ptr::null(), bytes.max(1), kind, win::PAGE_READWRITE) };
    NonNull::new(start.cast())
}

/// Makes a mapping executable and read-only. Returns whether the system allowed it.
///
/// # Safety
/// The mapping came from [`map`] with this size, and is not written again.
pub unsafe fn make_executable(start: *mut u8, bytes: usize) -> bool {
    #[cfg(unix)]
    // SAFETY: the caller's promise.
    return unsafe { libc::mprotect(start.cast(), bytes, libc::PROT_READ | libc::PROT_EXEC) == 0 };
    #[cfg(windows)]
    // SAFETY: the caller's promise, and the old protection has a place to go.
    return unsafe {
        win::VirtualProtect(start.cast(), bytes, win::PAGE_EXECUTE_READ, &mut 0) != 0
    };
}

/// # Safety
/// The mapping came from [`map`] with this size, and is not used again.
#[cfg(unix)]
pub unsafe fn unmap(start: *mut u8, bytes: usize) {
    // SAFETY: the caller's promise.
    unsafe { libc::munmap(start.cast(), bytes.max(1)) };
}

/// # Safety
/// The mapping came from [`map`], and is not used again.
#[cfg(windows)]
pub unsafe fn unmap(start: *mut u8, _bytes: usize) {
    // SAFETY: the caller's promise.
    unsafe { win::VirtualFree(start.cast(), 0, win::MEM_RELEASE) };
}
