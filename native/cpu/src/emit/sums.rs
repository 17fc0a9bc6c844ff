//! The accumulators of a generated loop's sums, which keep their registers for a whole row.
//!
//! A sum has two chains of a cache line each, to hide the latency of an addition. The lines of a row go to
//! them in turn, except that the last, whose padding is masked, always goes to the second.

use super::assembler::{Assembler, Machine, Operand, Register};
use super::nodes::{Kind, Node, Op};
use crate::simd::CACHE_LINE;

pub(super) struct Sums {
    /// The stream and the addition of each.
    list: Vec<(usize, Op)>,
    /// A temporary, after which come the accumulators.
    temporary: Register,
    /// Vectors in a cache line.
    line: usize,
}

impl Sums {
    /// Takes the registers for a body's sums from the machine.
    pub fn reserve(nodes: &[Node], machine: &mut Machine) -> Self {
        let sum = |node: &Node| match node.kind {
            Kind::Accumulate { stream, add } => Some((stream, add)),
            _ => None,
        };
        let list: Vec<_> = nodes.iter().filter_map(sum).collect();
        let line = CACHE_LINE / machine.vector_bytes;
        machine.vector_registers -= 2 * line * list.len() + usize::from(!list.is_empty());
        Self { list, temporary: machine.vector_registers as Register, line }
    }

    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    fn accumulator(&self, sum: usize, vector: usize) -> Register {
        self.temporary + (1 + 2 * self.line * sum + vector % (2 * self.line)) as Register
    }

    pub fn clear(&self, assembler: &mut dyn Assembler) {
        for at in 0..2 * self.line * self.list.len() {
            let register = self.accumulator(0, 0) + at as Register;
            assembler.apply(Op::Xor, register, &[register], Operand::Register(register));
        }
    }

    /// Adds the terms that are `vector` vectors into a step. The last step of a row has a `mask`.
    pub fn add(
        &self,
        assembler: &mut dyn Assembler,
        stream: usize,
        mut vector: usize,
        mut terms: Register,
        mask: Option<Operand>,
    ) {
        let sum = self.list.iter().position(|it| it.0 == stream).expect("the stream has a sum");
        if let Some(mask @ Operand::Lanes { bytes, .. }) = mask {
            assembler.load(self.temporary, mask, bytes);
            assembler.apply(Op::And, self.temporary, &[self.temporary], Operand::Register(terms));
            (vector, terms) = (vector + self.line, self.temporary);
        }
        let total = self.accumulator(sum, vector);
        assembler.apply(self.list[sum].1, total, &[total], Operand::Register(terms));
    }

    /// Joins the two chains of each sum, and writes them to its stream's row.
    pub fn store(&self, assembler: &mut dyn Assembler, lane_bytes: usize) {
        let bytes = CACHE_LINE / self.line;
        for (sum, &(stream, add)) in self.list.iter().enumerate() {
            assembler.select(stream, lane_bytes);
            for vector in 0..self.line {
                let [even, odd] = [vector, vector + self.line].map(|it| self.accumulator(sum, it));
                assembler.apply(add, even, &[even], Operand::Register(odd));
                assembler.store(Operand::Row(vector * bytes), even, bytes);
            }
        }
    }
}
