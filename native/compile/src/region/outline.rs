//! Drafts a region from the steps of a loop, and decides whether it is worth having.

use std::collections::BTreeMap;
use std::sync::Arc;

use rexla_ir::formula::Register;
use rexla_ir::kernel::{Role, Scalar, Skeleton};
use rexla_ir::plan::{BlockId, CompiledLoop, Operand, Slot, Step};
use rexla_ir::region::{PlaceId, Statement, Terminator};
use rexla_ir::{BinaryOp, DType, Kernel, Plan, Routine};

use super::draft::{Action, Draft, Origin};
use super::holdings::{Holdings, MAX_TINY_BYTES};
use super::suspension::{Resumable, Suspension};
use super::{Mentions, Types, glue, result_type, storage};
use crate::target::RegionBudget;

/// Derived: half of what a CUDA kernel may have.
const MAX_ARGUMENTS: usize = 256;

/// Past this many values of inlined kernels the rest are called, to bound the time to compile.
/// Guessed, as are all below.
const MAX_VALUES: usize = 1 << 13;

/// A region's places are not shared between sizes, so it can hold more than its steps would.
const MAX_FRAME_BYTES: u64 = 32 << 20;

/// A region cannot stop within an iteration, so that must be short.
const MAX_ITERATION_WORK: u64 = 1 << 24;

/// The most bytes to copy where paths meet, beyond the loop's own work. Steps only pass on shares.
const MAX_JOINING_BYTES: u64 = 32 << 10;

/// Inlined sums are not blocked, so their error grows with their length.
const MAX_TERMS: i64 = 1 << 10;

/// A scatter of up to so many rows is inlined, one row after another.
const MAX_INLINED_UPDATES: i64 = 8;

/// In fuel: a kernel that goes to memory, and a call.
const MEMORY_COST: u64 = 16;
const CALL_COST: u64 = 256;

/// An inner counted loop is not suspended if it takes no more than this part of a time slice.
const SHARES_OF_A_SLICE: u64 = 16;

pub(super) fn compile(
    plan: &Plan,
    root: &Step,
    types: &Types,
    budget: &RegionBudget,
) -> Option<CompiledLoop> {
    let mentions = Mentions::of(plan, root)?;
    let mut draft = Draft::new();
    let suspension = Suspension::new(&mut draft, budget.fuel);
    let (entry, start) = (draft.current, draft.label());
    draft.current = start;
    draft.push(Action::Begin);
    let mut outliner = Outliner {
        plan,
        budget,
        draft,
        suspension,
        operands: Vec::new(),
        holdings: Holdings::default(),
        registers: BTreeMap::new(),
        counters: Vec::new(),
        resumable: Vec::new(),
        loops: 0,
        depth: 0,
        cost: 0,
        totals: Totals::default(),
    };

    let mut state = Vec::new();
    for &slot in &mentions.slots {
        let Some(bytes) = types.bytes[slot.index()] else { continue };
        let written = mentions.changed.contains(&slot);
        let mut place = outliner.argument(Operand::Slot { slot, written }, bytes);
        if written {
            let (from, to) = (place, outliner.draft.place(Origin::State(place), bytes));
            outliner.draft.push(Action::Copy { from, to });
            state.push(Action::Copy { from: to, to: from });
            place = to;
        }
        outliner.holdings.fill(slot, place);
    }
    let (mut registers, mut received) = (Vec::new(), vec![outliner.suspension.wanted]);
    for &register in &mentions.registers {
        let Some(dtype) = types.dtypes[register.index()] else { continue };
        registers.push(register);
        received.push(outliner.register(register, dtype));
    }

    outliner.step(root)?;
    let Outliner { mut draft, suspension, operands, resumable, totals, .. } = outliner;
    state.into_iter().for_each(|copy| draft.push(copy));
    suspension.leave(&mut draft, 0, entry);
    suspension.dispatch(&mut draft, entry, start, &resumable);
    let fits = totals.work <= MAX_ITERATION_WORK.min(totals.launches.max(1) * budget.launch_work)
        && totals.joining_bytes <= MAX_JOINING_BYTES + totals.work
        && operands.len() + received.len() < MAX_ARGUMENTS;
    let region =
        fits.then(|| storage::assign(draft, operands.len(), received, resumable.is_empty()));
    let region = region.filter(|region| region.frame_bytes <= MAX_FRAME_BYTES)?;
    let body = *root.blocks().last()?;
    Some(CompiledLoop {
        body,
        operands: operands.into_iter().map(|it| it.0).collect(),
        registers,
        region: Arc::new(region),
        ops: totals.ops,
    })
}

