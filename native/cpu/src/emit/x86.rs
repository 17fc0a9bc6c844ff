//! An assembler for the few x86-64 instructions that generated loops use: AVX2 in the VEX encoding, or
//! AVX-512 in the EVEX one, with the same opcodes.
//!
//! A loop is a System V function: `rdi` is the workspace, `rsi` the constants, `rdx` counts rows down,
//! `rcx` is the lanes in a row, `r8` the current lane, and `rax` a stream's address or a temporary.

use super::Stream;
use super::assembler::{Assembler, Machine, Operand, Register, Rest};
use super::nodes::{Comparison, Op, Rounding, Shift};

#[derive(Clone, Copy)]
struct Opcode {
    /// 0 to 2 for no implied prefix, `66` and `F3`.
    prefix: u8,
    /// 1 to 3 for the escapes `0F`, `0F 38` and `0F 3A`.
    map: u8,
    byte: u8,
    /// The bit `W`.
    wide: bool,
}

impl Opcode {
    const LOAD: Self = Self::float(0x10, false);
    const STORE: Self = Self::float(0x11, false);

    /// One of the pairs that end in `ps` and `pd`.
    const fn float(byte: u8, double: bool) -> Self {
        Self { prefix: double as u8, map: 1, byte, wide: double }
    }

    const fn packed(map: u8, byte: u8, wide: bool) -> Self {
        Self { prefix: 1, map, byte, wide }
    }
}

/// An instruction's operands, by the fields that hold them. An unused `vvvv` is 0.
#[derive(Clone, Copy)]
struct Fields {
    reg: Register,
    vvvv: Register,
    rm: Operand,
}

fn fields(reg: Register, vvvv: Register, rm: Operand) -> Fields {
    Fields { reg, vvvv, rm }
}

/// `k0` cannot be a write mask, so the allocator's mask registers start at `k1`.
fn mask(register: Register) -> Register {
    register + 1
}

pub(super) struct X86 {
    code: Vec<u8>,
    is_avx512: bool,
    double: bool,
    /// The stream whose address is in `rax`.
    selected: Option<usize>,
}

impl X86 {
    pub fn new(is_avx512: bool) -> Self {
        Self { code: Vec::new(), is_avx512, double: false, selected: None }
    }

    /// An instruction on whole vectors.
    fn vector(&mut self, opcode: Opcode, fields: Fields) {
        let bytes = self.machine().vector_bytes;
        self.sized(opcode, fields, [bytes; 2], 0);
    }

    /// `length` is that of the vectors, and `touched` that of a memory operand. `mask` is the write mask.
    fn sized(
        &mut self,
        opcode: Opcode,
        fields: Fields,
        [length, touched]: [usize; 2],
        mask: Register,
    ) {
        if !self.is_avx512 {
            return self.vex(opcode, length == 32, fields);
        }
        let (Opcode { prefix, map, byte, wide }, Fields { reg, vvvv, rm }) = (opcode, fields);
        let high = match rm {
            Operand::Register(register) => register >> 3,
            Operand::Lanes { .. } => 2,
            _ => 0,
        };
        let extensions = (reg >> 3 & 1) << 3 | high << 1 | reg >> 4;
        self.code.extend([
            0x62,
            !extensions << 4 | map,
            u8::from(wide) << 7 | (!vvvv & 15) << 3 | 4 | prefix,
            (length.ilog2() as u8 - 4) << 5 | (!vvvv >> 4 & 1) << 3 | mask,
            byte,
        ]);
        self.operand(reg, rm, touched);
    }

