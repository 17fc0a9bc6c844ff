//! The [`Device`] that runs kernels on this machine's cores. Every call has finished when it returns.

use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;
use std::{ptr, thread};

use rexla_host::interrupt::paced;
use rexla_ir::Kernel;
use rexla_ir::custom::Custom;
use rexla_ir::region::Region;
use rexla_ir::routine::Call;
use rexla_runtime::{Address, CodeCache, Device, Error, Program, Result, Target};

use crate::address::pointer;
use crate::pool::{self, Pool};
use crate::program;
use crate::region::{self, RegionCode};
use crate::stress;
use crate::{Level, mapping};

/// A larger request is taken for a mistake. Guessed: more than any machine has cores.
const MAX_THREADS: usize = 4096;

/// The most that is copied between two checkpoints. Guessed: enough for `memcpy` to bypass the caches.
const MAX_COPIED_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// By default the fastest that the processor has.
    pub level: Option<Level>,
    /// How many threads may work on one kernel, the caller included. By default as many as the
    /// process's CPU affinity and quota allow, or as many of those as can be started.
    pub threads: Option<usize>,
}

pub struct CpuDevice {
    level: Level,
    pool: Arc<Pool>,
    regions: mapping::Regions,
    is_stressed: bool,
}

impl CpuDevice {
    pub fn new(options: Options) -> Result<Self> {
        let available = Level::available();
        let level = options.level.unwrap_or_else(Level::best);
        if !available.contains(&level) {
            let names: Vec<&str> = available.iter().map(|level| level.name()).collect();
            return Err(Error::Invalid(format!(
                "this processor has no {} instructions; its SIMD levels are {}",
                level.name(),
                names.join(", ")
            )));
        }
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let named = |number| thread::Builder::new().name(format!("rexla-cpu-{number}"));
        let pool = start_pool(options.threads, cores, named)?;
        let is_stressed = std::env::var_os("REXLA_CPU_STRESS").is_some_and(|value| value == "1");
        Ok(Self { level, pool: Arc::new(pool), regions: Default::default(), is_stressed })
    }

    /// Opens the device for tests, with poisoned memory, tiny tiles and shuffled tasks.
    pub fn stressed(options: Options) -> Result<Self> {
        Ok(Self { is_stressed: true, ..Self::new(options)? })
    }

    pub fn level(&self) -> Level {
        self.level
    }

    pub fn threads(&self) -> usize {
        self.pool.threads()
    }
}

fn start_pool(
    asked: Option<usize>,
    cores: usize,
    worker: fn(usize) -> thread::Builder,
) -> Result<Pool> {
    let threads = asked.unwrap_or(cores.min(MAX_THREADS));
    if !(1..=MAX_THREADS).contains(&threads) {
        return Err(Error::Invalid(format!(
            "the number of CPU threads must be from 1 to {MAX_THREADS}, not {threads}"
        )));
    }
    let mut pool = Pool::without_workers();
    match (1..threads).try_for_each(|number| pool.spawn(worker(number))) {
        Err(error) if asked.is_some() => {
            Err(Error::Device(format!("cannot start {threads} threads: {error}")))
        }
        // A container may allow fewer threads than cores, and no result depends on their number.
        _ => Ok(pool),
    }
}

impl Device for CpuDevice {
    fn target(&self) -> Target {
        let regions = Target::CPU.regions.filter(|_| region::is_enabled(self.level));
        Target { regions, ..Target::CPU }
    }

    fn is_host(&self) -> bool {
        true
    }

    fn help_received(&self) -> Duration {
        pool::help_received()
    }

    fn wants_exact_regions(&self) -> bool {
        self.is_stressed
    }

    fn reserve(&self, bytes: u64) -> Result<Option<Address>> {
        let start = usize::try_from(bytes).ok().and_then(|bytes| match self.is_stressed {
            true => stress::allocate(bytes, stress::POISONS[0]),
            false => self.regions.map(bytes),
        });
        Ok(start.map(|start| start.as_ptr().expose_provenance() as Address))
    }

    fn page_bytes(&self) -> Option<u64> {
        mapping::page_bytes().filter(|_| !self.is_stressed)
    }

    fn trim(&self, only_stale: bool) {
        rexla_host::Scratch::trim_caches(only_stale);
    }