/// Over all steps of a region, each counted once.
#[derive(Default)]
struct Totals {
    launches: u64,
    work: u64,
    values: usize,
    joining_bytes: u64,
    ops: Vec<&'static str>,
}

struct Outliner<'a> {
    plan: &'a Plan,
    budget: &'a RegionBudget,
    draft: Draft,
    suspension: Suspension,
    operands: Vec<(Operand, PlaceId)>,
    holdings: Holdings,
    /// The plan's registers that are in scope.
    registers: BTreeMap<Register, PlaceId>,
    /// The iterations that are left of each counted loop around this point.
    counters: Vec<PlaceId>,
    /// The loops so far that can be suspended, in the loop around this point.
    resumable: Vec<Resumable>,
    loops: i64,
    depth: usize,
    /// The fuel so far of one iteration of that loop.
    cost: u64,
    totals: Totals,
}

impl Outliner<'_> {
    fn argument(&mut self, operand: Operand, bytes: u64) -> PlaceId {
        if let Some(&(_, place)) = self.operands.iter().find(|(known, _)| *known == operand) {
            return place;
        }
        let written = matches!(operand, Operand::Slot { written: true, .. });
        let origin = Origin::Argument { position: self.operands.len(), written };
        let place = self.draft.place(origin, bytes);
        self.operands.push((operand, place));
        place
    }

    fn register(&mut self, register: Register, dtype: DType) -> PlaceId {
        *self.registers.entry(register).or_insert_with(|| self.draft.register(dtype))
    }

    fn block(&mut self, block: BlockId) -> Option<()> {
        self.plan.blocks[block].iter().try_for_each(|step| self.step(step))
    }

    /// `None` if the step cannot be in a region.
    fn step(&mut self, step: &Step) -> Option<()> {
        let plan = self.plan;
        match *step {
            Step::Allocate { slot, bytes } => {
                let place = self.holdings.vacant(&mut self.draft, bytes);
                self.holdings.fill(slot, place);
            }
            Step::Constant { slot, constant } => {
                let bytes = plan.constants[constant].len() as u64;
                let place = self.argument(Operand::Constant(constant), bytes);
                self.holdings.fill(slot, place);
            }
            Step::Share { from, to } => self.holdings.fill(to, self.holdings.of(from)),
            Step::Release(slot) => drop(self.holdings.empty(slot)),
            Step::Unshare { slot, .. } => {
                let bytes = self.holdings.unshare(&mut self.draft, slot);
                self.copied(bytes)?;
            }
            Step::Launch { kernel, ref slots } => self.launch(kernel, slots)?,
            Step::Routine { routine, ref slots } => self.routine(routine, slots)?,
            Step::Read { slot, dtype, to } => {
                let (from, to) = (self.holdings.empty(slot), self.register(to, dtype));
                self.draft.push(Action::Copy { from, to });
            }
            Step::Compute { to, ref formula } => {
                let operands: Vec<_> =
                    formula.operands().iter().map(|it| self.registers[it]).collect();
                let dtype = result_type(formula, |it| self.draft.dtype(self.registers[&it]));
                let to = self.register(to, dtype);
                self.draft.compute(to, &operands, |body, it| glue::formula(body, formula, it));
            }
            Step::While { .. } | Step::Repeat { .. } => self.repeat(step)?,
            Step::Cond { flag, then, otherwise } => self.branch(flag, [then, otherwise])?,
            Step::HostCall { .. } => return None,
        }
        Some(())
    }

    fn places(&self, slots: &[Slot]) -> Vec<PlaceId> {
        slots.iter().map(|&slot| self.holdings.of(slot)).collect()
    }

    /// Accounts for a copy, which a device with no calls must be able to do like an inlined kernel.
    fn copied(&mut self, bytes: u64) -> Option<()> {
        let work = bytes / 4;
        self.totals.work = self.totals.work.saturating_add(work);
        self.cost += work / self.budget.lanes;
        (self.budget.has_calls || work <= self.budget.inlined_work).then_some(())
    }

    fn joined(&mut self, bytes: u64) -> Option<()> {
        let work = self.totals.work;
        self.copied(bytes)?;
        self.totals.work = work;
        self.totals.joining_bytes = self.totals.joining_bytes.saturating_add(bytes);
        Some(())
    }

    fn count(&mut self, work: u64, ops: &[&'static str]) -> Option<()> {
        for op in ops {
            self.totals.ops.extend((!self.totals.ops.contains(op)).then_some(op));
        }
        self.totals.launches += 1;
        self.totals.work = self.totals.work.saturating_add(work);
        (self.totals.work <= MAX_ITERATION_WORK).then_some(())
    }

    fn can_inline(&self, kernel: &Kernel) -> bool {
        !kernel.skeleton.has_scores()
            && kernel.skeleton != Skeleton::Gemv
            && kernel.extent(Role::Inner) <= MAX_TERMS
            && inlined_work(kernel) <= self.budget.inlined_work
            && self.totals.values <= MAX_VALUES
    }

    fn inline(&mut self, kernel: Arc<Kernel>, places: Vec<PlaceId>) {
        let is_tiny = |&place: &PlaceId| self.draft.cell(place).bytes <= MAX_TINY_BYTES;
        self.cost += if places.iter().all(is_tiny) { 0 } else { MEMORY_COST };
        let kernel = self.draft.inline(kernel, places);
        self.totals.values += kernel.values.len();
        let lanes = if kernel.axes.is_empty() { 1 } else { self.budget.lanes };
        self.cost += inlined_work(&kernel) / lanes + kernel.values.len() as u64;
    }

    /// The first `inputs` places are only read.
    fn call(
        &mut self,
        program: usize,
        mut places: Vec<PlaceId>,
        inputs: usize,
        work: u64,
    ) -> Option<()> {
        // A copy in memory lets a scalar stay in its register.
        for place in &mut places[..inputs] {
            let cell = self.draft.cell(*place);
            if cell.bytes <= 8 && !matches!(cell.origin, Origin::Argument { .. }) {
                let to = self.draft.place(Origin::Temporary, cell.bytes);
                self.draft.push(Action::Copy { from: std::mem::replace(place, to), to });
            }
        }
        self.draft.push(Action::Run(Statement::Call { program, places }));
        self.cost += CALL_COST + work / self.budget.lanes;
        self.budget.has_calls.then_some(())
    }

    fn launch(&mut self, position: usize, slots: &[Slot]) -> Option<()> {
        let (kernel, places) = (&self.plan.kernels[position].kernel, self.places(slots));
        self.count(kernel.work(), &self.plan.kernels[position].ops)?;
        if !self.can_inline(kernel) {
            let inputs = kernel.buffers.iter().take_while(|buffer| !buffer.written).count();
            return self.call(position, places, inputs, kernel.work());
        }
        self.inline(kernel.clone(), places);
        Some(())
    }

    fn routine(&mut self, position: usize, slots: &[Slot]) -> Option<()> {
        // A region packs its buffers closer than custom code may assume, and cannot time it.
        let (call, places) = (self.plan.routines[position].as_routine()?, self.places(slots));
        self.count(call.work(), &[call.routine.name()])?;
        if let (Routine::Scatter { add }, &[positions, updates, table]) =
            (call.routine, &places[..])
            && let (count @ ..=MAX_INLINED_UPDATES, false) =
                (call.args[1].elements(), call.args[0].dtype.is_complex())
            && glue::scatter(call, add, 0).iter().all(|kernel| self.can_inline(kernel))
        {
            for update in 0..count {
                let [read, write] = glue::scatter(call, add, update).map(Arc::new);
                let row =
                    self.holdings.vacant(&mut self.draft, call.args[2].bytes() / count as u64);
                self.inline(read, vec![positions, updates, table, row]);
                self.inline(write, vec![positions, row, table]);
            }
            return Some(());
        }
        self.call(self.plan.kernels.len() + position, places, call.inputs().len(), call.work())
    }

    fn branch(&mut self, flag: Register, sides: [BlockId; 2]) -> Option<()> {
        let [then, otherwise, end] = [(); 3].map(|()| self.draft.label());
        let flag = self.registers[&flag];
        self.draft.end(Terminator::Branch { flag, then, otherwise }, then);
        let (holdings, registers) = (self.holdings.clone(), self.registers.clone());
        self.block(sides[0])?;
        let first_end = std::mem::replace(&mut self.draft.current, otherwise);
        let mut first = std::mem::replace(&mut self.holdings, holdings);
        self.registers.clone_from(&registers);
        self.block(sides[1])?;
        self.registers = registers;

        let second_end = std::mem::replace(&mut self.draft.current, first_end);
        for slot in first.differences(&self.holdings) {
            let bytes = first.unshare(&mut self.draft, slot);
            self.joined(bytes)?;
        }
        self.draft.end(Terminator::Jump(end), second_end);
        let bytes = self.holdings.conform(&mut self.draft, &first);
        self.draft.end(Terminator::Jump(end), end);
        self.joined(bytes)
    }

    fn repeat(&mut self, step: &Step) -> Option<()> {
        for slot in Mentions::of(self.plan, step)?.changed {
            if self.holdings.has(slot) {
                let bytes = self.holdings.unshare(&mut self.draft, slot);
                self.joined(bytes)?;
            }
        }
        let (counters, registers) = (self.counters.len(), self.registers.clone());
        if let Step::Repeat { iterations, .. } = *step {
            let counter = self.draft.register(DType::U64);
            self.draft.set(counter, iterations as i64);
            self.counters.push(counter);
        }
        let [head, top, inside, exit] = [(); 4].map(|()| self.draft.label());
        self.draft.end(Terminator::Jump(head), top);
        self.loops += 1;
        let scalars = registers.values().chain(&self.counters).copied();
        let live = self.holdings.places().chain(scalars).collect();
        let mut own = Resumable { number: self.loops, last_inside: self.loops, head, live };
        let (at_head, outer_cost) = (self.holdings.clone(), std::mem::replace(&mut self.cost, 1));
        let siblings = std::mem::take(&mut self.resumable);

        self.depth += 1;
        let (flag, body) = match *step {
            Step::While { test, flag, body } => {
                self.block(test)?;
                (self.registers[&flag], body)
            }
            _ => (self.counters[counters], step.blocks()[0]),
        };
        self.draft.end(Terminator::Branch { flag, then: inside, otherwise: exit }, inside);
        let at_exit = self.holdings.clone();
        self.block(body)?;
        let bytes = self.holdings.conform(&mut self.draft, &at_head);
        self.joined(bytes)?;
        self.depth -= 1;
        for counter in self.counters.split_off(counters) {
            let lower = |body: &mut crate::kernel::Body, it: &[_]| {
                body.with_int(BinaryOp::Subtract, it[0], 1)
            };
            self.draft.compute(counter, &[counter], lower);
        }
        (self.holdings, self.registers) = (at_exit, registers);

        let inner = std::mem::replace(&mut self.resumable, siblings);
        own.last_inside = inner.last().map_or(own.number, |last| last.last_inside);
        let allowed = self.budget.fuel / if self.depth == 0 { 1 } else { SHARES_OF_A_SLICE };
        match *step {
            Step::Repeat { iterations, .. }
                if inner.is_empty() && iterations.saturating_mul(self.cost) <= allowed =>
            {
                self.cost *= iterations;
                self.draft.end(Terminator::Jump(head), exit);
            }
            _ => {
                self.suspension.back_edge(&mut self.draft, &own, self.cost, exit);
                self.resumable.push(own);
            }
        }
        self.suspension.dispatch(&mut self.draft, head, top, &inner);
        self.cost += outer_cost;
        Some(())
    }
}

/// [`Kernel::work`], where `f16` counts for more: inlined code converts it one element at a time.
fn inlined_work(kernel: &Kernel) -> u64 {
    let converts = kernel.values.iter().any(|value| match value.scalar {
        Scalar::Convert(from) => [value.dtype, kernel.value(from).dtype].contains(&DType::F16),
        _ => false,
    });
    kernel.work().saturating_mul(if converts { 8 } else { 1 })
}
