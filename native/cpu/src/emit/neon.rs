//! An assembler for the few AArch64 instructions that generated loops use.
//!
//! `x0` is the workspace, `x1` the constants, `x2` counts rows down, `x3` is the lanes in a row and `x4`
//! the current lane. `x5` is the selected stream's row, `x6` its current lane, and `x7` and `v31` are
//! temporaries. `v8` to `v15` would have to be saved, and are not used.

use super::Stream;
use super::assembler::{Assembler, Machine, Operand, Register, Rest};
use super::nodes::{Comparison, Op, Rounding, Shift};

const TEMPORARY: u32 = 31;
const MOVE: u32 = 0x4ea0_1c00; // orr
const WIDEN_HALVES: u32 = 0x2f10_a400; // uxtl .4s

/// The number of one of the allocator's registers.
fn vector(register: Register) -> u32 {
    u32::from(if register < 8 { register } else { register + 8 })
}

#[derive(Default)]
pub(super) struct Neon {
    code: Vec<u8>,
    double: bool,
    selected: Option<usize>,
}

impl Neon {
    fn push(&mut self, word: u32) {
        self.code.extend(word.to_le_bytes());
    }

    /// An instruction with the fields `Rd`, `Rn` and `Rm`.
    fn three(&mut self, opcode: u32, to: u32, first: u32, second: u32) {
        self.push(opcode | second << 16 | first << 5 | to);
    }

    /// A load or a store, whose offset counts in its `size`.
    fn access(&mut self, opcode: u32, register: u32, at: Operand, size: usize) {
        let (mut base, mut offset) = match at {
            Operand::Spilled(offset) => (0, offset),
            Operand::Constant(offset) => (1, offset),
            Operand::Row(offset) => (5, offset),
            Operand::Lanes { bytes, ahead } => (6, bytes * ahead),
            Operand::Register(_) => unreachable!("a register has no address"),
        };
        if offset / size >= 1 << 12 {
            self.push(0x9140_0007 | (offset as u32 >> 12) << 10 | base << 5); // add x7, base, #n, lsl 12
            (base, offset) = (7, offset & 0xfff);
        }
        self.push(opcode | ((offset / size) as u32) << 10 | base << 5 | register);
    }

    /// `ldr` or `str` of a vector register's low 4, 8 or 16 bytes.
    fn transfer(&mut self, register: u32, at: Operand, size: usize, is_load: bool) {
        let store = match size {
            4 => 0xbd00_0000,
            8 => 0xfd00_0000,
            _ => 0x3d80_0000,
        };
        self.access(store | u32::from(is_load) << 22, register, at, size);
    }

    fn load_word(&mut self, register: u32, offset: usize) {
        self.access(0xf940_0000, register, Operand::Spilled(offset), 8);
    }

    /// `b.cond`, from the instruction at `from`.
    fn branch(condition: u32, from: usize, to: usize) -> u32 {
        0x5400_0000 | (((to as i32 - from as i32) >> 2) as u32 & 0x7_ffff) << 5 | condition
    }

    fn jump(&mut self, condition: u32, target: usize) {
        self.push(Self::branch(condition, self.code.len(), target));
    }

    /// A shift by a constant, whose `amount` also encodes the width of a lane.
    fn shift(&mut self, opcode: u32, amount: u32, to: u32, from: u32) {
        self.three(opcode, to, from, amount);
    }

    /// The instruction takes a signed byte, so a greater count saturates to 127 first.
    fn shift_by(&mut self, shift: Shift, to: u32, [x, count]: [u32; 2]) {
        let (bits, size) = (32 << u32::from(self.double), (2 + u32::from(self.double)) << 22);
        self.shift(0x6f00_7400, 2 * bits - 7, TEMPORARY, count); // uqshl
        self.shift(0x6f00_0400, bits + 7, TEMPORARY, TEMPORARY); // ushr
        if shift != Shift::Left {
            self.three(0x6e20_b800 | size, TEMPORARY, TEMPORARY, 0); // neg
        }
        let opcode = if shift == Shift::Arithmetic { 0x4e20_4400 } else { 0x6e20_4400 }; // sshl, ushl
        self.three(opcode | size, to, x, TEMPORARY);
    }

