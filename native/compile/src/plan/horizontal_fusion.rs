//! Horizontal fusion: delays flat maps so that several share a launch, and its overhead.
//!
//! Producer-consumer fusion gives a kernel one result, so an optimiser's update of one tensor is
//! three maps, and it has a hundred tensors. Here maps over the same points that share an operand,
//! or feed one another, become a *part* with several results. Small parts wait until something
//! needs them, and those that are due together become a bundle. Waiting keeps a part's operands
//! alive, so of the large ones only the latest waits.

use rexla_ir::kernel::Skeleton;
use rexla_ir::{Error, Index, NodeId};

use super::tasks::{Task, loaded};
use crate::Target;
use crate::kernel::{Member, merge, reads_in_step};

/// The most parts, buffers and values of a bundle. Guessed.
const MAX_PARTS: usize = 32;
const MAX_BUFFERS: usize = 256;
const MAX_VALUES: usize = 2048;

/// Maps in the order in which they were due. No part needs another that is still waiting.
struct Part {
    tasks: Vec<Task>,
    points: i64,
    buffers: usize,
    values: usize,
}

impl Part {
    fn feeds(&self, task: &Task) -> bool {
        self.tasks.iter().any(|own| task.needs.contains(&own.node))
    }

    fn reads(&self, buffer: NodeId) -> bool {
        self.tasks.iter().any(|own| own.needs.contains(&buffer))
    }

    /// Whether the flat map `task` could run in the same loop, and would save a read by it.
    fn suits(&self, task: &Task, points: i64) -> bool {
        let in_step = |buffer| reads_in_step(&task.launches[0], buffer);
        self.points == points
            && self.tasks.iter().all(|own| in_step(own.node))
            && (self.feeds(task)
                || task.needs.iter().any(|&buffer| self.reads(buffer) && in_step(buffer)))
    }
}

struct Bundler<'a> {
    target: &'a Target,
    demand: &'a mut [u32],
    waiting: Vec<Part>,
    ordered: Vec<Task>,
}

/// `tasks` in an order that is still valid, with fewer launches. `demand` is kept up to date.
pub(super) fn fuse_horizontally(
    tasks: Vec<Task>,
    demand: &mut [u32],
    target: &Target,
) -> Result<Vec<Task>, Error> {
    let mut bundler = Bundler { target, demand, waiting: Vec::new(), ordered: Vec::new() };
    for task in tasks {
        match flat_points(&task) {
            Some(points) => bundler.add_map(task, points)?,
            None => {
                // A reader that waited past an update, or a loop that makes one, would force a copy.
                let may_write = |&buffer: &NodeId| {
                    task.launches.is_empty() || task.overwritten().any(|old| old == buffer)
                };
                let written: Vec<NodeId> = task.needs.iter().copied().filter(may_write).collect();
                bundler.launch(|part| {
                    part.feeds(&task) || written.iter().any(|&buffer| part.reads(buffer))
                })?;
                bundler.ordered.push(task);
            }
        }
    }
    bundler.launch(|_| true)?;
    Ok(bundler.ordered)
}

/// The points of a task that is one map of one axis, which fills a new buffer in order.
fn flat_points(task: &Task) -> Option<i64> {
    let ([launch], []) = (&task.launches[..], &task.updates[..]) else { return None };
    let kernel = &launch.kernel;
    let (Skeleton::Map, [axis], [store]) = (kernel.skeleton, &kernel.axes[..], &kernel.stores[..])
    else {
        return None;
    };
    let is_whole = kernel.buffers[store.buffer].elements == axis.extent;
    (is_whole && store.index == Index::axis(0, axis.extent)).then_some(axis.extent)
}

impl Bundler<'_> {
    fn add_map(&mut self, task: Task, points: i64) -> Result<(), Error> {
        self.launch(|part| part.feeds(&task) && !part.suits(&task, points))?;
        let kernel = &task.launches[0].kernel;
        let (buffers, values) = (kernel.buffers.len(), kernel.values.len());
        let suited = self.waiting.iter().filter(|part| part.suits(&task, points));
        let (all_buffers, all_values) =
            suited.fold((buffers, values), |sum, part| (sum.0 + part.buffers, sum.1 + part.values));
        if all_buffers > self.target.max_inputs || all_values > self.target.max_nodes {
            self.launch(|part| part.suits(&task, points))?;
        }
        let mut joined = Part { tasks: Vec::new(), points, buffers, values };
        for part in self.waiting.extract_if(.., |part| part.suits(&task, points)) {
            joined.tasks.extend(part.tasks);
            joined.buffers += part.buffers;
            joined.values += part.values;
        }
        joined.tasks.push(task);

        let small = self.target.bundled_map;
        let is_full = self.waiting.len() >= MAX_PARTS;
        self.launch(|part| is_full || part.points > small)?;
        self.waiting.push(joined);
        Ok(())
    }

    /// Ends the wait of the parts that are `due`.
    fn launch(&mut self, due: impl Fn(&Part) -> bool) -> Result<(), Error> {
        let parts: Vec<Part> = self.waiting.extract_if(.., |part| due(part)).collect();
        let (mut bundle, mut buffers, mut values) = (Vec::new(), 0, 0);
        for part in parts {
            if part.points > self.target.bundled_map {
                self.emit(vec![part])?;
                continue;
            }
            if bundle.len() == MAX_PARTS
                || buffers + part.buffers > MAX_BUFFERS
                || values + part.values > MAX_VALUES
            {
                self.emit(std::mem::take(&mut bundle))?;
                (buffers, values) = (0, 0);
            }
            (buffers, values) = (buffers + part.buffers, values + part.values);
            bundle.push(part);
        }
        self.emit(bundle)
    }

    fn emit(&mut self, parts: Vec<Part>) -> Result<(), Error> {
        if parts.iter().map(|part| part.tasks.len()).sum::<usize>() <= 1 {
            self.ordered.extend(parts.into_iter().flat_map(|part| part.tasks));
            return Ok(());
        }
        let needs = parts.iter().flat_map(|part| &part.tasks).flat_map(|task| &task.needs);
        needs.for_each(|buffer| self.demand[buffer.index()] -= 1);
        let mut stored = Vec::new();
        let mut member = |mut task: Task| {
            let is_stored = self.demand[task.node.index()] > 0;
            stored.extend(is_stored.then_some(task.node));
            Member { launch: task.launches.remove(0), result: task.node, is_stored }
        };
        let members =
            parts.into_iter().map(|part| part.tasks.into_iter().map(&mut member).collect());
        let launch = merge(members.collect())?;
        let mut needs: Vec<NodeId> = loaded(&launch).collect();
        needs.sort_unstable();
        needs.dedup();
        needs.iter().for_each(|buffer| self.demand[buffer.index()] += 1);
        let node = stored.remove(0);
        self.ordered.push(Task {
            node,
            more_results: stored,
            launches: vec![launch],
            needs,
            updates: Vec::new(),
            uses: Vec::new(),
        });
        Ok(())
    }
}
