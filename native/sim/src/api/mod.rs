//! The C ABI of `libcuda.so.1`: pointers in and out, and the process's one driver.
//!
//! Every entry point is declared through `entry_points!`, which counts it, fails it on demand,
//! keeps it from drivers that are too old to have it, and turns a panic into an error code.
//! The caller's contract is that of `cuda.h`: a pointer is null or valid for what it names.

mod control;
mod device;
mod exit;
mod graph;
mod lookup;
mod memory;
mod module;
mod sharing;
mod stream;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::time::Duration;

use crate::config::Config;
use crate::driver::context::Context;
use crate::driver::{Driver, Handle, complain};
use crate::status::{Outcome, Status, require};

pub use lookup::is_entry_point;

/// The settings, as the first call found them.
static CONFIG: OnceLock<Outcome<Config>> = OnceLock::new();
/// The outcome of the first `cuInit`.
static DRIVER: OnceLock<Outcome<Driver>> = OnceLock::new();

thread_local! {
    static CURRENT: Cell<Handle> = const { Cell::new(0) };
}

fn config() -> Outcome<&'static Config> {
    let read = || {
        Config::read(|name| std::env::var(name).ok()).map_err(|problem| {
            complain(problem);
            Status::INVALID_VALUE
        })
    };
    CONFIG.get_or_init(read).as_ref().map_err(|status| *status)
}

fn driver() -> Outcome<&'static Driver> {
    DRIVER.get().and_then(|outcome| outcome.as_ref().ok()).ok_or(Status::NOT_INITIALIZED)
}

/// Runs `call` in the calling thread's current context.
fn current<T>(call: impl FnOnce(&mut Context) -> Outcome<T>) -> Outcome<T> {
    driver()?.within(CURRENT.get(), call)
}

/// As [`current`], but for a call on a stream or an event, which may belong to another card.
fn owning<T>(mut call: impl FnMut(&mut Context) -> Outcome<T>) -> Outcome<T> {
    match current(&mut call) {
        Err(Status::INVALID_HANDLE) => Ok(driver()?.search(Status::INVALID_HANDLE, call)?.1),
        outcome => outcome,
    }
}

/// A pointer through which a result is returned. Only C callers make these.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Clone for Out<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Out<T> {}

impl<T> Out<T> {
    /// Stores what `result` gives, which is not run for a null pointer.
    fn set(self, result: impl FnOnce() -> Outcome<T>) -> Outcome {
        require(!self.0.is_null(), Status::INVALID_VALUE)?;
        let value = result()?;
        // SAFETY: the caller passed a pointer to a `T`, and it is not null.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    fn set_if_wanted(self, value: T) {
        let _ = self.set(|| Ok(value));
    }
}

fn guard(body: impl FnOnce() -> Outcome) -> u32 {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => 0,
        Ok(Err(status)) => status.0,
        Err(_) => Status::UNKNOWN.0,
    }
}

/// Makes a call again for as long as it must wait. No lock is held between attempts, so other
/// threads can query, and a test can take back the setting that holds the work up.
fn until_unblocked(config: &Config, body: impl Fn() -> Outcome) -> Outcome {
    let mut outcome = body();
    if outcome == Err(Status::BLOCKED) {
        config.monitor.lock().totals.blocked_calls += 1;
    }
    while outcome == Err(Status::BLOCKED) {
        std::thread::sleep(Duration::from_millis(1));
        if let Some(folder) = &config.control {
            control::read_settings(folder, &config.monitor);
        }
        outcome = body();
    }
    outcome
}

fn enter(name: &'static str, since: u32, body: impl Fn() -> Outcome) -> u32 {
    let _inside = exit::Call::begin(name);
    guard(|| {
        // With wrong settings `cuInit` fails, and the error must still have a name.
        let Ok(config) = config() else { return body() };
        if since > config.profile.cuda {
            let cuda = config.profile.cuda;
            complain(format_args!("{name} is from CUDA {since}; this driver, {cuda}, lacks it"));
            return Err(Status::NOT_SUPPORTED);
        }
        if let Some(folder) = &config.control {
            control::read_settings(folder, &config.monitor);
        }
        let outcome = config.monitor.call(name).and_then(|()| until_unblocked(config, body));
        if let Some(folder) = &config.control
            && let Err(error) = control::write_counters(folder, &config.monitor)
        {
            complain(format_args!("cannot write to {}: {error}", folder.display()));
        }
        outcome
    })
}

macro_rules! entry_points {
    (@since) => { 0 };
    (@since $since:literal) => { $since };
    ($(
        $(#[since($since:literal)])?
        fn $name:ident($($parameter:ident: $ty:ty),* $(,)?) $body:block
    )*) => {
        pub(super) const ENTRIES: &[$crate::api::lookup::Entry] = &[$(
            $crate::api::lookup::Entry {
                name: stringify!($name),
                since: entry_points!(@since $($since)?),
                address: $name as *const (),
            },
        )*];
        $(
            #[unsafe(no_mangle)]
            pub(super) unsafe extern "C" fn $name($($parameter: $ty),*) -> u32 {
                $crate::api::enter(stringify!($name), entry_points!(@since $($since)?), || $body)
            }
        )*
    };
}
use entry_points;

/// # Safety
/// `text` must be null or end in a NUL.
unsafe fn c_string<'a>(text: *const c_char) -> Outcome<&'a CStr> {
    require(!text.is_null(), Status::INVALID_VALUE)?;
    // SAFETY: it is not null, so it ends in a NUL.
    Ok(unsafe { CStr::from_ptr(text) })
}

/// # Safety
/// `items` must be null or readable for `count` items.
unsafe fn list<'a, T>(items: *const T, count: usize) -> Outcome<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    require(!items.is_null(), Status::INVALID_VALUE)?;
    // SAFETY: it is not null, so it has `count` items.
    Ok(unsafe { std::slice::from_raw_parts(items, count) })
}

/// Writes as much of `text` as fits before a NUL, and returns that length.
///
/// # Safety
/// `buffer` must be writable for `capacity` bytes, and `capacity` must not be 0.
unsafe fn write_text(buffer: *mut u8, capacity: usize, text: &str) -> usize {
    let length = text.len().min(capacity - 1);
    // SAFETY: `length + 1` is at most `capacity`.
    unsafe {
        buffer.copy_from(text.as_ptr(), length);
        buffer.add(length).write(0);
    }
    length
}