    fn vex(&mut self, opcode: Opcode, long: bool, Fields { reg, vvvv, rm }: Fields) {
        let Opcode { prefix, map, byte, wide } = opcode;
        let high_index = matches!(rm, Operand::Lanes { .. });
        let high_base = matches!(rm, Operand::Register(8..));
        let low_reg = u8::from(reg < 8) << 7;
        let tail = (!vvvv & 15) << 3 | u8::from(long) << 2 | prefix;
        // The first map's instructions ignore `W`.
        if map == 1 && !(high_index || high_base) {
            self.code.extend([0xc5, low_reg | tail, byte]);
        } else {
            let head = low_reg | u8::from(!high_index) << 6 | u8::from(!high_base) << 5 | map;
            self.code.extend([0xc4, head, u8::from(wide && map > 1) << 7 | tail, byte]);
        }
        self.operand(reg, rm, 1);
    }

    /// ModRM and what follows. A displacement of one byte counts in `unit`s.
    fn operand(&mut self, reg: Register, rm: Operand, unit: usize) {
        let field = (reg & 7) << 3;
        let (base, index, offset) = match rm {
            Operand::Register(register) => return self.code.push(0xc0 | field | register & 7),
            Operand::Spilled(offset) => (7, None, offset),
            Operand::Constant(offset) => (6, None, offset),
            Operand::Row(offset) => (0, None, offset),
            Operand::Lanes { bytes, ahead } => (4, Some((bytes.ilog2() as u8) << 6), ahead * bytes),
        };
        let is_short = offset.is_multiple_of(unit) && offset / unit < 128;
        self.code.push(if is_short { 0x40 } else { 0x80 } | field | base);
        self.code.extend(index);
        match is_short {
            true => self.code.push((offset / unit) as u8),
            false => self.code.extend((offset as u32).to_le_bytes()),
        }
    }

    /// An instruction between `rax` and a word of the workspace.
    fn with_word(&mut self, opcode: u8, offset: usize) {
        self.code.extend([0x48, opcode]);
        self.operand(0, Operand::Spilled(offset), 1);
    }

    fn jump(&mut self, condition: u8, target: usize) {
        self.code.extend([0x0f, condition]);
        let distance = target as i32 - (self.code.len() + 4) as i32;
        self.code.extend(distance.to_le_bytes());
    }

    /// The opcode and the immediate of an op that is one instruction, of the form `to, [first,] last`.
    fn plain(&self, op: Op) -> (Opcode, Option<u8>) {
        let double = self.double;
        let float = |byte| Opcode::float(byte, double);
        let round = Opcode::packed(3, 0x08 + u8::from(double), double && self.is_avx512);
        let opcode = match op {
            Op::Add => float(0x58),
            Op::Multiply => float(0x59),
            Op::Subtract => float(0x5c),
            Op::Min => float(0x5d),
            Op::Divide => float(0x5e),
            Op::Max => float(0x5f),
            Op::Sqrt => float(0x51),
            // The high bit suppresses the precision exception.
            Op::Round(Rounding::Even) => return (round, Some(8)),
            Op::Round(Rounding::Down) => return (round, Some(9)),
            Op::Round(Rounding::Up) => return (round, Some(10)),
            Op::Compare(Comparison::Equal) => return (float(0xc2), Some(0)),
            Op::Compare(Comparison::Less) => return (float(0xc2), Some(1)),
            Op::Compare(Comparison::LessEqual) => return (float(0xc2), Some(2)),
            Op::Compare(Comparison::IntEqual) => Opcode::packed(1, 0x76, false), // vpcmpeqd
            Op::Compare(Comparison::IntGreater) => Opcode::packed(1, 0x66, false), // vpcmpgtd
            Op::IntToFloat => Opcode::float(0x5b, false),
            Op::IntAdd => Opcode::packed(1, if double { 0xd4 } else { 0xfe }, double),
            Op::IntSubtract => Opcode::packed(1, 0xfa + u8::from(double), double),
            Op::IntMultiply => Opcode::packed(2, 0x40, false),
            Op::IntMin { is_signed } => {
                Opcode::packed(2, if is_signed { 0x39 } else { 0x3b }, false)
            }
            Op::IntMax { is_signed } => {
                Opcode::packed(2, if is_signed { 0x3d } else { 0x3f }, false)
            }
            Op::And | Op::MaskAnd => Opcode::float(0x54, false),
            Op::Or | Op::MaskOr => Opcode::float(0x56, false),
            Op::Xor => Opcode::float(0x57, false),
            Op::ShiftBy(Shift::Right) => Opcode::packed(2, 0x45, double),
            Op::ShiftBy(Shift::Arithmetic) => Opcode::packed(2, 0x46, false),
            Op::ShiftBy(Shift::Left) => Opcode::packed(2, 0x47, double),
            Op::FromHalves => Opcode::packed(2, 0x13, false), // vcvtph2ps
            Op::UnpackHalves => Opcode::packed(2, 0x33, false), // vpmovzxwd
            _ => unreachable!("{op:?} has a form of its own"),
        };
        (opcode, None)
    }

