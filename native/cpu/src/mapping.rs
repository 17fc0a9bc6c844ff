//! The host's regions, which are mappings that can be given back page by page.

use rexla_host::pages;

/// `None` where a mapping can only be freed as a whole.
pub(crate) fn page_bytes() -> Option<u64> {
    #[cfg(unix)]
    // SAFETY: `sysconf` takes no pointer and has no side effect.
    return u64::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).ok();
    #[cfg(not(unix))]
    return None;
}

/// # Safety
/// The range is a mapping of [`pages::map`], or whole pages of one if there are [`page_bytes`], and
/// is not used again.
pub(crate) unsafe fn unmap(start: *mut u8, bytes: usize) {
    // Linux frees a huge page that is partly unmapped only when memory is short, and charges the
    // cgroup for all of it until then. This advice splits those at the two ends. It may be refused.
    #[cfg(target_os = "linux")]
    if let Some(page) = page_bytes().map(|page| page as usize) {
        for offset in [0, bytes.saturating_sub(1) / page * page] {
            // SAFETY: the page is in the range, and the advice does not change its contents.
            unsafe { libc::madvise(start.add(offset).cast(), page, libc::MADV_COLD) };
        }
    }
    // SAFETY: the caller's promise.
    unsafe { pages::unmap(start, bytes) }
}
