//! Unrolling, and register allocation by Belady's rule, which suits straight-line code.
//!
//! Each node is emitted for several vectors before the next, so that long dependency chains
//! overlap. When registers run out, the value whose next use is furthest is spilled to the
//! workspace. A spilled value, like a constant, is a memory operand where the instruction allows.

use smallvec::SmallVec;

use super::assembler::{Assembler, Machine, Operand, Register, Rest};
use super::nodes::{Id, Kind, Node, Nodes, Op};
use super::sums::Sums;
use super::{Body, Stream};
use crate::simd::{CACHE_LINE, CHUNK};

/// The vectors in a step of a loop. Derived: four chains cover the latency of an FMA.
const MAX_UNROLL: usize = 4;
/// A body with more live values for each 16 registers is unrolled half as far, to spill less. Guessed.
const MAX_LIVE_FOR_FULL_UNROLL: usize = 6;

/// For each node, the later ones that read it and that a store needs, in order.
type Readers = Vec<SmallVec<[Id; 2]>>;

/// Writes a body's function, and gives the size of its workspace.
pub(super) fn function(assembler: &mut dyn Assembler, nodes: &Nodes, body: &Body) -> usize {
    let (list, mut machine) = (&nodes.list[..], nodes.machine);
    let (order, readers) = live_nodes(list);
    let sums = Sums::reserve(list, &mut machine);
    let lanes = machine.vector_bytes / body.lane_bytes;
    let most_live = MAX_LIVE_FOR_FULL_UNROLL * nodes.machine.vector_registers / 16;
    let copies =
        if max_live(list, &order, &readers) <= most_live { MAX_UNROLL } else { MAX_UNROLL / 2 };
    let spills = (body.streams * size_of::<Stream>()).next_multiple_of(machine.vector_bytes);
    let mut workspace = spills;
    let mut step = |assembler: &mut dyn Assembler, vectors: usize, is_tail: bool| {
        for first in (0..vectors).step_by(copies) {
            let mut step = Step {
                assembler,
                machine,
                list,
                readers: &readers,
                body,
                sums: &sums,
                is_tail,
                first,
                copies: copies.min(vectors),
                now: (0, 0),
                holders: [machine.vector_registers, machine.mask_registers]
                    .map(|it| vec![None; it]),
                places: vec![[Place::default(); MAX_UNROLL]; list.len()],
                workspace: spills,
            };
            order.iter().for_each(|&id| step.node(id));
            workspace = workspace.max(step.workspace);
        }
    };
    assembler.each_row(body.streams, body.lane_bytes, &mut |assembler| {
        let mut repeat = |assembler: &mut dyn Assembler, vectors: usize, rest, is_tail| {
            assembler
                .while_lanes((vectors * lanes) as u8, rest, &mut |it| step(it, vectors, is_tail))
        };
        if sums.is_empty() {
            // Longer steps may leave a chunk over.
            if copies * lanes > CHUNK {
                repeat(assembler, copies, Rest::Reserved(0), false);
            }
            return repeat(assembler, copies.min(CHUNK / lanes), Rest::Overlapped, false);
        }
        let line = CACHE_LINE / machine.vector_bytes;
        sums.clear(assembler);
        for vectors in (copies > 2 * line).then_some(copies).into_iter().chain([2 * line, line]) {
            repeat(assembler, vectors, Rest::Reserved((line * lanes) as u8), false);
        }
        repeat(assembler, line, Rest::Reserved(0), true);
        sums.store(assembler, body.lane_bytes);
    });
    workspace
}

/// Dead code elimination: the nodes that an effect needs, in order, and the readers of each.
fn live_nodes(list: &[Node]) -> (Vec<Id>, Readers) {
    let (mut order, mut readers) =
        (Vec::with_capacity(list.len()), vec![SmallVec::new(); list.len()]);
    for (id, node) in list.iter().enumerate().rev() {
        readers[id].reverse();
        let is_needed = !readers[id].is_empty() || node.kind.has_effect();
        if is_needed && !matches!(node.kind, Kind::Constant(_)) {
            node.operands.iter().for_each(|&operand| readers[operand].push(id));
            order.push(id);
        }
    }
    order.reverse();
    (order, readers)
}

