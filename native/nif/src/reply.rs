//! A NIF's reply: `{:ok, value}`, or `{:error, reason}` for `Rexla.Native.ok!/1` to raise.

use rexla_runtime::Error;
use rustler::{Encoder, Env, NifMap, Term};

use crate::atoms;
use crate::failure::{Failure, Result, catching};

#[derive(NifMap)]
struct Shortage {
    requested: u64,
    in_use: u64,
    reserved: u64,
    free: u64,
    largest_free_block: u64,
}

impl Encoder for Failure {
    fn encode<'a>(&self, env: Env<'a>) -> Term<'a> {
        match self {
            Self::Runtime(Error::Invalid(message)) => (atoms::invalid(), message).encode(env),
            Self::Runtime(Error::Device(message)) => (atoms::device(), message).encode(env),
            Self::Runtime(
                error
                @ Error::OutOfMemory { requested, in_use, reserved, free, largest_free_block },
            ) => {
                let details = Shortage {
                    requested: *requested,
                    in_use: *in_use,
                    reserved: *reserved,
                    free: *free,
                    largest_free_block: *largest_free_block,
                };
                (atoms::out_of_memory(), error.to_string(), details).encode(env)
            }
            Self::Unavailable(message) => (atoms::unavailable(), message).encode(env),
            Self::Panic(message) => (atoms::panic(), message).encode(env),
        }
    }
}

/// Runs a NIF's body and gives its reply.
#[inline(always)]
pub fn reply<'a, T: Encoder>(env: Env<'a>, body: impl FnOnce() -> Result<T>) -> Term<'a> {
    match catching(|| body().map(|value| value.encode(env))) {
        Ok(value) => (atoms::ok(), value).encode(env),
        Err(failure) => (atoms::error(), failure).encode(env),
    }
}