    unsafe fn release(&self, start: Address, bytes: u64) {
        let (start, bytes) = (pointer(start), bytes as usize);
        // SAFETY: the caller returns a region of `reserve` with its size, or pages of one.
        unsafe {
            if self.is_stressed {
                stress::free(start, bytes)
            } else {
                self.regions.unmap(start, bytes)
            }
        }
    }

    unsafe fn write(&self, to: Address, data: &[u8]) -> Result<()> {
        // SAFETY: the caller has the bytes at `to` to itself.
        unsafe { ptr::copy_nonoverlapping(data.as_ptr(), pointer(to), data.len()) };
        Ok(())
    }

    unsafe fn read(&self, from: Address, data: &mut [u8]) -> Result<()> {
        // SAFETY: the bytes at `from` are reserved, and nothing is writing them.
        unsafe { ptr::copy_nonoverlapping(pointer(from), data.as_mut_ptr(), data.len()) };
        Ok(())
    }

    unsafe fn copy(&self, from: Address, to: Address, bytes: u64) -> Result<()> {
        for at in paced((0..bytes).step_by(MAX_COPIED_BYTES), MAX_COPIED_BYTES) {
            let count = MAX_COPIED_BYTES.min((bytes - at) as usize);
            // SAFETY: both ranges are reserved, and they do not overlap.
            unsafe { ptr::copy_nonoverlapping(pointer(from + at), pointer(to + at), count) };
        }
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn load_region(&self, region: &Arc<Region>) -> Result<Option<Box<dyn Program>>> {
        let code = region::is_enabled(self.level).then(|| RegionCode::new(region)).transpose()?;
        Ok(code.flatten().map(|code| Box::new(code) as _))
    }

    fn load_routine(&self, call: &Call, _: &CodeCache) -> Result<Box<dyn Program>> {
        crate::routine::load(call, self.level, &self.pool, self.is_stressed)
    }

    fn load_custom(&self, custom: &Arc<Custom>, _: &CodeCache) -> Result<Box<dyn Program>> {
        crate::custom::load(custom)
    }

    fn load(&self, kernels: &[Arc<Kernel>], _: &CodeCache) -> Result<Vec<Box<dyn Program>>> {
        let load = |kernel: &Arc<Kernel>| {
            // The loops index memory on the strength of a kernel's promises.
            kernel.verify()?;
            match self.is_stressed {
                true => stress::load(kernel, self.level, self.threads()),
                false => program::load(kernel, self.level, &self.pool),
            }
        };
        kernels.iter().map(load).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use rexla_dev::data::Values;
    use rexla_dev::{Case, Subject};
    use rexla_runtime::Client;

    use super::*;

    /// The second thread cannot start, since no address space holds its stack.
    fn short_of_threads(number: usize) -> thread::Builder {
        thread::Builder::new().stack_size(if number < 2 { 1 << 20 } else { 1 << 60 })
    }

    #[test]
    fn threads_that_cannot_start_are_done_without_unless_they_were_asked_for() {
        assert_eq!(start_pool(None, 4, short_of_threads).unwrap().threads(), 2);
        let Err(error) = start_pool(Some(4), 2, short_of_threads) else { panic!("4 threads") };
        assert!(error.to_string().contains("cannot start 4 threads"), "{error}");
    }

    #[test]
    fn a_call_compiles_and_finishes_while_another_launch_holds_every_worker() {
        let text = "graph main(%x: f32[96,96]) {
            %product = dot %x, %x left=[1] right=[0]
            %sorted = sort %x
            return %product, %sorted
        }";
        let case = Case::parse(text, Values::Ordinary).unwrap();
        let expected = case.expected().unwrap();
        let device = Arc::new(CpuDevice::new(Options { level: None, threads: Some(3) }).unwrap());
        let subject = Subject { name: "cpu".into(), client: Client::new(device.clone()) };
        let (started, released) = (Barrier::new(4), Barrier::new(4));
        let outcome = thread::scope(|scope| {
            scope.spawn(|| device.pool.run(3, 3, &|_| _ = (started.wait(), released.wait())));
            started.wait();
            let outcome = subject.check(&case, &expected);
            released.wait();
            outcome
        });
        assert_eq!(outcome, Ok(()));
    }
}
