//! A bounded cache whose callers, when they miss together, compute once.

use std::hash::Hash;
use std::sync::Arc;

use once_cell::sync::OnceCell;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

struct Entry<V> {
    value: Arc<OnceCell<V>>,
    last_use: u64,
}

struct State<K, V> {
    entries: FxHashMap<K, Entry<V>>,
    clock: u64,
}

/// Values are handles such as `Arc`s, so evicting one that is in use is safe.
pub struct Cache<K, V> {
    state: Mutex<State<K, V>>,
    capacity: usize,
}

impl<K: Hash + Eq, V: Clone> Cache<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self { state: Mutex::new(State { entries: FxHashMap::default(), clock: 0 }), capacity }
    }

    /// The value, if it is ready. Never waits for a computation.
    pub fn get(&self, key: &K) -> Option<V> {
        self.state.lock().touch(key)?.get().cloned()
    }

    /// The value, from `compute` if no one else has made it or is making it. A failure is not kept.
    pub fn get_or_compute<E>(
        &self,
        key: K,
        compute: impl FnOnce() -> Result<V, E>,
    ) -> Result<V, E> {
        let mut state = self.state.lock();
        let mut evicted = Vec::new();
        let cell = state.touch(&key).unwrap_or_else(|| {
            if state.entries.len() >= self.capacity {
                evicted = state.take_older_half();
            }
            let entry = Entry { value: Arc::default(), last_use: state.clock };
            state.entries.entry(key).or_insert(entry).value.clone()
        });
        // Destructors of evicted values run without the lock.
        drop(state);
        drop(evicted);
        cell.get_or_try_init(compute).cloned()
    }
}

impl<K: Hash + Eq, V> State<K, V> {
    fn touch(&mut self, key: &K) -> Option<Arc<OnceCell<V>>> {
        self.clock += 1;
        let entry = self.entries.get_mut(key)?;
        entry.last_use = self.clock;
        Some(entry.value.clone())
    }

    /// Evicting many at once keeps the cost of a miss constant on average, with no list to maintain.
    fn take_older_half(&mut self) -> Vec<(K, Entry<V>)> {
        let mut uses: Vec<u64> = self.entries.values().map(|entry| entry.last_use).collect();
        uses.sort_unstable();
        let median = uses.get(uses.len().saturating_sub(1) / 2).copied().unwrap_or(0);
        self.entries.extract_if(|_, entry| entry.last_use <= median).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[test]
    fn callers_that_miss_together_compute_once() {
        let (cache, computed, start) = (Cache::new(4), AtomicUsize::new(0), Barrier::new(8));
        let compute = || {
            std::thread::sleep(std::time::Duration::from_millis(20));
            Ok::<_, ()>(computed.fetch_add(1, Ordering::SeqCst) + 7)
        };
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    start.wait();
                    assert_eq!(cache.get_or_compute("key", compute), Ok(7));
                });
            }
        });
        assert_eq!(computed.into_inner(), 1);
    }

    #[test]
    fn a_failure_is_not_kept() {
        let cache = Cache::new(4);
        assert_eq!(cache.get_or_compute(1, || Err("no")), Err("no"));
        assert_eq!(cache.get(&1), None);
        assert_eq!(cache.get_or_compute(1, || Ok::<_, ()>(2)), Ok(2));
    }

    #[test]
    fn evicts_what_was_not_used_lately() {
        let cache = Cache::new(8);
        for key in 0..100 {
            cache.get_or_compute(key, || Ok::<_, ()>(key)).unwrap();
            assert_eq!(cache.get(&0), Some(0));
        }
        assert!((0..100).filter_map(|key| cache.get(&key)).count() <= 8);
        assert_eq!(cache.get(&99), Some(99));
    }
}
