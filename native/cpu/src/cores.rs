//! Shares the cores among long runs, by a multilevel feedback queue.
//!
//! Each run has a thread, but only as many compute as there are cores. The others are parked at a
//! [checkpoint](rexla_host::interrupt). Left to the operating system, a short run beside a hundred
//! long ones would get a hundredth of the machine, and so would the VM's schedulers.
//!
//! A run's class follows from the time that it has had, or is sure to need. Classes take turns, and
//! so do the runs in a class. So no run starves, and none waits for more than a few turns of another
//! class, however many runs that has.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rexla_host::interrupt::Cancellation;

/// Where each class but the last ends. Guessed. A turn in the first lasts as long as the class.
const LIMITS: [Duration; 3] =
    [Duration::from_millis(30), Duration::from_millis(300), Duration::from_secs(3)];
const CLASSES: usize = LIMITS.len() + 1;

/// A turn in the other classes. Guessed: refilling L2 then takes about a hundredth of it.
const QUANTUM: Duration = Duration::from_millis(10);

fn class_of(time: Duration) -> usize {
    LIMITS.partition_point(|&limit| limit <= time)
}

pub struct Cores {
    count: usize,
    state: Mutex<State>,
    /// Whether there are more runs than cores. If not, a checkpoint reads nothing else.
    is_crowded: AtomicBool,
}

#[derive(Default)]
struct State {
    running: [usize; CLASSES],
    /// All are empty unless every core is taken.
    waiting: [VecDeque<Arc<Waiter>>; CLASSES],
    /// The class that was last given a turn.
    last: usize,
}

struct Waiter {
    thread: Thread,
    has_turn: AtomicBool,
}

impl State {
    fn counts(&self) -> [usize; 2] {
        [self.running.iter().sum(), self.waiting.iter().map(VecDeque::len).sum()]
    }

    /// A short run starts at once beside longer ones, and one of those stops at the end of its turn.
    fn admits(&self, class: usize, cores: usize) -> bool {
        self.counts()[0] < cores || (class == 0 && self.running[0] < cores)
    }

    /// Ends a turn, and gives the run that is to have the core.
    fn hand_over(&mut self, class: usize, cores: usize) -> Option<Arc<Waiter>> {
        self.running[class] -= 1;
        let mut classes = (1..=CLASSES).map(|step| (self.last + step) % CLASSES);
        let is_free = self.counts()[0] < cores;
        self.last = classes.find(|&class| is_free && !self.waiting[class].is_empty())?;
        self.running[self.last] += 1;
        self.waiting[self.last].pop_front()
    }
}

impl Cores {
    pub fn new(count: usize) -> Self {
        Self { count, state: Mutex::default(), is_crowded: AtomicBool::new(false) }
    }

    /// Whether a run that needs at least this long starts in the first class.
    pub fn is_short(least: Duration) -> bool {
        class_of(least) == 0
    }

    /// The runs that have a core, and those that wait for one.
    pub fn counts(&self) -> [usize; 2] {
        self.state.lock().counts()
    }

    /// Runs `body` in its turns, as [`Cancellation::run`] does. It needs `least` time or more.
    pub fn run<T>(
        &'static self,
        cancellation: &Cancellation,
        least: Duration,
        body: impl FnOnce() -> T,
    ) -> Option<T> {
        let (turn, served) = Default::default();
        let share = Share { cores: self, cancellation: cancellation.clone(), least, turn, served };
        cancellation.run(Some(Rc::new(move || share.take_turns())), body)
    }

    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let outcome = change(&mut state);
        self.is_crowded.store(state.counts().iter().sum::<usize>() > self.count, Relaxed);
        outcome
    }
}

/// One run's claim on the cores.
struct Share {
    cores: &'static Cores,
    cancellation: Cancellation,
    least: Duration,
    /// The class and the start of the turn that it has.
    turn: Cell<Option<(usize, Instant)>>,
    served: Cell<Duration>,
}

