//! Opens devices. Elixir keeps each client, so a device is opened once.

use std::sync::Arc;

use rexla_cpu::{CpuDevice, Level, Options};
use rexla_cuda::{CudaDevice, Driver, Unavailable};
use rexla_runtime::{Client, Device, Error, MemoryStatistics};
use rustler::{Env, NifMap, Resource, ResourceArc, Term};

use crate::atoms;
use crate::failure::{Failure, Result, invalid, on_large_stack};
use crate::reply::reply;

pub struct ClientResource(pub Client);

#[rustler::resource_impl]
impl Resource for ClientResource {}

pub type ClientRef = ResourceArc<ClientResource>;

fn open(device: impl Device + 'static) -> ClientRef {
    ResourceArc::new(ClientResource(Client::new(Arc::new(device))))
}

#[rustler::nif(schedule = "DirtyIo")]
fn host_open(env: Env, level: Option<String>, threads: Option<usize>) -> Term {
    reply(env, || {
        let level = level.as_deref().map(cpu_level).transpose()?;
        let device = CpuDevice::new(Options { level, threads })?;
        let (level, threads) = (device.level().name(), device.threads());
        let name =
            format!("CPU ({level}, {threads} thread{})", if threads == 1 { "" } else { "s" });
        Ok((open(device), name))
    })
}

fn cpu_level(name: &str) -> Result<Level> {
    let available = Level::available();
    Level::from_name(name).filter(|level| available.contains(level)).ok_or_else(|| {
        let names: Vec<_> = available.iter().map(|level| level.name()).collect();
        let names = names.join(", ");
        invalid(format!("REXLA_CPU_LEVEL must be one of {names} on this processor, got: {name}"))
    })
}

/// The driver, or `None` on a machine that has none.
fn driver() -> Result<Option<Arc<Driver>>> {
    match on_large_stack(|| Ok(Driver::load()))? {
        Ok(driver) => Ok(Some(driver)),
        Err(Unavailable::NoDriver) => Ok(None),
        Err(cause) => Err(Failure::Unavailable(cause.to_string())),
    }
}

/// 0 without a driver. A driver that cannot be used is an error, so that its cause can be logged.
#[rustler::nif(schedule = "DirtyIo")]
fn cuda_count(env: Env) -> Term {
    reply(env, || Ok(driver()?.map_or(0, |driver| driver.device_count())))
}

#[rustler::nif(schedule = "DirtyIo")]
fn cuda_open(env: Env, ordinal: usize) -> Term {
    reply(env, || {
        let absent = || Failure::Unavailable(Unavailable::NoDriver.to_string());
        let driver = driver()?.ok_or_else(absent)?;
        let device = on_large_stack(|| Ok(CudaDevice::open(&driver, ordinal)))?;
        let device = device.map_err(|error| match error {
            Error::Invalid(_) if ordinal >= driver.device_count() => Failure::Runtime(error),
            cause => Failure::Unavailable(cause.to_string()),
        })?;
        let (major, minor) = device.capability();
        let mebibytes = device.total_memory() >> 20;
        let name = format!("{} (capability {major}.{minor}, {mebibytes} MiB)", device.name());
        Ok((open(device), name))
    })
}

#[derive(NifMap)]
struct Memory {
    in_use: u64,
    peak_in_use: u64,
    reserved: u64,
    largest_free_block: u64,
}

#[rustler::nif]
fn client_memory(env: Env, client: ClientRef) -> Term {
    reply(env, || {
        let MemoryStatistics { in_use, peak_in_use, reserved, largest_free_block } =
            client.0.memory_statistics();
        Ok(Memory { in_use, peak_in_use, reserved, largest_free_block })
    })
}

#[rustler::nif(schedule = "DirtyIo")]
fn client_synchronize(env: Env, client: ClientRef) -> Term {
    reply(env, || {
        client.0.device().synchronize()?;
        Ok(atoms::ok())
    })
}
