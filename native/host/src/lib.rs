//! What all code that computes on the host shares, whether a CPU kernel or a routine.
//!
//! - [`level`] is the SIMD dispatcher, and [`vector`] has fixed-width vectors for the routines.
//! - [`gemm`] is the packed GEMM microkernel, over the strided memory of [`view`].
//! - [`Scratch`] is temporary memory, whose large blocks come from [`pages`].
//! - [`Workers`] is the interface to a device's threads, and [`interrupt`] stops or pauses long work.
//!
//! The crate does not depend on `rexla-ir`, so an edit to the compiler does not rebuild it.

mod error;
pub mod gemm;
pub mod interrupt;
pub mod level;
pub mod pages;
mod scratch;
pub mod vector;
pub mod view;
mod workers;

pub use error::{Error, Result, collect, probe_heap, zeros};
pub use level::Level;
pub use scratch::{Scratch, ScratchSize};
pub use workers::{Drain, TASK_ELEMENTS, Workers, rows_per_task};
