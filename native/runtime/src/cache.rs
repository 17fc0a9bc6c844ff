//! A bounded cache whose callers, when they miss together, compute once.

use std::hash::Hash;
use std::sync::Arc;

use once_cell::sync::OnceCell;
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

struct Entry<V> {
    value: Arc<OnceCell<V>>,
    last_use: u64,
    /// 0 until the value is ready.
    bytes: u64,
}

struct State<K, V> {
    entries: FxHashMap<K, Entry<V>>,
    clock: u64,
}

/// Values are handles such as `Arc`s, so evicting one that is in use is safe. Their destructors run
/// without the lock.
pub struct Cache<K, V> {
    state: Mutex<State<K, V>>,
    capacity: usize,
    budget: u64,
    weigh: fn(&V) -> u64,
}

impl<K: Hash + Eq, V: Clone> Cache<K, V> {
    pub fn new(capacity: usize) -> Self {
        let state = Mutex::new(State { entries: FxHashMap::default(), clock: 0 });
        Self { state, capacity, budget: u64::MAX, weigh: |_| 0 }
    }

    /// Bounds the bytes that the values hold as well. A value larger than that stays until the
    /// next miss.
    pub fn with_budget(self, budget: u64, weigh: fn(&V) -> u64) -> Self {
        Self { budget, weigh, ..self }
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
            let entry = Entry { value: Arc::default(), last_use: state.clock, bytes: 0 };
            state.entries.entry(key).or_insert(entry).value.clone()
        });
        drop(state);
        drop(evicted);
        if let Some(value) = cell.get() {
            return Ok(value.clone());
        }
        let outcome = cell.get_or_try_init(compute).cloned();
        match outcome.as_ref().map(self.weigh) {
            Ok(0) => {}
            Ok(bytes) => {
                let evicted = self.state.lock().charge(&cell, bytes, self.budget);
                drop(evicted);
            }
            // The key may be large too.
            Err(_) => self.evict(|entry| Arc::ptr_eq(&entry.value, &cell)),
        }
        outcome
    }

    /// How many entries there are, and the bytes that their values hold.
    pub fn size(&self) -> (usize, u64) {
        let state = self.state.lock();
        (state.entries.len(), state.entries.values().map(|entry| entry.bytes).sum())
    }

    /// Evicts each value that holds at least `bytes`.
    pub fn evict_from(&self, bytes: u64) {
        self.evict(|entry| entry.bytes >= bytes);
    }

    fn evict(&self, goes: impl Fn(&Entry<V>) -> bool) {
        let evicted = self.state.lock().take(goes);
        drop(evicted);
    }
}

impl<K: Hash + Eq, V> State<K, V> {
    fn touch(&mut self, key: &K) -> Option<Arc<OnceCell<V>>> {
        self.clock += 1;
        let entry = self.entries.get_mut(key)?;
        entry.last_use = self.clock;
        Some(entry.value.clone())
    }

    fn take(&mut self, goes: impl Fn(&Entry<V>) -> bool) -> Vec<(K, Entry<V>)> {
        self.entries.extract_if(|_, entry| goes(entry)).collect()
    }

    /// Evicting many at once keeps the cost of a miss constant on average, with no list to maintain.
    fn take_older_half(&mut self) -> Vec<(K, Entry<V>)> {
        let mut uses: Vec<u64> = self.entries.values().map(|entry| entry.last_use).collect();
        uses.sort_unstable();
        let median = uses.get(uses.len().saturating_sub(1) / 2).copied().unwrap_or(0);
        self.take(|entry| entry.last_use <= median)
    }

    /// Notes the size of a new value. Then, from the most recent down, keeps each other that fits.
    fn charge(&mut self, new: &Arc<OnceCell<V>>, bytes: u64, budget: u64) -> Vec<(K, Entry<V>)> {
        let is_new = |entry: &Entry<V>| Arc::ptr_eq(&entry.value, new);
        let mut others = Vec::new();
        for entry in self.entries.values_mut() {
            match is_new(entry) {
                true => entry.bytes = bytes,
                false => others.push((entry.last_use, entry.bytes)),
            }
        }
        // No eviction makes room for a value that overruns the budget, so that one is an extra.
        let mut left = budget.checked_sub(bytes).unwrap_or(budget);
        if others.iter().map(|other| other.1).sum::<u64>() <= left {
            return Vec::new();
        }
        others.sort_unstable_by(|a, b| b.cmp(a));
        others.retain(|&(_, bytes)| left.checked_sub(bytes).map(|rest| left = rest).is_none());
        let evicted: FxHashSet<u64> = others.into_iter().map(|other| other.0).collect();
        self.take(|entry| evicted.contains(&entry.last_use))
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
        assert!(cache.state.lock().entries.is_empty());
        assert_eq!(cache.get_or_compute(1, || Ok::<_, ()>(2)), Ok(2));
    }

    #[test]
    fn keeps_the_recent_values_that_fit_the_budget() {
        let cache = Cache::new(100).with_budget(10, |&bytes: &u64| bytes);
        let add = |key, bytes| cache.get_or_compute(key, || Ok::<_, ()>(bytes)).unwrap();
        let kept = || "abcdef".chars().filter(|key| cache.get(key).is_some()).collect::<String>();
        for (key, bytes) in [('a', 1), ('b', 4), ('c', 4), ('b', 4), ('d', 4)] {
            add(key, bytes);
        }
        assert_eq!(kept(), "abd");
        add('e', 50);
        assert_eq!(kept(), "abde");
        add('f', 1);
        assert_eq!(kept(), "abdf");
        cache.evict_from(4);
        assert_eq!(kept(), "af");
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
