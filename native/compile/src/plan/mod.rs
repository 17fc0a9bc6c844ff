//! Buffer assignment by liveness: turns each graph's tasks into steps over slots.
//!
//! A graph's block owns its parameters' slots and empties them, unless they are only lent to it,
//! and fills the slots that it is given for its outputs. Every other slot is released straight
//! after its last use, so that an update, inside a loop or not, finds its buffer unshared.

mod control;
mod custom;
mod gemv_fusion;
mod horizontal_fusion;
mod host;
mod loops;
mod memory;
mod peak;
mod selects;
mod sibling_fusion;
mod tasks;

use std::sync::Arc;

use rexla_ir::formula::Register;
use rexla_ir::graph::Origin;
use rexla_ir::plan::{BlockId, FusedKernel, OpaqueCall, Slot, Step, Tensor};
use rexla_ir::routine::Call;
use rexla_ir::{Graph, Kernel, Module, Node, NodeId, Op, Plan, Routine, TensorType};
use rustc_hash::FxHashMap;

use crate::Target;
use crate::kernel::{Input, Launch};
use crate::rewrite::Result;
use host::HostScalars;
pub use peak::{bytes_copied_in_loops, peak_bytes};
use tasks::{Task, loaded};

/// How often a module is planned again because its loops and branches take it over the budget.
const MAX_REPLANS: usize = 8;

/// A plan whose peak is within the target's memory, or as near to that as was found.
pub(crate) fn plan(module: &Module, target: &Target) -> Result<Plan> {
    let mut best = plan_graphs(module, target)?;
    let allocated = best.steps().fold(0, |all: u64, step| match step {
        Step::Allocate { bytes, .. } | Step::Unshare { bytes, .. } => all.saturating_add(*bytes),
        _ => all,
    });
    if best.blocks.len() == 1 || allocated <= target.memory {
        return Ok(best);
    }
    // Each graph keeps to its budget by itself, and knows nothing of what the others hold meanwhile. So
    // smaller budgets are tried, and last none, in case a new order has made things worse.
    let smaller = std::iter::successors(Some(target.memory), |memory| Some(memory / 4 * 3));
    let smaller = smaller.skip(1).take(MAX_REPLANS).take_while(|&memory| memory > 0);
    let mut peak = peak_bytes(&best);
    for memory in smaller.chain([u64::MAX]) {
        if peak <= target.memory {
            break;
        }
        let next = plan_graphs(module, &Target { memory, ..*target })?;
        if let next_peak = peak_bytes(&next)
            && next_peak < peak
        {
            (best, peak) = (next, next_peak);
        }
    }
    Ok(best)
}

fn plan_graphs(module: &Module, target: &Target) -> Result<Plan> {
    let mut planner = Planner {
        module,
        target: *target,
        plan: Plan::default(),
        kernels: FxHashMap::default(),
        routines: FxHashMap::default(),
        constants: FxHashMap::default(),
    };
    let entry = module.entry();
    let inputs = planner.slots(entry.parameters().len());
    let outputs = planner.slots(entry.outputs().len());
    let steps = planner.lower_entry(module, &inputs, &outputs)?;
    planner.block(steps);
    Ok(Plan {
        inputs: typed(&inputs, entry.types(entry.parameters())),
        outputs: typed(&outputs, entry.types(entry.outputs())),
        ..planner.plan
    })
}

fn typed(slots: &[Slot], types: impl IntoIterator<Item = TensorType>) -> Vec<Tensor> {
    slots.iter().zip(types).map(|(&slot, ty)| Tensor { slot, ty }).collect()
}

fn shares(from: &[Slot], to: &[Slot]) -> Vec<Step> {
    from.iter().zip(to).map(|(&from, &to)| Step::Share { from, to }).collect()
}

fn releases(slots: &[Slot]) -> impl Iterator<Item = Step> {
    slots.iter().copied().map(Step::Release)
}

/// How a graph gets its parameters.
#[derive(Clone, Copy)]
struct Arguments<'a> {
    slots: &'a [Slot],
    /// The parameters that keep their slots.
    lent: &'a [NodeId],
    /// The positions that the host has as well.
    registers: &'a [(usize, Register)],
}

/// What all graphs of a module share.
struct Planner<'a> {
    module: &'a Module,
    target: Target,
    plan: Plan,
    kernels: FxHashMap<Arc<Kernel>, usize>,
    routines: FxHashMap<OpaqueCall, usize>,
    constants: FxHashMap<Arc<[u8]>, usize>,
}

impl<'a> Planner<'a> {
    fn slot(&mut self) -> Slot {
        self.plan.slots += 1;
        Slot(self.plan.slots as u32 - 1)
    }

    fn slots(&mut self, count: usize) -> Vec<Slot> {
        (0..count).map(|_| self.slot()).collect()
    }

    fn register(&mut self) -> Register {
        self.plan.registers += 1;
        Register(self.plan.registers as u32 - 1)
    }

    fn block(&mut self, steps: Vec<Step>) -> BlockId {
        self.plan.blocks.push(steps);
        self.plan.blocks.len() - 1
    }

