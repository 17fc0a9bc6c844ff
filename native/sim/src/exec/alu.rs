//! Runs a register-to-register op, and tracks which lanes of its result are initialised.
//!
//! Computing with an uninitialised register is no fault, since compilers do so on paths whose
//! results are dropped. The fault comes when such a value is stored, addresses memory or branches.

use super::program::{Alu, Definedness};
use super::registers::Registers;
use super::{LANES, lanes};

impl Alu {
    #[inline(always)]
    pub fn run(&self, registers: &mut Registers, mask: u32) {
        let defined = self.defined_lanes(registers);
        match self.kernel {
            Some(kernel) => kernel.run(registers, self, mask),
            None => self.run_each_lane(registers, mask),
        }
        registers.define(self.target, mask, defined);
    }

    #[inline(always)]
    fn defined_lanes(&self, registers: &Registers) -> u32 {
        let defined = |index: usize| registers.defined(self.sources[index]);
        let predicate = |index: usize| registers.predicate(self.sources[index]);
        let (a, b, c) = (defined(0), defined(1), defined(2));
        if self.definedness == Definedness::All {
            return a & b & c & defined(3);
        }
        match self.definedness {
            Definedness::Selected => c & (a & predicate(2) | b & !predicate(2)),
            Definedness::SettledBy(true) => a & b | a & predicate(0) | b & predicate(1),
            Definedness::SettledBy(false) => a & b | a & !predicate(0) | b & !predicate(1),
            Definedness::All | Definedness::Either => a | b,
        }
    }

    #[inline(never)]
    pub fn run_each_lane(&self, registers: &mut Registers, mask: u32) {
        let meaning = &self.meaning;
        let mut operands = [[0; 4]; LANES];
        for (index, ty) in meaning.operands.iter().enumerate() {
            for (operands, raw) in operands.iter_mut().zip(registers.read(self.sources[index])) {
                operands[index] = ty.extend(raw);
            }
        }
        let mut results = [0; LANES];
        for lane in lanes(mask) {
            results[lane] = meaning.result.extend((meaning.scalar)(operands[lane]));
        }
        registers.write(self.target, mask, &results);
    }
}
