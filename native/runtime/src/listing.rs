//! A plan as text, for people. Kernels, routines and regions are numbered in one series, as they
//! are in a profile.

use std::fmt::{self, Display, Formatter};

use rexla_ir::formula::{Formula, Register};
use rexla_ir::plan::{OpaqueCall, Slot, Step, Tensor};
use rexla_ir::{Plan, TensorType};

pub(crate) struct Listing<'a>(pub &'a Plan);

impl Display for Listing<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let plan = self.0;
        writeln!(f, "inputs {}\noutputs {}", tensors(&plan.inputs), tensors(&plan.outputs))?;
        for (at, block) in plan.blocks.iter().enumerate().rev() {
            writeln!(f, "\nblock {at}{}", if at == plan.entry() { " (entry)" } else { "" })?;
            block.iter().try_for_each(|step| writeln!(f, "  {}", step_text(plan, step)))?;
        }
        for (at, fused) in plan.kernels.iter().enumerate() {
            let text = fused.kernel.to_string();
            writeln!(f, "\nkernel {at} ({})\n{}", fused.ops.join(", "), text.trim_end())?;
        }
        for (at, call) in (plan.kernels.len()..).zip(&plan.routines) {
            writeln!(f, "\nkernel {at} ({})\n{}", call.name(), routine_text(call))?;
        }
        for (at, compiled) in (plan.kernels.len() + plan.routines.len()..).zip(&plan.loops) {
            writeln!(
                f,
                "\nkernel {at} (the loop over block {})\n{}",
                compiled.body, compiled.region
            )?;
        }
        Ok(())
    }
}

/// A routine or a custom call, with its attributes and types.
pub fn routine_text(call: &OpaqueCall) -> String {
    let types = |list: &[TensorType]| joined(list, TensorType::to_string);
    match call {
        OpaqueCall::Routine(call) => {
            format!("{:?} ({}) -> ({})", call.routine, types(&call.args), types(&call.results))
        }
        OpaqueCall::Custom(custom) => custom.to_string(),
    }
}

fn step_text(plan: &Plan, step: &Step) -> String {
    let launch =
        |at: usize, slots: &[Slot]| format!("launch kernel {at} on {}", joined(slots, name));
    match step {
        Step::Allocate { slot, bytes } => format!("{} = allocate {bytes} bytes", name(slot)),
        Step::Constant { slot, constant } => {
            format!("{} = constant of {} bytes", name(slot), plan.constants[*constant].len())
        }
        Step::Share { from, to } => format!("{} = share {}", name(to), name(from)),
        Step::Release(slot) => format!("release {}", name(slot)),
        Step::Unshare { slot, bytes } => format!("unshare {} of {bytes} bytes", name(slot)),
        Step::Launch { kernel, slots } => launch(*kernel, slots),
        Step::Routine { routine, slots } => launch(plan.kernels.len() + routine, slots),
        Step::Read { slot, dtype, to } => format!("{} = read {dtype} {}", register(to), name(slot)),
        Step::Compute { to, formula } => format!("{} = {}", register(to), formula_text(formula)),
        Step::While { test, flag, body } => {
            format!("while block {test} leaves {} set, block {body}", register(flag))
        }
        Step::Repeat { iterations, body } => format!("repeat block {body}, {iterations} times"),
        Step::Cond { flag, then, otherwise } => {
            format!("if {}, block {then}, else block {otherwise}", register(flag))
        }
        Step::HostCall { id, args, results } => {
            format!("host call {id} ({}) -> ({})", tensors(args), tensors(results))
        }
    }
}

fn formula_text(formula: &Formula) -> String {
    match formula {
        Formula::Const(value) => format!("{} {}", value.dtype, value.number()),
        Formula::Convert(dtype, from) => format!("convert {} to {dtype}", register(from)),
        _ => format!("{} {}", formula.name(), joined(formula.operands(), register)),
    }
}

fn register(register: &Register) -> String {
    format!("r{}", register.0)
}

fn name(slot: &Slot) -> String {
    format!("${}", slot.0)
}

fn tensors(list: &[Tensor]) -> String {
    joined(list, |tensor| format!("{}: {}", name(&tensor.slot), tensor.ty))
}

fn joined<T>(items: &[T], text: impl Fn(&T) -> String) -> String {
    items.iter().map(text).collect::<Vec<_>>().join(", ")
}
