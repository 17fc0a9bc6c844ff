//! One device, with its memory and its compiled programs.

use std::sync::Arc;

use rexla_ir::{Module, Plan};

use crate::listing::Listing;
use crate::memory::Memory;
use crate::{
    Address, Buffer, Cache, CodeCache, Device, Error, Executable, MemoryStatistics, Pool, Result,
    Span, Target, Watch,
};

/// Guessed.
const CACHED_EXECUTABLES: usize = 4096;
const CACHED_BYTES: u64 = 1 << 30;

/// The most that a queued job carries. Guessed.
const QUEUED_UPLOAD_BYTES: usize = 64 << 10;

/// A plan tries to leave one part in this many of the device's memory, for scratch and gaps. Guessed.
const SPARE_PARTS: u64 = 8;

/// A program of fewer bytes is not worth asking the system for the size of the device.
const FITTING_BYTES: u64 = 16 << 20;

pub struct Client {
    memory: Arc<Memory>,
    target: Target,
    /// A module holds its shapes and types, and the device is fixed, so the module is the whole key.
    executables: Cache<Arc<Module>, Arc<Executable>>,
}

impl Client {
    pub fn new(device: Arc<dyn Device>) -> Self {
        Self::with_target(device.target(), device)
    }

    /// A client that compiles for other limits than the device's own.
    pub fn with_target(target: Target, device: Arc<dyn Device>) -> Self {
        let executables = Cache::new(CACHED_EXECUTABLES);
        let memory = Arc::new(Memory::new(device));
        memory.device.reclaim_from(Arc::<Memory>::downgrade(&memory));
        Self { memory, target, executables }.with_cache_bytes(CACHED_BYTES)
    }

    /// Bounds what the cached executables hold. See [`Executable::bytes`].
    pub fn with_cache_bytes(self, bytes: u64) -> Self {
        Self { executables: self.executables.with_budget(bytes, |code| code.bytes()), ..self }
    }

    /// A client with memory of its own on the same device, as a further device of the host has.
    pub fn sibling(&self) -> Self {
        Self::with_target(self.target, self.memory.device.clone())
    }

    pub fn device(&self) -> &dyn Device {
        &*self.memory.device
    }

    /// Copies `data`, which is not empty, to the device.
    pub fn upload(&self, data: &[u8]) -> Result<Buffer> {
        Buffer::from_bytes(&self.memory, data)
    }

    /// As [`Client::upload`], if it can be left to the device's thread with no waiting.
    pub fn enqueue_upload(&self, data: &[u8]) -> Option<Buffer> {
        let fits = data.len() <= QUEUED_UPLOAD_BYTES && self.device().takes_queued_work();
        fits.then(|| Buffer::enqueue_bytes(&self.memory, data))?
    }

    /// Waits for all earlier work. Fails if any that was queued has failed since the call before.
    pub fn synchronize(&self) -> Result<()> {
        self.memory.finish()?;
        self.memory.queue.take_failure()
    }

    /// A share of `buffer` if it is on this client's device, else a copy there.
    pub fn import(&self, buffer: &Buffer) -> Result<Buffer> {
        buffer.share_in(&self.memory)
    }

    /// A buffer over `bytes` at `address`, which it never writes or frees. It is a share if that is
    /// a buffer's [pointer](Buffer::pointer), and a copy if it is part of one or is misaligned.
    ///
    /// # Safety
    /// Foreign memory stays mapped while the buffer or work on it exists, and does not change during
    /// such work. A range that the device cannot read now is refused.
    pub unsafe fn borrow(&self, address: Address, bytes: u64) -> Result<Buffer> {
        // SAFETY: the contract is the same.
        unsafe { Buffer::at(&self.memory, address, bytes) }
    }

    /// A buffer over the first `bytes` of what a process has [exported](Buffer::export).
    pub fn open(&self, handle: &[u8], bytes: u64) -> Result<Buffer> {
        Buffer::open(&self.memory, handle, bytes)
    }

    /// Whether `buffer` is on this client's device.
    pub fn holds(&self, buffer: &Buffer) -> bool {
        buffer.is_in(&self.memory)
    }