/// Whether one vector of the node serves all copies.
fn is_shared(node: &Node) -> bool {
    matches!(node.kind, Kind::Constant(_) | Kind::Load { repeats: true, .. })
}

fn max_live(list: &[Node], order: &[Id], readers: &Readers) -> usize {
    let mut ends: Vec<Id> = Vec::new();
    let alive = order.iter().filter(|&&id| !is_shared(&list[id])).map(|&id| {
        ends.retain(|&end| end > id);
        ends.extend(readers[id].last());
        ends.len()
    });
    alive.max().unwrap_or(0)
}

/// A node, and which of its copies.
type Value = (Id, usize);

#[derive(Clone, Copy, Default)]
struct Place {
    register: Option<Register>,
    /// Where in the workspace it has been saved.
    spilled: Option<u32>,
}

/// One step of a loop, as it is being written.
struct Step<'a> {
    assembler: &'a mut dyn Assembler,
    machine: Machine,
    list: &'a [Node],
    readers: &'a Readers,
    body: &'a Body,
    sums: &'a Sums,
    /// Whether it is the last cache line of a row that is summed.
    is_tail: bool,
    /// How many vectors past the current lane it starts.
    first: usize,
    copies: usize,
    /// What the current instruction computes.
    now: Value,
    /// The vector registers, and the mask registers.
    holders: [Vec<Option<Value>>; 2],
    places: Vec<[Place; MAX_UNROLL]>,
    /// Where the spilled vectors end so far.
    workspace: usize,
}

