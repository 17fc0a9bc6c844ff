//! What the runtime asks of a device.
//!
//! A device performs writes, copies and launches in the order in which the calls returned, across
//! all threads. It may do so after the call. The allocator relies on this order: it hands out a
//! freed block at once, even if work that uses the block is still queued.

use std::any::Any;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rexla_ir::custom::Custom;
use rexla_ir::plan::OpaqueCall;
use rexla_ir::region::Region;
use rexla_ir::routine::Call;
use rexla_ir::{Kernel, Plan};

use crate::{Error, Reclaim, Result, Target, Watch};

/// A location in a device's memory. On the host it is a pointer with exposed provenance.
pub type Address = u64;

/// Every region and buffer starts at a multiple of this.
pub const ALIGNMENT: u64 = 256;

/// Keeps memory that is shared with another process open. Dropping it may block.
pub type Mapping = Box<dyn Send + Sync>;

/// Where a device whose compiler is slow keeps a program's machine code between runs of the VM.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum CodeCache {
    /// In the user's cache folder.
    #[default]
    Shared,
    /// In this one file as well.
    File(PathBuf),
    /// Nowhere.
    Off,
}

/// A device's memory in bytes, as its system sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryInfo {
    pub total: u64,
    /// What neither this process nor another has taken.
    pub free: u64,
}

pub trait Device: Any + Send + Sync {
    fn target(&self) -> Target;

    /// Whether addresses are host pointers and each call has finished when it returns.
    fn is_host(&self) -> bool;

    /// The time that other threads have ever spent on launches of the calling one.
    fn help_received(&self) -> Duration {
        Duration::ZERO
    }

    /// Whether each buffer should be a region of exactly its size, so that a memory checker sees
    /// its edges and its first use.
    fn wants_exact_regions(&self) -> bool {
        false
    }

    /// Whether another thread may be left to give it work. A device that is known to be lost says
    /// no, so that the caller gets the error at once.
    fn takes_queued_work(&self) -> bool {
        false
    }

    /// How much memory there is, if the device can tell.
    fn memory_info(&self) -> Option<MemoryInfo> {
        self.is_host().then(crate::host::memory_info)
    }

    /// Takes a region from the system, or gives `None` if there is no room.
    fn reserve(&self, bytes: u64) -> Result<Option<Address>>;

    /// As `reserve`, for an amount that the user has named. It may take what `reserve` and `room`
    /// leave to the device's driver.
    fn preallocate(&self, bytes: u64) -> Result<Option<Address>> {
        self.reserve(bytes)
    }

    /// The size of the pages in which `release` takes back part of a region, if it can. Regions then
    /// start on a page.
    fn page_bytes(&self) -> Option<u64> {
        None
    }

    /// Names an allocator that can give memory back when the device's driver runs out.
    fn reclaim_from(&self, _allocator: Weak<dyn Reclaim>) {}

    /// Frees the memory that the device holds for its own transfers and temporaries: if
    /// `only_stale`, only what has been idle since the call before. May block.
    fn trim(&self, _only_stale: bool) {}

    /// Gives a region back, once queued work is done with it. May block.
    ///
    /// # Safety
    /// The region came from `reserve` with this size, and no later call uses it. With `page_bytes`
    /// it may be a part of one that starts on a page, and ends on one or with the region.
    unsafe fn release(&self, region: Address, bytes: u64);

    /// `data` may be reused as soon as this returns.
    ///
    /// # Safety
    /// The bytes at `to` are reserved, and no other thread is using them.
    unsafe fn write(&self, to: Address, data: &[u8]) -> Result<()>;

    /// Waits for earlier work, then fills `data`.
    ///
    /// # Safety
    /// The bytes at `from` are reserved and written, and no other thread is writing them.
    unsafe fn read(&self, from: Address, data: &mut [u8]) -> Result<()>;

    /// # Safety
    /// As for `read` and `write`, and the two ranges do not overlap.
    unsafe fn copy(&self, from: Address, to: Address, bytes: u64) -> Result<()>;

    /// Makes the later work here wait for the earlier work of `other`.
    fn follow(&self, other: &dyn Device) -> Result<()> {
        other.synchronize()
    }

    /// Copies from another device, in the order of the work here alone. Gives `false` if only the host
    /// can join the two.
    ///
    /// # Safety
    /// As for `write` here. This device [follows](Device::follow) the work that writes the source, and
    /// nothing changes or frees that until the copy has been made.
    unsafe fn fetch(&self, _source: (&dyn Device, Address), _to: Address, _: u64) -> Result<bool> {
        Ok(false)
    }

    /// Fails unless kernels can read all of a range that someone else has allocated.
    fn check_foreign(&self, address: Address, bytes: u64) -> Result<()> {
        if self.is_host() { crate::shm::check_readable(address, bytes) } else { Err(unshared()) }
    }