    fn kernel(&mut self, kernel: Arc<Kernel>, ops: Vec<&'static str>) -> Result<usize> {
        if let Some(&known) = self.kernels.get(&kernel) {
            return Ok(known);
        }
        kernel
            .verify()
            .map_err(|error| error.at(format_args!("a fault in Rexla made\n{kernel}\n")))?;
        self.kernels.insert(kernel.clone(), self.plan.kernels.len());
        self.plan.kernels.push(FusedKernel { kernel, ops });
        Ok(self.plan.kernels.len() - 1)
    }

    fn routine(&mut self, call: OpaqueCall) -> usize {
        *self.routines.entry(call).or_insert_with_key(|call| {
            self.plan.routines.push(call.clone());
            self.plan.routines.len() - 1
        })
    }

    /// A new slot, and the step that fills it with `bytes`.
    fn constant(&mut self, bytes: Arc<[u8]>) -> (Slot, Step) {
        let constant = *self.constants.entry(bytes).or_insert_with_key(|bytes| {
            self.plan.constants.push(bytes.clone());
            self.plan.constants.len() - 1
        });
        let slot = self.slot();
        (slot, Step::Constant { slot, constant })
    }

    /// The steps of a module's entry, which own `inputs` and fill `outputs`.
    fn lower_entry(
        &mut self,
        module: &Module,
        inputs: &[Slot],
        outputs: &[Slot],
    ) -> Result<Vec<Step>> {
        let (entry, host) = (module.entry(), HostScalars::of_entry(module, &self.target));
        let arguments = Arguments { slots: inputs, lent: &[], registers: &[] };
        Ok(self.lower(entry, &host, arguments, entry.outputs())?.finish(entry.outputs(), outputs))
    }

    /// The steps that give the nodes `stored` their buffers, which the caller has yet to let go.
    fn lower<'p>(
        &'p mut self,
        graph: &'p Graph,
        host: &'p HostScalars,
        arguments: Arguments,
        stored: &[NodeId],
    ) -> Result<Block<'p, 'a>> {
        let mut tasks = tasks::tasks(graph, stored, host, &self.target)?;
        self.plan.recomputed += memory::economize(graph, &mut tasks, self.target.memory);
        let tasks::Tasks { ordered, storage, mut demand } = tasks;
        arguments.lent.iter().for_each(|id| demand[id.index()] += 1);
        let mut results: FxHashMap<(NodeId, usize), NodeId> = FxHashMap::default();
        for (id, node) in graph.nodes() {
            if let Op::Result(position) = node.op {
                results.insert((node.args[0], position), id);
            }
        }
        let given = |&(at, register): &(usize, Register)| (graph.parameters()[at], register);
        let mut block = Block {
            planner: self,
            graph,
            host,
            storage,
            demand,
            results,
            slots: vec![None; graph.node_count()],
            registers: arguments.registers.iter().map(given).collect(),
            steps: Vec::new(),
        };
        for (&id, &slot) in graph.parameters().iter().zip(arguments.slots) {
            block.define(Some(id), slot);
        }
        for task in ordered {
            match graph.node(task.node) {
                node if node.op.is_control() => block.control(node, &task)?,
                node @ &Node { op: Op::Routine(routine), .. } => {
                    block.routine(routine, node, task)?
                }
                node @ Node { op: Op::Custom(custom), .. } => block.custom(custom, node, &task)?,
                _ => block.launches(task)?,
            }
        }
        Ok(block)
    }
}

/// The steps of one graph, as they are written.
struct Block<'p, 'a> {
    planner: &'p mut Planner<'a>,
    graph: &'p Graph,
    host: &'p HostScalars,
    storage: Vec<NodeId>,
    /// For each buffer, how many tasks and outputs still need it.
    demand: Vec<u32>,
    /// The `Result` node for each control node and position that has one.
    results: FxHashMap<(NodeId, usize), NodeId>,
    slots: Vec<Option<Slot>>,
    /// The nodes that the host has so far.
    registers: FxHashMap<NodeId, Register>,
    steps: Vec<Step>,
}

impl Block<'_, '_> {
    /// Fills `slots` with the nodes `returned`, lets the graph's outputs go, and gives all steps.
    fn finish(mut self, returned: &[NodeId], slots: &[Slot]) -> Vec<Step> {
        self.share_all(returned, slots);
        self.graph.outputs().iter().for_each(|id| self.satisfy(self.storage[id.index()]));
        self.steps
    }

    /// Notes that `slot` now holds a node's buffer, or releases it if nothing needs that.
    fn define(&mut self, id: Option<NodeId>, slot: Slot) {
        match id {
            Some(id) if self.demand[id.index()] > 0 => self.slots[id.index()] = Some(slot),
            _ => self.steps.push(Step::Release(slot)),
        }
    }

    /// Notes that one more of those who need a buffer is done with it.
    fn satisfy(&mut self, buffer: NodeId) {
        self.demand[buffer.index()] -= 1;
        if self.demand[buffer.index()] == 0 {
            self.steps.extend(self.slots[buffer.index()].take().map(Step::Release));
        }
    }

