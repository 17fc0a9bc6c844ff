//! The host's regions, which are mappings that can be given back page by page.
//!
//! Each region has a readable page before it. A buffer can become a binary without a copy, and the
//! BEAM's JIT loads a word that starts before a binary to match a field such as `<<x::24>>`.

use std::collections::BTreeMap;
use std::ptr::{NonNull, with_exposed_provenance_mut};

use parking_lot::Mutex;
use rexla_host::pages;

/// No system has smaller pages.
const MIN_PAGE_BYTES: usize = 4096;
const HUGE_PAGE_BYTES: usize = 2 << 20;

/// The end of each region, by its start.
#[derive(Default)]
pub(crate) struct Regions(Mutex<BTreeMap<usize, usize>>);

impl Regions {
    pub fn map(&self, bytes: usize) -> Option<NonNull<u8>> {
        let page = page_bytes().map_or(MIN_PAGE_BYTES, |page| page as usize);
        let bytes = bytes.max(1).checked_next_multiple_of(page)?;
        let is_huge = bytes >= HUGE_PAGE_BYTES && page_bytes().is_some();
        let lead = if is_huge { HUGE_PAGE_BYTES.max(page) } else { page };
        let first = pages::map(bytes.checked_add(lead)?)?.as_ptr().expose_provenance();
        let start = (first + page).next_multiple_of(lead);
        // SAFETY: these are the new mapping's pages on either side of the region and its leading page.
        unsafe {
            unmap(first, start - page);
            unmap(start + bytes, first + lead + bytes);
        }
        self.0.lock().insert(start, start + bytes);
        NonNull::new(with_exposed_provenance_mut(start))
    }

    /// What is left on either side becomes a region.
    ///
    /// # Safety
    /// The range is a region, or whole pages of one if there are [`page_bytes`], and is not used again.
    pub unsafe fn unmap(&self, start: *mut u8, bytes: usize) {
        let page = page_bytes().map_or(MIN_PAGE_BYTES, |page| page as usize);
        let (mut from, mut regions) = (start.expose_provenance(), self.0.lock());
        let mut to = from + bytes.max(1).next_multiple_of(page);
        let (&first, &end) = regions.range(..=from).next_back().expect("the range is in a region");
        if first == from {
            regions.remove(&first);
            from -= page;
        } else {
            regions.insert(first, from);
        }
        if to < end {
            regions.insert(to, end);
            to -= page;
        }
        drop(regions);
        // SAFETY: the caller's promise, and no other region has or follows any of these pages.
        unsafe { unmap(from, to) }
    }
}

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
unsafe fn unmap(from: usize, to: usize) {
    let (start, bytes) = (with_exposed_provenance_mut::<u8>(from), to - from);
    if bytes == 0 {
        return;
    }
    // Linux frees a huge page that is partly unmapped only when memory is short, and charges the
    // cgroup for all of it until then. This advice splits those at the two ends. It may be refused.
    #[cfg(target_os = "linux")]
    if let Some(page) = page_bytes().map(|page| page as usize) {
        for offset in [0, bytes - page] {
            // SAFETY: the page is in the range, and the advice does not change its contents.
            unsafe { libc::madvise(start.add(offset).cast(), page, libc::MADV_COLD) };
        }
    }
    // SAFETY: the caller's promise.
    unsafe { pages::unmap(start, bytes) }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_before_a_region_can_be_read_however_it_was_cut() {
        let (regions, page) = (Regions::default(), page_bytes().unwrap() as usize);
        for pages in [12, 1500] {
            let start = regions.map(pages * page - 5).unwrap().as_ptr();
            for (cut, count) in [(4, 3), (0, 2), (9, 1), (3, 1), (7, 2), (10, pages - 10), (2, 1)] {
                for &first in regions.0.lock().keys() {
                    // SAFETY: this is the promise under test.
                    let before =
                        unsafe { with_exposed_provenance_mut::<u64>(first - 8).read_volatile() };
                    assert_eq!(before, 0);
                }
                // SAFETY: each page of the region is in one cut.
                unsafe { regions.unmap(start.add(cut * page), count * page) };
            }
            assert!(regions.0.lock().is_empty());
        }
    }
}
