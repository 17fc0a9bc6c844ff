//! The driver's entry points.
//!
//! Each returns a plain integer. A newer driver may return a code that cudarc's enum lacks, and
//! such a value in a Rust enum is undefined behaviour.
//!
//! The required ones all exist in CUDA 11.4. An optional one is looked up only in a driver of the
//! version that introduced it, and calling one that is absent fails with `CUDA_ERROR_NOT_SUPPORTED`.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use cudarc::driver::sys::{
    CUDA_KERNEL_NODE_PARAMS, CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent,
    CUfunction, CUfunction_attribute, CUgraph, CUgraphExec, CUgraphNode, CUipcMemHandle,
    CUjit_option, CUjitInputType, CUlimit, CUlinkState, CUmodule, CUpointer_attribute, CUresult,
    CUstream,
};
use libloading::Library;
use once_cell::sync::OnceCell;

use crate::cause::Problem;
use crate::exit;
use crate::headroom::Allocators;

/// `CUtensorMap`, which a kernel takes by value. CUDA 12 aligns it to 64 bytes and CUDA 13 to 128.
#[derive(Clone, Copy, Default)]
#[repr(C, align(128))]
pub(crate) struct TensorMap(pub [u64; 16]);

macro_rules! entry_points {
    (
        required { $($name:ident($($argument:ident: $type:ty),*);)* }
        optional { $(since $since:expr => $newer:ident($($operand:ident: $kind:ty),*);)* }
    ) => {
        #[allow(non_snake_case)]
        pub(crate) struct Api {
            $($name: unsafe extern "system" fn($($type),*) -> c_uint,)*
            $($newer: Option<unsafe extern "system" fn($($kind),*) -> c_uint>,)*
            error_name: unsafe extern "system" fn(c_uint, *mut *const c_char) -> c_uint,
            stream_query: unsafe extern "system" fn(CUstream) -> c_uint,
            event_query: unsafe extern "system" fn(CUevent) -> c_uint,
            /// The failure that made CUDA unusable for the rest of the process.
            lost: OnceCell<Problem>,
            pub allocators: Allocators,
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Api {
            /// The required entry points. Fails with the name of the first that is missing.
            pub(crate) fn resolve(library: &'static Library) -> Result<Self, &'static str> {
                // SAFETY: the signatures are those of `cuda.h`.
                unsafe {
                    Ok(Self {
                        $($name: symbol(library, stringify!($name))?,)*
                        $($newer: None,)*
                        error_name: symbol(library, "cuGetErrorName")?,
                        stream_query: symbol(library, "cuStreamQuery")?,
                        event_query: symbol(library, "cuEventQuery")?,
                        lost: OnceCell::new(),
                        allocators: Allocators::default(),
                    })
                }
            }

            /// Adds the optional entry points of a driver for this version of CUDA.
            pub(crate) fn extend(&mut self, library: &'static Library, cuda: (u32, u32)) {
                $(if cuda >= $since {
                    // SAFETY: the signatures are those of `cuda.h`.
                    self.$newer = unsafe { symbol(library, stringify!($newer)) }.ok();
                })*
            }

            $(pub(crate) unsafe fn $name(&self, $($argument: $type),*) -> Result<(), Problem> {
                // SAFETY: the caller keeps the contract of the driver's function.
                self.call(stringify!($name), || unsafe { (self.$name)($($argument),*) })
            })*

            $(pub(crate) unsafe fn $newer(&self, $($operand: $kind),*) -> Result<(), Problem> {
                let absent = CUresult::CUDA_ERROR_NOT_SUPPORTED as c_uint;
                // SAFETY: the caller keeps the contract of the driver's function.
                let call = || self.$newer.map_or(absent, |call| unsafe { call($($operand),*) });
                self.call(stringify!($newer), call)
            })*
        }
    };
}

entry_points! { required {
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: *mut c_int);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, length: c_int, device: CUdevice);
    cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    cuCtxSetCurrent(context: CUcontext);
    cuCtxGetCurrent(context: *mut CUcontext);
    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    cuStreamDestroy_v2(stream: CUstream);
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize);
    cuMemFree_v2(address: CUdeviceptr);
    cuMemHostAlloc(address: *mut *mut c_void, bytes: usize, flags: c_uint);
    cuMemFreeHost(address: *mut c_void);
    cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, bytes: usize, stream: CUstream);
    cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, bytes: usize, stream: CUstream);
    cuMemcpyDtoDAsync_v2(to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream);
    cuModuleLoadDataEx(
        module: *mut CUmodule, image: *const c_void,
        count: c_uint, options: *mut CUjit_option, values: *mut *mut c_void
    );
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuFuncGetAttribute(value: *mut c_int, attribute: CUfunction_attribute, function: CUfunction);
    cuFuncSetAttribute(function: CUfunction, attribute: CUfunction_attribute, value: c_int);
    cuModuleUnload(module: CUmodule);
    cuLaunchKernel(
        function: CUfunction,
        grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint,
        shared_bytes: c_uint, stream: CUstream,
        parameters: *mut *mut c_void, extra: *mut *mut c_void
    );
} optional {
    since (2, 0) => cuCtxSynchronize();
    since (3, 1) => cuCtxGetLimit(value: *mut usize, limit: CUlimit);
    since (3, 1) => cuCtxSetLimit(limit: CUlimit, value: usize);
    since (4, 0) => cuDeviceCanAccessPeer(can: *mut c_int, device: CUdevice, peer: CUdevice);
    since (4, 0) => cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint);
    since (3, 2) => cuMemGetAddressRange_v2(
        start: *mut CUdeviceptr, bytes: *mut usize, address: CUdeviceptr
    );
    since (4, 0) => cuPointerGetAttribute(
        value: *mut c_void, attribute: CUpointer_attribute, address: CUdeviceptr
    );
    since (4, 0) => cuMemcpyPeerAsync(
        to: CUdeviceptr, target: CUcontext, from: CUdeviceptr, source: CUcontext,
        bytes: usize, stream: CUstream
    );
    since (4, 1) => cuIpcGetMemHandle(handle: *mut CUipcMemHandle, address: CUdeviceptr);
    since (11, 1) => cuIpcOpenMemHandle_v2(
        address: *mut CUdeviceptr, handle: CUipcMemHandle, flags: c_uint
    );
    since (4, 1) => cuIpcCloseMemHandle(address: CUdeviceptr);
    since (2, 0) => cuEventCreate(event: *mut CUevent, flags: c_uint);
    since (2, 0) => cuEventRecord(event: CUevent, stream: CUstream);
    since (2, 0) => cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent);
    since (4, 0) => cuEventDestroy_v2(event: CUevent);
    // These names take the first form of a node's parameters in every later driver too.
    since (10, 0) => cuGraphCreate(graph: *mut CUgraph, flags: c_uint);
    since (10, 0) => cuGraphAddKernelNode(
        node: *mut CUgraphNode, graph: CUgraph, after: *const CUgraphNode, count: usize,
        call: *const CUDA_KERNEL_NODE_PARAMS
    );
    since (11, 4) => cuGraphInstantiateWithFlags(ready: *mut CUgraphExec, graph: CUgraph, flags: u64);
    since (10, 1) => cuGraphExecKernelNodeSetParams(
        ready: CUgraphExec, node: CUgraphNode, call: *const CUDA_KERNEL_NODE_PARAMS
    );
    since (10, 0) => cuGraphLaunch(ready: CUgraphExec, stream: CUstream);
    since (10, 0) => cuGraphExecDestroy(ready: CUgraphExec);
    since (10, 0) => cuGraphDestroy(graph: CUgraph);
    // Every real driver has a linker. Without one, kernels run and are only not cached.
    since (6, 5) => cuLinkCreate_v2(
        count: c_uint, options: *mut CUjit_option, values: *mut *mut c_void, link: *mut CUlinkState
    );
    since (6, 5) => cuLinkAddData_v2(
        link: CUlinkState, kind: CUjitInputType, data: *mut c_void, bytes: usize,
        name: *const c_char, count: c_uint, options: *mut CUjit_option, values: *mut *mut c_void
    );
    since (5, 5) => cuLinkComplete(link: CUlinkState, cubin: *mut *mut c_void, bytes: *mut usize);
    since (5, 5) => cuLinkDestroy(link: CUlinkState);
    since (12, 4) => cuFuncGetParamInfo(
        function: CUfunction, index: usize, offset: *mut usize, bytes: *mut usize
    );
    // `CUlibrary` and its options are newer than cudarc's bindings for 11.4.
    since (12, 0) => cuLibraryLoadData(
        library: *mut *mut c_void, image: *const c_void,
        options: *mut CUjit_option, values: *mut *mut c_void, count: c_uint,
        library_options: *mut c_uint, library_values: *mut *mut c_void, library_count: c_uint
    );
    since (12, 0) => cuLibraryGetModule(module: *mut CUmodule, library: *mut c_void);
    since (12, 0) => cuLibraryUnload(library: *mut c_void);
    // The enums of this call are plain integers here, as cudarc's bindings for 11.4 lack them.
    since (12, 0) => cuTensorMapEncodeTiled(
        map: *mut TensorMap, data_type: c_uint, rank: c_uint, address: *mut c_void,
        extents: *const u64, stride_bytes: *const u64, box_extents: *const u32, steps: *const u32,
        interleave: c_uint, swizzle: c_uint, l2_promotion: c_uint, out_of_bounds_fill: c_uint
    );
} }

