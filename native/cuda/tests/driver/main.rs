//! The tests that need a driver, real or simulated. Without one they only say so.

mod caching;
mod child;
mod device;
mod refusals;
mod schedules;
mod sweep;
mod tuning;

use rexla_cuda::{CudaDevice, Driver, Unavailable};
use rexla_dev::is_simulated;

fn open() -> Option<CudaDevice> {
    match Driver::load() {
        Ok(driver) => Some(CudaDevice::open(&driver, 0).unwrap()),
        Err(Unavailable::NoDriver) if !is_simulated() => {
            eprintln!("skipped: {}", Unavailable::NoDriver);
            None
        }
        Err(error) => panic!("{error}"),
    }
}
