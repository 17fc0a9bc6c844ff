//! Cooperative cancellation and preemption of long computations.
//!
//! Every long loop calls [`checkpoint`] at least every few milliseconds. There the thread may wait
//! for its turn at a core. If its work has been cancelled it unwinds, as in salsa, so no code goes on
//! with half-written data and the loops need no error path. What to do is thread-local, and a thread
//! that works for nobody in particular does nothing.
//!
//! A checkpoint must not be reached from a destructor, under a lock that others need, or from
//! generated code, which cannot be unwound.

use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};

/// The elements of a simple loop between two checkpoints. Guessed: tens of microseconds of work,
/// beside which reading a clock is nothing.
pub const CHECKPOINT_ELEMENTS: usize = 1 << 16;

/// A request to stop one computation, on all of its threads. It is never taken back.
#[derive(Clone, Default)]
pub struct Cancellation(Arc<Shared>);

#[derive(Default)]
struct Shared {
    is_cancelled: AtomicBool,
    owner: OnceLock<Thread>,
}

/// The payload of the unwinding.
struct Cancelled;

/// Lets other computations have the thread's core for a while, if it is their turn.
pub type Preemption = Rc<dyn Fn()>;

struct Scope {
    cancellation: Cancellation,
    preemption: Option<Preemption>,
}

thread_local! {
    static SCOPE: RefCell<Option<Scope>> = const { RefCell::new(None) };
}

impl Cancellation {
    /// That of the calling thread's work, to be handed to [`assist`].
    pub fn current() -> Option<Self> {
        SCOPE.with_borrow(|scope| scope.as_ref().map(|it| it.cancellation.clone()))
    }

    /// Also unparks the thread that is in [`Cancellation::run`]. Never blocks.
    pub fn cancel(&self) {
        self.0.is_cancelled.store(true, Ordering::SeqCst);
        std::sync::atomic::fence(Ordering::SeqCst);
        self.0.owner.get().inspect(|owner| owner.unpark());
    }

    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.0.is_cancelled.load(Ordering::Relaxed)
    }

    /// Runs `body`, which starts with a checkpoint, or gives `None` if it was cancelled part way.
    /// Whatever it was writing must then be thrown away.
    pub fn run<T>(&self, preemption: Option<Preemption>, body: impl FnOnce() -> T) -> Option<T> {
        self.0.owner.get_or_init(thread::current);
        // Either `cancel` finds the owner, or the owner finds the flag.
        std::sync::atomic::fence(Ordering::SeqCst);
        within(Some(Scope { cancellation: self.clone(), preemption }), || {
            checkpoint();
            body()
        })
    }
}

/// Does a part of another thread's work, or less if that is cancelled. So the other thread must
/// pass a [`checkpoint`] before it uses the results.
pub fn assist(cancellation: Option<Cancellation>, body: impl FnOnce()) {
    within(cancellation.map(|cancellation| Scope { cancellation, preemption: None }), body);
}

fn within<T>(scope: Option<Scope>, body: impl FnOnce() -> T) -> Option<T> {
    let outer = SCOPE.replace(scope);
    let outcome = panic::catch_unwind(AssertUnwindSafe(body));
    SCOPE.set(outer);
    match outcome {
        Ok(value) => Some(value),
        Err(payload) if payload.is::<Cancelled>() => None,
        Err(payload) => panic::resume_unwind(payload),
    }
}

/// May wait for a turn, and unwinds if the work is cancelled.
#[inline(never)]
pub fn checkpoint() {
    if preemption_point() {
        // Unlike a panic, this prints nothing.
        panic::resume_unwind(Box::new(Cancelled));
    }
}

/// A [`checkpoint`] for code that must not unwind. It says whether the work is cancelled.
pub fn preemption_point() -> bool {
    SCOPE.with_borrow(|scope| {
        scope.as_ref().is_some_and(|Scope { cancellation, preemption }| {
            preemption.iter().for_each(|preempt| preempt());
            cancellation.is_cancelled()
        })
    })
}

/// Spaces the checkpoints of a loop by its work, so that a short loop has none.
#[derive(Default)]
pub struct Pacer {
    elements: usize,
}

impl Pacer {
    /// Comes before a step that costs about as much as `elements`.
    #[inline(always)]
    pub fn step(&mut self, elements: usize) {
        if self.elements >= CHECKPOINT_ELEMENTS {
            std::hint::cold_path();
            self.elements = 0;
            checkpoint();
        }
        self.elements += elements;
    }
}

/// `steps` with checkpoints among them. Each costs about as much as `elements`.
#[inline(always)]
pub fn paced<I: Iterator>(steps: I, elements: usize) -> impl Iterator<Item = I::Item> {
    let mut pacer = Pacer::default();
    steps.inspect(move |_| pacer.step(elements))
}

/// A slice in pieces of [`CHECKPOINT_ELEMENTS`], with a checkpoint between each two.
#[inline(always)]
pub fn pieces<T>(all: &[T]) -> impl Iterator<Item = &[T]> {
    paced(all.chunks(CHECKPOINT_ELEMENTS), CHECKPOINT_ELEMENTS)
}

/// As [`pieces`].
#[inline(always)]
pub fn pieces_mut<T>(all: &mut [T]) -> impl Iterator<Item = &mut [T]> {
    paced(all.chunks_mut(CHECKPOINT_ELEMENTS), CHECKPOINT_ELEMENTS)
}

/// Calls `body` on the pairs of two slices of one length, with checkpoints among them.
#[inline(always)]
pub fn zip_paced<A, B>(to: &mut [A], from: &[B], mut body: impl FnMut(&mut A, &B)) {
    let mut zip = |to: &mut [A], from: &[B]| to.iter_mut().zip(from).for_each(|(a, b)| body(a, b));
    // A batch of tiny rows would feel even the cutting into pieces.
    if to.len() <= CHECKPOINT_ELEMENTS {
        return zip(to, from);
    }
    std::hint::cold_path();
    pieces_mut(to).zip(from.chunks(CHECKPOINT_ELEMENTS)).for_each(|(to, from)| zip(to, from));
}
