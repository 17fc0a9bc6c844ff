//! Graph to Plan.
//!
//! For each graph of a module: `simplify` rewrites it, `fuse` partitions it into groups, `kernel`
//! turns each group into a [`rexla_ir::Kernel`], and `plan` orders the launches and gives them
//! buffers. Every pass is a loop over nodes; only the nesting of loops and branches recurses.

#![forbid(unsafe_code)]

mod axes;
mod fuse;
mod kernel;
mod plan;
mod simplify;
mod target;

use rexla_ir::{Error, Module, Plan};

pub use plan::peak_bytes;
pub use target::Target;

/// Plans `module` for a device with the limits `target`. The same input gives the same plan.
pub fn compile(module: &Module, target: &Target) -> Result<Plan, Error> {
    plan::plan(&simplify::simplify(module, target)?, target)
}