impl Api {
    /// Fails, without calling the driver, once a fault has made CUDA unusable.
    pub(crate) fn usable(&self) -> Result<(), Problem> {
        self.lost.get().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    /// Makes CUDA unusable for the rest of the process, and gives the first reason for that.
    pub(crate) fn lose(&self, problem: Problem) -> Problem {
        self.lost.get_or_init(|| problem).clone()
    }

    /// Whether the work before an event has finished. Never waits.
    ///
    /// # Safety
    /// The event is alive.
    pub(crate) unsafe fn has_happened(&self, event: CUevent) -> Result<bool, Problem> {
        // SAFETY: the caller vouches for the event.
        self.query("cuEventQuery", || unsafe { (self.event_query)(event) })
    }

    /// Whether all of a stream's work has finished. Never waits.
    ///
    /// # Safety
    /// The stream is alive.
    pub(crate) unsafe fn is_idle(&self, stream: CUstream) -> Result<bool, Problem> {
        // SAFETY: the caller vouches for the stream.
        self.query("cuStreamQuery", || unsafe { (self.stream_query)(stream) })
    }

    fn query(&self, name: &'static str, call: impl Fn() -> c_uint) -> Result<bool, Problem> {
        match exit::unless_exiting(call) {
            0 => Ok(true),
            code if code == CUresult::CUDA_ERROR_NOT_READY as c_uint => Ok(false),
            code => Err(self.failure(name, code)),
        }
    }

    fn call(&self, name: &'static str, call: impl Fn() -> c_uint) -> Result<(), Problem> {
        match exit::unless_exiting(&call) {
            0 => Ok(()),
            code => self.recover(name, code, &call),
        }
    }

    /// A call that found no room has done nothing, so it is made again when there may be some.
    #[cold]
    fn recover(
        &self,
        name: &'static str,
        mut code: c_uint,
        call: &dyn Fn() -> c_uint,
    ) -> Result<(), Problem> {
        for &effort in Allocators::efforts_for(name) {
            if code == CUresult::CUDA_ERROR_OUT_OF_MEMORY as c_uint
                && self.allocators.reclaim(self, effort)
            {
                self.usable()?;
                code = exit::unless_exiting(call);
            }
        }
        if code == 0 { Ok(()) } else { Err(self.failure(name, code)) }
    }

    fn failure(&self, call: &'static str, code: c_uint) -> Problem {
        let mut name = std::ptr::null();
        // SAFETY: `name` is valid for a write. On success it points to a static C string.
        let name = exit::unless_exiting(|| unsafe {
            let known = (self.error_name)(code, &mut name) == 0 && !name.is_null();
            known.then(|| CStr::from_ptr(name).to_string_lossy().into_owned())
        });
        // SAFETY: the null stream is the default one, and a query changes nothing.
        let probe =
            || exit::unless_exiting(|| unsafe { (self.stream_query)(std::ptr::null_mut()) });
        let failure = Problem::of_call(call, code, name, probe);
        if failure.cause.loses_cuda() {
            self.lose(failure.clone());
        }
        failure
    }
}

/// # Safety
/// `F` is the type of the function `name`.
pub(crate) unsafe fn symbol<F: Copy>(
    library: &'static Library,
    name: &'static str,
) -> Result<F, &'static str> {
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    unsafe { library.get(name.as_bytes()) }.map(|symbol| *symbol).map_err(|_| name)
}

/// The text before the first NUL of a buffer that the driver has filled.
pub(crate) fn text_in(buffer: &[u8]) -> String {
    let text = buffer.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(text).trim().to_owned()
}