    fn slot_of(&mut self, id: NodeId) -> Slot {
        let buffer = self.storage[id.index()];
        *self.slots[buffer.index()].get_or_insert_with(|| {
            let Op::Const(_, bytes) = &self.graph.node(buffer).op else {
                unreachable!("a task runs after those that fill its buffers")
            };
            let (slot, step) = self.planner.constant(bytes.clone());
            self.steps.push(step);
            slot
        })
    }

    fn share_all(&mut self, ids: &[NodeId], to: &[Slot]) {
        let from: Vec<Slot> = ids.iter().map(|&id| self.slot_of(id)).collect();
        self.steps.extend(shares(&from, to));
    }

    /// A slot with a buffer for one of the task's results: a new one, or the one that it overwrites, which
    /// it takes over if nothing else needs that. `reads` are the task's other buffers.
    fn output(
        &mut self,
        task: &mut Task,
        result: NodeId,
        reads: &[NodeId],
        ty: &TensorType,
    ) -> Slot {
        let (slot, bytes) = (self.planner.slot(), ty.bytes());
        self.planner.plan.results.push(Tensor { slot, ty: ty.clone() });
        match task.updates.iter().find(|update| update.result == result).map(|it| it.old) {
            None => self.steps.push(Step::Allocate { slot, bytes }),
            Some(old) => {
                self.share_all(&[old], &[slot]);
                if !reads.contains(&old) {
                    task.needs.retain(|&buffer| buffer != old);
                    self.satisfy(old);
                }
                self.steps.push(Step::Unshare { slot, bytes });
            }
        }
        slot
    }

    fn define_results(&mut self, id: NodeId, slots: Vec<Slot>) {
        if !self.graph.node(id).op.has_several_results() {
            return self.define(Some(id), slots[0]);
        }
        for (position, slot) in slots.into_iter().enumerate() {
            self.define(self.results.get(&(id, position)).copied(), slot);
        }
    }

    fn routine(&mut self, routine: Routine, node: &Node, mut task: Task) -> Result<()> {
        let args = self.graph.types(&node.args);
        let results = routine.result_types(&args.iter().collect::<Vec<_>>())?;
        let call = Call { routine, args, results };
        let inputs = &node.args[node.args.len() - call.inputs().len()..];
        let reads: Vec<NodeId> = inputs.iter().map(|id| self.storage[id.index()]).collect();
        let id = task.node;
        let outputs: Vec<Slot> =
            call.results.iter().map(|ty| self.output(&mut task, id, &reads, ty)).collect();
        self.call(OpaqueCall::Routine(call), inputs, outputs, &task);
        Ok(())
    }

    fn call(&mut self, call: OpaqueCall, inputs: &[NodeId], outputs: Vec<Slot>, task: &Task) {
        let mut slots: Vec<Slot> = inputs.iter().map(|&id| self.slot_of(id)).collect();
        slots.extend(&outputs);
        self.note_origins(&outputs, self.graph.origin(task.node));
        self.steps.push(Step::Routine { routine: self.planner.routine(call), slots });
        task.needs.iter().for_each(|&buffer| self.satisfy(buffer));
        self.define_results(task.node, outputs);
    }

    fn launches(&mut self, mut task: Task) -> Result<()> {
        let reads: Vec<NodeId> = task.launches.iter().flat_map(loaded).collect();
        let results: Vec<NodeId> = task.results().collect();
        let slots: Vec<Slot> = results
            .iter()
            .map(|&id| self.output(&mut task, id, &reads, self.graph.ty(id)))
            .collect();
        task.launches.into_iter().try_for_each(|launch| self.launch(launch, &slots))?;
        task.needs.iter().for_each(|&buffer| self.satisfy(buffer));
        results.iter().zip(task.uses).for_each(|(id, uses)| self.demand[id.index()] = uses);
        results.into_iter().zip(slots).for_each(|(id, slot)| self.define(Some(id), slot));
        Ok(())
    }

    fn note_origins(&mut self, outputs: &[Slot], origins: impl IntoIterator<Item = Origin>) {
        let slot = outputs[outputs.len() - 1];
        self.planner.plan.origins.extend(origins.into_iter().map(|origin| (slot, origin)));
    }

    fn launch(&mut self, launch: Launch, outputs: &[Slot]) -> Result<()> {
        let Launch { kernel, inputs, ops, mut origins } = launch;
        origins.dedup();
        self.note_origins(outputs, origins);
        let (mut slots, mut offsets) = (Vec::new(), Vec::new());
        for input in inputs {
            slots.push(match input {
                Input::Node(id) => self.slot_of(id),
                Input::Offset(offset) => {
                    let (slot, step) = self.planner.constant(offset.to_le_bytes().into());
                    self.steps.push(step);
                    offsets.push(slot);
                    slot
                }
            });
        }
        slots.extend(outputs);
        self.steps.push(Step::Launch { kernel: self.planner.kernel(kernel, ops)?, slots });
        self.steps.extend(releases(&offsets));
        Ok(())
    }
}
