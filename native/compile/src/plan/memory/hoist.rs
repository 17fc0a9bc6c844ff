//! List scheduling for memory: a task that lets go of more than it fills runs as soon as it can.
//!
//! Otherwise the gradient of a layer's weights may wait for the end, and hold its two large operands.

use super::problem::Problem;

/// Freeing a buffer takes all its readers, so one of more than this many gains little.
const MAX_READERS: usize = 4;

pub(super) fn order(problem: &Problem) -> Vec<usize> {
    let Problem { tasks, buffers, .. } = problem;
    let mut readers = vec![Vec::new(); buffers.len()];
    for (at, task) in tasks.iter().enumerate() {
        task.needs.iter().for_each(|&buffer| readers[buffer].push(at));
    }
    let mut unread: Vec<usize> = readers.iter().map(Vec::len).collect();
    let mut awaited: Vec<usize> = tasks.iter().map(|task| task.needs.len()).collect();
    let (mut order, mut has_run, mut offers) = (Vec::new(), vec![false; tasks.len()], Vec::new());
    for due in 0..tasks.len() {
        offers.push(due);
        while let Some(at) = offers.pop() {
            let task = &tasks[at];
            let pays = || {
                let freed = task.needs.iter().filter(|&&it| !buffers[it].is_kept);
                let shares = freed.map(|&it| buffers[it].bytes / unread[it] as u64);
                let filled = task.results.iter().map(|&it| buffers[it].bytes);
                shares.fold(0, u64::saturating_add) >= filled.fold(0, u64::saturating_add)
            };
            if has_run[at] || at != due && !(task.is_repeatable && awaited[at] == 0 && pays()) {
                continue;
            }
            has_run[at] = true;
            order.push(at);
            for &reader in task.results.iter().flat_map(|&it| readers[it].iter().rev()) {
                awaited[reader] -= 1;
                offers.push(reader);
            }
            for &buffer in &task.needs {
                unread[buffer] -= 1;
                if unread[buffer] <= MAX_READERS {
                    offers.extend(readers[buffer].iter().rev());
                }
            }
        }
    }
    order
}