    /// The plan that compiling `module` loads.
    pub fn plan(&self, module: &Module) -> Result<Plan> {
        let bytes = module.nodes().fold(0, |all: u64, node| all.saturating_add(node.ty.bytes()));
        let capacity = if bytes > FITTING_BYTES { self.memory.capacity() } else { u64::MAX };
        let memory = self.target.memory.min(capacity - capacity / SPARE_PARTS);
        let plan = rexla_compile::compile(module, &Target { memory, ..self.target })?;
        if let Some(budget) = module.memory_budget
            && let peak = rexla_compile::peak_bytes(&plan)
            && peak > budget
        {
            tracing::warn!(
                "a function needs {peak} bytes, which is over its :memory_budget of {budget}, though it \
                 computes values again where that saves memory"
            );
        }
        Ok(plan)
    }

    /// The executable for `module`, if it is compiled already. Never waits for the compiler.
    pub fn cached(&self, module: &Arc<Module>) -> Option<Arc<Executable>> {
        self.executables.get(module)
    }

    /// Compiles `module`, or finds it compiled, or waits for another caller who is compiling it.
    pub fn compile(&self, module: &Arc<Module>) -> Result<Arc<Executable>> {
        self.compile_with(module, &CodeCache::default())
    }

    /// [`Client::compile`], with a choice of where machine code is kept. Only the default choice uses
    /// the cache of executables: a file must be written whatever has been compiled before.
    pub fn compile_with(&self, module: &Arc<Module>, cache: &CodeCache) -> Result<Arc<Executable>> {
        self.compile_watched(module, cache, &Watch::default())
    }

    /// [`Client::compile_with`], which tells `watch` of each stage before the next can fail.
    pub fn compile_watched(
        &self,
        module: &Arc<Module>,
        cache: &CodeCache,
        watch: &Watch,
    ) -> Result<Arc<Executable>> {
        let compile = || {
            let started = std::time::Instant::now();
            watch.begin("simplifying and fusing", 0);
            watch.dump("program.graph", module)?;
            let plan = self.plan(module)?;
            watch.dump("plan.txt", &Listing(&plan))?;
            let (nodes, kernels) = (module.entry().node_count(), plan.kernels.len());
            let executable = Executable::load(plan, &self.memory, cache, watch)
                .map_err(|error| self.explain(error))?;
            tracing::debug!(
                "compiled {nodes} nodes to {kernels} kernels in {:?}",
                started.elapsed()
            );
            Ok(Arc::new(executable))
        };
        match cache {
            CodeCache::Shared => self.executables.get_or_compute(module.clone(), compile),
            CodeCache::File(_) | CodeCache::Off => compile(),
        }
    }

    /// Adds the allocator's figures to [`Error::DRIVER_OUT_OF_MEMORY`], and leaves other errors alone.
    pub fn explain(&self, error: Error) -> Error {
        self.memory.explain(error)
    }

    /// Issues what is queued and ends the device's thread, waiting `timeout` at most. Later work
    /// starts another.
    pub fn stop_thread(&self, timeout: std::time::Duration) {
        self.memory.queue.stop(timeout);
    }

    /// Drops each cached executable that holds at least `bytes`.
    pub fn forget_executables(&self, bytes: u64) {
        self.executables.evict_from(bytes);
    }

    /// How many executables are cached, and the bytes that they hold.
    pub fn cache_size(&self) -> (usize, u64) {
        self.executables.size()
    }

    /// Gives back all regions that are idle now. May wait for the device.
    pub fn release_idle_memory(&self) {
        self.memory.release_idle_regions();
    }

    pub fn memory_statistics(&self) -> MemoryStatistics {
        self.memory.statistics()
    }

    /// Each region's pool, and its spans in order. This visits every block.
    pub fn memory_regions(&self) -> Vec<(Pool, Vec<Span>)> {
        self.memory.regions()
    }

    /// Lowers the peak to what is in use now.
    pub fn reset_peak_memory(&self) {
        self.memory.reset_peak();
    }

    /// Limits the reserved memory to the sum of all grants. With `preallocate` it takes `bytes` from
    /// the device now, and for good.
    pub fn grant_memory(&self, bytes: u64, preallocate: bool) -> Result<()> {
        self.memory.grant(bytes, preallocate)
    }

    /// Gives back the memory that has been idle since the call before. May wait for the device.
    pub fn release_stale_memory(&self) {
        self.memory.release_stale_regions();
    }
}
