//! Lowers a graph's peak memory, by running some tasks earlier and some again.
//!
//! Rematerialisation drops a buffer that waits long for its next use, as an activation does for the
//! backward pass, and launches the same kernels on the same values before that use. So it compiles
//! nothing more, and no result changes by a bit.
//!
//! Any order in which each task follows some run of those that it needs is right, since lifetimes are
//! counted from the order. The search only decides how much memory and time that takes.

mod eviction;
mod hoist;
mod problem;

use rexla_ir::Graph;

use super::tasks::Tasks;
use problem::Problem;

/// A smaller peak is left alone, unless it is over the budget. Guessed.
const MIN_PEAK: u64 = 32 << 20;

/// Within the budget, saving a share of the peak is worth this part of that share of the time. Guessed.
const TIME_FOR_MEMORY: f64 = 0.2;

/// Even for a budget, tasks that run again take at most this many times the graph's own time.
const MAX_OVERHEAD: f64 = 4.0;

/// Each attempt asks for this share of the peak that the one before did.
const STEP: f64 = 0.9;

/// The buffers that all attempts may look at, which keeps the search to about a second. Within the budget
/// they may look at one for each four bytes of the peak, so a small graph still compiles quickly.
const FUEL: u64 = 1 << 28;

/// Returns the number of launches that repeat an earlier one.
pub(super) fn economize(graph: &Graph, tasks: &mut Tasks, budget: u64) -> usize {
    let least = MIN_PEAK.min(budget);
    let bytes = graph.nodes().filter(|(id, _)| tasks.demand[id.index()] > 0);
    if bytes.fold(0, |all: u64, (_, node)| all.saturating_add(node.ty.bytes())) <= least {
        return 0;
    }
    let problem = Problem::new(graph, tasks);
    let given: Vec<usize> = (0..problem.tasks.len()).collect();
    if problem.peak(&given) <= least {
        return 0;
    }
    let orders = [given, hoist::order(&problem)];
    let order = orders.into_iter().min_by_key(|order| problem.peak(order)).expect("there are two");
    apply(&problem, &search(&problem, order, budget), tasks)
}

/// The best trade of time for memory that fits the budget, or else the order with the lowest peak.
fn search(problem: &Problem, order: Vec<usize>, budget: u64) -> Vec<usize> {
    let (first_peak, first_cost) = (problem.peak(&order), problem.cost(&order));
    let rank = |peak: u64, overhead: f64| {
        let saved = 1.0 - peak as f64 / first_peak as f64;
        (peak.max(budget), overhead - TIME_FOR_MEMORY * saved)
    };
    let (mut best, mut best_rank) = (order.clone(), rank(first_peak, 0.0));
    let (mut limit, mut fuel) =
        (first_peak, if first_peak > budget { FUEL } else { FUEL.min(first_peak / 4) });
    while limit > MIN_PEAK.min(budget) || limit > 0 && best_rank.0 > budget {
        let next = (limit as f64 * STEP) as u64;
        limit = if limit > budget { next.max(budget) } else { next };
        let most = first_cost * (1.0 + MAX_OVERHEAD);
        let Some(found) = eviction::order(problem, &order, limit, most, &mut fuel) else { break };
        let found = problem.without_unused(found);
        let (peak, overhead) = (problem.peak(&found), problem.cost(&found) / first_cost - 1.0);
        if rank(peak, overhead) < best_rank {
            (best, best_rank) = (found, rank(peak, overhead));
        }
        if best_rank.0 == budget && overhead > TIME_FOR_MEMORY {
            break;
        }
        limit = limit.min(peak);
    }
    best
}

/// Puts the tasks in `order`, and counts the uses of each run's buffer anew.
fn apply(problem: &Problem, order: &[usize], tasks: &mut Tasks) -> usize {
    let (mut ordered, mut repeats) = (Vec::with_capacity(order.len()), 0);
    let mut has_run = vec![false; problem.tasks.len()];
    tasks.demand.clone_from(&problem.kept);
    for &at in order.iter().rev() {
        let mut task = tasks.ordered[at].clone();
        if problem.tasks[at].is_repeatable {
            task.uses =
                task.results().map(|id| std::mem::take(&mut tasks.demand[id.index()])).collect();
        }
        task.needs.iter().for_each(|buffer| tasks.demand[buffer.index()] += 1);
        repeats += if std::mem::replace(&mut has_run[at], true) { task.launches.len() } else { 0 };
        ordered.push(task);
    }
    ordered.reverse();
    tasks.ordered = ordered;
    repeats
}
