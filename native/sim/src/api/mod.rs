//! The C ABI of `libcuda.so.1`: pointers in and out, and the process's one driver.
//!
//! Every entry point is declared through `entry_points!`, which turns a panic into an error code.
//! The caller's contract is that of `cuda.h`: a pointer is null or valid for what it names.

mod device;
mod memory;
mod module;
mod stream;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

use crate::driver::context::Context;
use crate::driver::{Driver, Handle};
use crate::status::{Outcome, Status, require};

/// The outcome of the first `cuInit`.
static DRIVER: OnceLock<Outcome<Driver>> = OnceLock::new();

thread_local! {
    static CURRENT: Cell<Handle> = const { Cell::new(0) };
}

fn driver() -> Outcome<&'static Driver> {
    DRIVER.get().and_then(|outcome| outcome.as_ref().ok()).ok_or(Status::NOT_INITIALIZED)
}

/// Runs `call` in the calling thread's current context.
fn current<T>(call: impl FnOnce(&mut Context) -> Outcome<T>) -> Outcome<T> {
    driver()?.within(CURRENT.get(), call)
}

/// A pointer through which a result is returned. Only C callers make these.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    /// Stores what `result` gives, which is not run for a null pointer.
    fn set(self, result: impl FnOnce() -> Outcome<T>) -> Outcome {
        require(!self.0.is_null(), Status::INVALID_VALUE)?;
        let value = result()?;
        // SAFETY: the caller passed a pointer to a `T`, and it is not null.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }
}

fn enter(body: impl FnOnce() -> Outcome) -> u32 {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => 0,
        Ok(Err(status)) => status.0,
        Err(_) => Status::UNKNOWN.0,
    }
}

macro_rules! entry_points {
    ($(fn $name:ident($($parameter:ident: $ty:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub(super) unsafe extern "C" fn $name($($parameter: $ty),*) -> u32 {
            $crate::api::enter(|| $body)
        }
    )*};
}
use entry_points;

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
