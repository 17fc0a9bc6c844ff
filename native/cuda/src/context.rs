//! One card's primary context and its main stream.
//!
//! All that writes a buffer goes to that stream from the calling thread, so it runs in the order of
//! the calls. The current context belongs to an OS thread and BEAM processes move between threads, so
//! every use starts with [`Context::enter`]. That is also where every use ends once CUDA is lost.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, CU_DEVICE_ATTRIBUTE_INTEGRATED,
};
use cudarc::driver::sys::{CUcontext, CUdevice, CUstream, CUstream_flags};
use parking_lot::Mutex;
use rexla_runtime::Address;

use crate::api::Api;
use crate::card::Card;
use crate::cause::{Cause, Problem};
use crate::fence::{Fence, Fences};
use crate::graphs::Graphs;
use crate::module::Owner;
use crate::staging::Staging;

/// One of the driver's opaque handles.
#[derive(Clone, Copy)]
pub(crate) struct Handle<T>(pub T);

// SAFETY: the driver's API is thread-safe, and its handles are never dereferenced here.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Handle<*mut T> {}

/// Dropping it blocks. The [`Driver`](crate::Driver) holds for good each one that a device uses.
pub(crate) struct Context {
    pub api: &'static Api,
    pub context: Handle<CUcontext>,
    pub stream: Handle<CUstream>,
    pub staging: Staging,
    pub fences: Fences,
    pub graphs: Graphs,
    pub card: Card,
    /// The bytes that [`Context::reserve`] holds from the card.
    pub reserved: AtomicU64,
    /// Whether the card's memory is the host's.
    pub is_integrated: bool,
    /// Held from a look at the card's memory until the change that depends on it.
    pub sizing: Mutex<()>,
    /// The cards for which access from this one has been asked.
    pub peers: Mutex<Vec<CUdevice>>,
    /// Modules that no program holds any more, but whose launches may still be queued.
    retired: Mutex<Vec<Owner>>,
}

impl Context {
    pub fn open(api: &'static Api, card: Card) -> Result<Arc<Self>, Problem> {
        let too_old = |old| Problem::new(Cause::CardTooOld, format!("{}: {old}", card.name));
        card.gpu.verify().map_err(too_old)?;
        let attribute = |name| {
            let mut value = 0;
            // SAFETY: the pointer is valid for a write.
            unsafe { api.cuDeviceGetAttribute(&mut value, name, card.device) }
                .map(|()| value as u32)
        };
        let (is_integrated, mut context) =
            (attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0, null_mut());
        // SAFETY: the pointer is valid for a write.
        unsafe { api.cuDevicePrimaryCtxRetain(&mut context, card.device) }.map_err(|problem| {
            problem.in_compute_mode(attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE).unwrap_or(0))
        })?;
        let mut opened = Self {
            api,
            context: Handle(context),
            stream: Handle(null_mut()),
            staging: Staging::default(),
            fences: Fences::default(),
            graphs: Graphs::default(),
            card,
            reserved: AtomicU64::new(0),
            is_integrated,
            sizing: Mutex::default(),
            peers: Mutex::default(),
            retired: Mutex::default(),
        };
        opened.stream = opened.new_stream()?;
        opened.staging = Staging::new(api);
        tracing::debug!("opened {:?}", opened.card);
        Ok(Arc::new(opened))
    }

    pub fn new_stream(&self) -> Result<Handle<CUstream>, Problem> {
        // Other libraries in the process share the primary context and its default stream.
        let (mut stream, flags) = (null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the pointer is valid for a write.
        unsafe { self.enter()?.cuStreamCreate(&mut stream, flags) }.map(|()| Handle(stream))
    }

    /// Fails once CUDA is lost. Does not call the driver.
    pub fn usable(&self) -> Result<(), Problem> {
        self.api.usable()
    }

    /// Makes this context the calling thread's, and gives the entry points to use in it.
    pub fn enter(&self) -> Result<&Api, Problem> {
        self.usable()?;
        // SAFETY: the context is retained while `self` lives.
        unsafe { self.api.cuCtxSetCurrent(self.context.0) }?;
        Ok(self.api)
    }

    /// The end of the work that has been queued so far.
    pub fn fence(&self) -> Result<Fence<'_>, Problem> {
        Fence::after(self, self.stream)
    }

    /// Waits for the work that has been queued so far, and for none that is queued meanwhile.
    pub fn synchronize(&self) -> Result<(), Problem> {
        self.fence()?.wait()
    }

    /// # Safety
    /// As for [`Device::copy`](rexla_runtime::Device::copy).
    pub unsafe fn copy(&self, from: Address, to: Address, bytes: u64) -> Result<(), Problem> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { self.enter()?.cuMemcpyDtoDAsync_v2(to, from, bytes as usize, self.stream.0) }
    }

    /// Waits for earlier work, then fills `data`.
    ///
    /// # Safety
    /// The bytes at `from` are reserved and written, and no other thread is writing them.
    pub unsafe fn read(&self, from: Address, data: &mut [u8]) -> rexla_runtime::Result<()> {
        // SAFETY: the contract is the same.
        unsafe { self.staging.read(self, from, data) }.map_err(Problem::into_device_error)
    }

    /// Gives something back to the driver. No caller could act on a failure, so it is tried once
    /// more and then logged. After a loss there is nothing left to give back.
    pub fn clean_up(&self, give_back: impl Fn(&Api) -> Result<(), Problem>) {
        let attempt = || give_back(self.enter()?);
        match attempt().or_else(|_| attempt()) {
            Err(problem) if self.usable().is_ok() => {
                tracing::warn!("could not give a resource back to the GPU, as {problem}");
            }
            _ => {}
        }
    }

    /// Leaves a module for [`Context::unload_retired`]. Does not call the driver.
    pub fn retire(&self, module: Owner) {
        self.retired.lock().push(module);
    }

    pub fn unload_retired(&self) {
        // Taken before the wait: a module that retires during it may have later launches.
        let retired = std::mem::take(&mut *self.retired.lock());
        self.graphs.destroy_retired(self);
        if !retired.is_empty() && self.synchronize().is_err() {
            return self.retired.lock().extend(retired);
        }
        for module in retired {
            // SAFETY: no program holds the module, and its launches have finished.
            self.clean_up(|api| unsafe { module.unload(api) });
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: no device has used this context, so nothing is queued or refers to these.
        unsafe {
            for module in self.retired.lock().iter() {
                self.clean_up(|api| module.unload(api));
            }
            self.staging.free(self);
            self.fences.free(self);
            if !self.stream.0.is_null() {
                self.clean_up(|api| api.cuStreamDestroy_v2(self.stream.0));
            }
            self.clean_up(|api| api.cuDevicePrimaryCtxRelease_v2(self.card.device));
        }
    }
}