impl Step<'_> {
    fn node(&mut self, id: Id) {
        let node = &self.list[id];
        for copy in 0..if is_shared(node) { 1 } else { self.copies } {
            self.now = (id, copy);
            let value = |&id: &Id| (id, if is_shared(&self.list[id]) { 0 } else { copy });
            let operands: SmallVec<[Value; 3]> = node.operands.iter().map(value).collect();
            self.instruction(node.kind, &operands);
        }
    }

    fn instruction(&mut self, kind: Kind, operands: &[Value]) {
        let lanes = self.machine.vector_bytes / self.body.lane_bytes;
        let vector = self.first + self.now.1;
        let ahead = vector * lanes;
        match kind {
            Kind::Load { stream, bytes, repeats } => {
                let from = if repeats { Operand::Row(0) } else { Operand::Lanes { bytes, ahead } };
                let to = self.free_register(self.now);
                self.hold(self.now, to);
                self.assembler.select(stream, bytes);
                self.assembler.load(to, from, bytes);
            }
            Kind::Store { stream, bytes } => {
                let from = self.register(operands[0]);
                self.assembler.select(stream, bytes);
                self.assembler.store(Operand::Lanes { bytes, ahead }, from, bytes * lanes);
                self.release(operands);
            }
            Kind::Prefetch { stream, bytes } => {
                if (ahead * bytes).is_multiple_of(CACHE_LINE) {
                    self.assembler.select(stream, bytes);
                    self.assembler.prefetch(Operand::Lanes { bytes, ahead });
                }
            }
            Kind::Accumulate { stream, .. } => {
                let (terms, bytes) = (self.register(operands[0]), self.body.lane_bytes);
                let mask = self.is_tail.then(|| {
                    self.assembler.select(self.body.streams - 1, bytes);
                    Operand::Lanes { bytes, ahead }
                });
                self.sums.add(self.assembler, stream, vector, terms, mask);
                self.release(operands);
            }
            Kind::Apply(op) => self.apply(op, operands.into()),
            Kind::Constant(_) => unreachable!("a constant is loaded where it is used"),
        }
    }

    fn apply(&mut self, op: Op, mut operands: SmallVec<[Value; 3]>) {
        if op.commutes() && !self.in_register(operands[0]) {
            operands.swap(0, 1);
        }
        let (&last, first) = operands.split_last().expect("an op has an operand");
        let first: SmallVec<[Register; 2]> = first.iter().map(|&it| self.register(it)).collect();
        // With registers to spare, one load serves all copies.
        let is_worth_loading =
            self.machine.vector_registers > 16 && self.copies > 1 && is_shared(&self.list[last.0]);
        let last =
            match self.machine.has_memory_operands && op.takes_memory() && self.class(last) == 0 {
                true if !is_worth_loading => self.operand(last),
                _ => Operand::Register(self.register(last)),
            };
        let mut wanted = op.overwritten().iter().map(|&at| operands[at]);
        let spent =
            wanted.find(|&it| self.class(it) == 0 && self.in_register(it) && self.is_last_use(it));
        let spent = spent.map(|it| self.register(it));
        self.release(&operands);
        let to = spent.unwrap_or_else(|| self.free_register(self.now));
        self.hold(self.now, to);
        self.assembler.apply(op, to, &first, last);
    }

    /// The position of its kind of register in [`Step::holders`].
    fn class(&self, (id, _): Value) -> usize {
        let is_mask = matches!(self.list[id].kind, Kind::Apply(op) if op.gives_mask());
        usize::from(is_mask && self.machine.mask_registers > 0)
    }

    fn in_register(&self, (id, copy): Value) -> bool {
        self.places[id][copy].register.is_some()
    }

    /// Whether the current instruction is the last to read one of its operands.
    fn is_last_use(&self, (id, _): Value) -> bool {
        self.readers[id].last() == Some(&self.now.0)
            && (!is_shared(&self.list[id]) || self.now.1 + 1 == self.copies)
    }

    /// The next instruction to read a value, which may be the current one.
    fn next_use(&self, (id, copy): Value) -> Option<Value> {
        let uses = self.readers[id].iter().map(|&reader| match is_shared(&self.list[id]) {
            true => (reader, if reader == self.now.0 { self.now.1 } else { 0 }),
            false => (reader, copy),
        });
        uses.into_iter().find(|&at| at >= self.now)
    }

    fn operand(&self, (id, copy): Value) -> Operand {
        match (self.places[id][copy], self.list[id].kind) {
            (Place { register: Some(register), .. }, _) => Operand::Register(register),
            (Place { spilled: Some(offset), .. }, _) => Operand::Spilled(offset as usize),
            (_, Kind::Constant(at)) => Operand::Constant(at * self.machine.vector_bytes),
            _ => unreachable!("a value is read after its end"),
        }
    }

    fn register(&mut self, value: Value) -> Register {
        let from = self.operand(value);
        if let Operand::Register(register) = from {
            return register;
        }
        let register = self.free_register(value);
        match (self.class(value), from) {
            (1, Operand::Spilled(offset)) => self.assembler.move_mask(register, offset, false),
            _ => self.assembler.load(register, from, self.body.lane_bytes),
        }
        self.hold(value, register);
        register
    }

    fn hold(&mut self, value: Value, register: Register) {
        let class = self.class(value);
        self.holders[class][usize::from(register)] = Some(value);
        self.places[value.0][value.1].register = Some(register);
    }

    fn release(&mut self, operands: &[Value]) {
        for &value in operands {
            if self.is_last_use(value)
                && let Some(register) = self.places[value.0][value.1].register.take()
            {
                let class = self.class(value);
                self.holders[class][usize::from(register)] = None;
            }
        }
    }

    /// A register for `value`, spilling if it must. It never evicts an operand of the current
    /// instruction, whose next use is now.
    fn free_register(&mut self, value: Value) -> Register {
        let class = self.class(value);
        let holders = &self.holders[class];
        if let Some(free) = holders.iter().position(Option::is_none) {
            return free as Register;
        }
        let urgency = |&at: &usize| holders[at].and_then(|value| self.next_use(value));
        let at = (0..holders.len()).max_by_key(urgency).expect("there are registers");
        let ((id, copy), register) =
            (self.holders[class][at].take().expect("none is free"), at as Register);
        let place = &mut self.places[id][copy];
        place.register = None;
        if place.spilled.is_none() && !matches!(self.list[id].kind, Kind::Constant(_)) {
            place.spilled = Some(self.workspace as u32);
            match class {
                0 => self.assembler.store(
                    Operand::Spilled(self.workspace),
                    register,
                    self.machine.vector_bytes,
                ),
                _ => self.assembler.move_mask(register, self.workspace, true),
            }
            self.workspace += self.machine.vector_bytes;
        }
        register
    }
}
