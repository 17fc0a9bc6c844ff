//! Task scheduling: orders the work of one graph so that updates can be done in place.
//!
//! A buffer is named by the node that owns it. Tasks keep the order of their nodes, except that an
//! update waits for the other readers of the buffer that it wants to overwrite, where it can.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;

use rexla_ir::{Error, Graph, NodeId, Op, Routine};
use rustc_hash::{FxHashMap, FxHashSet};

use super::gemv_fusion::fuse_gemvs;
use super::horizontal_fusion::fuse_horizontally;
use super::host::HostScalars;
use super::sibling_fusion::fuse_siblings;
use crate::Target;
use crate::fuse::{Group, early_reads, fuse, is_alias, is_opaque};
use crate::kernel::{self, Input, Launch};

/// A control op, a routine, or the launches that fill one buffer.
#[derive(Clone)]
pub(super) struct Task {
    pub node: NodeId,
    /// The further buffers that its one launch fills, if it has several results.
    pub more_results: Vec<NodeId>,
    pub launches: Vec<Launch>,
    /// The buffers that it needs, each once.
    pub needs: Vec<NodeId>,
    /// The results that are written in place.
    pub updates: Vec<Update>,
    /// If it may run more than once, the demand for each buffer that this run fills.
    pub uses: Vec<u32>,
}

#[derive(Clone, Copy)]
pub(super) struct Update {
    pub result: NodeId,
    /// The buffer that it starts from.
    pub old: NodeId,
}

impl Task {
    /// The buffers that its launches fill.
    pub fn results(&self) -> impl Iterator<Item = NodeId> {
        [self.node].into_iter().chain(self.more_results.iter().copied())
    }

    pub fn overwritten(&self) -> impl Iterator<Item = NodeId> {
        self.updates.iter().map(|update| update.old)
    }
}

pub(super) struct Tasks {
    pub ordered: Vec<Task>,
    /// For each node, the node whose buffer it shares, which is mostly itself.
    pub storage: Vec<NodeId>,
    /// For each buffer, the number of tasks and outputs that need it.
    pub demand: Vec<u32>,
}

/// The tasks that give `outputs` their buffers, and those that call the host.
pub(super) fn tasks(
    graph: &Graph,
    outputs: &[NodeId],
    host: &HostScalars,
    target: &Target,
) -> Result<Tasks, Error> {
    let mut storage: Vec<NodeId> = Vec::with_capacity(graph.node_count());
    for (id, node) in graph.nodes() {
        storage.push(if is_alias(node) { storage[node.args[0].index()] } else { id });
    }
    let mut demand = vec![0; graph.node_count()];
    outputs.iter().for_each(|id| demand[storage[id.index()].index()] += 1);

    // A kernel may turn out not to read an operand, so what is needed is only known from the end.
    let mut is_needed: Vec<bool> = vec![false; graph.node_count()];
    outputs.iter().for_each(|&id| is_needed[producer(graph, storage[id.index()]).index()] = true);
    graph.effects().iter().for_each(|id| is_needed[id.index()] = true);
    let read = graph.nodes().map(|(id, _)| host.reads(id)).collect();
    let live = graph.live_nodes();
    let early_reads = early_reads(graph, &live);
    let groups = fuse(graph, &live, read, &early_reads, target);
    // A further result's readers may come before the group's root, and be reached too late to say so.
    groups
        .iter()
        .filter(|it| !it.more_results.is_empty())
        .for_each(|it| is_needed[it.root.index()] = true);
    let mut groups = groups.into_iter().peekable();
    let with_less_fusion = || {
        let target =
            Target { has_attention: target.has_gemm_chains, has_gemm_chains: false, ..*target };
        self::tasks(graph, outputs, host, &target)
    };
    let (mut tasks, mut distinct) = (Vec::new(), FxHashSet::default());
    for (id, node) in graph.nodes().rev() {
        let own: Vec<_> = std::iter::from_fn(|| groups.next_if(|group| group.root == id)).collect();
        let does_work = !own.is_empty() || is_opaque(node);
        if !(does_work && is_needed[id.index()]) {
            continue;
        }
        let launches = own.iter().map(|group| kernel::build(graph, &storage, group));
        let mut launches = match launches.collect::<Result<Vec<_>, _>>() {
            // The scores did not fit the kernel's budget, or turned out not to be used.
            Err(_) if own.iter().any(Group::has_scores) => return with_less_fusion(),
            launches => launches?,
        };
        // Most kernels of a large graph are copies, which need not be kept.
        for Launch { kernel, .. } in &mut launches {
            match distinct.get(kernel) {
                Some(first) => *kernel = Arc::clone(first),
                None => drop(distinct.insert(kernel.clone())),
            }
        }
        let is_update = matches!(node.op, Op::UpdateSlice | Op::Routine(Routine::Scatter { .. }));
        let overwrites = is_update.then(|| storage[node.args[0].index()]);
        let mut needs: Vec<NodeId> = launches.iter().flat_map(loaded).chain(overwrites).collect();
        if is_opaque(node) {
            let operands =
                host.buffer_operands(id, node).iter().copied().chain(host.reads_before(id));
            needs.extend(operands.map(|arg| storage[arg.index()]));
        }
        needs.sort_unstable();
        needs.dedup();
        for &buffer in &needs {
            demand[buffer.index()] += 1;
            is_needed[producer(graph, buffer).index()] = true;
        }
        let more_results =
            own.iter().flat_map(|group| &group.more_results).map(|it| it.0).collect();
        let updates = overwrites.map(|old| Update { result: id, old }).into_iter().collect();
        tasks.push(Task { node: id, more_results, launches, needs, updates, uses: Vec::new() });
    }
    tasks.reverse();
    let Some(ordered) = schedule(graph, tasks, demand.clone(), &early_reads) else {
        return with_less_fusion();
    };
    let ordered = fuse_siblings(graph, ordered, &mut demand, target)?;
    let ordered = fuse_gemvs(ordered, &mut demand, target);
    let ordered = fuse_horizontally(ordered, &mut demand, target)?;
    Ok(Tasks { ordered, storage, demand })
}

