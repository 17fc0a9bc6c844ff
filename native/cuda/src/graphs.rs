//! The bounded store of one card's graphs, by the sequence that each replays.
//!
//! A graph is updated and launched under the store's lock, so runs of one executable can share it.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use parking_lot::Mutex;
use rexla_runtime::{Address, Error, Result};

use crate::context::Context;
use crate::graph::Graph;
use crate::sequence::Sequence;

/// On one card. A graph takes some kilobytes of the host and of the card for each node. Guessed.
const MAX_GRAPHS: usize = 256;
const MAX_NODES: usize = 1 << 15;

/// A graph makes way only after this many replays of others. Else a cycle of more sequences than
/// there is room for would build a graph for each launch. Guessed.
const IDLE_REPLAYS: u64 = 4096;

/// A loop's state alternates between a few sets of blocks. A set that comes round again gets a graph
/// of its own, if it would otherwise cost more than a few updates each time. Guessed.
const GRAPHS_OF_A_SEQUENCE: usize = 4;
const FEW_UPDATES: usize = 4;

#[derive(Default)]
pub(crate) struct Graphs {
    store: Mutex<Store>,
    /// Sequences that have been dropped. Never locked during a call to the driver.
    retired: Mutex<Vec<u64>>,
}

impl Graphs {
    /// Says whether the kernels have been queued as a graph. If not, none has been.
    ///
    /// # Safety
    /// As for `Program::launch`.
    pub unsafe fn replay(&self, sequence: &Sequence, addresses: &[Address]) -> bool {
        let mut store = self.store.lock();
        store.replays += 1;
        let launched = store.graph_for(sequence, addresses).and_then(|graph| {
            // SAFETY: the caller vouches for the buffers, which the graph now has.
            graph.map(|graph| unsafe { graph.launch(&sequence.context) }).transpose()
        });
        launched.inspect_err(|error| store.refuse(sequence, error)).is_ok_and(|it| it.is_some())
    }

    /// Builds or updates a graph now, so that a replay with these addresses only has to launch it.
    pub fn prepare(&self, sequence: &Sequence, addresses: &[Address]) {
        let mut store = self.store.lock();
        if let Err(error) = store.graph_for(sequence, addresses) {
            store.refuse(sequence, &error);
        }
    }

    /// How many graphs the driver has refused, and why it refused the last.
    pub fn refusals(&self) -> (u64, String) {
        self.store.lock().refusals.clone()
    }

    /// Leaves a sequence's graphs for [`Graphs::destroy_retired`]. Does not call the driver.
    pub fn retire(&self, id: u64) {
        self.retired.lock().push(id);
    }

    pub fn destroy_retired(&self, context: &Context) {
        let mut store = self.store.lock();
        let retired = std::mem::take(&mut *self.retired.lock());
        retired.into_iter().for_each(|id| store.remove(context, id));
    }
}

#[derive(Default)]
struct Store {
    entries: HashMap<u64, Entry>,
    graphs: usize,
    nodes: usize,
    replays: u64,
    refusals: (u64, String),
}

#[derive(Default)]
struct Entry {
    graphs: Vec<Graph>,
    nodes: usize,
    last_replay: u64,
    /// Hashes of the latest lists of addresses that needed many updates.
    recent: [u64; 2 * GRAPHS_OF_A_SEQUENCE],
    /// The count of replays before which it gets no graph.
    refused_until: u64,
}

impl Entry {
    fn has_seen(&mut self, addresses: &[Address]) -> bool {
        let mut hasher = DefaultHasher::new();
        addresses.hash(&mut hasher);
        let seen = self.recent.contains(&hasher.finish());
        self.recent.rotate_right(1);
        self.recent[0] = hasher.finish();
        seen
    }
}

impl Store {
    /// A graph of the sequence that has these addresses, unless it is to do without one.
    fn graph_for(&mut self, sequence: &Sequence, addresses: &[Address]) -> Result<Option<&Graph>> {
        let Sequence { id, context, nodes, .. } = sequence;
        let entry = self.entries.entry(*id).or_default();
        if self.replays < entry.refused_until {
            return Ok(None);
        }
        (entry.last_replay, entry.nodes) = (self.replays, nodes.len());
        let changes = entry.graphs.iter().map(|graph| graph.changes(nodes, addresses));
        let mut nearest = changes.enumerate().min_by_key(|(_, changes)| changes.len());
        let wants_another = nearest.as_ref().is_none_or(|(_, changes)| {
            changes.len() > FEW_UPDATES
                && entry.graphs.len() < GRAPHS_OF_A_SEQUENCE
                && entry.has_seen(addresses)
        });
        let builds = wants_another && self.make_room(context, nodes.len());
        let graphs = &mut self.entries.entry(*id).or_default().graphs;
        if builds {
            nearest = Some((graphs.len(), Vec::new()));
            graphs.push(Graph::build(context, nodes, addresses)?);
            (self.graphs, self.nodes) = (self.graphs + 1, self.nodes + nodes.len());
        }
        let Some((at, changes)) = nearest else { return Ok(None) };
        graphs[at].update(nodes, addresses, &changes)?;
        Ok(Some(&graphs[at]))
    }

    fn refuse(&mut self, sequence: &Sequence, error: &Error) {
        tracing::debug!("kernels will be launched one by one, as their graph failed: {error}");
        self.refusals = (self.refusals.0 + 1, error.to_string());
        self.remove(&sequence.context, sequence.id);
        // A shortage may pass, but each attempt can cost a collection of the whole VM.
        let is_shortage = matches!(error, Error::OutOfMemory { .. });
        let refused_until = if is_shortage { self.replays + IDLE_REPLAYS } else { u64::MAX };
        self.entries.insert(sequence.id, Entry { refused_until, ..Entry::default() });
    }

    fn make_room(&mut self, context: &Context, nodes: usize) -> bool {
        if nodes > MAX_NODES {
            return false;
        }
        while self.graphs >= MAX_GRAPHS || self.nodes + nodes > MAX_NODES {
            let holders = self.entries.iter().filter(|(_, entry)| !entry.graphs.is_empty());
            match holders.map(|(&id, entry)| (entry.last_replay, id)).min() {
                Some((last, id)) if last + IDLE_REPLAYS < self.replays => self.remove(context, id),
                _ => return false,
            }
        }
        true
    }

    fn remove(&mut self, context: &Context, id: u64) {
        let Some(entry) = self.entries.remove(&id) else { return };
        for graph in entry.graphs {
            (self.graphs, self.nodes) = (self.graphs - 1, self.nodes - entry.nodes);
            graph.destroy(context);
        }
    }
}
