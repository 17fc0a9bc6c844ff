//! The runtime's `Device`, on one card.

use std::any::Any;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rexla_ir::custom::Custom;
use rexla_ir::plan::OpaqueCall;
use rexla_ir::routine::Call;
use rexla_ir::{Kernel, Plan};
use rexla_ptx::{Family, Gpu, Options};
use rexla_runtime::{
    Address, CodeCache, Device, Mapping, MemoryInfo, Program, Programs, Reclaim, Result, Stopwatch,
    Target, Watch, on_large_stack,
};

use crate::cause::Problem;
use crate::context::Context;
use crate::custom::CustomKernel;
use crate::events::Events;
use crate::headroom::Headroom;
use crate::loader::{Loader, Source};
use crate::sequence::{self, Sequence};
use crate::store::{DiskCache, Store};
use crate::{Driver, exit, jit, sharing};

/// One card. Devices opened on the same card share its context and stream.
pub struct CudaDevice {
    context: Arc<Context>,
    loader: Arc<Loader>,
    exact_regions: bool,
    graphs: bool,
}

impl CudaDevice {
    /// A device with no shared cache on disk. Fails if the card is too old, is taken, or the driver
    /// cannot compile PTX for it.
    pub fn open(driver: &Arc<Driver>, ordinal: usize) -> Result<Self> {
        Self::open_with(driver, ordinal, None)
    }

    /// [`CudaDevice::open`], with the folder that [`CodeCache::Shared`] means.
    pub fn open_with(driver: &Driver, ordinal: usize, cache: Option<DiskCache>) -> Result<Self> {
        let context = driver.context(ordinal)?;
        // A missing or disabled compiler shows now, while the caller can still choose the CPU.
        let checked = on_large_stack(|| jit::check(&context))?;
        exit::precede_the_driver();
        checked.map_err(Problem::into_device_error)?;
        let store = Store::new(&context.card.gpu, &driver.identity, cache);
        let exact = std::env::var_os("REXLA_CUDA_EXACT_ALLOCATIONS");
        Ok(Self {
            loader: Arc::new(Loader::new(context.clone(), store)?),
            context,
            graphs: sequence::setting()?,
            exact_regions: exact.is_some_and(|value| value == "1"),
        })
    }

    /// For tests: the same device with 64-bit index arithmetic in every kernel.
    #[doc(hidden)]
    pub fn with_wide_indices(mut self) -> Self {
        self.unused_loader().options.wide_indices = true;
        self
    }

    /// For checks: the same device with no family above `family`.
    #[doc(hidden)]
    pub fn with_family_cap(mut self, family: Family) -> Self {
        let gpu = &mut self.unused_loader().gpu;
        gpu.max_family = gpu.max_family.min(family);
        self
    }

    fn unused_loader(&mut self) -> &mut Loader {
        Arc::get_mut(&mut self.loader).expect("the device has no program yet")
    }

    /// Each distinct reason why a kernel runs in a slower form than the card should allow.
    pub fn fallbacks(&self) -> Vec<String> {
        self.loader.fallbacks.causes()
    }

    /// For tests: the card as the emitter sees it.
    #[doc(hidden)]
    pub fn gpu(&self) -> Gpu {
        self.loader.gpu
    }

    /// For tests: one kernel exactly as `options` say.
    #[doc(hidden)]
    pub fn load_with(&self, kernel: &Kernel, options: Options) -> Result<Box<dyn Program>> {
        self.loader.load_with(kernel, options)
    }

    /// For tests: a wait that gives the card up after `limit`.
    #[doc(hidden)]
    pub fn synchronize_within(&self, limit: Duration) -> Result<()> {
        Ok(self.context.fence()?.wait_within(limit)?)
    }

    pub fn name(&self) -> &str {
        &self.context.card.name
    }

    /// How many graphs the driver has refused on this card, and why it refused the last.
    pub fn graph_refusals(&self) -> (u64, String) {
        self.context.graphs.refusals()
    }

    /// The compute capability, as (major, minor).
    pub fn capability(&self) -> (u32, u32) {
        self.context.card.gpu.capability
    }

    /// The card's memory, in bytes.
    pub fn total_memory(&self) -> u64 {
        self.context.card.total_memory
    }
}

impl Device for CudaDevice {
    fn target(&self) -> Target {
        Target::GPU
    }

    fn is_host(&self) -> bool {
        false
    }

    fn wants_exact_regions(&self) -> bool {
        self.exact_regions
    }

    fn takes_queued_work(&self) -> bool {
        !self.exact_regions && self.context.usable().is_ok()
    }

