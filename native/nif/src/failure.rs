//! What can go wrong in a NIF, and the guards that turn a panic into that. No terms are used here.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use rexla_runtime::Error;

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

/// [`rexla_runtime::on_large_stack`], for a body that can fail.
pub fn on_large_stack<T: Send>(body: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    rexla_runtime::on_large_stack(body)?
}

#[inline(always)]
pub fn catching<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| Err(panicked(payload)))
}

/// For a thread that must live on, and has nobody to tell.
pub fn surviving(body: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(body));
}

fn panicked(payload: Box<dyn Any + Send>) -> Failure {
    let text = payload.downcast_ref::<&str>().copied();
    let text = text.or_else(|| payload.downcast_ref::<String>().map(String::as_str));
    Failure::Panic(format!("a bug in Rexla: {}", text.unwrap_or("a panic with no message")))
}
