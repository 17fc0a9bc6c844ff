//! The tests that need a driver, real or simulated.

#![allow(unexpected_cfgs, reason = "`inventory` names systems that some compilers do not know")]

#[macro_use]
extern crate rexla_test_macro;

#[path = "../common/harness.rs"]
mod harness;

mod caching;
mod child;
mod device;
mod hangs;
mod ladder;
mod phases;
mod refusals;
mod routines;
mod schedules;
mod shared_scores;
mod sweep;
mod tuning;
mod watchdog;

use rexla_cuda::CudaDevice;

fn main() {
    harness::main();
}

/// Skips the test if there is no GPU.
fn open() -> CudaDevice {
    CudaDevice::open(&harness::driver(), 0).unwrap()
}
