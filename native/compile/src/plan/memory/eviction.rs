//! Follows an order with a limit on memory, as a cache would, and notes the tasks that run.
//!
//! This is dynamic tensor rematerialisation, with the future known. When memory is short it evicts the
//! buffer that costs least to compute again, for its size and for the time until it is wanted. That
//! cost includes its ancestors that are gone, so checkpoints form by themselves along a deep chain.

use super::problem::{Buffer, Problem};

const NEVER: usize = usize::MAX;

/// Buffers so small that all together could take only this part of the limit are never evicted.
const SMALL_PARTS: u64 = 16;

/// `None` if nothing more can be evicted, or if `max_cost` or the `fuel` runs out.
pub(super) fn order(
    problem: &Problem,
    given: &[usize],
    limit: u64,
    max_cost: f64,
    fuel: &mut u64,
) -> Option<Vec<usize>> {
    let count = problem.buffers.len();
    let mut uses = vec![Vec::new(); count];
    for (time, &at) in given.iter().enumerate().rev() {
        problem.tasks[at].needs.iter().for_each(|&buffer| uses[buffer].push(time));
    }
    let small = limit / SMALL_PARTS / count.max(1) as u64;
    let large = (0..count).filter(|&at| problem.buffers[at].bytes > small).collect();
    let mut cache = Cache {
        problem,
        large,
        small,
        uses,
        states: vec![State::Unborn; count],
        locks: vec![0; count],
        wanted: vec![NEVER; count],
        costs: vec![0.0; count],
        bytes: 0,
        fuel,
    };
    let (mut order, mut cost) = (Vec::new(), 0.0);
    for (time, &due) in given.iter().enumerate() {
        let mut pending = vec![due];
        cache.lock(due, 1);
        while let Some(&at) = pending.last() {
            let task = &problem.tasks[at];
            if let Some(&gone) = task.needs.iter().find(|&&it| cache.states[it] == State::Evicted) {
                let producer = problem.buffers[gone].producer;
                pending.push(cache.can_refill(gone).then_some(producer)?);
                cache.lock(producer, 1);
                continue;
            }
            for &old in &task.overwrites {
                if cache.uses[old].len() == 1 {
                    cache.evict(old);
                }
            }
            for &result in &task.results {
                if cache.states[result] != State::Resident {
                    cache.fill(result, time, limit)?;
                }
            }
            cache.lock(at, -1);
            order.extend(pending.pop());
            cost = Some(cost + task.cost).filter(|&cost| cost <= max_cost)?;
        }
        problem.tasks[due].needs.iter().for_each(|&buffer| _ = cache.uses[buffer].pop());
    }
    Some(order)
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Unborn,
    Resident,
    Evicted,
}

struct Cache<'a> {
    problem: &'a Problem,
    /// The buffers of over `small` bytes. Only they count.
    large: Vec<usize>,
    small: u64,
    /// For each buffer, the times of its remaining uses in the given order, the next one last.
    uses: Vec<Vec<usize>>,
    states: Vec<State>,
    /// How many tasks that are about to run need or fill each buffer.
    locks: Vec<i32>,
    /// When each is next read, or needed to compute an evicted one.
    wanted: Vec<usize>,
    /// What it would take to compute each again.
    costs: Vec<f64>,
    bytes: u64,
    fuel: &'a mut u64,
}

impl Cache<'_> {
    fn lock(&mut self, at: usize, change: i32) {
        let task = &self.problem.tasks[at];
        task.needs.iter().chain(&task.results).for_each(|&buffer| self.locks[buffer] += change);
    }

    fn can_refill(&self, buffer: usize) -> bool {
        let task = &self.problem.tasks[self.problem.buffers[buffer].producer];
        task.is_repeatable && !task.is_perishable
    }

    fn evict(&mut self, buffer: usize) {
        let Buffer { bytes, is_kept, .. } = self.problem.buffers[buffer];
        if bytes > self.small && !is_kept {
            self.states[buffer] = State::Evicted;
            self.bytes -= bytes;
        }
    }

    fn fill(&mut self, buffer: usize, now: usize, limit: u64) -> Option<()> {
        let bytes = Some(self.problem.buffers[buffer].bytes).filter(|&it| it > self.small);
        self.bytes = self.bytes.checked_add(bytes.unwrap_or(0))?;
        while self.bytes > limit {
            *self.fuel = self.fuel.checked_sub(self.large.len() as u64)?;
            self.collect(now);
            if self.bytes > limit {
                let victim = self.victim(now)?;
                self.evict(victim);
            }
        }
        self.states[buffer] = State::Resident;
        Some(())
    }

    /// Finds when each buffer is wanted, and evicts those that never are. Until memory is short they
    /// stay, in case they can shorten a recomputation.
    fn collect(&mut self, now: usize) {
        for &at in &self.large {
            let next = self.uses[at].last().copied().unwrap_or(NEVER);
            self.wanted[at] = if self.locks[at] > 0 { now } else { next };
        }
        for position in (0..self.large.len()).rev() {
            let at = self.large[position];
            match (self.states[at], self.wanted[at]) {
                (State::Resident, NEVER) => self.evict(at),
                (State::Evicted, time @ ..NEVER) => {
                    for &need in &self.problem.tasks[self.problem.buffers[at].producer].needs {
                        self.wanted[need] = self.wanted[need].min(time);
                    }
                }
                _ => {}
            }
        }
    }

    fn victim(&mut self, now: usize) -> Option<usize> {
        let Problem { tasks, buffers, .. } = self.problem;
        let mut best: Option<(f64, usize)> = None;
        for &at in self.large.iter().filter(|&&at| self.states[at] != State::Unborn) {
            let (buffer, task) = (&buffers[at], &tasks[buffers[at].producer]);
            let is_lost = |&&need: &&usize| {
                let Buffer { bytes, is_overwritten, .. } = buffers[need];
                self.states[need] == State::Evicted || is_overwritten && bytes > self.small
            };
            let ancestors: f64 = task.needs.iter().filter(is_lost).map(|&it| self.costs[it]).sum();
            self.costs[at] =
                if self.can_refill(at) { task.cost + ancestors } else { f64::INFINITY };
            if self.states[at] == State::Resident && self.locks[at] == 0 && !buffer.is_kept {
                let wait = (self.wanted[at] - now + 1) as f64;
                let price = self.costs[at] / (buffer.bytes as f64 * wait);
                best = best.filter(|it| it.0 <= price).or(Some((price, at)));
            }
        }
        best.filter(|it| it.0.is_finite()).map(|it| it.1)
    }
}
