//! A graph's tasks as sizes and costs. An *order* lists positions of tasks, some perhaps twice.

use rexla_ir::{Graph, NodeId, Op};

use crate::fuse::is_opaque;
use crate::kernel::Launch;
use crate::plan::tasks::Tasks;

/// About the operations that take as long as moving a byte, on a CPU or a small card. Guessed.
const WORK_PER_BYTE: f64 = 8.0;

/// A launch takes as long as moving this many bytes. Guessed.
const LAUNCH_BYTES: f64 = 16384.0;

/// Its buffers are positions in [`Problem::buffers`]. Those that take no memory of the run's are left out.
pub(super) struct Task {
    pub needs: Vec<usize>,
    pub results: Vec<usize>,
    pub overwrites: Vec<usize>,
    /// In bytes moved.
    pub cost: f64,
    /// Whether it only fills new buffers from others, so that it may run at any time, and again.
    pub is_repeatable: bool,
    /// Whether it reads a parameter that is updated in place. Reading that later would make a copy.
    pub is_perishable: bool,
}

pub(super) struct Buffer {
    pub bytes: u64,
    pub producer: usize,
    /// Whether it outlives the graph.
    pub is_kept: bool,
    pub is_overwritten: bool,
}

pub(super) struct Problem {
    pub tasks: Vec<Task>,
    /// Each after those that its producer needs.
    pub buffers: Vec<Buffer>,
    /// For each node, the demand for its buffer from outside the tasks.
    pub kept: Vec<u32>,
}

impl Problem {
    pub fn new(graph: &Graph, tasks: &Tasks) -> Self {
        let (mut kept, mut is_overwritten) =
            (tasks.demand.clone(), vec![false; graph.node_count()]);
        for task in &tasks.ordered {
            task.needs.iter().for_each(|buffer| kept[buffer.index()] -= 1);
            task.overwritten().for_each(|buffer| is_overwritten[buffer.index()] = true);
        }
        let mut results: Vec<Vec<NodeId>> = vec![Vec::new(); graph.node_count()];
        for (id, node) in graph.nodes().filter(|(_, node)| matches!(node.op, Op::Result(_))) {
            results[node.args[0].index()].extend((tasks.demand[id.index()] > 0).then_some(id));
        }
        let mut problem = Self { tasks: Vec::new(), buffers: Vec::new(), kept };
        let mut numbers = vec![None; graph.node_count()];
        for (producer, task) in tasks.ordered.iter().enumerate() {
            let node = graph.node(task.node);
            let filled = match node.op.has_several_results() {
                true => std::mem::take(&mut results[task.node.index()]),
                false => task.results().collect(),
            };
            let first = problem.buffers.len();
            for id in filled {
                numbers[id.index()] = Some(problem.buffers.len());
                problem.buffers.push(Buffer {
                    bytes: graph.ty(id).bytes(),
                    producer,
                    is_kept: problem.kept[id.index()] > 0,
                    is_overwritten: is_overwritten[id.index()],
                });
            }
            let of_launch = |Launch { kernel, .. }: &Launch| {
                let bytes = kernel.bytes_read() as f64 + kernel.bytes_written() as f64;
                LAUNCH_BYTES + bytes + kernel.work() as f64 / WORK_PER_BYTE
            };
            let operands = task.needs.iter().map(|&id| graph.ty(id).bytes() as f64);
            let perishes =
                |id: &NodeId| numbers[id.index()].is_none() && is_overwritten[id.index()];
            problem.tasks.push(Task {
                needs: task.needs.iter().filter_map(|id| numbers[id.index()]).collect(),
                results: (first..problem.buffers.len()).collect(),
                overwrites: task.overwritten().filter_map(|id| numbers[id.index()]).collect(),
                cost: match is_opaque(node) {
                    true => LAUNCH_BYTES + operands.sum::<f64>(),
                    false => task.launches.iter().map(of_launch).sum(),
                },
                is_repeatable: !is_opaque(node) && task.updates.is_empty(),
                is_perishable: task.needs.iter().any(perishes),
            });
        }
        problem
    }

    pub fn cost(&self, order: &[usize]) -> f64 {
        order.iter().map(|&at| self.tasks[at].cost).sum()
    }

    /// What loops and branches hold inside does not count.
    pub fn peak(&self, order: &[usize]) -> u64 {
        let mut is_live = self.is_kept();
        let bytes = |buffer: usize| u128::from(self.buffers[buffer].bytes);
        let mut live: u128 = (0..is_live.len()).filter(|&at| is_live[at]).map(bytes).sum();
        let mut peak = live;
        for task in order.iter().rev().map(|&at| &self.tasks[at]) {
            let reused: u128 =
                task.overwrites.iter().copied().filter(|&old| !is_live[old]).map(bytes).sum();
            for &buffer in task.needs.iter().chain(&task.results) {
                live +=
                    if std::mem::replace(&mut is_live[buffer], true) { 0 } else { bytes(buffer) };
            }
            peak = peak.max(live - reused);
            for &buffer in &task.results {
                (is_live[buffer], live) = (false, live - bytes(buffer));
            }
        }
        peak.try_into().unwrap_or(u64::MAX)
    }

    /// Drops each run whose buffers are filled again before anything reads them.
    pub fn without_unused(&self, mut order: Vec<usize>) -> Vec<usize> {
        let mut is_live = self.is_kept();
        order.reverse();
        order.retain(|&at| {
            let task = &self.tasks[at];
            let mut is_used = !task.is_repeatable;
            task.results.iter().for_each(|&buffer| is_used |= std::mem::take(&mut is_live[buffer]));
            task.needs.iter().for_each(|&buffer| is_live[buffer] |= is_used);
            is_used
        });
        order.reverse();
        order
    }

    fn is_kept(&self) -> Vec<bool> {
        self.buffers.iter().map(|buffer| buffer.is_kept).collect()
    }
}
