//! Sibling fusion: reductions over the same rows of a tensor share one pass over it, as the sums in the
//! gradients of layer norm and batch norm do.
//!
//! A reduction moves up to an earlier one if all that it needs is ready there. So no operand lives longer,
//! and no update has to copy.

use rexla_ir::kernel::{Role, Scalar, Skeleton};
use rexla_ir::{Error, Graph, Index, NodeId};
use rustc_hash::FxHashMap;

use super::tasks::{Task, producer};
use crate::Target;
use crate::kernel::{Input, Launch, merge_siblings};

/// More sums than this in one pass would run short of registers on a GPU. Guessed.
const MAX_SIBLINGS: usize = 4;

/// `tasks` in an order that is still valid, with fewer launches. `demand` is kept up to date.
pub(super) fn fuse_siblings(
    graph: &Graph,
    tasks: Vec<Task>,
    demand: &mut [u32],
    target: &Target,
) -> Result<Vec<Task>, Error> {
    let mut ordered: Vec<Task> = Vec::with_capacity(tasks.len());
    // The position of the task that fills each buffer, and of the latest reduction to read one in some way.
    let mut filled: FxHashMap<NodeId, usize> = FxHashMap::default();
    let mut readers: FxHashMap<(NodeId, Index), usize> = FxHashMap::default();
    for task in tasks {
        let reads = reduced_reads(&task, target);
        let is_ready = |at: usize| {
            task.needs
                .iter()
                .all(|&id| filled.get(&producer(graph, id)).is_none_or(|&own| own < at))
        };
        let sibling = reads.iter().filter_map(|read| readers.get(read).copied()).find(|&at| {
            let [first, second] = [&ordered[at], &task].map(|it| &it.launches[0].kernel);
            first.axes == second.axes
                && first.stores.len() < MAX_SIBLINGS
                && first.buffers.len() + second.buffers.len() <= target.max_inputs
                && first.values.len() + second.values.len() <= target.max_nodes
                && is_ready(at)
        });
        let at = sibling.unwrap_or(ordered.len());
        filled.extend(task.results().map(|id| (id, at)));
        readers.extend(reads.into_iter().map(|read| (read, at)));
        let Some(first) = ordered.get_mut(at) else {
            ordered.push(task);
            continue;
        };
        first.launches[0] = merge_siblings([&first.launches[0], &task.launches[0]])?;
        first.more_results.push(task.node);
        for buffer in task.needs {
            match first.needs.contains(&buffer) {
                true => demand[buffer.index()] -= 1,
                false => first.needs.push(buffer),
            }
        }
    }
    Ok(ordered)
}

/// The loads that are worth sharing, if the task is one reduction that fills a new buffer.
fn reduced_reads(task: &Task, target: &Target) -> Vec<(NodeId, Index)> {
    let ([Launch { kernel, inputs, .. }], []) = (&task.launches[..], &task.updates[..]) else {
        return Vec::new();
    };
    let points = kernel.extent(Role::Outer).saturating_mul(kernel.extent(Role::Inner));
    if kernel.skeleton != Skeleton::Reduce || points <= target.small_kernel {
        return Vec::new();
    }
    let loads = kernel.values.iter().filter_map(|value| match &value.scalar {
        Scalar::Load { buffer, index, .. } if let Input::Node(id) = inputs[*buffer] => {
            (value.scalar.is_direct_load() && index.axes().iter().count() == kernel.axes.len())
                .then(|| (id, index.clone()))
        }
        _ => None,
    });
    loads.collect()
}
