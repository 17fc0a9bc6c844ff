//! What can go wrong in a NIF, and the guards that turn a panic into that. No terms are used here.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use rexla_runtime::Error;

/// Only address space until it is touched. A dirty scheduler's own stack is 320 KiB.
const LARGE_STACK: usize = 64 << 20;

#[derive(Debug, PartialEq)]
pub enum Failure {
    Runtime(Error),
    /// There is no usable GPU.
    Unavailable(String),
    Panic(String),
}

pub type Result<T> = std::result::Result<T, Failure>;

pub fn invalid(message: impl Into<String>) -> Failure {
    Failure::Runtime(Error::Invalid(message.into()))
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Runtime(error)
    }
}

impl From<rexla_ir::Error> for Failure {
    fn from(error: rexla_ir::Error) -> Self {
        Self::Runtime(error.into())
    }
}

/// Runs `body` on a new thread and waits for it. The compiler and the CUDA driver run this way,
/// because overflowing a scheduler's stack would kill the VM.
pub fn on_large_stack<T: Send>(body: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let builder = std::thread::Builder::new().name("rexla-compile".into());
        let thread = builder
            .stack_size(LARGE_STACK)
            .spawn_scoped(scope, body)
            .map_err(|error| Error::Device(format!("cannot start a thread: {error}")))?;
        thread.join().unwrap_or_else(|payload| Err(panicked(payload)))
    })
}

pub fn catching<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| Err(panicked(payload)))
}

fn panicked(payload: Box<dyn Any + Send>) -> Failure {
    let text = payload.downcast_ref::<&str>().copied();
    let text = text.or_else(|| payload.downcast_ref::<String>().map(String::as_str));
    Failure::Panic(format!("a bug in Rexla: {}", text.unwrap_or("a panic with no message")))
}