impl Share {
    /// Returns once the run has a turn, or is cancelled.
    fn take_turns(&self) {
        if let Some((class, start)) = self.turn.get() {
            let length = if class == 0 { LIMITS[0] } else { QUANTUM };
            if !self.cores.is_crowded.load(Relaxed) || start.elapsed() < length {
                return;
            }
            self.end_turn();
        }
        let class = class_of(self.least.max(self.served.get()));
        if !self.cancellation.is_cancelled() && self.await_turn(class) {
            self.turn.set(Some((class, Instant::now())));
        }
    }

    fn await_turn(&self, class: usize) -> bool {
        let waiter = Arc::new(Waiter { thread: thread::current(), has_turn: false.into() });
        self.cores.update(|state| match state.admits(class, self.cores.count) {
            true => {
                state.running[class] += 1;
                waiter.has_turn.store(true, Release);
            }
            false => state.waiting[class].push_back(waiter.clone()),
        });
        while !waiter.has_turn.load(Acquire) {
            if self.cancellation.is_cancelled() {
                // The turn may have come meanwhile.
                return self.cores.update(|state| {
                    state.waiting[class].retain(|other| !Arc::ptr_eq(other, &waiter));
                    waiter.has_turn.load(Acquire)
                });
            }
            thread::park();
        }
        true
    }

    fn end_turn(&self) {
        let Some((class, start)) = self.turn.take() else { return };
        self.served.set(self.served.get() + start.elapsed());
        let next = self.cores.update(|state| {
            state.hand_over(class, self.cores.count).inspect(|it| it.has_turn.store(true, Release))
        });
        next.inspect(|next| next.thread.unpark());
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.end_turn();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use rexla_host::interrupt::checkpoint;

    use super::*;

    fn until(is_done: impl Fn() -> bool) {
        while !is_done() {
            thread::yield_now();
        }
    }

    #[test]
    fn classes_take_turns_however_many_runs_each_has() {
        let waiter = || Arc::new(Waiter { thread: thread::current(), has_turn: false.into() });
        let mut state = State { running: [0, 0, 0, 1], last: 3, ..State::default() };
        state.waiting[3].extend((0..32).map(|_| waiter()));
        state.waiting[1].extend((0..2).map(|_| waiter()));
        assert!(state.admits(0, 1) && !state.admits(1, 1));
        let turns = (0..6).map(|_| state.hand_over(state.last, 1).map(|_| state.last));
        assert_eq!(turns.collect::<Option<Vec<_>>>(), Some(vec![1, 3, 1, 3, 3, 3]));
    }

    #[test]
    fn endless_runs_all_advance_on_one_core_and_a_waiting_one_can_be_cancelled() {
        let cores: &'static Cores = Box::leak(Box::new(Cores::new(1)));
        let runs: [(Cancellation, AtomicUsize); 4] = Default::default();
        let inside = &AtomicUsize::new(0);
        thread::scope(|scope| {
            for (cancellation, steps) in &runs {
                let step = move || {
                    // Only a count of 1 is a step, so runs that overlap make none.
                    let others = inside.fetch_add(1, Relaxed);
                    thread::sleep(QUANTUM);
                    steps.fetch_add(usize::from(others == 0), Relaxed);
                    inside.fetch_sub(1, Relaxed);
                    checkpoint();
                };
                let endless = move || std::iter::repeat_with(step).count();
                scope.spawn(move || assert!(cores.run(cancellation, LIMITS[2], endless).is_none()));
            }
            until(|| runs.iter().all(|run| run.1.load(Relaxed) >= 2));
            // This keeps the core, since it has no checkpoint.
            cores.run(&Cancellation::default(), LIMITS[2], || {
                until(|| cores.counts() == [1, 4]);
                runs.iter().for_each(|run| run.0.cancel());
                until(|| cores.counts() == [1, 0]);
            });
        });
        assert_eq!(cores.counts(), [0, 0]);
    }
}
