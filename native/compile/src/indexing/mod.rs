//! Brings the ops that read or write by several coordinates to the plain gather and scatter of rows.
//!
//! A graph keeps them until here because the flat positions hide their axes, which partitioning needs.

mod take_along_axis;
mod update;
mod window_scatter;

use rexla_ir::{Module, Op};

use crate::Target;
use crate::rewrite::{Result, Rewritten, rewrite};

/// The module without those ops, or `None` if it has none.
pub(crate) fn flatten(module: &Module, target: &Target) -> Result<Option<Module>> {
    let is_one = |op: &Op| {
        matches!(op, Op::TakeAlongAxis(_) | Op::IndexedUpdate { .. } | Op::WindowScatter(_))
    };
    if !module.nodes().any(|node| is_one(&node.op)) {
        return Ok(None);
    }
    let flattened = rewrite(module, &|builder, op, args, _| {
        let flat = match (op, args) {
            (&Op::TakeAlongAxis(axis), &[a, indices]) => {
                take_along_axis::expand(builder, axis, a, indices)
            }
            (Op::IndexedUpdate { add, axes }, &[a, indices, updates]) => {
                update::expand(builder, *add, axes, [a, indices, updates])
            }
            (Op::WindowScatter(spec), &[a, source, initial]) => {
                window_scatter::expand(builder, spec, [a, source, initial], target)
            }
            _ => builder.add(op.clone(), args),
        };
        flat.map(Rewritten::Node).map_err(|error| error.at(op.name()))
    });
    flattened.map(Some)
}
