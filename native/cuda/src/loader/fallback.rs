//! A program that moves down the ladder if the driver refuses to launch it.
//!
//! A check runs a schedule on a small problem, so the kernel of the real size can still be refused,
//! hang or fault. Its first launch on the tensor cores is therefore supervised like the check.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use rexla_ptx::Family;
use rexla_runtime::{Address, CodeCache, Error, Program, Result, Watch};

use super::ladder::Form;
use super::trial::Allocation;
use super::{Loader, Order, Source};
use crate::launch::Launches;

#[derive(Clone)]
pub(crate) struct WithFallback(Arc<Shared>);

struct Shared {
    loader: Arc<Loader>,
    source: Source,
    /// Never a program's own file, which is written only as the program loads.
    cache: CodeCache,
    /// The form that the plan has set scratch memory aside for.
    first: Arc<Stage>,
    /// The form that has taken its place.
    lower: Mutex<Option<Arc<Stage>>>,
}

struct Stage {
    form: Form,
    /// Whether a launch needs no supervision, and none has been refused.
    is_trusted: AtomicBool,
}

impl Stage {
    fn new(form: Form) -> Arc<Self> {
        Arc::new(Self { is_trusted: (form.rung.family() == Family::Fma).into(), form })
    }
}

impl WithFallback {
    pub(super) fn new(loader: &Arc<Loader>, source: Source, cache: &CodeCache, form: Form) -> Self {
        let cache = if *cache == CodeCache::Off { CodeCache::Off } else { CodeCache::Shared };
        let (loader, first) = (loader.clone(), Stage::new(form));
        Self(Arc::new(Shared { loader, source, cache, first, lower: Mutex::default() }))
    }

    /// The launches that it was loaded with.
    pub fn launches(&self) -> &Launches {
        &self.0.first.form.launches
    }

    /// Whether [`WithFallback::launches`] may be issued in its place.
    pub fn is_trusted(&self) -> bool {
        self.0.first.is_trusted.load(Ordering::Relaxed)
    }
}

impl Program for WithFallback {
    fn scratch_bytes(&self) -> u64 {
        self.launches().scratch_bytes()
    }

    fn is_queued(&self) -> bool {
        self.launches().is_queued()
    }

    unsafe fn launch(&self, buffers: &[Address]) -> Result<()> {
        let shared = &*self.0;
        loop {
            let lower = if self.is_trusted() { None } else { shared.lower.lock().clone() };
            let (stage, has_begun) = (lower.as_ref().unwrap_or(&shared.first), Cell::new(false));
            // SAFETY: the caller vouches for the buffers.
            let Err(error) = (unsafe { shared.run(stage, buffers, &has_begun) }) else {
                return Ok(());
            };
            // A kernel never reads what it writes, so it can start again. A routine may work in place.
            let can_repeat = matches!(shared.source, Source::Kernel(_)) || !has_begun.get();
            if !shared.loader.is_refusal(&error) || !can_repeat {
                return Err(error);
            }
            shared.replace(stage, error)?;
        }
    }
}

impl Shared {
    /// Sets `has_begun` once the driver has taken a launch.
    ///
    /// # Safety
    /// As for [`Program::launch`] of the first form.
    unsafe fn run(&self, stage: &Stage, buffers: &[Address], has_begun: &Cell<bool>) -> Result<()> {
        let (loader, Form { rung, launches }) = (&self.loader, &stage.form);
        let needs_more = launches.scratch_bytes() > self.first.form.launches.scratch_bytes();
        let own = needs_more.then(|| Allocation::new(&loader.context, launches.scratch_bytes()));
        let own = own.transpose()?;
        let extended = own.as_ref().map(|scratch| [buffers, &[scratch.start]].concat());
        let launch = || {
            launches.launches.iter().try_for_each(|launch| {
                // SAFETY: the caller vouches for the buffers, and the last has room for scratch memory.
                unsafe { launch.enqueue(extended.as_deref().unwrap_or(buffers)) }?;
                has_begun.set(true);
                Ok(())
            })
        };
        match &self.source {
            Source::Kernel(kernel)
                if rung.family() != Family::Fma && !stage.is_trusted.load(Ordering::Relaxed) =>
            {
                let session = loader.store.session(&self.cache);
                loader.supervise(rung.family(), kernel.flops(), &session, &launch)?;
                // Another thread may have been refused meanwhile.
                let lower = self.lower.lock();
                let is_current = std::ptr::eq(stage, &**lower.as_ref().unwrap_or(&self.first));
                stage.is_trusted.store(is_current, Ordering::Relaxed);
                Ok(())
            }
            _ => launch(),
        }
    }

    /// Puts a lower form in the place of `stage`, or fails with `refusal` if there is none.
    fn replace(&self, stage: &Arc<Stage>, refusal: Error) -> Result<()> {
        let mut lower = self.lower.lock();
        if !Arc::ptr_eq(stage, lower.as_ref().unwrap_or(&self.first)) {
            return Ok(());
        }
        let Some(ceiling) = stage.form.rung.below() else { return Err(refusal) };
        let order = Order { sources: std::slice::from_ref(&self.source), watch: &Watch::default() };
        let session = self.loader.store.session(&self.cache);
        let form = match self.loader.descend(order, ceiling, &session).map(|mut it| it.remove(0)) {
            Ok(Some(form)) => form,
            Err(error @ Error::OutOfMemory { .. }) => return Err(error),
            _ => return Err(refusal),
        };
        self.loader.report(stage.form.rung, form.rung, &refusal);
        stage.is_trusted.store(false, Ordering::Relaxed);
        *lower = Some(Stage::new(form));
        Ok(())
    }
}
