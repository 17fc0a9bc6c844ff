//! The CPU device.
//!
//! - `simd` holds the inner loops, each written once and compiled for every [`Level`].
//! - `tile` turns a kernel's body into a list of those loops over a block of lanes, and runs it.
//! - `emit` turns runs of that list into machine code, where the processor and the system allow.
//! - `skeleton` walks a kernel's domain in tiles and shares them among the threads of `pool`.
//! - `stress` runs the same schedules in the ways that are likeliest to show a fault.
//!
//! Elementwise results are the same bits at every level, NaN payloads aside. No result depends on
//! the number of threads.

#[macro_use(at_level, compiled)]
extern crate rexla_host;

mod device;
mod emit;
mod pool;
mod routine;
mod scratch;
mod seat;
#[macro_use]
mod simd;
mod skeleton;
mod stress;
mod tile;

pub use device::{CpuDevice, Options};
pub use rexla_host::Level;
