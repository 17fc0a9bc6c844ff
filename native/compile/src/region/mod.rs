//! Region formation: finds the outermost loops of a plan whose steps are small, and writes each as a
//! [`Region`](rexla_ir::region::Region) as well.
//!
//! `outline` follows a loop's steps once and drafts a control-flow graph. In it `holdings` replaces
//! reference counts by fixed places, and `suspension` lets a run stop between iterations. `storage`
//! then puts each place in registers or in memory. `unroll` and `glue` make the small kernels.

mod draft;
mod glue;
mod holdings;
mod outline;
mod storage;
mod suspension;
mod unroll;

use std::collections::BTreeSet;

use rexla_ir::formula::{Formula, Register};
use rexla_ir::plan::{BlockId, CompiledLoop, Slot, Step};
use rexla_ir::{DType, Plan};

use crate::target::RegionBudget;

/// A longer loop is left to the executor, so that compiling it stays quick. Guessed.
const MAX_STEPS: usize = 1 << 13;

pub(crate) fn find(plan: &Plan, budget: &RegionBudget) -> Vec<CompiledLoop> {
    let mut types = Types { bytes: vec![None; plan.slots], dtypes: vec![None; plan.registers] };
    plan.inputs.iter().for_each(|input| types.bytes[input.slot.index()] = Some(input.ty.bytes()));
    let mut found = Vec::new();
    visit(plan, plan.entry(), &mut types, &mut |step, types| {
        let compiled = outline::compile(plan, step, types, budget);
        compiled.map(|compiled| found.push(compiled)).is_some()
    });
    found
}

/// The sizes of the slots and the types of the registers that steps have filled so far.
struct Types {
    bytes: Vec<Option<u64>>,
    dtypes: Vec<Option<DType>>,
}

/// Offers each loop to `takes`, and goes into those that it leaves. No slot or register that a loop
/// is the first to fill is used after it.
fn visit(
    plan: &Plan,
    block: BlockId,
    types: &mut Types,
    takes: &mut dyn FnMut(&Step, &Types) -> bool,
) {
    for step in &plan.blocks[block] {
        match *step {
            Step::Allocate { slot, bytes } => types.bytes[slot.index()] = Some(bytes),
            Step::Constant { slot, constant } => {
                types.bytes[slot.index()] = Some(plan.constants[constant].len() as u64);
            }
            Step::Share { from, to } => types.bytes[to.index()] = types.bytes[from.index()],
            Step::HostCall { ref results, .. } => {
                results.iter().for_each(|it| types.bytes[it.slot.index()] = Some(it.ty.bytes()));
            }
            Step::Read { dtype, to, .. } => types.dtypes[to.index()] = Some(dtype),
            Step::Compute { to, ref formula } => {
                let of = |register: Register| types.dtypes[register.index()].expect(FILLED);
                types.dtypes[to.index()] = Some(result_type(formula, of));
            }
            Step::While { .. } | Step::Repeat { .. } if takes(step, types) => {}
            _ => step.blocks().into_iter().for_each(|inner| visit(plan, inner, types, takes)),
        }
    }
}

const FILLED: &str = "a plan fills each slot and register before it uses it";

fn result_type(formula: &Formula, type_of: impl Fn(Register) -> DType) -> DType {
    match *formula {
        Formula::Const(literal) => literal.dtype,
        Formula::Convert(dtype, _) => dtype,
        Formula::Compare(..) => DType::U8,
        Formula::Copy(a)
        | Formula::Unary(_, a)
        | Formula::Binary(_, [a, _])
        | Formula::Select([_, a, _]) => type_of(a),
    }
}

/// What a loop's steps name, at any depth.
#[derive(Default)]
struct Mentions {
    slots: BTreeSet<Slot>,
    /// The slots that it fills, empties or writes through.
    changed: BTreeSet<Slot>,
    registers: BTreeSet<Register>,
}

impl Mentions {
    /// `None` if the loop calls the host, or is too long.
    fn of(plan: &Plan, root: &Step) -> Option<Self> {
        let (mut all, mut pending, mut steps) = (Self::default(), vec![root], 0);
        while let Some(step) = pending.pop() {
            match *step {
                Step::HostCall { .. } => return None,
                Step::Allocate { slot, .. }
                | Step::Constant { slot, .. }
                | Step::Release(slot)
                | Step::Unshare { slot, .. }
                | Step::Read { slot, .. } => all.changed.extend([slot]),
                Step::Share { from, to } => {
                    all.slots.insert(from);
                    all.changed.insert(to);
                }
                Step::Launch { ref slots, .. } | Step::Routine { ref slots, .. } => {
                    all.slots.extend(slots);
                }
                Step::Compute { ref formula, .. } => all.registers.extend(formula.operands()),
                Step::While { flag, .. } | Step::Cond { flag, .. } => all.registers.extend([flag]),
                Step::Repeat { .. } => {}
            }
            for block in step.blocks() {
                steps += plan.blocks[block].len();
                if steps > MAX_STEPS {
                    return None;
                }
                pending.extend(&plan.blocks[block]);
            }
        }
        all.slots.extend(&all.changed);
        Some(all)
    }
}
