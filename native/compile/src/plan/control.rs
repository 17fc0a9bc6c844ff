//! The steps that start a loop, a branch or a call to the host, and that fill their registers.

use rexla_ir::formula::{Formula, Register};
use rexla_ir::plan::Step;
use rexla_ir::{Node, NodeId, Op};

use super::tasks::Task;
use super::{Arguments, Block, releases, selects, typed};
use crate::rewrite::Result;

impl Block<'_, '_> {
    /// Hands the operands over in slots of their own, so that the op may be their last holder.
    pub(super) fn control(&mut self, node: &Node, task: &Task) -> Result<()> {
        let (module, host) = (self.planner.module, self.host);
        let operands = host.buffer_operands(task.node, node);
        let args = self.planner.slots(operands.len());
        self.share_all(operands, &args);
        let control = host.control(task.node);
        let mut registers = self.scalars(control.map_or(&[], |it| &it.operands), &task.needs);
        let outputs = match (&node.op, control) {
            (&Op::While { test, body }, Some(control)) => {
                let outside = self.planner.target;
                self.planner.target = outside.in_loop();
                self.steps.extend(self.planner.repeat([test, body], control, &args, registers)?);
                self.planner.target = outside;
                args
            }
            (&Op::Cond { then, otherwise }, Some(control)) => {
                let flag = registers.pop().expect("the flag is a branch's last operand");
                let registers: Vec<_> = control.given.iter().copied().zip(registers).collect();
                let arguments = Arguments { slots: &args, lent: &[], registers: &registers };
                let outputs = self.planner.slots(module.graph(then).outputs().len());
                let [then, otherwise] = [(then, 0), (otherwise, 1)].map(|(id, side)| {
                    let graph = module.graph(id);
                    let block = self.planner.lower(
                        graph,
                        &control.graphs[side],
                        arguments,
                        graph.outputs(),
                    )?;
                    let steps = block.finish(graph.outputs(), &outputs);
                    Result::Ok(self.planner.block(steps))
                });
                self.steps.push(Step::Cond { flag, then: then?, otherwise: otherwise? });
                outputs
            }
            (Op::Cond { .. }, None) => {
                let converted = selects::convert(module, self.graph, node)?;
                let outputs = self.planner.slots(converted.entry().outputs().len());
                self.steps.extend(self.planner.lower_entry(&converted, &args, &outputs)?);
                outputs
            }
            (&Op::HostCall { id, ref results }, _) => {
                let outputs = self.planner.slots(results.len());
                let results = typed(&outputs, results.iter().cloned());
                let typed_args = typed(&args, self.graph.types(&node.args));
                self.steps.push(Step::HostCall { id, args: typed_args, results });
                self.steps.extend(releases(&args));
                outputs
            }
            _ => unreachable!("{} is not a control op", node.op.name()),
        };
        self.define_results(task.node, outputs);
        Ok(())
    }

    /// The registers of `nodes`, after reading what they need and the host does not have yet.
    ///
    /// The buffers `done` are let go before the first read, since a read ends a segment and a buffer
    /// that outlives its segment has no fixed address.
    pub(super) fn scalars(&mut self, nodes: &[NodeId], done: &[NodeId]) -> Vec<Register> {
        let mut reads = Vec::new();
        for source in nodes.iter().filter_map(|&id| self.host.read_for(id)) {
            if !self.registers.contains_key(&source) {
                let (slot, to) = (self.planner.slot(), self.planner.register());
                self.share_all(&[source], &[slot]);
                self.registers.insert(source, to);
                reads.push(Step::Read { slot, dtype: self.graph.ty(source).dtype, to });
            }
        }
        done.iter().for_each(|&buffer| self.satisfy(buffer));
        self.steps.extend(reads);
        nodes.iter().map(|&id| self.compute(id)).collect()
    }

    fn compute(&mut self, root: NodeId) -> Register {
        let mut pending = vec![root];
        while let Some(&id) = pending.last() {
            let node = self.graph.node(id);
            if self.registers.contains_key(&id) {
                pending.pop();
            } else if let Some(&arg) = node.args.iter().find(|it| !self.registers.contains_key(it))
            {
                pending.push(arg);
            } else {
                let operand = |at: usize| self.registers[&node.args[at]];
                let formula = node.as_literal().map(Formula::Const);
                let formula = formula.or_else(|| Formula::of(&node.op, node.ty.dtype, operand));
                let formula = formula.expect("what has no formula is read or comes in a register");
                let to = self.planner.register();
                self.steps.push(Step::Compute { to, formula });
                self.registers.insert(id, to);
            }
        }
        self.registers[&root]
    }
}