    /// An instruction that also reads its result's register, as a copy of `kept`.
    fn accumulate(&mut self, opcode: u32, to: u32, kept: u32, [first, second]: [u32; 2]) {
        let own = if to != kept && (to == first || to == second) { TEMPORARY } else { to };
        if own != kept {
            self.three(MOVE, own, kept, kept);
        }
        self.three(opcode, own, first, second);
        if own != to {
            self.three(MOVE, to, own, own);
        }
    }

    /// The opcode of an op that is one instruction.
    fn plain(&self, op: Op) -> u32 {
        let (float, int) = (u32::from(self.double) << 22, (2 + u32::from(self.double)) << 22);
        let unsigned = |is_signed: bool| u32::from(!is_signed) << 29;
        match op {
            Op::Add => 0x4e20_d400 | float,
            Op::Subtract => 0x4ea0_d400 | float,
            Op::Multiply => 0x6e20_dc00 | float,
            Op::Divide => 0x6e20_fc00 | float,
            Op::Min => 0x4ea0_f400 | float,
            Op::Max => 0x4e20_f400 | float,
            Op::Sqrt => 0x6ea1_f800 | float,
            Op::Round(Rounding::Even) => 0x4e21_8800 | float,
            Op::Round(Rounding::Down) => 0x4e21_9800 | float,
            Op::Round(Rounding::Up) => 0x4ea1_8800 | float,
            Op::Compare(Comparison::Equal) => 0x4e20_e400 | float,
            Op::Compare(Comparison::Less) => 0x6ea0_e400 | float, // fcmgt
            Op::Compare(Comparison::LessEqual) => 0x6e20_e400 | float, // fcmge
            Op::Compare(Comparison::IntEqual) => 0x6e20_8c00 | int,
            Op::Compare(Comparison::IntGreater) => 0x4e20_3400 | int,
            Op::IntToFloat => 0x4e21_d800,
            Op::IntAdd => 0x4e20_8400 | int,
            Op::IntSubtract => 0x6e20_8400 | int,
            Op::IntMultiply => 0x4e20_9c00 | int,
            Op::IntMin { is_signed } => 0x4e20_6c00 | int | unsigned(is_signed),
            Op::IntMax { is_signed } => 0x4e20_6400 | int | unsigned(is_signed),
            Op::And | Op::MaskAnd => 0x4e20_1c00,
            Op::Or | Op::MaskOr => MOVE,
            Op::Xor => 0x6e20_1c00,
            Op::FromHalves => 0x0e21_7800, // fcvtl
            Op::ToHalves => 0x0e21_6800,   // fcvtn
            Op::UnpackHalves => WIDEN_HALVES,
            Op::Pack(_) => 0x0e61_2800, // xtn .4h
            _ => unreachable!("{op:?} has a form of its own"),
        }
    }
}

impl Assembler for Neon {
    fn machine(&self) -> Machine {
        Machine {
            vector_bytes: 16,
            vector_registers: 23,
            mask_registers: 0,
            has_memory_operands: false,
            has_ieee_extremes: true,
        }
    }

    fn code(&self) -> &[u8] {
        &self.code
    }

    fn each_row(
        &mut self,
        streams: usize,
        lane_bytes: usize,
        row: &mut dyn FnMut(&mut dyn Assembler),
    ) {
        self.double = lane_bytes == 8;
        self.push(0xd503_245f); // bti c
        let top = self.code.len();
        self.push(0xd280_0004); // mov x4, #0
        row(self);
        for at in (0..streams).map(|stream| stream * size_of::<Stream>()) {
            self.load_word(5, at);
            self.load_word(6, at + std::mem::offset_of!(Stream, row_stride));
            self.three(0x8b00_0000, 5, 5, 6); // add
            self.access(0xf900_0000, 5, Operand::Spilled(at), 8); // str
        }
        self.push(0xf100_0442); // subs x2, x2, #1
        self.jump(1, top); // b.ne
        self.push(0xd65f_03c0); // ret
    }

