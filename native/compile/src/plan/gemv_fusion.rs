//! GEMV fusion: on a GPU, a product with a few rows takes about as long as a launch, so it shares one with
//! its neighbours. Three passes each merge pairs of tasks:
//!
//! 1. A GEMV goes into the one map or GEMV that uses it, such as a rotary embedding that updates a cache,
//!    or the gate of a gated unit.
//! 2. GEMVs of the same vectors become the parts of one kernel, as those for queries, keys and values do.
//! 3. A norm goes into the one kernel of GEMVs that uses it.
//!
//! A task only moves past others that it commutes with, so no update has to copy.

use rexla_ir::NodeId;
use rexla_ir::kernel::{Role, Scalar, Skeleton};
use rustc_hash::FxHashMap;

use super::tasks::{Task, loaded};
use crate::Target;
use crate::kernel::{Input, Launch, gemv};

/// How far apart two tasks may be, which keeps the passes linear. Guessed.
const MAX_DISTANCE: usize = 64;

/// The most buffers that GEMVs of one launch fill. Each has its own code. Guessed.
const MAX_RESULTS: usize = 4;

/// `tasks` in an order that is still valid, with fewer launches. `demand` is kept up to date.
pub(super) fn fuse_gemvs(tasks: Vec<Task>, demand: &mut [u32], target: &Target) -> Vec<Task> {
    let Some(min_weights) = target.fused_gemv_weights else { return tasks };
    let mut fuser = Fuser { tasks: tasks.into_iter().map(Some).collect(), demand, target };
    let is_gemv = |Launch { kernel, .. }: &Launch| {
        let weights = || kernel.extent(Role::Right).saturating_mul(kernel.extent(Role::Inner));
        kernel.skeleton == Skeleton::Gemv || kernel.is_gemv() && weights() >= min_weights
    };
    fuser.inline_producers(|producer, result, consumer| {
        let is_map = consumer.kernel.skeleton == Skeleton::Map;
        let suits = is_gemv(producer) && (is_map || is_gemv(consumer));
        suits.then(|| gemv::with_epilogue(producer, result, consumer))?
    });
    fuser.merge_siblings(is_gemv);
    fuser.inline_producers(|producer, result, consumer| {
        let suits = producer.kernel.skeleton == Skeleton::Rows && is_gemv(consumer);
        suits.then(|| gemv::with_prologue(producer, result, consumer))?
    });
    fuser.tasks.into_iter().flatten().collect()
}

struct Fuser<'a> {
    /// `None` where a task has joined another.
    tasks: Vec<Option<Task>>,
    demand: &'a mut [u32],
    target: &'a Target,
}

impl Fuser<'_> {
    /// Offers `inline` each launch that fills a new buffer, that buffer, and the one launch that needs it.
    fn inline_producers(&mut self, inline: impl Fn(&Launch, NodeId, &Launch) -> Option<Launch>) {
        let mut positions: FxHashMap<NodeId, usize> = FxHashMap::default();
        for at in 0..self.tasks.len() {
            let Some((task, launch)) = self.get(at) else { continue };
            let is_plain = task.more_results.is_empty() && task.updates.is_empty();
            let node = task.node;
            for result in loaded(launch).collect::<Vec<_>>() {
                if self.demand[result.index()] == 1
                    && let Some(&from) = positions.get(&result)
                    && let Some(((producer, own), (task, launch))) =
                        self.get(from).zip(self.get(at))
                    && !task.overwritten().any(|old| producer.needs.contains(&old) || old == result)
                    && self.can_pass(producer, from, at)
                    && let Some(launch) = inline(own, result, launch).filter(|it| self.fits(it))
                {
                    self.take(from);
                    let task = self.take(at);
                    self.put(at, task, launch);
                }
            }
            positions.extend(is_plain.then_some((node, at)));
        }
    }

    fn merge_siblings(&mut self, is_gemv: impl Fn(&Launch) -> bool) {
        // The latest GEMV whose vectors come from these buffers.
        let mut latest: FxHashMap<Vec<Input>, usize> = FxHashMap::default();
        for at in 0..self.tasks.len() {
            let Some((_, launch)) = self.get(at).filter(|(_, it)| is_gemv(it)) else { continue };
            let vectors = vector_inputs(launch);
            let place = latest.get(&vectors).and_then(|&first| self.try_merge(first, at));
            latest.insert(vectors, place.unwrap_or(at));
        }
    }

    /// Where the merged task is.
    fn try_merge(&mut self, early: usize, late: usize) -> Option<usize> {
        let ((first, one), (second, other)) = self.get(early).zip(self.get(late))?;
        if !commute(first, second) || first.results().chain(second.results()).count() > MAX_RESULTS
        {
            return None;
        }
        let (_, place) = [(first, late), (second, early)]
            .into_iter()
            .find(|(task, _)| self.can_pass(task, early, late))?;
        let launch = gemv::with_sibling([one, other]).filter(|it| self.fits(it))?;
        let (mut first, second) = (self.take(early), self.take(late));
        first.more_results.extend(second.results());
        first.updates.extend(second.updates);
        self.put(place, first, launch);
        Some(place)
    }

    /// A task of one launch, and that launch.
    fn get(&self, at: usize) -> Option<(&Task, &Launch)> {
        let task = self.tasks[at].as_ref()?;
        let [launch] = &task.launches[..] else { return None };
        Some((task, launch))
    }

    /// Whether `task` commutes with all that lie between two positions.
    fn can_pass(&self, task: &Task, early: usize, late: usize) -> bool {
        late - early <= MAX_DISTANCE
            && self.tasks[early + 1..late].iter().flatten().all(|other| commute(task, other))
    }

    fn fits(&self, Launch { kernel, inputs, .. }: &Launch) -> bool {
        inputs.len() <= self.target.max_inputs && kernel.values.len() <= 2 * self.target.max_nodes
    }

    fn take(&mut self, at: usize) -> Task {
        let task = self.tasks[at].take().expect("the caller has seen it");
        task.needs.iter().for_each(|buffer| self.demand[buffer.index()] -= 1);
        task
    }

    fn put(&mut self, at: usize, task: Task, launch: Launch) {
        let mut needs: Vec<NodeId> = loaded(&launch).chain(task.overwritten()).collect();
        needs.sort_unstable();
        needs.dedup();
        needs.iter().for_each(|buffer| self.demand[buffer.index()] += 1);
        self.tasks[at] = Some(Task { launches: vec![launch], needs, ..task });
    }
}

/// Whether two tasks of launches can run in either order, and each write in place.
fn commute(one: &Task, other: &Task) -> bool {
    let precedes = |one: &Task, other: &Task| {
        one.results().chain(one.overwritten()).any(|buffer| other.needs.contains(&buffer))
    };
    let is_opaque = one.launches.is_empty() || other.launches.is_empty();
    !(is_opaque || precedes(one, other) || precedes(other, one))
}

/// The buffers that a GEMV's left operand reads.
fn vector_inputs(Launch { kernel, inputs, .. }: &Launch) -> Vec<Input> {
    let values = kernel.slice(kernel.dots().map(|(_, [left, _])| left)).into_iter();
    let buffers = values.filter_map(|id| match kernel.value(id).scalar {
        Scalar::Load { buffer, .. } => Some(inputs[buffer]),
        _ => None,
    });
    buffers.collect()
}