    fn memory_info(&self) -> Option<MemoryInfo> {
        Some(MemoryInfo { total: self.total_memory(), free: self.context.free_for_buffers().ok()? })
    }

    fn reserve(&self, bytes: u64) -> Result<Option<Address>> {
        Ok(self.context.try_reserve(bytes, Headroom::Left)?)
    }

    fn preallocate(&self, bytes: u64) -> Result<Option<Address>> {
        Ok(self.context.try_reserve(bytes, Headroom::Taken)?)
    }

    fn reclaim_from(&self, allocator: Weak<dyn Reclaim>) {
        self.context.api.allocators.add(&self.context, allocator);
    }

    fn trim(&self, only_stale: bool) {
        self.context.staging.trim(&self.context, only_stale);
    }

    unsafe fn release(&self, region: Address, bytes: u64) {
        // SAFETY: the contract is the same.
        unsafe { self.context.release(region, bytes) }
    }

    unsafe fn write(&self, to: Address, data: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { self.context.staging.write(&self.context, to, data) }
    }

    unsafe fn read(&self, from: Address, data: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { self.context.read(from, data) }
    }

    unsafe fn copy(&self, from: Address, to: Address, bytes: u64) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        Ok(unsafe { self.context.copy(from, to, bytes) }?)
    }

    fn follow(&self, other: &dyn Device) -> Result<()> {
        match (other as &dyn Any).downcast_ref::<Self>() {
            Some(card) => Ok(card.context.fence()?.hold_up(&self.context)?),
            None => other.synchronize(),
        }
    }

    unsafe fn fetch(
        &self,
        source: (&dyn Device, Address),
        to: Address,
        bytes: u64,
    ) -> Result<bool> {
        let Some(card) = (source.0 as &dyn Any).downcast_ref::<Self>() else { return Ok(false) };
        // SAFETY: the caller vouches for both ranges.
        unsafe { sharing::copy_between((&card.context, source.1), (&self.context, to), bytes) }?;
        Ok(true)
    }

    fn check_foreign(&self, address: Address, bytes: u64) -> Result<()> {
        sharing::check_foreign(&self.context, address, bytes)
    }

    unsafe fn export(&self, region: Address) -> Result<Vec<u8>> {
        // SAFETY: a region is a whole allocation.
        unsafe { sharing::export(&self.context, region) }
    }

    fn open_export(&self, handle: &[u8], bytes: u64) -> Result<(Address, Mapping)> {
        sharing::open(&self.context, handle, bytes)
    }

    fn synchronize(&self) -> Result<()> {
        Ok(self.context.synchronize()?)
    }

    fn stopwatch(&self) -> Option<Box<dyn Stopwatch>> {
        Some(Box::new(Events::new(self.context.clone())))
    }

    fn load(&self, kernels: &[Arc<Kernel>], cache: &CodeCache) -> Result<Vec<Box<dyn Program>>> {
        self.loader.load(
            kernels.iter().cloned().map(Source::Kernel).collect(),
            cache,
            &Watch::default(),
        )
    }

    fn sequence(&self, programs: &[(&dyn Program, usize)]) -> Option<Box<dyn Program>> {
        Some(Box::new(self.graphs.then(|| Sequence::new(&self.context, programs))??))
    }

    fn load_routine(&self, call: &Call, cache: &CodeCache) -> Result<Box<dyn Program>> {
        Ok(self
            .loader
            .load(vec![Source::Routine(call.clone())], cache, &Watch::default())?
            .remove(0))
    }

    fn load_custom(&self, custom: &Arc<Custom>, cache: &CodeCache) -> Result<Box<dyn Program>> {
        Ok(Box::new(CustomKernel::load(&self.loader, custom, cache)?))
    }

    fn load_plan(&self, plan: &Plan, cache: &CodeCache, watch: &Watch) -> Result<Programs> {
        let kernels = plan.kernels.iter().map(|fused| Source::Kernel(fused.kernel.clone()));
        let routines = plan.own_routines().cloned().map(Source::Routine);
        let regions = plan.loops.iter().map(|compiled| Source::Region(compiled.region.clone()));
        let mut kernels =
            self.loader.load(kernels.chain(routines).chain(regions).collect(), cache, watch)?;
        let regions = kernels.drain(kernels.len() - plan.loops.len()..).map(Some).collect();
        let mut own = kernels.split_off(plan.kernels.len()).into_iter();
        let routines = plan.routines.iter().map(|call| match call {
            OpaqueCall::Routine(_) => Ok(own.next().expect("each source has its program")),
            OpaqueCall::Custom(custom) => self.load_custom(custom, cache),
        });
        Ok(Programs { kernels, routines: routines.collect::<Result<_>>()?, regions })
    }
}
