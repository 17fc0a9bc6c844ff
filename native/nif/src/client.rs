//! Opens devices. Elixir keeps each client, so a device is opened once.

use std::sync::Arc;

use rexla_cpu::{CpuDevice, Level, Options};
use rexla_cuda::{CudaDevice, DiskCache, Driver, Unavailable};
use rexla_runtime::{Client, Device, Error, host};
use rustler::{Env, Resource, ResourceArc, Term};

use crate::failure::{Failure, Result, invalid, on_large_stack};
use crate::reply::reply;
use crate::{atoms, terms};

pub struct ClientResource(pub Client);

#[rustler::resource_impl]
impl Resource for ClientResource {}

pub type ClientRef = ResourceArc<ClientResource>;

pub fn client(term: Term) -> Result<ClientRef> {
    terms::resource(term, "a client")
}

fn open(device: impl Device + 'static, cache_bytes: usize) -> ClientRef {
    let client = Client::new(Arc::new(device)).with_cache_bytes(cache_bytes as u64);
    ResourceArc::new(ClientResource(client))
}

/// Gives the client, a description and the device's bytes of memory, as `cuda_open` does.
#[rustler::nif(schedule = "DirtyIo")]
fn host_open<'a>(
    env: Env<'a>,
    level: Term<'a>,
    threads: Term<'a>,
    cache_bytes: Term<'a>,
) -> Term<'a> {
    reply(env, || {
        let level = terms::optional(level).map(|name| cpu_level(terms::decode(name, "a text")?));
        let level = level.transpose()?;
        let threads = terms::optional(threads).map(terms::size).transpose()?;
        let cache_bytes = terms::size(cache_bytes)?;
        let device = CpuDevice::new(Options { level, threads })?;
        let (level, threads) = (device.level().name(), device.threads());
        let name =
            format!("CPU ({level}, {threads} thread{})", if threads == 1 { "" } else { "s" });
        Ok((open(device, cache_bytes), name, host::memory_info().total))
    })
}

/// A further device of the host. It has memory of its own, and shares the threads of the first.
#[rustler::nif]
fn host_open_beside<'a>(env: Env<'a>, first: Term<'a>, cache_bytes: Term<'a>) -> Term<'a> {
    reply(env, || {
        let sibling = client(first)?.0.sibling().with_cache_bytes(terms::size(cache_bytes)? as u64);
        Ok(ResourceArc::new(ClientResource(sibling)))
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

/// What `Rexla.DiskCache.settings!/0` gives.
pub fn disk_cache(settings: Term) -> Result<Option<DiskCache>> {
    let decode = |term| {
        let (folder, max_bytes): (&str, u64) = terms::decode(term, "a folder and a size")?;
        Ok(DiskCache { folder: folder.into(), max_bytes })
    };
    terms::optional(settings).map(decode).transpose()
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
fn cuda_open<'a>(
    env: Env<'a>,
    ordinal: Term<'a>,
    cache_bytes: Term<'a>,
    disk: Term<'a>,
) -> Term<'a> {
    reply(env, || {
        let (ordinal, cache_bytes) = (terms::size(ordinal)?, terms::size(cache_bytes)?);
        let disk = disk_cache(disk)?;
        let absent = || Failure::Unavailable(Unavailable::NoDriver.to_string());
        let driver = driver()?.ok_or_else(absent)?;
        let device = on_large_stack(|| Ok(CudaDevice::open_with(&driver, ordinal, disk)))?;
        let device = device.map_err(|error| match error {
            // A card that does not exist, or a mistyped setting.
            Error::Invalid(_) => Failure::Runtime(error),
            cause => Failure::Unavailable(cause.to_string()),
        })?;
        let (major, minor) = device.capability();
        let total = device.total_memory();
        let mebibytes = total >> 20;
        let name = format!("{} (capability {major}.{minor}, {mebibytes} MiB)", device.name());
        Ok((open(device, cache_bytes), name, total))
    })
}

#[rustler::nif(schedule = "DirtyIo")]
fn client_synchronize<'a>(env: Env<'a>, owner: Term<'a>) -> Term<'a> {
    reply(env, || {
        client(owner)?.0.synchronize()?;
        Ok(atoms::ok())
    })
}

/// Issues what is queued for the device and ends its thread, unless the card is stuck.
#[rustler::nif(schedule = "DirtyIo")]
fn client_stop<'a>(env: Env<'a>, owner: Term<'a>) -> Term<'a> {
    const STOP_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(2);
    reply(env, || {
        client(owner)?.0.stop_thread(STOP_TIMEOUT);
        Ok(atoms::ok())
    })
}

/// Gives the number of cached executables, and the bytes that they hold.
#[rustler::nif]
fn client_cache_size<'a>(env: Env<'a>, owner: Term<'a>) -> Term<'a> {
    reply(env, || Ok(client(owner)?.0.cache_size()))
}
