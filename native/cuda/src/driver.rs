//! Starts the driver, once for the process.
//!
//! A context that a device has used is never destroyed: tearing it down could block whichever
//! thread dropped the last handle.

use std::sync::Arc;

use once_cell::sync::OnceCell;
use rexla_runtime::Error;

use crate::api::Api;
use crate::card::Card;
use crate::cause::{Cause, Problem, Unavailable};
use crate::context::Context;
use crate::library::{Installed, major_and_minor};

/// An initialised driver that sees at least one card.
pub struct Driver {
    api: &'static Api,
    cuda: (u32, u32),
    /// See [`Installed::identity`].
    pub(crate) identity: String,
    contexts: Vec<OnceCell<Arc<Context>>>,
}

impl Driver {
    /// The process's driver. A failure is not kept, so one that passes does no lasting harm.
    pub fn load() -> Result<Arc<Self>, Unavailable> {
        static DRIVER: OnceCell<Arc<Driver>> = OnceCell::new();
        DRIVER.get_or_try_init(|| Ok(Arc::new(Self::start(Installed::find()?)?))).cloned()
    }

    pub fn device_count(&self) -> usize {
        self.contexts.len()
    }

    fn start(installed: &'static Installed) -> Result<Self, Problem> {
        let verify = |cuda| {
            rexla_ptx::Gpu::verify_driver(cuda)
                .map_err(|old| Problem::new(Cause::DriverTooOld, old))
        };
        let mut api = Api::resolve(&installed.library).or_else(|name| {
            installed.cuda().map_or(Ok(()), verify)?;
            Err(Problem::new(Cause::DamagedLibrary, format!("it lacks {name}")))
        })?;
        // SAFETY: it has no preconditions.
        let initialised = unsafe { api.cuInit(0) };
        crate::exit::precede_the_driver();
        initialised.map_err(|mut problem| {
            // Stubs older than CUDA 11.1 have no code of their own.
            if installed.path.iter().flatten().any(|folder| folder == "stubs") {
                problem.cause = Cause::StubLibrary;
            }
            problem
        })?;
        let (mut version, mut count) = (0, 0);
        // SAFETY: both pointers are valid for a write.
        unsafe {
            api.cuDriverGetVersion(&mut version)?;
            api.cuDeviceGetCount(&mut count)?;
        }
        let cuda = major_and_minor(version);
        verify(cuda)?;
        api.extend(&installed.library, cuda);
        if count <= 0 {
            return Err(Problem::new(Cause::of_no_card(), "the driver counts none"));
        }
        tracing::debug!("NVIDIA driver for CUDA {}.{}, with {count} card(s)", cuda.0, cuda.1);
        let contexts = (0..count).map(|_| OnceCell::new()).collect();
        Ok(Self { api: Box::leak(Box::new(api)), cuda, identity: installed.identity(), contexts })
    }

    pub(crate) fn card(&self, ordinal: usize) -> Result<Card, Problem> {
        match self.contexts[ordinal].get() {
            Some(context) => Ok(context.card.clone()),
            None => Card::query(self.api, self.cuda, ordinal),
        }
    }

    /// The card's context, which stays open from now on.
    pub(crate) fn context(&self, ordinal: usize) -> Result<Arc<Context>, Error> {
        let count = self.device_count();
        let context = self.contexts.get(ordinal).ok_or_else(|| {
            Error::Invalid(format!("there is no CUDA device {ordinal}: the driver sees {count}"))
        })?;
        let opened = context.get_or_try_init(|| Context::open(self.api, self.card(ordinal)?));
        opened.cloned().map_err(Problem::into_device_error)
    }

    /// The card's context if it is open, and else one that closes when it is dropped. A context
    /// takes hundreds of megabytes of its card.
    pub(crate) fn borrow_context(&self, ordinal: usize) -> Result<Arc<Context>, Problem> {
        match self.contexts[ordinal].get() {
            Some(context) => Ok(context.clone()),
            None => Context::open(self.api, self.card(ordinal)?),
        }
    }
}

#[cfg(all(test, target_os = "linux", target_env = "gnu"))]
mod tests {
    use super::*;

    #[test]
    fn another_library_is_unusable() {
        let installed = Installed::new(crate::library::find_library(&["libm.so.6"]).unwrap());
        let problem = Driver::start(Box::leak(Box::new(installed))).err().unwrap();
        assert_eq!(problem, Problem::new(Cause::DamagedLibrary, "it lacks cuInit"));
    }
}
