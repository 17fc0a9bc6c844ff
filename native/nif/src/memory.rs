//! What Elixir may ask of a device's allocator, and binaries that can fail to be allocated.

use rexla_runtime::{MemoryStatistics, Pool, Span, host};
use rustler::{Atom, Env, NifMap, OwnedBinary, Term};

use crate::client::client;
use crate::failure::Result;
use crate::reply::reply;
use crate::{atoms, terms};

/// A binary with undefined contents. `OwnedBinary::new` aborts when there is no room for one.
pub fn binary(bytes: usize) -> Result<OwnedBinary> {
    host::admit(bytes as u64)?;
    let mut binary = OwnedBinary::new(0);
    if binary.realloc(bytes) { Ok(binary) } else { Err(host::shortage(bytes as u64).into()) }
}

#[derive(NifMap)]
struct Memory {
    in_use: u64,
    peak_in_use: u64,
    reserved: u64,
    largest_free_block: u64,
}

#[rustler::nif]
fn memory_statistics<'a>(env: Env<'a>, owner: Term<'a>) -> Term<'a> {
    reply(env, || {
        let MemoryStatistics { in_use, peak_in_use, reserved, largest_free_block } =
            client(owner)?.0.memory_statistics();
        Ok(Memory { in_use, peak_in_use, reserved, largest_free_block })
    })
}

#[derive(NifMap)]
struct Region {
    pool: Atom,
    bytes: u64,
    /// `{used?, bytes, blocks in use}`, in order.
    spans: Vec<(bool, u64, usize)>,
}

#[rustler::nif(schedule = "DirtyCpu")]
fn memory_regions<'a>(env: Env<'a>, owner: Term<'a>) -> Term<'a> {
    let region = |(pool, spans): (Pool, Vec<Span>)| Region {
        pool: match pool {
            Pool::Small => atoms::small(),
            Pool::Medium => atoms::medium(),
            Pool::Large => atoms::large(),
            Pool::Kept => atoms::kept(),
            Pool::Apart => atoms::apart(),
            Pool::Arenas => atoms::arenas(),
        },
        bytes: spans.iter().map(|span| span.bytes).sum(),
        spans: spans.iter().map(|span| (span.blocks > 0, span.bytes, span.blocks)).collect(),
    };
    reply(env, || Ok(client(owner)?.0.memory_regions().into_iter().map(region).collect::<Vec<_>>()))
}

#[rustler::nif]
fn memory_reset_peak<'a>(env: Env<'a>, owner: Term<'a>) -> Term<'a> {
    reply(env, || {
        client(owner)?.0.reset_peak_memory();
        Ok(atoms::ok())
    })
}

#[rustler::nif(schedule = "DirtyIo")]
fn memory_grant<'a>(env: Env<'a>, owner: Term<'a>, bytes: Term<'a>, now: Term<'a>) -> Term<'a> {
    reply(env, || {
        let (bytes, now) = (terms::size(bytes)?, terms::decode(now, "a boolean")?);
        client(owner)?.0.grant_memory(bytes as u64, now)?;
        Ok(atoms::ok())
    })
}

/// Gives back the memory that has been idle since the call before.
#[rustler::nif(schedule = "DirtyIo")]
fn memory_trim<'a>(env: Env<'a>, owner: Term<'a>) -> Term<'a> {
    reply(env, || {
        client(owner)?.0.release_stale_memory();
        Ok(atoms::ok())
    })
}

/// Drops the cached executables that hold at least `bytes`.
#[rustler::nif(schedule = "DirtyIo")]
fn memory_forget<'a>(env: Env<'a>, owner: Term<'a>, bytes: Term<'a>) -> Term<'a> {
    reply(env, || {
        client(owner)?.0.forget_executables(terms::size(bytes)? as u64);
        Ok(atoms::ok())
    })
}
