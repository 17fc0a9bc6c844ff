//! The steps of a custom call. A result that must start with some contents is first written by an
//! ordinary kernel, so no device has to know of that.

use std::sync::Arc;

use rexla_ir::custom::Custom;
use rexla_ir::graph::{Builder, Padding};
use rexla_ir::plan::{OpaqueCall, Step, Tensor};
use rexla_ir::{DType, Literal, Module, Node, Number, Op};

use super::Block;
use super::tasks::Task;
use crate::rewrite::Result;

impl Block<'_, '_> {
    pub(super) fn custom(&mut self, custom: &Arc<Custom>, node: &Node, task: &Task) -> Result<()> {
        let outputs = self.planner.slots(custom.results.len());
        for (at, (&slot, ty)) in outputs.iter().zip(custom.result_types()).enumerate() {
            match initial_bytes(custom, at)? {
                Some(module) => {
                    self.steps.extend(self.planner.lower_entry(&module, &[], &[slot])?)
                }
                None => self.steps.push(Step::Allocate { slot, bytes: ty.bytes() }),
            }
            self.planner.plan.results.push(Tensor { slot, ty });
        }
        self.call(OpaqueCall::Custom(custom.clone()), &node.args, outputs, task);
        Ok(())
    }
}

/// A module that gives what a result's buffer starts with, unless that is undefined. It ends in an op
/// that a kernel has to compute, so the buffer is new and never a shared constant.
fn initial_bytes(custom: &Custom, result: usize) -> Result<Option<Module>> {
    let zero = custom.zeroed.contains(&result).then_some(0);
    let Some(inside) = zero.or(custom.guard.map(|guard| guard.poison)) else { return Ok(None) };
    let mut builder = Builder::default();
    builder.subgraph(&[], |builder, _| {
        let byte = |builder: &mut Builder, byte: u8| {
            builder.splat(Literal::new(DType::U8, Number::Int(byte.into())), &[])
        };
        let dims = [custom.results[result].bytes() as i64][..].into();
        let inside = byte(builder, inside)?;
        let filled = builder.add(Op::Broadcast { dims, axes: Default::default() }, &[inside])?;
        let Some(guard) = custom.guard else { return Ok(vec![filled]) };
        let margins = Padding { low: guard.bytes as i64, high: guard.bytes as i64, interior: 0 };
        let poison = byte(builder, guard.poison)?;
        Ok(vec![builder.add(Op::Pad(vec![margins]), &[filled, poison])?])
    })?;
    builder.finish().map(Some)
}