/// The buffers of nodes that a launch reads.
pub(super) fn loaded(launch: &Launch) -> impl Iterator<Item = NodeId> {
    launch.inputs.iter().filter_map(|input| match input {
        Input::Node(id) => Some(*id),
        Input::Offset(_) => None,
    })
}

/// The node whose task fills a buffer, if any task does.
pub(super) fn producer(graph: &Graph, buffer: NodeId) -> NodeId {
    let node = graph.node(buffer);
    if matches!(node.op, Op::Result(_)) { node.args[0] } else { buffer }
}

/// List scheduling, over tasks that come in the order of their nodes. `None` if a task of several results
/// needs something that is computed from one of them.
fn schedule(
    graph: &Graph,
    tasks: Vec<Task>,
    mut demand: Vec<u32>,
    early_reads: &FxHashMap<NodeId, NodeId>,
) -> Option<Vec<Task>> {
    let results = tasks
        .iter()
        .enumerate()
        .flat_map(|(at, task)| task.more_results.iter().map(move |&id| (id, at)));
    let further: FxHashMap<NodeId, usize> = results.collect();
    let mut followers: Vec<Vec<usize>> = vec![Vec::new(); tasks.len()];
    let mut awaited = vec![0usize; tasks.len()];
    let mut last_effect = None;
    for (at, task) in tasks.iter().enumerate() {
        let producers = task.needs.iter().filter_map(|&buffer| {
            tasks
                .binary_search_by_key(&producer(graph, buffer), |task| task.node)
                .ok()
                .or_else(|| further.get(&buffer).copied())
        });
        let has_effects = graph.effects().binary_search(&task.node).is_ok();
        for before in producers.chain(has_effects.then(|| last_effect.replace(at)).flatten()) {
            followers[before].push(at);
            awaited[at] += 1;
        }
    }

    // An early read, with all that it needs, goes just ahead of the node that overwrites its tensor.
    let mut places: Vec<(NodeId, bool)> = tasks.iter().map(|task| (task.node, true)).collect();
    for (at, task) in tasks.iter().enumerate().rev() {
        let own = early_reads.get(&task.node).map(|&writer| (writer, false));
        let later = followers[at].iter().map(|&follower| places[follower]);
        places[at] = later.chain(own).fold(places[at], Ord::min);
    }
    let turn = |at: usize| Reverse((places[at], at));
    let mut ready: BinaryHeap<_> =
        (0..tasks.len()).filter(|&at| awaited[at] == 0).map(turn).collect();
    // Updates that would have to copy if they ran now, by the buffer that they wait for.
    let mut waiting: BTreeMap<NodeId, usize> = BTreeMap::new();
    let mut ranks = vec![0; tasks.len()];
    let mut rank = 0;
    loop {
        let at = match ready.pop() {
            Some(Reverse((_, at))) => match tasks[at].overwritten().next() {
                // Of two updates of one buffer one must copy, so only the first waits.
                Some(buffer) if demand[buffer.index()] > 1 && !waiting.contains_key(&buffer) => {
                    waiting.insert(buffer, at);
                    continue;
                }
                _ => at,
            },
            None => match waiting.pop_first() {
                Some((_, at)) => at,
                None => break,
            },
        };
        (ranks[at], rank) = (rank, rank + 1);
        for buffer in &tasks[at].needs {
            demand[buffer.index()] -= 1;
            if demand[buffer.index()] == 1 {
                ready.extend(waiting.remove(buffer).map(turn));
            }
        }
        for &follower in &followers[at] {
            awaited[follower] -= 1;
            ready.extend((awaited[follower] == 0).then(|| turn(follower)));
        }
    }
    if rank < tasks.len() {
        return None;
    }
    let mut ranked: Vec<_> = ranks.into_iter().zip(tasks).collect();
    ranked.sort_unstable_by_key(|(rank, _)| *rank);
    Some(ranked.into_iter().map(|(_, task)| task).collect())
}
