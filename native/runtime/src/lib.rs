//! Runs plans on a [`Device`].
//!
//! A [`Client`] is one device with its allocator and its cache of [`Executable`]s. A [`Run`] steps
//! through an executable and can be suspended. Everything here may be used from many threads at
//! once, and no lock is held while a kernel runs or a module compiles.

mod batch;
mod bfc;
mod buffer;
mod cache;
mod client;
mod collective;
mod cursor;
mod device;
mod direct;
mod error;
mod executable;
mod heap;
pub mod host;
mod listing;
mod loans;
mod memory;
#[cfg(test)]
mod memory_tests;
mod mesh;
mod pointer;
mod pools;
mod queue;
mod reclaim;
mod recorder;
mod run;
mod run_history;
mod segment;
#[cfg_attr(not(unix), path = "shm_absent.rs")]
mod shm;
mod stack;
mod timeline;
mod traces;
mod watch;

pub use bfc::Span;
pub use buffer::Buffer;
pub use cache::Cache;
pub use client::Client;
pub use device::{
    ALIGNMENT, Address, Callee, CodeCache, Device, Mapping, MemoryInfo, Program, Programs,
    Stopwatch,
};
pub use error::{Error, Result};
pub use executable::{Executable, Length};
pub use listing::routine_text;
pub use mesh::MeshRun;
pub use pools::{MemoryStatistics, Pool};
pub use reclaim::{Effort, Reclaim, collect_with};
pub use rexla_compile::{RegionBudget, Target};
pub use run::{Progress, Run, Signature};
pub use run_history::SHORT_RUN;
pub use stack::{on_large_stack, on_large_stack_ticking, on_large_stacks};
pub use timeline::{Recording, Site, TimedLaunch, Timeline, Timings};
pub use watch::Watch;
