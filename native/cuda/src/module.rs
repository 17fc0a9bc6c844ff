//! PTX compiled by the driver, and launches of it.

use std::ffi::{CString, c_uint, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;
use std::time::Instant;

use cudarc::driver::sys::{CUfunction, CUjit_option, CUmodule};
use rexla_runtime::{Address, Error, Program, Result};
use smallvec::SmallVec;

use crate::api::text_in;
use crate::context::{Context, Handle};

const LOG_BYTES: usize = 16 << 10;

/// A loaded module and its one entry point. Dropping it does not call the driver.
pub(crate) struct Module {
    context: Arc<Context>,
    module: Handle<CUmodule>,
    function: Handle<CUfunction>,
}

impl Module {
    /// Runs the driver's compiler, which needs a large stack.
    pub fn compile(context: &Arc<Context>, ptx: &str, entry: &str) -> Result<Self> {
        let c_string = |text| CString::new(text).map_err(|error| Error::Invalid(error.to_string()));
        let (image, name) = (c_string(ptx)?, c_string(entry)?);
        let api = context.enter()?;
        let started = Instant::now();

        let mut log = vec![0u8; LOG_BYTES];
        let mut options = [
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER,
            CUjit_option::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        ];
        let mut values = [log.as_mut_ptr().cast(), without_provenance_mut(LOG_BYTES)];
        let mut module = null_mut();
        // SAFETY: the image ends in NUL, each option has its value, and the log has the size given.
        let loaded = unsafe {
            api.cuModuleLoadDataEx(
                &mut module,
                image.as_ptr().cast(),
                options.len() as c_uint,
                options.as_mut_ptr(),
                values.as_mut_ptr(),
            )
        };
        loaded.map_err(|failure| match text_in(&log) {
            log if log.is_empty() => failure.into(),
            log => Error::Device(format!("{failure}. The driver's log for {entry}:\n{log}")),
        })?;

        let mut loaded =
            Self { context: context.clone(), module: Handle(module), function: Handle(null_mut()) };
        // SAFETY: the module is loaded, and the name ends in NUL.
        unsafe { api.cuModuleGetFunction(&mut loaded.function.0, module, name.as_ptr()) }?;
        tracing::debug!("compiled {entry}, {} bytes of PTX, in {:?}", ptx.len(), started.elapsed());
        Ok(loaded)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        self.context.retire(self.module);
    }
}

/// A module with the shape and the scalars of one kernel. Kernels of many sizes share a module.
pub(crate) struct Launch {
    pub module: Arc<Module>,
    pub blocks: u64,
    pub threads: u32,
    pub scalars: Vec<u64>,
}

impl Program for Launch {
    unsafe fn launch(&self, buffers: &[Address]) -> Result<()> {
        let Module { context, function, .. } = &*self.module;
        // Not refused earlier, since the results of such a kernel run out of memory before this.
        let blocks = i32::try_from(self.blocks).map_err(|_| {
            Error::Invalid(format!("a kernel of {} blocks is too large to launch", self.blocks))
        })?;
        let arguments = buffers.iter().chain(&self.scalars);
        let mut parameters: SmallVec<[*mut c_void; 16]> =
            arguments.map(|argument| std::ptr::from_ref(argument).cast_mut().cast()).collect();
        // SAFETY: there is a 64-bit value for each parameter, which the driver only reads, and
        // before it returns. The caller vouches for the buffers.
        Ok(unsafe {
            context.enter()?.cuLaunchKernel(
                function.0,
                blocks as c_uint,
                1,
                1,
                self.threads,
                1,
                1,
                0,
                context.stream.0,
                parameters.as_mut_ptr(),
                null_mut(),
            )
        }?)
    }
}