    fn while_lanes(&mut self, lanes: u8, rest: Rest, step: &mut dyn FnMut(&mut dyn Assembler)) {
        let [lanes, needed] = [lanes, lanes + rest.reserved()].map(|it| u32::from(it) << 10);
        let compare = |code: &mut Self| {
            code.push(0x9100_0087 | needed); // add x7, x4, #n
            code.push(0xeb03_00ff); // cmp x7, x3
        };
        compare(self);
        self.push(0);
        let top = self.code.len();
        self.selected = None;
        step(self);
        self.push(0x9100_0084 | lanes); // add x4, x4, #n
        compare(self);
        self.jump(9, top); // b.ls
        let skip = Self::branch(8, top - 4, self.code.len()); // b.hi
        self.code[top - 4..top].copy_from_slice(&skip.to_le_bytes());
        self.selected = None;
        if rest == Rest::Overlapped {
            self.push(0xeb03_009f); // cmp x4, x3
            self.push(0xd100_0064 | lanes); // sub x4, x3, #n
            self.jump(3, top); // b.lo
        }
    }

    fn select(&mut self, stream: usize, bytes: usize) {
        if self.selected.replace(stream) != Some(stream) {
            self.load_word(5, stream * size_of::<Stream>());
            self.three(0x8b00_0000 | bytes.ilog2() << 10, 6, 5, 4); // add x6, x5, x4, lsl #n
        }
    }

    fn load(&mut self, to: Register, from: Operand, bytes: usize) {
        let to = vector(to);
        self.transfer(to, from, 4 * bytes.min(4), true);
        if bytes == 1 {
            self.three(0x2f08_a400, to, to, 0); // uxtl .8h
        }
        if bytes < 4 {
            self.three(WIDEN_HALVES, to, to, 0);
        }
    }

    fn store(&mut self, to: Operand, from: Register, bytes: usize) {
        self.transfer(vector(from), to, bytes, false);
    }

    fn move_mask(&mut self, _: Register, _: usize, _: bool) {
        unreachable!("there is no mask register")
    }

    fn prefetch(&mut self, at: Operand) {
        self.access(0xf980_0000, 2, at, 8); // prfm pldl2keep
    }

    fn apply(&mut self, op: Op, to: Register, first: &[Register], last: Operand) {
        let Operand::Register(last) = last else { unreachable!("operands are in registers") };
        let (to, last, bits) = (vector(to), vector(last), 32 << u32::from(self.double));
        let first: smallvec::SmallVec<[u32; 2]> = first.iter().map(|&it| vector(it)).collect();
        match (op, &first[..]) {
            (Op::Fma, &[x, y]) => {
                self.accumulate(0x4e20_cc00 | u32::from(self.double) << 22, to, last, [x, y])
            } // fmla
            (Op::Select, &[flags, no]) if to == no => self.three(0x6ea0_1c00, to, last, flags), // bit
            (Op::Select, &[flags, no]) if to == last => self.three(0x6ee0_1c00, to, no, flags), // bif
            (Op::Select, &[flags, no]) => self.accumulate(0x6e60_1c00, to, flags, [last, no]), // bsl
            (Op::Shift(shift, count), []) => match shift {
                Shift::Left => self.shift(0x4f00_5400, bits + u32::from(count), to, last),
                Shift::Right => self.shift(0x6f00_0400, 2 * bits - u32::from(count), to, last),
                Shift::Arithmetic => self.shift(0x4f00_0400, 2 * bits - u32::from(count), to, last),
            },
            (Op::ShiftBy(shift), &[x]) => self.shift_by(shift, to, [x, last]),
            (Op::Compare(Comparison::Less | Comparison::LessEqual), &[x]) => {
                self.three(self.plain(op), to, last, x)
            }
            (_, &[x]) => self.three(self.plain(op), to, x, last),
            _ => self.three(self.plain(op), to, last, 0),
        }
        if op == Op::Pack(1) {
            self.three(0x0e21_2800, to, to, 0); // xtn .8b
        }
    }
}
