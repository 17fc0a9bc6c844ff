//! The card's memory, which Rexla's buffers share with the driver's code, graphs and local memory.
//!
//! Buffers leave the driver some headroom. If it still runs out, the allocators give back what they
//! can and the call is made again.

use std::ptr::null_mut;
use std::sync::Weak;
use std::sync::atomic::Ordering;

use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES;
use cudarc::driver::sys::CUlimit::CU_LIMIT_STACK_SIZE;
use parking_lot::Mutex;
use rexla_runtime::{Address, Effort, Reclaim};

use crate::api::Api;
use crate::cause::{Cause, Problem};
use crate::context::Context;
use crate::module::Module;

/// The headroom is this part of what other processes leave, so a crowded card stays usable. The
/// bound is derived: a full store of graphs at 4 KiB a node, and as much again for modules.
const HEADROOM_DIVISOR: u64 = 32;
const MAX_HEADROOM: u64 = 256 << 20;

#[derive(Clone, Copy)]
pub(crate) enum Headroom {
    Left,
    Taken,
}

/// The allocators that hold regions, each with the address of its card's context.
#[derive(Default)]
pub(crate) struct Allocators(Mutex<Vec<(usize, Weak<dyn Reclaim>)>>);

impl Allocators {
    pub fn add(&self, context: &Context, allocator: Weak<dyn Reclaim>) {
        let mut all = self.0.lock();
        all.retain(|(_, allocator)| allocator.strong_count() > 0);
        all.push((context.context.0.addr(), allocator));
    }

    /// What to try in turn when an entry point finds no room. Reclaiming calls none of these.
    pub fn efforts_for(entry: &str) -> &'static [Effort] {
        match entry {
            // Loading can start again, so its process collects, which frees its own garbage too.
            "cuModuleLoadDataEx"
            | "cuModuleGetFunction"
            | "cuLibraryLoadData"
            | "cuLibraryGetModule"
            | "cuFuncGetAttribute"
            | "cuFuncSetAttribute"
            | "cuCtxSetLimit" => &[Effort::Trim],
            "cuLaunchKernel"
            | "cuGraphAddKernelNode"
            | "cuGraphInstantiateWithFlags"
            | "cuGraphExecKernelNodeSetParams"
            | "cuGraphLaunch" => &[Effort::Trim, Effort::Collect],
            _ => &[],
        }
    }

    /// Reclaims on the calling thread's card, and says whether that has an allocator.
    pub fn reclaim(&self, api: &Api, effort: Effort) -> bool {
        let mut current = null_mut();
        // SAFETY: the pointer is valid for a write. After a failure it names no context.
        let _ = unsafe { api.cuCtxGetCurrent(&mut current) };
        let all = self.0.lock().clone();
        let own = all.iter().filter(|(context, _)| *context == current.addr());
        let own: Vec<_> = own.filter_map(|(_, allocator)| allocator.upgrade()).collect();
        own.iter().for_each(|allocator| allocator.reclaim(effort));
        !own.is_empty()
    }
}

impl Context {
    /// The bytes of the card that no process holds.
    pub fn free_memory(&self) -> Result<u64, Problem> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both pointers are valid for a write.
        unsafe { self.enter()?.cuMemGetInfo_v2(&mut free, &mut total) }.map(|()| free as u64)
    }

    /// The same, less the driver's headroom.
    pub fn free_for_buffers(&self) -> Result<u64, Problem> {
        let free = self.free_memory()?;
        let usable = free + self.reserved.load(Ordering::Relaxed);
        Ok(free.saturating_sub((usable / HEADROOM_DIVISOR).min(MAX_HEADROOM)))
    }

    /// Memory that is held only briefly, and so may come from the headroom or from idle regions.
    pub fn reserve(&self, bytes: u64) -> Result<Address, Problem> {
        let mut start = self.try_reserve(bytes, Headroom::Taken)?;
        if start.is_none() && self.api.allocators.reclaim(self.api, Effort::Trim) {
            start = self.try_reserve(bytes, Headroom::Taken)?;
        }
        start.ok_or_else(|| Problem::new(Cause::MemoryTaken, format!("no room for {bytes} bytes")))
    }

    /// `None` if there is no room.
    pub fn try_reserve(&self, bytes: u64, headroom: Headroom) -> Result<Option<Address>, Problem> {
        let (_sizing, mut start) = (self.sizing.lock(), 0);
        // Under WSL2 and Windows an allocation past the free memory succeeds, and then kernels reach
        // it over the bus. An integrated card does not count the file cache as free, though it is.
        let free = match headroom {
            _ if self.is_integrated => u64::MAX,
            Headroom::Left => self.free_for_buffers()?,
            Headroom::Taken => self.free_memory()?,
        };
        if bytes > free {
            return Ok(None);
        }
        // SAFETY: the pointer is valid for a write.
        match unsafe { self.enter()?.cuMemAlloc_v2(&mut start, bytes as usize) } {
            Err(problem) if problem.cause == Cause::MemoryTaken => return Ok(None),
            outcome => outcome?,
        }
        self.reserved.fetch_add(bytes, Ordering::Relaxed);
        Ok(Some(start))
    }

    /// Waits for earlier work, then gives the memory back.
    ///
    /// # Safety
    /// It was reserved here with this size, and no later call uses it.
    pub unsafe fn release(&self, start: Address, bytes: u64) {
        self.reserved.fetch_sub(bytes, Ordering::Relaxed);
        // SAFETY: the caller vouches for the memory, and the wait ends the work that used it.
        self.clean_up(|api| unsafe {
            self.synchronize()?;
            api.cuMemFree_v2(start)
        });
    }

    /// Takes now the local memory that the kernel's first launch would take: its share for every
    /// thread that the card can hold, which may be gigabytes. A load that finds no room can start again.
    pub fn reserve_local_memory(&self, module: &Module) -> Result<(), Problem> {
        // Keeps a thread that needs less from lowering the limit.
        static GROWING: Mutex<()> = Mutex::new(());
        let bytes @ 1.. = module.attribute(CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)? as usize else {
            return Ok(());
        };
        let (_growing, api, mut limit) = (GROWING.lock(), self.enter()?, 0);
        // SAFETY: the pointer is valid for a write.
        let grown = unsafe {
            api.cuCtxGetLimit(&mut limit, CU_LIMIT_STACK_SIZE).and_then(|()| match limit < bytes {
                true => {
                    self.synchronize().and_then(|()| api.cuCtxSetLimit(CU_LIMIT_STACK_SIZE, bytes))
                }
                false => Ok(()),
            })
        };
        // Any other refusal leaves it to the launch.
        grown.or_else(|problem| match problem.cause {
            Cause::Unexplained => Ok(()),
            _ => Err(problem),
        })
    }
}
