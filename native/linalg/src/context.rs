//! What a factorisation runs on: a SIMD level, and the threads that it may use.

use std::ops::Deref;

use rexla_host::{Level, Result, Workers};

#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub level: Level,
    pub workers: Workers<'a>,
}

impl<'a> Deref for Context<'a> {
    type Target = Workers<'a>;

    fn deref(&self) -> &Workers<'a> {
        &self.workers
    }
}

impl Context<'_> {
    /// The calling thread alone.
    pub fn serial(self) -> Self {
        Self { workers: Workers::SERIAL, ..self }
    }

    /// As [`Workers::for_work`].
    pub fn for_work(self, work: usize) -> Self {
        Self { workers: self.workers.for_work(work), ..self }
    }

    /// As [`Workers::join`].
    pub fn join(
        self,
        mut first: impl FnMut(Context) -> Result<()> + Send,
        mut second: impl FnMut(Context) -> Result<()> + Send,
    ) -> Result<()> {
        let Self { level, workers } = self;
        workers.join(
            |workers| first(Context { level, workers }),
            |workers| second(Context { level, workers }),
        )
    }
}
