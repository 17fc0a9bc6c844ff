//! Shares pieces of work among the threads that a device lends.
//!
//! Wherever a cut could change a rounding, callers cut by the extents alone, never by `threads`.

use std::thread;

use parking_lot::Mutex;

use crate::Result;

/// A piece of about this many elements dwarfs the cost of handing it out, and stays in the cache.
pub const PIECE: usize = 1 << 14;

/// How many rows of this cost make a piece.
pub fn rows_per_piece(cost: usize) -> usize {
    (PIECE / cost).max(1)
}

type Job<'a> = dyn FnMut(Workers) -> Result<()> + Send + 'a;

type Run<'a> = dyn Fn(usize, &(dyn Fn(usize) + Sync)) + Sync + 'a;

/// The threads that a routine may use.
#[derive(Clone, Copy)]
pub struct Workers<'a> {
    /// How many, the caller included.
    pub threads: usize,
    /// `run(tasks, body)` calls `body` once with each of `0..tasks`, on any threads, and waits.
    pub run: &'a Run<'a>,
    /// The fewest multiply-adds that are worth handing to one more thread.
    pub grain: usize,
}

impl Workers<'_> {
    /// The calling thread alone.
    pub const SERIAL: Workers<'static> =
        Workers { threads: 1, run: &|tasks, body| (0..tasks).for_each(body), grain: usize::MAX };

    /// Threads that are started for the occasion. The caller does the work of any that cannot be.
    pub fn spawned(threads: usize) -> Workers<'static> {
        Workers { threads, run: &spawn, grain: 1 << 22 }
    }

    /// As many of the threads as this many multiply-adds are worth.
    pub fn for_work(self, work: usize) -> Self {
        Self { threads: (work / self.grain).clamp(1, self.threads), ..self }
    }

    /// Does two things, each with half of the threads, or in turn if there is only one.
    pub fn both(
        self,
        mut first: impl FnMut(Workers) -> Result<()> + Send,
        mut second: impl FnMut(Workers) -> Result<()> + Send,
    ) -> Result<()> {
        let half = Self { threads: self.threads.div_ceil(2), ..self };
        let jobs: [&mut Job; 2] = [&mut first, &mut second];
        self.try_each(jobs.into_iter(), |job| job(half))
    }

    /// Calls `body` on each piece, with a state that lasts for one thread's share of them.
    pub fn each_with<State, Piece>(
        self,
        mut pieces: impl Iterator<Item = Piece> + Send,
        start: impl Fn() -> State + Sync,
        body: impl Fn(&mut State, Piece) -> Result<()> + Sync,
    ) -> Result<()> {
        let tasks = self.threads.min(pieces.size_hint().1.unwrap_or(usize::MAX));
        if tasks <= 1 {
            let mut state = start();
            return pieces.try_for_each(|piece| body(&mut state, piece));
        }
        let (pieces, outcome) = (Mutex::new(pieces), Mutex::new(Ok(())));
        let next = || pieces.lock().next();
        let drain = |_| {
            let mut state = start();
            if let Err(error) = std::iter::from_fn(next).try_for_each(|it| body(&mut state, it)) {
                *outcome.lock() = Err(error);
            }
        };
        (self.run)(tasks, &drain);
        outcome.into_inner()
    }

    /// Calls `body` on each piece.
    pub fn try_each<Piece>(
        self,
        pieces: impl Iterator<Item = Piece> + Send,
        body: impl Fn(Piece) -> Result<()> + Sync,
    ) -> Result<()> {
        self.each_with(pieces, <()>::default, |(), piece| body(piece))
    }

    /// Calls `body`, which cannot fail, on each piece.
    pub fn each<Piece>(
        self,
        pieces: impl Iterator<Item = Piece> + Send,
        body: impl Fn(Piece) + Sync,
    ) {
        let outcome = self.try_each(pieces, |piece| {
            body(piece);
            Ok(())
        });
        outcome.expect("only a body fails");
    }
}

fn spawn(tasks: usize, body: &(dyn Fn(usize) + Sync)) {
    thread::scope(|scope| {
        for task in (0..tasks).rev() {
            let builder = thread::Builder::new().name("rexla-routine".into());
            if task == 0 || builder.spawn_scoped(scope, move || body(task)).is_err() {
                body(task);
            }
        }
    });
}