    /// The instruction overwrites one of its operands, or else a copy of the addend.
    fn fma(&mut self, to: Register, [x, y]: [Register; 2], z: Operand) {
        let (byte, second, last) = if to == x || to == y {
            (0xa8, x + y - to, z) // vfmadd213
        } else {
            if z != Operand::Register(to) {
                self.vector(Opcode::LOAD, fields(to, 0, z));
            }
            (0xb8, x, Operand::Register(y)) // vfmadd231
        };
        self.vector(Opcode::packed(2, byte, self.double), fields(to, second, last));
    }

    fn pack(&mut self, to: Register, from: Register, bytes: usize) {
        let own = Operand::Register(to);
        if self.is_avx512 {
            let byte = if bytes == 1 { 0x31 } else { 0x33 }; // vpmovdb, vpmovdw
            return self
                .vector(Opcode { prefix: 2, map: 2, byte, wide: false }, fields(from, 0, own));
        }
        self.vector(Opcode::packed(2, 0x2b, false), fields(to, from, Operand::Register(from))); // vpackusdw
        self.vector(Opcode::packed(3, 0x00, true), fields(to, 0, own)); // vpermq
        self.code.push(0b1000);
        if bytes == 1 {
            self.vector(Opcode::packed(1, 0x67, false), fields(to, to, own)); // vpackuswb
        }
    }
}

