//! Failures as terms, and the guards that turn a panic into one.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use rexla_runtime::Error;
use rustler::{Encoder, Env, NifMap, Term};

use crate::atoms;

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

#[derive(NifMap)]
struct Shortage {
    requested: u64,
    in_use: u64,
    reserved: u64,
}

impl Encoder for Failure {
    fn encode<'a>(&self, env: Env<'a>) -> Term<'a> {
        match self {
            Self::Runtime(Error::Invalid(message)) => (atoms::invalid(), message).encode(env),
            Self::Runtime(Error::Device(message)) => (atoms::device(), message).encode(env),
            Self::Runtime(error @ Error::OutOfMemory { requested, in_use, reserved }) => {
                let details =
                    Shortage { requested: *requested, in_use: *in_use, reserved: *reserved };
                (atoms::out_of_memory(), error.to_string(), details).encode(env)
            }
            Self::Unavailable(message) => (atoms::unavailable(), message).encode(env),
            Self::Panic(message) => (atoms::panic(), message).encode(env),
        }
    }
}

/// Runs a NIF's body and gives its reply.
pub fn reply<'a, T: Encoder>(env: Env<'a>, body: impl FnOnce() -> Result<T>) -> Term<'a> {
    match catching(|| body().map(|value| value.encode(env))) {
        Ok(value) => (atoms::ok(), value).encode(env),
        Err(failure) => (atoms::error(), failure).encode(env),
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

fn catching<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| Err(panicked(payload)))
}

fn panicked(payload: Box<dyn Any + Send>) -> Failure {
    let text = payload.downcast_ref::<&str>().copied();
    let text = text.or_else(|| payload.downcast_ref::<String>().map(String::as_str));
    Failure::Panic(format!("a bug in Rexla: {}", text.unwrap_or("a panic with no message")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_failure_with_its_message() {
        let failure = |text: &str| Err::<(), _>(Failure::Panic(format!("a bug in Rexla: {text}")));
        let slot = std::hint::black_box(7);
        assert_eq!(catching(|| panic!("plain")), failure("plain"));
        assert_eq!(on_large_stack(|| panic!("slot {slot}")), failure("slot 7"));
    }

    #[test]
    fn the_large_stack_holds_what_a_default_one_cannot() {
        let fill = || {
            let mut frame = [1u8; 8 << 20];
            Ok(std::hint::black_box(&mut frame)[9])
        };
        assert_eq!(on_large_stack(fill), Ok(1));
    }
}
