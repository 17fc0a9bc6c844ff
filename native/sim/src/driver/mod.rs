//! The driver's state, in safe Rust: one primary context for each card.
//!
//! A context's lock is held while its work runs. A kernel fault is sticky for the whole driver, as
//! it is for a real process. Handles are numbers that are never reused.

pub mod context;
pub mod cubin;
mod event;
mod footprint;
pub mod graph;
pub mod link;
pub mod memory;
pub mod module;
pub mod sharing;
pub mod stream;
mod work;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use crate::config::Config;
use crate::status::{Outcome, Status, require};
use context::Context;

pub type Handle = usize;

/// A context cannot be made on a card of which another process has left less than this.
const CONTEXT_BYTES: u64 = 64 << 20;
const COMPUTE_MODE: i32 = 20;
const PROHIBITED: u32 = 2;
const EXCLUSIVE_PROCESS: u32 = 3;
/// Older drivers call an exclusive card that is taken an invalid device.
const FIRST_WITH_DEVICE_UNAVAILABLE: u32 = 11060;

/// The code that the first fault turns every later call into, and its report.
pub type Sticky = OnceLock<(Status, String)>;

fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(16, Ordering::Relaxed)
}

/// Writes one line to standard error. Unlike `eprintln!`, it survives a closed stream.
pub fn complain(message: impl std::fmt::Display) {
    use std::io::Write;
    let _ = std::io::stderr().write_all(format!("rexla-sim: {message}\n").as_bytes());
}

struct Card {
    handle: Handle,
    /// The number of retains, and the context.
    primary: Mutex<(usize, Context)>,
}

pub struct Driver {
    pub config: Config,
    pub sticky: Arc<Sticky>,
    cards: Vec<Card>,
}

impl Driver {
    /// `cuInit`.
    pub fn new(config: Config) -> Outcome<Driver> {
        require(config.init_error == 0, Status(config.init_error))?;
        require(config.devices > 0, Status::NO_DEVICE)?;
        let sticky = Arc::default();
        let card = |_| Card {
            handle: new_handle(),
            primary: Mutex::new((0, Context::new(&config, &sticky))),
        };
        Ok(Driver { cards: (0..config.devices).map(card).collect(), config, sticky })
    }

    fn card(&self, ordinal: i32) -> Outcome<&Card> {
        self.cards.get(ordinal as usize).ok_or(Status::INVALID_DEVICE)
    }

    pub fn check_device(&self, ordinal: i32) -> Outcome {
        self.card(ordinal).map(drop)
    }

    pub fn retain(&self, ordinal: i32) -> Outcome<Handle> {
        let card = self.card(ordinal)?;
        let mut primary = card.lock();
        if primary.0 == 0 {
            let config = &self.config;
            let mode = config.attribute(COMPUTE_MODE, ordinal as u32);
            require(mode != Some(PROHIBITED), Status::UNKNOWN)?;
            let busy = match config.profile.cuda {
                FIRST_WITH_DEVICE_UNAVAILABLE.. => Status::DEVICE_UNAVAILABLE,
                _ => Status::INVALID_DEVICE,
            };
            require(mode != Some(EXCLUSIVE_PROCESS) || config.available() == config.memory, busy)?;
            require(config.available() >= CONTEXT_BYTES.min(config.memory), Status::OUT_OF_MEMORY)?;
        }
        primary.0 += 1;
        self.publish(ordinal as usize, &primary);
        Ok(card.handle)
    }

    /// The last release destroys everything in the context.
    pub fn release(&self, ordinal: i32) -> Outcome {
        let mut primary = self.card(ordinal)?.lock();
        if primary.0 == 1 && primary.1.is_hung() {
            return Err(Status::BLOCKED);
        }
        primary.0 = primary.0.checked_sub(1).ok_or(Status::INVALID_CONTEXT)?;
        if primary.0 == 0 {
            primary.1 = Context::new(&self.config, &self.sticky);
        }
        self.publish(ordinal as usize, &primary);
        Ok(())
    }

    fn publish(&self, ordinal: usize, (retains, context): &(usize, Context)) {
        self.config.monitor.lock().publish(ordinal, context.census(*retains > 0));
    }

    /// The card that a context handle belongs to.
    pub fn ordinal(&self, context: Handle) -> Outcome<usize> {
        self.cards.iter().position(|card| card.handle == context).ok_or(Status::INVALID_CONTEXT)
    }

    /// Runs `call` in each live context, until it gives something other than `absent`.
    pub fn search<T>(
        &self,
        absent: Status,
        mut call: impl FnMut(&mut Context) -> Outcome<T>,
    ) -> Outcome<(Handle, T)> {
        for card in &self.cards {
            match self.within(card.handle, &mut call) {
                Err(status) if status == absent || status == Status::CONTEXT_IS_DESTROYED => {}
                outcome => return outcome.map(|found| (card.handle, found)),
            }
        }
        Err(absent)
    }

    /// Runs `call` in a context that is alive and has not faulted.
    pub fn within<T>(
        &self,
        context: Handle,
        call: impl FnOnce(&mut Context) -> Outcome<T>,
    ) -> Outcome<T> {
        let ordinal = self.ordinal(context)?;
        let mut primary = self.cards[ordinal].lock();
        require(primary.0 > 0, Status::CONTEXT_IS_DESTROYED)?;
        let injected = self.config.monitor.lock().rules.lost;
        if let Some(status) = self.sticky.get().map(|fault| fault.0).or(injected) {
            return Err(status);
        }
        let outcome = call(&mut primary.1);
        self.publish(ordinal, &primary);
        outcome
    }
}

impl Card {
    fn lock(&self) -> MutexGuard<'_, (usize, Context)> {
        self.primary.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