impl Assembler for X86 {
    fn machine(&self) -> Machine {
        let (vector_bytes, vector_registers, mask_registers) =
            if self.is_avx512 { (64, 32, 7) } else { (32, 16, 0) };
        Machine {
            vector_bytes,
            vector_registers,
            mask_registers,
            has_memory_operands: true,
            has_ieee_extremes: false,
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
        self.code.extend([0xf3, 0x0f, 0x1e, 0xfa]); // endbr64
        let top = self.code.len();
        self.code.extend([0x45, 0x31, 0xc0]); // xor r8d, r8d
        row(self);
        for at in (0..streams).map(|stream| stream * size_of::<Stream>()) {
            self.with_word(0x8b, at + std::mem::offset_of!(Stream, row_stride)); // mov rax, [word]
            self.with_word(0x01, at); // add [word], rax
        }
        self.code.extend([0x48, 0xff, 0xca]); // dec rdx
        self.jump(0x85, top); // jnz
        self.code.extend([0xc5, 0xf8, 0x77, 0xc3]); // vzeroupper; ret
    }

    fn while_lanes(&mut self, lanes: u8, rest: Rest, step: &mut dyn FnMut(&mut dyn Assembler)) {
        let needed = lanes + rest.reserved();
        let compare = [0x49, 0x8d, 0x40, needed, 0x48, 0x39, 0xc8]; // lea rax, [r8 + n]; cmp rax, rcx
        self.code.extend(compare);
        self.jump(0x87, 0); // ja
        let top = self.code.len();
        self.selected = None;
        step(self);
        self.code.extend([0x49, 0x83, 0xc0, lanes]); // add r8, n
        self.code.extend(compare);
        self.jump(0x86, top); // jbe
        let length = (self.code.len() - top) as u32;
        self.code[top - 4..top].copy_from_slice(&length.to_le_bytes());
        self.selected = None;
        if rest == Rest::Overlapped {
            self.code.extend([0x49, 0x39, 0xc8]); // cmp r8, rcx
            self.code.extend([0x4c, 0x8d, 0x41, lanes.wrapping_neg()]); // lea r8, [rcx - n]
            self.jump(0x82, top); // jb
        }
    }

    fn select(&mut self, stream: usize, _: usize) {
        if self.selected.replace(stream) != Some(stream) {
            self.with_word(0x8b, stream * size_of::<Stream>()); // mov rax, [word]
        }
    }

    fn load(&mut self, to: Register, from: Operand, bytes: usize) {
        let opcode = match bytes {
            1 => Opcode::packed(2, 0x31, false), // vpmovzxbd
            2 => Opcode::packed(2, 0x33, false), // vpmovzxwd
            _ => Opcode::LOAD,
        };
        let length = self.machine().vector_bytes;
        self.sized(opcode, fields(to, 0, from), [length, length / 4 * bytes.min(4)], 0);
    }

    fn store(&mut self, to: Operand, from: Register, bytes: usize) {
        let opcode = if bytes == 8 { Opcode::packed(1, 0xd6, false) } else { Opcode::STORE }; // vmovq
        self.sized(opcode, fields(from, 0, to), [bytes; 2], 0);
    }

    fn move_mask(&mut self, register: Register, offset: usize, is_stored: bool) {
        let opcode = Opcode::float(0x90 + u8::from(is_stored), false); // kmovw
        self.vex(opcode, false, fields(mask(register), 0, Operand::Spilled(offset)));
    }

    fn prefetch(&mut self, at: Operand) {
        self.code.extend([0x42, 0x0f, 0x18]); // prefetcht1
        self.operand(2, at, 1);
    }

    fn apply(&mut self, op: Op, to: Register, first: &[Register], last: Operand) {
        let (double, length) = (self.double, self.machine().vector_bytes);
        match (op, first, last) {
            (Op::Fma, &[x, y], z) => self.fma(to, [x, y], z),
            (Op::Shift(shift, count), [], from) => {
                let extension = match shift {
                    Shift::Right => 2,
                    Shift::Arithmetic => 4,
                    Shift::Left => 6,
                };
                self.vector(
                    Opcode::packed(1, 0x72 + u8::from(double), double),
                    fields(extension, to, from),
                );
                self.code.push(count);
            }
            (Op::Pack(bytes), [], Operand::Register(from)) => self.pack(to, from, bytes),
            (Op::ToHalves, [], Operand::Register(from)) => {
                self.vector(Opcode::packed(3, 0x1d, false), fields(from, 0, Operand::Register(to))); // vcvtps2ph
                self.code.push(0);
            }
            (Op::Select, &[flags, no], yes) if self.is_avx512 => {
                self.sized(
                    Opcode::packed(2, 0x65, double),
                    fields(to, no, yes),
                    [length; 2],
                    mask(flags),
                ); // vblendmps
            }
            (Op::Select, &[flags, no], yes) => {
                self.vector(Opcode::packed(3, 0x4a + u8::from(double), false), fields(to, no, yes)); // vblendvps
                self.code.push(flags << 4);
            }
            (Op::MaskAnd | Op::MaskOr | Op::MaskNot, _, Operand::Register(last))
                if self.is_avx512 =>
            {
                let byte = match op {
                    Op::MaskAnd => 0x41, // kandw
                    Op::MaskOr => 0x45,  // korw
                    _ => 0x44,           // knotw
                };
                let fields = fields(
                    mask(to),
                    first.first().map_or(0, |&it| mask(it)),
                    Operand::Register(mask(last)),
                );
                self.vex(Opcode::float(byte, false), op != Op::MaskNot, fields);
            }
            _ => {
                let (opcode, immediate) = self.plain(op);
                let to = if op.gives_mask() && self.is_avx512 { mask(to) } else { to };
                self.vector(opcode, fields(to, first.first().copied().unwrap_or(0), last));
                self.code.extend(immediate);
            }
        }
    }
}
