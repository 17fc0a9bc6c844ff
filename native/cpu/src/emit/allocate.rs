//! Unrolling, and register allocation by Belady's rule, which suits straight-line code.
//!
//! Each node is emitted for several vectors before the next, so that long dependency chains
//! overlap. When registers run out, the value whose next use is furthest is spilled to the
//! workspace. A spilled value, like a constant, is a memory operand where the instruction allows.

use smallvec::SmallVec;

use super::encode::{Assembler, Opcode, Operand, Register, VECTOR_BYTES};
use super::nodes::{Id, Kind, Node, Nodes};
use super::{Body, Stream};
use crate::simd::{CACHE_LINE, CHUNK};

const REGISTERS: usize = 16;

/// The vectors in a step of a loop. Derived: four chains cover the latency of an FMA.
const MAX_UNROLL: usize = 4;
/// A body with more live values is unrolled half as far, to spill less. Guessed.
const MAX_LIVE_FOR_FULL_UNROLL: usize = 6;

/// For each node, the later ones that read it and that a store needs, in order.
type Readers = Vec<SmallVec<[Id; 2]>>;

/// Writes a body's function, and gives the size of its workspace.
pub(super) fn function(assembler: &mut Assembler, nodes: &Nodes, body: &Body) -> usize {
    let list = &nodes.list[..];
    let (order, readers) = live_nodes(list);
    let lanes = VECTOR_BYTES / body.lane_bytes;
    let copies = if max_live(list, &order, &readers) <= MAX_LIVE_FOR_FULL_UNROLL {
        MAX_UNROLL
    } else {
        MAX_UNROLL / 2
    };
    let spills = (body.streams * size_of::<Stream>()).next_multiple_of(VECTOR_BYTES);
    let mut workspace = spills;
    assembler.each_row(body.streams, |assembler| {
        // Longer steps may leave a chunk over.
        let rest = (copies * lanes > CHUNK).then_some(CHUNK / lanes);
        for copies in [copies].into_iter().chain(rest) {
            let is_last = copies * lanes <= CHUNK;
            assembler.while_lanes((copies * lanes) as u8, is_last, |assembler| {
                let mut step = Step {
                    assembler,
                    list,
                    readers: &readers,
                    body,
                    copies,
                    now: (0, 0),
                    holders: [None; REGISTERS],
                    places: vec![[Place::default(); MAX_UNROLL]; list.len()],
                    workspace: spills,
                };
                order.iter().for_each(|&id| step.node(id));
                workspace = workspace.max(step.workspace);
            });
        }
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
    assembler: &'a mut Assembler,
    list: &'a [Node],
    readers: &'a Readers,
    body: &'a Body,
    copies: usize,
    /// What the current instruction computes.
    now: Value,
    holders: [Option<Value>; REGISTERS],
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
        let ahead = self.now.1 * VECTOR_BYTES / self.body.lane_bytes;
        match (kind, operands) {
            (Kind::Load { stream, bytes, repeats }, _) => {
                let opcode = match bytes {
                    1 => Opcode::packed(2, 0x31, false), // vpmovzxbd
                    2 => Opcode::packed(2, 0x33, false), // vpmovzxwd
                    _ => Opcode::LOAD,
                };
                let from = if repeats { Operand::Row } else { Operand::Lanes { bytes, ahead } };
                let to = self.result(&[]);
                self.assembler.select(stream);
                self.assembler.vector(opcode, to, 0, from);
            }
            (Kind::Store { stream, bytes }, &[x]) => {
                let (from, size) = (self.register(x), bytes * VECTOR_BYTES / self.body.lane_bytes);
                self.assembler.select(stream);
                self.assembler.store(Operand::Lanes { bytes, ahead }, from, size);
                self.release(operands);
            }
            (Kind::Prefetch { stream, bytes }, _) => {
                if (ahead * bytes).is_multiple_of(CACHE_LINE) {
                    self.assembler.select(stream);
                    self.assembler.prefetch(bytes, ahead);
                }
            }
            (Kind::Unary { opcode, immediate }, &[x]) => {
                let (x, to) = (self.operand(x), self.result(operands));
                self.assembler.vector(opcode, to, 0, x);
                self.assembler.code.extend(immediate);
            }
            (Kind::Binary { opcode, immediate, commutes }, &[x, y]) => {
                let (x, y) = if commutes && !self.in_register(x) { (y, x) } else { (x, y) };
                let (x, y, to) = (self.register(x), self.operand(y), self.result(operands));
                self.assembler.vector(opcode, to, x, y);
                self.assembler.code.extend(immediate);
            }
            (Kind::Shift { opcode, extension, count }, &[x]) => {
                let (x, to) = (self.register(x), self.result(operands));
                self.assembler.vector(opcode, extension, to, Operand::Register(x));
                self.assembler.code.push(count);
            }
            (Kind::Blend(opcode), &[mask, yes, no]) => {
                let (mask, no) = (self.register(mask), self.register(no));
                let (yes, to) = (self.operand(yes), self.result(operands));
                self.assembler.vector(opcode, to, no, yes);
                self.assembler.code.push(mask << 4);
            }
            (Kind::Fma, &[x, y, z]) => self.fma(x, y, z),
            _ => unreachable!("{kind:?} with {} operands", operands.len()),
        }
    }

    /// The instruction overwrites an operand: one that ends here, or else a copy of the addend.
    fn fma(&mut self, x: Value, y: Value, z: Value) {
        let operands = [x, y, z];
        let is_spent = |value| self.in_register(value) && self.is_last_use(value);
        let (x, y) = if is_spent(y) || !self.in_register(x) { (y, x) } else { (x, y) };
        let (byte, overwritten, second, last) = match (is_spent(x), self.in_register(z)) {
            (true, true) => (0x98, x, z, y),  // vfmadd132
            (true, false) => (0xa8, x, y, z), // vfmadd213
            (false, _) => (0xb8, z, x, y),    // vfmadd231
        };
        let is_free = is_spent(overwritten);
        let second = self.register(second);
        let to = if is_free {
            self.register(overwritten)
        } else {
            let copy = self.free_register();
            self.assembler.vector(Opcode::LOAD, copy, 0, self.operand(overwritten));
            copy
        };
        let opcode = Opcode::packed(2, byte, self.body.lane_bytes == 8);
        self.assembler.vector(opcode, to, second, self.operand(last));
        self.release(&operands);
        self.hold(self.now, to);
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
            (_, Kind::Constant(at)) => Operand::Constant(at * VECTOR_BYTES),
            _ => unreachable!("a value is read after its end"),
        }
    }

    fn register(&mut self, value: Value) -> Register {
        let from = self.operand(value);
        if let Operand::Register(register) = from {
            return register;
        }
        let register = self.free_register();
        self.assembler.vector(Opcode::LOAD, register, 0, from);
        self.hold(value, register)
    }

    /// A register for the current result, which may be that of an operand that ends here.
    fn result(&mut self, operands: &[Value]) -> Register {
        self.release(operands);
        let register = self.free_register();
        self.hold(self.now, register)
    }

    fn hold(&mut self, value: Value, register: Register) -> Register {
        self.holders[usize::from(register)] = Some(value);
        self.places[value.0][value.1].register = Some(register);
        register
    }

    fn release(&mut self, operands: &[Value]) {
        for &value in operands {
            if self.is_last_use(value)
                && let Some(register) = self.places[value.0][value.1].register.take()
            {
                self.holders[usize::from(register)] = None;
            }
        }
    }

    /// Spills if it must. It never evicts an operand of the current instruction, whose next use is
    /// now.
    fn free_register(&mut self) -> Register {
        if let Some(free) = self.holders.iter().position(Option::is_none) {
            return free as Register;
        }
        let urgency = |&at: &usize| self.holders[at].and_then(|value| self.next_use(value));
        let register = (0..self.holders.len()).max_by_key(urgency).expect("there are registers");
        let (id, copy) = self.holders[register].take().expect("none is free");
        let place = &mut self.places[id][copy];
        place.register = None;
        if place.spilled.is_none() && !matches!(self.list[id].kind, Kind::Constant(_)) {
            place.spilled = Some(self.workspace as u32);
            self.assembler.store(
                Operand::Spilled(self.workspace),
                register as Register,
                VECTOR_BYTES,
            );
            self.workspace += VECTOR_BYTES;
        }
        register as Register
    }
}
