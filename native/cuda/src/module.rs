//! Code that the driver has loaded.

use std::ffi::{CString, c_uint, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;

use cudarc::driver::sys::{CUfunction, CUfunction_attribute, CUjit_option, CUmodule};

use crate::api::{Api, text_in};
use crate::cause::{Cause, Problem};
use crate::context::{Context, Handle};

/// Guessed.
const LOG_BYTES: usize = 16 << 10;

/// A loaded module and its one entry point. Dropping it does not call the driver.
pub(crate) struct Module {
    pub context: Arc<Context>,
    owner: Owner,
    pub function: Handle<CUfunction>,
}

/// What the driver must be asked to unload.
#[derive(Clone, Copy)]
pub(crate) enum Owner {
    Module(Handle<CUmodule>),
    Library(Handle<*mut c_void>),
}

impl Owner {
    /// # Safety
    /// Nothing refers to the code any more, and its launches have finished.
    pub unsafe fn unload(self, api: &Api) -> Result<(), Problem> {
        // SAFETY: the caller vouches for it.
        unsafe {
            match self {
                Self::Module(module) => api.cuModuleUnload(module.0),
                Self::Library(library) => api.cuLibraryUnload(library.0),
            }
        }
    }
}

impl Module {
    /// Compiles PTX whole, which needs a large stack.
    ///
    /// The driver compiles modules one at a time, and libraries in parallel: sixteen GEMMs take
    /// 2.3 s and 0.17 s on 16 cores. Only a module gives a log, and drivers before CUDA 12 have no
    /// libraries, so that is tried next.
    pub fn compile(context: &Arc<Context>, ptx: &str, entry: &str) -> Result<Self, Problem> {
        crate::jit::optional(Self::library(context, ptx, entry))
            .unwrap_or_else(|| Self::load(context, ptx.as_bytes(), entry))
    }

    fn library(context: &Arc<Context>, ptx: &str, entry: &str) -> Result<Self, Problem> {
        let (api, text) = (context.enter()?, terminated(ptx.as_bytes()));
        let (mut library, mut module) = (null_mut(), null_mut());
        // SAFETY: the text ends in NUL and is copied, and there are no options.
        unsafe {
            let image = text.as_ptr().cast();
            api.cuLibraryLoadData(
                &mut library,
                image,
                null_mut(),
                null_mut(),
                0,
                null_mut(),
                null_mut(),
                0,
            )
        }?;
        let owned = Self::owning(context, Owner::Library(Handle(library)));
        // SAFETY: the library is loaded.
        unsafe { api.cuLibraryGetModule(&mut module, library) }?;
        owned.with_entry(module, entry)
    }

    /// Loads machine code or PTX. The second runs the driver's compiler, which needs a large stack.
    pub fn load(context: &Arc<Context>, image: &[u8], entry: &str) -> Result<Self, Problem> {
        let (api, image) = (context.enter()?, terminated(image));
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
        loaded.map_err(|mut problem| {
            let log = text_in(&log);
            if !log.is_empty() {
                problem.detail += &format!(", and its log for {entry} is {log:?}");
            }
            problem
        })?;
        Self::owning(context, Owner::Module(Handle(module))).with_entry(module, entry)
    }

    fn owning(context: &Arc<Context>, owner: Owner) -> Self {
        Self { context: context.clone(), owner, function: Handle(null_mut()) }
    }

    fn with_entry(mut self, module: CUmodule, entry: &str) -> Result<Self, Problem> {
        let name = CString::new(entry).map_err(|error| Problem::new(Cause::CodeRefused, error))?;
        // SAFETY: the module is loaded, and the name ends in NUL.
        unsafe {
            self.context.enter()?.cuModuleGetFunction(&mut self.function.0, module, name.as_ptr())
        }?;
        Ok(self)
    }

    /// The bytes of each parameter. There are none if the driver is older than CUDA 12.4.
    pub fn parameter_sizes(&self) -> Vec<usize> {
        let size = |index| {
            let (api, mut offset, mut bytes) = (self.context.enter().ok()?, 0, 0);
            // SAFETY: the function is loaded, and the pointers are valid for a write.
            unsafe { api.cuFuncGetParamInfo(self.function.0, index, &mut offset, &mut bytes) }
                .ok()?;
            Some(bytes)
        };
        (0..).map_while(size).collect()
    }

    pub fn attribute(&self, attribute: CUfunction_attribute) -> Result<u32, Problem> {
        let mut value = 0;
        // SAFETY: the function is loaded, and the pointer is valid for a write.
        unsafe {
            self.context.enter()?.cuFuncGetAttribute(&mut value, attribute, self.function.0)
        }?;
        Ok(value as u32)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        self.context.retire(self.owner);
    }
}

/// The driver is given no length: it reads an ELF file in place, and text up to a NUL.
fn terminated(image: &[u8]) -> Vec<u64> {
    let mut words = vec![0u64; image.len() / size_of::<u64>() + 1];
    bytemuck::cast_slice_mut(&mut words)[..image.len()].copy_from_slice(image);
    words
}