    /// A handle with which another process can open a region. The host uses shared memory instead.
    ///
    /// # Safety
    /// The region came from `reserve`.
    unsafe fn export(&self, _region: Address) -> Result<Vec<u8>> {
        Err(unshared())
    }

    /// Opens another process's export, which must have at least `bytes`.
    fn open_export(&self, _handle: &[u8], _bytes: u64) -> Result<(Address, Mapping)> {
        Err(unshared())
    }

    /// Waits for all earlier work.
    fn synchronize(&self) -> Result<()>;

    /// A device whose launches have finished when they return needs none.
    fn stopwatch(&self) -> Option<Box<dyn Stopwatch>> {
        None
    }

    /// Makes a program of each kernel, in order. They come together so that they can be compiled
    /// in parallel.
    fn load(&self, kernels: &[Arc<Kernel>], cache: &CodeCache) -> Result<Vec<Box<dyn Program>>>;

    /// Makes a program of a routine that the device's [`Target`] leaves unexpanded.
    fn load_routine(&self, call: &Call, cache: &CodeCache) -> Result<Box<dyn Program>>;

    /// Makes a program of the user's code, or says what is wrong with it.
    fn load_custom(&self, custom: &Arc<Custom>, _: &CodeCache) -> Result<Box<dyn Program>> {
        Err(Error::Invalid(format!("this device cannot run the custom call {}", custom.entry)))
    }

    /// One program that runs these in order, for less than a launch of each, if there is such a way.
    /// Each comes with its number of addresses, and the sequence takes them one after another.
    fn sequence(&self, _programs: &[(&dyn Program, usize)]) -> Option<Box<dyn Program>> {
        None
    }

    /// Makes a program of a region, or gives `None` to leave its loop to the executor.
    fn load_region(&self, _region: &Arc<Region>) -> Result<Option<Box<dyn Program>>> {
        Ok(None)
    }

    fn load_plan(&self, plan: &Plan, cache: &CodeCache, watch: &Watch) -> Result<Programs> {
        watch.begin("generating code", 0);
        let kernels: Vec<_> = plan.kernels.iter().map(|fused| fused.kernel.clone()).collect();
        let routines = plan.routines.iter().map(|call| match call {
            OpaqueCall::Routine(call) => self.load_routine(call, cache),
            OpaqueCall::Custom(custom) => self.load_custom(custom, cache),
        });
        let regions = plan.loops.iter().map(|compiled| self.load_region(&compiled.region));
        Ok(Programs {
            kernels: self.load(&kernels, cache)?,
            routines: routines.collect::<Result<_>>()?,
            regions: regions.collect::<Result<_>>()?,
        })
    }
}

/// The programs of a plan, in its order.
pub struct Programs {
    pub kernels: Vec<Box<dyn Program>>,
    pub routines: Vec<Box<dyn Program>>,
    pub regions: Vec<Option<Box<dyn Program>>>,
}

/// Launches one of a plan's programs for a region, on the addresses of its buffers.
pub type Callee<'a> = dyn Fn(usize, &[Address]) -> Result<()> + 'a;

fn unshared() -> Error {
    Error::Invalid("this device does not share its memory".into())
}

/// A kernel, a routine or a region, ready to run. It may be launched from several threads at once. It
/// may be dropped while launches are queued and on a thread that must not block.
pub trait Program: Any + Send + Sync {
    /// The scratch memory that each launch needs. Its contents are undefined at the start.
    fn scratch_bytes(&self) -> u64 {
        0
    }

    /// Whether a launch only gives the device work, and never waits for a result.
    fn is_queued(&self) -> bool {
        false
    }

    /// Says that a launch with these buffers is likely to come next, while there is time to spare.
    fn prepare(&self, _buffers: &[Address]) {}

    /// # Safety
    /// There is an address for each of the kernel's buffers, with at least that buffer's size, and
    /// then one for the scratch memory if there is any. Nothing else is using those that the kernel
    /// writes.
    unsafe fn launch(&self, buffers: &[Address]) -> Result<()>;

    /// Launches a region, which may call other programs before this returns.
    ///
    /// # Safety
    /// The arguments are as [`rexla_ir::region`] says, and its buffers as for `launch`.
    unsafe fn launch_calling(&self, arguments: &[Address], _callee: &Callee) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch(arguments) }
    }
}

/// Times launches as the device runs them. Dropping it may block.
pub trait Stopwatch: Send {
    /// Times what `launch` gives the device to do. If this fails, there is no lap.
    fn lap(&mut self, launch: &dyn Fn() -> Result<()>) -> Result<()>;

    /// Waits for the laps since the call before. Time is counted from the start of the very first.
    fn take_laps(&mut self) -> Result<Vec<Range<Duration>>>;
}
