//! The steps of a loop: a block for each iteration, or kernels that do many iterations by themselves.

use rexla_ir::formula::{Formula, Register};
use rexla_ir::plan::{Slot, Step, Tensor};
use rexla_ir::{Graph, GraphId, Op};

use super::host::Control;
use super::tasks::loaded;
use super::{Arguments, Planner, releases, shares};
use crate::kernel::{Launch, recurrence};
use crate::rewrite::Result;

impl Planner<'_> {
    /// A loop over the slots `state`, which hold the initial state before and the final one after,
    /// at least at the positions `wanted`. `initial` is what the host has of the initial state.
    pub(super) fn repeat(
        &mut self,
        graphs: [GraphId; 2],
        control: &Control,
        state: &[Slot],
        initial: Vec<Register>,
        wanted: &[usize],
    ) -> Result<Vec<Step>> {
        let [test, body] = graphs.map(|id| self.module.graph(id));
        if let Some(iterations) = control.iterations.filter(|_| recurrence::fits(body, self.target))
        {
            return self.in_kernels(body, iterations, state, wanted);
        }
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

    /// Rounds of `Loop` kernels. A launch cannot be interrupted, so each round is of bounded work, but
    /// no shorter than unrolling would make it.
    fn in_kernels(
        &mut self,
        body: &Graph,
        iterations: u64,
        state: &[Slot],
        wanted: &[usize],
    ) -> Result<Vec<Step>> {
        let mut needed = recurrence::needed_state(body, wanted);
        needed.sort_by_key(|&at| body.ty(body.outputs()[at]).elements());
        let Some(but_one) = iterations.checked_sub(1) else { return Ok(Vec::new()) };
        let single = launches(body, &needed, 1).map(|(_, it)| (it.kernel.work(), it.ops.len()));
        let (work, ops) = single.fold((1, 1), |most, it| (it.0.max(most.0), it.1.max(most.1)));
        let stride =
            (self.target.loop_work / work).max((self.target.max_nodes / ops) as u64).max(1);
        let mut steps = Vec::new();
        if but_one >= stride && !needed.is_empty() {
            let round = self.round(body, stride, state, &needed)?;
            steps.push(Step::Repeat { iterations: but_one / stride, body: self.block(round) });
        }
        needed.retain(|at| wanted.contains(at));
        steps.extend(self.round(body, but_one % stride + 1, state, &needed)?);
        Ok(steps)
    }

    /// Takes the positions `stored` of the state through `iterations` iterations.
    fn round(
        &mut self,
        body: &Graph,
        iterations: u64,
        state: &[Slot],
        stored: &[usize],
    ) -> Result<Vec<Step>> {
        let (mut steps, mut next, mut constants) = (Vec::new(), Vec::new(), Vec::new());
        for (positions, launch) in launches(body, stored, iterations) {
            let input = |id| match &body.node(id).op {
                Op::Parameter(at) => state[*at],
                Op::Const(_, bytes) => {
                    let (slot, step) = self.constant(bytes.clone());
                    steps.push(step);
                    constants.push(slot);
                    slot
                }
                other => unreachable!("a loop kernel reads no {}", other.name()),
            };
            let mut slots: Vec<Slot> = loaded(&launch).map(input).collect();
            for &at in positions {
                let (slot, ty) = (self.slot(), body.ty(body.outputs()[at]));
                steps.push(Step::Allocate { slot, bytes: ty.bytes() });
                self.plan.results.push(Tensor { slot, ty: ty.clone() });
                slots.push(slot);
                next.push(slot);
            }
            steps.push(Step::Launch { kernel: self.kernel(launch.kernel, launch.ops)?, slots });
        }
        let old: Vec<Slot> = stored.iter().map(|&at| state[at]).collect();
        steps.extend(releases(&constants).chain(releases(&old)));
        steps.extend(shares(&next, &old).into_iter().chain(releases(&next)));
        Ok(steps)
    }
}

/// A launch for each size among `stored`, which is sorted by size, with the positions that it writes.
fn launches<'a>(
    body: &'a Graph,
    stored: &'a [usize],
    iterations: u64,
) -> impl Iterator<Item = (&'a [usize], Launch)> {
    let size = move |at: usize| body.ty(body.outputs()[at]).elements();
    let classes = stored.chunk_by(move |&a, &b| size(a) == size(b));
    classes.map(move |class| (class, recurrence::launch(body, class, iterations)))
}
