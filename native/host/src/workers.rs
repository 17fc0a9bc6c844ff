//! Fork-join parallelism on the threads that a device provides.
//!
//! Threads pull tasks from one iterator, which balances the load and lets each task own its `&mut`
//! slices. Wherever a split could change a rounding, callers split by the extents alone, never by
//! `threads`.

use std::thread;

use parking_lot::Mutex;

use crate::Result;
use crate::interrupt::{self, Cancellation, checkpoint};

/// The elements in a task. Guessed: enough to dwarf the cost of handing it out, and few enough for
/// L2.
pub const TASK_ELEMENTS: usize = 1 << 14;

/// How many rows make a task, if each costs as much as `cost` elements.
pub fn rows_per_task(cost: usize) -> usize {
    (TASK_ELEMENTS / cost).max(1)
}

type Job<'a> = dyn FnMut(Workers) -> Result<()> + Send + 'a;

/// One thread's share of some tasks. Between two of them it asks its argument whether to go on.
pub type Drain<'a> = dyn Fn(&dyn Fn() -> bool) + Sync + 'a;

type Run<'a> = dyn Fn(usize, &Drain) + Sync + 'a;

/// The threads that a routine may use.
#[derive(Clone, Copy)]
pub struct Workers<'a> {
    /// How many, the caller included.
    pub threads: usize,
    /// `run(count, drain)` calls `drain` on up to `count` threads at a time, and waits. One of them is
    /// the caller's, which is always told to go on.
    pub run: &'a Run<'a>,
    /// The fewest multiply-adds that are worth handing to one more thread.
    pub grain: usize,
}

impl Workers<'_> {
    /// The calling thread alone.
    pub const SERIAL: Workers<'static> =
        Workers { threads: 1, run: &|_, drain| drain(&|| true), grain: usize::MAX };

    /// Threads that are spawned for each call. The caller does the work of any that cannot start.
    /// The grain is guessed, to cover the cost of a spawn.
    pub fn spawned(threads: usize) -> Workers<'static> {
        Workers { threads, run: &spawn, grain: 1 << 22 }
    }

    /// As many of the threads as this many multiply-adds are worth.
    pub fn for_work(self, work: usize) -> Self {
        Self { threads: (work / self.grain).clamp(1, self.threads), ..self }
    }

    /// Runs two jobs, each with half of the threads, or in turn if there is only one.
    pub fn join(
        self,
        mut first: impl FnMut(Workers) -> Result<()> + Send,
        mut second: impl FnMut(Workers) -> Result<()> + Send,
    ) -> Result<()> {
        let half = Self { threads: self.threads.div_ceil(2), ..self };
        let jobs: [&mut Job; 2] = [&mut first, &mut second];
        self.try_each(jobs.into_iter(), |job| job(half))
    }

    /// Calls `body` on each task, with a state that lasts for one thread's share of them.
    /// There is a [`checkpoint`] between two tasks.
    pub fn each_with<State: Send, Task>(
        self,
        tasks: impl Iterator<Item = Task> + Send,
        init: impl Fn() -> State + Sync,
        body: impl Fn(&mut State, Task) -> Result<()> + Sync,
    ) -> Result<()> {
        let count = self.threads.min(tasks.size_hint().1.unwrap_or(usize::MAX));
        if count <= 1 {
            let mut state = init();
            return tasks.enumerate().try_for_each(|(number, task)| {
                if number > 0 {
                    checkpoint();
                }
                body(&mut state, task)
            });
        }
        let (tasks, outcome) = (Mutex::new(tasks), Mutex::new(Ok(())));
        // A thread that is called away leaves its state to the next, since that may be a loan.
        let spare = Mutex::new(Vec::new());
        let drain = |goes_on: &dyn Fn() -> bool| {
            let mut state = spare.lock().pop().unwrap_or_else(&init);
            while goes_on() {
                let Some(task) = tasks.lock().next() else { return };
                if let Err(error) = body(&mut state, task) {
                    *outcome.lock() = Err(error);
                    return;
                }
                checkpoint();
            }
            spare.lock().push(state);
        };
        (self.run)(count, &drain);
        outcome.into_inner()
    }

    /// Calls `body` on each task.
    pub fn try_each<Task>(
        self,
        tasks: impl Iterator<Item = Task> + Send,
        body: impl Fn(Task) -> Result<()> + Sync,
    ) -> Result<()> {
        self.each_with(tasks, <()>::default, |(), task| body(task))
    }

    /// Calls `body`, which cannot fail, on each task.
    pub fn each<Task>(self, tasks: impl Iterator<Item = Task> + Send, body: impl Fn(Task) + Sync) {
        let outcome = self.try_each(tasks, |task| {
            body(task);
            Ok(())
        });
        outcome.expect("only a body fails");
    }
}

fn spawn(count: usize, drain: &Drain) {
    thread::scope(|scope| {
        for _ in 1..count {
            let cancellation = Cancellation::current();
            let assist = || interrupt::assist(cancellation, || drain(&|| true));
            _ = thread::Builder::new().name("rexla-routine".into()).spawn_scoped(scope, assist);
        }
        drain(&|| true);
    });
    checkpoint();
}
