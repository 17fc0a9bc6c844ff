//! The steps of a loop: a block for its test and one for each iteration.

use rexla_ir::GraphId;
use rexla_ir::formula::{Formula, Register};
use rexla_ir::plan::{Slot, Step};

use super::host::Control;
use super::{Arguments, Planner, releases, shares};
use crate::rewrite::Result;

impl Planner<'_> {
    /// A loop over the slots `state`, which hold the initial state before and the final one after.
    /// `initial` is what the host has of the initial state.
    pub(super) fn repeat(
        &mut self,
        graphs: [GraphId; 2],
        control: &Control,
        state: &[Slot],
        initial: Vec<Register>,
    ) -> Result<Vec<Step>> {
        let [test, body] = graphs.map(|id| self.module.graph(id));
        // State that passes through stays in its slot, and costs an iteration nothing.
        let (mut lent, mut changed, mut changed_slots) = (Vec::new(), Vec::new(), Vec::new());
        for ((&before, &after), &slot) in body.parameters().iter().zip(body.outputs()).zip(state) {
            if before == after {
                lent.push(before);
            } else {
                changed.push(after);
                changed_slots.push(slot);
            }
        }
        // Likewise for registers. Those that change are the loop's own.
        let (mut steps, mut registers, mut carried) = (Vec::new(), Vec::new(), Vec::new());
        for (&at, mut register) in control.given.iter().zip(initial) {
            if body.outputs()[at] != body.parameters()[at] {
                register = self.copy_of(register, &mut steps);
                carried.push((body.outputs()[at], register));
            }
            registers.push((at, register));
        }
        let [in_test, in_body] = &control.graphs;
        let arguments = Arguments { slots: state, lent: &lent, registers: &registers };

        let next = self.slots(changed.len());
        let mut block = self.lower(body, in_body, arguments, body.outputs())?;
        let (nodes, carried): (Vec<_>, Vec<_>) = carried.into_iter().unzip();
        let computed = block.scalars(&nodes, &[]);
        let mut inner = block.finish(&changed, &next);
        inner.extend(shares(&next, &changed_slots).into_iter().chain(releases(&next)));
        // State may change places, so all of the next is set aside before any is overwritten.
        let aside: Vec<_> = computed.into_iter().map(|it| self.copy_of(it, &mut inner)).collect();
        let assign = |(to, from)| Step::Compute { to, formula: Formula::Copy(from) };
        inner.extend(carried.into_iter().zip(aside).map(assign));
        let body = self.block(inner);
        if let Some(iterations) = control.iterations {
            steps.push(Step::Repeat { iterations, body });
            return Ok(steps);
        }

        let read = in_test.read_for(test.outputs()[0]);
        let arguments = Arguments { lent: test.parameters(), ..arguments };
        let mut block = self.lower(test, in_test, arguments, read.as_slice())?;
        let buffer = read.map(|id| block.storage[id.index()]);
        let flag = block.scalars(test.outputs(), buffer.as_slice())[0];
        let inner = block.steps;
        steps.push(Step::While { test: self.block(inner), flag, body });
        Ok(steps)
    }

    fn copy_of(&mut self, register: Register, steps: &mut Vec<Step>) -> Register {
        let to = self.register();
        steps.push(Step::Compute { to, formula: Formula::Copy(register) });
        to
    }
}
