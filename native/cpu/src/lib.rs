//! The CPU device: a vectorized interpreter with a small JIT.
//!
//! Interpreting a tile of about a thousand elements at a time makes dispatch nearly free, and needs
//! no optimising compiler at run time.
//!
//! - `simd` holds the inner loops, each written once and compiled for every [`Level`].
//! - `tile` lowers a kernel's body to a list of those loops over one tile, and interprets it.
//! - `emit` is the JIT, which turns runs of that list into machine code where it can.
//! - `skeleton` has the schedules, which cut a kernel into tiles and tasks for the threads of
//!   `pool`.
//! - `cores` makes long runs take turns.
//! - `region` compiles a whole loop of small kernels with Cranelift.
//! - `stress` runs the same schedules in the ways that are likeliest to show a fault.
//!
//! Elementwise results are the same bits at every level, NaN payloads aside. No result depends on
//! the number of threads.

#[macro_use(at_level, compiled)]
extern crate rexla_host;

mod address;
mod affinity;
mod arena;
mod cores;
mod custom;
mod device;
mod emit;
mod mapping;
mod phases;
mod pool;
mod program;
mod region;
mod routine;
#[macro_use]
mod simd;
mod skeleton;
mod stress;
mod tile;

pub use cores::Cores;
pub use device::{CpuDevice, Options};
pub use rexla_host::{Level, interrupt};
