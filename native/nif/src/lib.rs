//! The NIFs of `Rexla.Native`: the only crate that knows Rustler.
//!
//! Every NIF returns `{:ok, value}` or `{:error, reason}`, and none lets a panic out. One that runs
//! on a normal scheduler never waits for a device or the compiler and does about 200 µs of work at
//! most. Asked for more, it does nothing and names the dirty scheduler whose twin to call.
//! Arguments arrive as plain terms, so that a wrong one is refused with what was expected.

#![deny(unsafe_code)]
#![allow(unexpected_cfgs, reason = "Rustler's macros name systems that some compilers do not know")]

mod advance;
mod buffer;
mod buffer_resource;
mod caller;
mod client;
mod collection;
mod compile;
mod deferred;
mod doctor;
mod explain;
mod failure;
mod flops;
mod in_flight;
mod log;
mod long_run;
mod memory;
mod mesh;
mod packing;
mod pointer;
mod profile;
mod reaper;
mod reply;
mod run;
mod selftest;
mod source;
mod terms;
mod thread_pool;

mod atoms {
    rustler::atoms! {
        ok, error, invalid, out_of_memory, device, unavailable, panic,
        dirty_cpu, dirty_io, done, call, yield_ = "yield", long, stalled, failed, donate,
        already_deallocated, collect,
        launch, allocate, constant, share, compute, while_ = "while", repeat, cond, host_call,
        small, medium, large, kept, apart, arenas,
        log, warning, info, debug,
    }
}

/// The Elixir code passes its version, and a library of any other refuses to load.
fn load(_env: rustler::Env, version: rustler::Term) -> bool {
    version.decode::<&str>().is_ok_and(|version| version == env!("CARGO_PKG_VERSION"))
}

rustler::init!("rexla_nif", load = load);
