//! Shares work out among threads that can run the driver's compiler, which recurses deeply.

use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use rexla_runtime::{Result, on_large_stacks};

/// Each running compiler can take hundreds of megabytes. Guessed.
const MAX_THREADS: usize = 32;

/// `work` on each item, in parallel, and never on the caller's own stack. The first error stops it.
pub(crate) fn map<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    if items.is_empty() {
        return Ok(Vec::new());
    }
    let results: Vec<_> = items.iter().map(|_| Mutex::new(None)).collect();
    let next = AtomicUsize::new(0);
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    on_large_stacks(cores.min(MAX_THREADS).min(items.len()), || {
        loop {
            let at = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(at) else { return Ok(()) };
            let result = work(item).inspect_err(|_| next.store(items.len(), Ordering::Relaxed))?;
            *results[at].lock() = Some(result);
        }
    })?;
    Ok(results.into_iter().filter_map(Mutex::into_inner).collect())
}
