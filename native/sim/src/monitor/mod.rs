//! What a test sees of the driver and does to it: counters, and failures on demand.
//!
//! The monitor exists before `cuInit`, and its lock is never held while work runs, so a counter
//! can be read at any moment.

pub mod rules;

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_void;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::exec::traffic::TOTALS;
use crate::status::{Outcome, Status};
use rules::{Rules, stem};

/// How long a compilation waits for others to overlap with it.
const OVERLAP_TIMEOUT: Duration = Duration::from_secs(20);

/// How many launches' reports are kept for a caller that does not take them.
const KEPT_REPORTS: usize = 1024;

/// The names of the live resources, in the order of a [`Census`].
const RESOURCES: [&str; 13] = [
    "contexts",
    "allocations",
    "bytes",
    "pinned_allocations",
    "pinned_bytes",
    "modules",
    "links",
    "streams",
    "events",
    "graphs",
    "graph_execs",
    "ipc_mappings",
    "driver_bytes",
];

/// How many of each resource a card holds.
pub type Census = [u64; RESOURCES.len()];

#[derive(Debug, Default)]
pub struct Monitor {
    state: Mutex<State>,
    jit_entered: Condvar,
}

#[derive(Debug, Default)]
pub struct State {
    pub rules: Rules,
    pub totals: Totals,
    /// For each entry point, its calls and how many of them were made to fail.
    calls: BTreeMap<&'static str, [u64; 2]>,
    cards: BTreeMap<usize, Census>,
    jit_in_flight: u64,
}

#[derive(Debug, Default)]
pub struct Totals {
    pub cubin_loads: u64,
    pub launches: u64,
    pub graph_launches: u64,
    pub kernels_run: u64,
    pub blocked_calls: u64,
    pub overcommitted_allocations: u64,
    pub peer_copies_through_host: u64,
    pub peer_bytes: u64,
    jit_compilations: u64,
    jit_peak: u64,
    jit_smallest_stack: Option<u64>,
    peak_bytes: u64,
    traffic: [u64; TOTALS.len()],
    pub reports: VecDeque<String>,
}

/// A compilation that is in flight until this is dropped.
pub struct Compiling<'a>(&'a Monitor);

impl Drop for Compiling<'_> {
    fn drop(&mut self) {
        self.0.lock().jit_in_flight -= 1;
    }
}

impl Monitor {
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Counts a call, and fails if it is one that should.
    pub fn call(&self, entry: &'static str) -> Outcome {
        let mut state = self.lock();
        let due: Option<Status> = state.rules.due(stem(entry));
        let counts = state.calls.entry(stem(entry)).or_default();
        *counts = [counts[0] + 1, counts[1] + u64::from(due.is_some())];
        due.map_or(Ok(()), Err)
    }

    pub fn compiling(&self) -> Compiling<'_> {
        let (stack, mut state) = (stack_bytes(), self.lock());
        state.jit_in_flight += 1;
        state.totals.jit_peak = state.totals.jit_peak.max(state.jit_in_flight);
        state.totals.jit_compilations += 1;
        state.totals.jit_smallest_stack =
            state.totals.jit_smallest_stack.into_iter().chain(stack).min();
        self.jit_entered.notify_all();
        let alone = |state: &mut State| state.totals.jit_peak < state.rules.jit_overlap;
        let waited = self.jit_entered.wait_timeout_while(state, OVERLAP_TIMEOUT, alone);
        let (mut state, wait) = waited.unwrap_or_else(PoisonError::into_inner);
        if wait.timed_out() {
            state.rules.jit_overlap = 0;
        }
        Compiling(self)
    }
}

impl State {
    pub fn publish(&mut self, card: usize, census: Census) {
        self.cards.insert(card, census);
        self.totals.peak_bytes = self.totals.peak_bytes.max(self.live("bytes"));
    }

    pub fn add_traffic(&mut self, totals: [u64; TOTALS.len()], report: Option<String>) {
        self.totals.traffic.iter_mut().zip(totals).for_each(|(sum, total)| *sum += total);
        self.totals.reports.extend(report);
        if self.totals.reports.len() > KEPT_REPORTS {
            self.totals.reports.pop_front();
        }
    }

    fn live(&self, resource: &str) -> u64 {
        let index = RESOURCES.iter().position(|&name| name == resource).expect("a resource");
        self.cards.values().map(|census| census[index]).sum()
    }

    /// Takes back every rule, and zeroes every counter but those of live resources.
    pub fn reset(&mut self) {
        self.rules = Rules::default();
        self.totals = Totals { peak_bytes: self.live("bytes"), ..Totals::default() };
        self.calls.clear();
    }

    /// Every counter. An entry point that was never called is left out.
    pub fn counters(&self) -> Vec<(String, u64)> {
        let totals = &self.totals;
        let mut counters: Vec<(String, u64)> = [
            ("jit_compilations", totals.jit_compilations),
            ("jit_peak", totals.jit_peak),
            ("jit_smallest_stack", totals.jit_smallest_stack.unwrap_or(0)),
            ("cubin_loads", totals.cubin_loads),
            ("launches", totals.launches),
            ("graph_launches", totals.graph_launches),
            ("kernels_run", totals.kernels_run),
            ("blocked_calls", totals.blocked_calls),
            ("overcommitted_allocations", totals.overcommitted_allocations),
            ("peer_copies_through_host", totals.peer_copies_through_host),
            ("peer_bytes", totals.peer_bytes),
            ("peak_bytes", totals.peak_bytes),
        ]
        .map(|(name, count)| (name.into(), count))
        .into();
        counters.extend(RESOURCES.map(|name| (format!("live.{name}"), self.live(name))));
        counters
            .extend(TOTALS.map(|name| format!("traffic.{name}")).into_iter().zip(totals.traffic));
        for (index, kind) in ["calls", "injected"].into_iter().enumerate() {
            counters.push((kind.into(), self.calls.values().map(|counts| counts[index]).sum()));
            let each = self.calls.iter().filter(|(_, counts)| counts[index] > 0);
            counters.extend(each.map(|(entry, counts)| (format!("{kind}.{entry}"), counts[index])));
        }
        counters
    }

    pub fn counter(&self, name: &str) -> Option<u64> {
        let name = stem(name);
        let uncalled = matches!(name.split_once('.'),
            Some(("calls" | "injected", entry)) if crate::api::is_entry_point(entry));
        let found = self.counters().into_iter().find(|counter| counter.0 == name);
        found.map(|counter| counter.1).or(uncalled.then_some(0))
    }
}

/// The size of the calling thread's stack.
fn stack_bytes() -> Option<u64> {
    /// At least as large and as aligned as any C library's `pthread_attr_t`.
    type Attributes = [u64; 16];
    unsafe extern "C" {
        fn pthread_self() -> *mut c_void;
        fn pthread_getattr_np(thread: *mut c_void, attributes: *mut Attributes) -> i32;
        fn pthread_attr_getstacksize(attributes: *const Attributes, size: *mut usize) -> i32;
        fn pthread_attr_destroy(attributes: *mut Attributes) -> i32;
    }
    let (mut attributes, mut size) = ([0; 16], 0);
    // SAFETY: the attributes are read and destroyed only once the first call has filled them.
    unsafe {
        if pthread_getattr_np(pthread_self(), &mut attributes) != 0 {
            return None;
        }
        pthread_attr_getstacksize(&attributes, &mut size);
        pthread_attr_destroy(&mut attributes);
    }
    Some(size as u64)
}
