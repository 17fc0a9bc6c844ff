//! Graph to Plan.
//!
//! `indexing` flattens reads and writes by coordinates, `expand` writes out the routines that the
//! device lacks, `complex` splits complex numbers into their parts, `simplify` tidies up, and
//! `attention` prepares attention for fusion. Then, for each graph, `fuse` partitions it into groups,
//! `kernel` turns each group into a [`rexla_ir::Kernel`], and `plan` orders the launches and gives them
//! buffers. Last, `region` writes each loop of small steps as one function. Every pass is a loop over
//! nodes; only the nesting of loops and branches recurses.

#![forbid(unsafe_code)]

mod attention;
mod complex;
mod expand;
mod fuse;
mod indexing;
mod kernel;
mod plan;
mod region;
mod rewrite;
mod scope;
mod simplify;
mod target;
mod trip_count;

use rexla_ir::{Error, Module, Plan};

pub use plan::{bytes_copied_in_loops, peak_bytes};
pub use target::{RegionBudget, Target, TwoSidedChains};

/// Plans `module` for a device with the limits `target`. The same input gives the same plan.
pub fn compile(module: &Module, target: &Target) -> Result<Plan, Error> {
    let inputs = module.entry().types(module.entry().parameters());
    let room = inputs.iter().fold(target.memory, |room, ty| room.saturating_sub(ty.bytes()));
    let target = &Target { memory: room.min(module.memory_budget.unwrap_or(room)), ..*target };
    let flattened = indexing::flatten(module, target)?;
    let module = flattened.as_ref().unwrap_or(module);
    let expanded = expand::expand(module, target)?;
    let module = expanded.as_ref().unwrap_or(module);
    let split = complex::split(module, target)?;
    let module = split.as_ref().unwrap_or(module);
    let mut module = simplify::simplify(module, target)?;
    if let Some(compacted) = simplify::carry_repeats_once(&module)? {
        module = simplify::simplify(&compacted, target)?;
    }
    if let Some(rewritten) = attention::rewrite(&module, target)? {
        module = simplify::simplify(&rewritten, target)?;
    }
    let plan = plan::plan(&module, target)?;
    let loops = target.regions.map(|budget| region::find(&plan, &budget)).unwrap_or_default();
    Ok(Plan { loops, ..plan })
}
