//! An assembler for the few x86-64 instructions that generated loops use, in their VEX encoding.
//!
//! A loop is a System V function that touches no stack and only registers that it need not save:
//! `rdi` is the workspace, `rsi` the constants, `rdx` counts rows down, `rcx` is the lanes in a row,
//! `r8` the current lane, and `rax` a stream's address or a temporary.

use super::Stream;

pub(super) const VECTOR_BYTES: usize = 32;

/// The number of a `ymm` register.
pub(super) type Register = u8;

/// A VEX instruction on 256 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Opcode {
    /// Whether it has the implied prefix `66`.
    prefixed: bool,
    /// 1 to 3 for the escapes `0F`, `0F 38` and `0F 3A`.
    map: u8,
    byte: u8,
    /// The bit `W`.
    wide: bool,
}

impl Opcode {
    pub const LOAD: Self = Self::float(0x10, false);
    const STORE: Self = Self::float(0x11, false);

    /// One of the pairs that end in `ps` and `pd`.
    pub const fn float(byte: u8, double: bool) -> Self {
        Self { prefixed: double, map: 1, byte, wide: false }
    }

    /// Any other, all of which have the prefix.
    pub const fn packed(map: u8, byte: u8, wide: bool) -> Self {
        Self { prefixed: true, map, byte, wide }
    }
}

/// The operand that may be in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operand {
    Register(Register),
    /// At an offset in the workspace.
    Spilled(usize),
    /// At an offset in the constants.
    Constant(usize),
    /// The start of the selected stream's row.
    Row,
    /// Some lanes past the current one in the selected stream, whose elements have `bytes`.
    Lanes {
        bytes: usize,
        ahead: usize,
    },
}

#[derive(Default)]
pub(super) struct Assembler {
    pub code: Vec<u8>,
    /// The stream whose address is in `rax`.
    selected: Option<usize>,
}

impl Assembler {
    /// `first` and `second` are the fields `reg` and `vvvv`; an unused `second` is 0.
    pub fn vector(&mut self, opcode: Opcode, first: Register, second: Register, last: Operand) {
        self.vex(opcode, true, first, second, last);
    }

    /// Stores the low 8 or 16 bytes of a register, or all of it.
    pub fn store(&mut self, to: Operand, from: Register, bytes: usize) {
        let opcode = if bytes == 8 { Opcode::packed(1, 0xd6, false) } else { Opcode::STORE };
        self.vex(opcode, bytes == VECTOR_BYTES, from, 0, to);
    }

    fn vex(
        &mut self,
        opcode: Opcode,
        long: bool,
        first: Register,
        second: Register,
        last: Operand,
    ) {
        let Opcode { prefixed, map, byte, wide } = opcode;
        let high_index = matches!(last, Operand::Lanes { .. });
        let high_base = matches!(last, Operand::Register(8..));
        let low_first = u8::from(first < 8) << 7;
        let tail = (!second & 15) << 3 | u8::from(long) << 2 | u8::from(prefixed);
        if map == 1 && !(wide || high_index || high_base) {
            self.code.extend([0xc5, low_first | tail, byte]);
        } else {
            let head = low_first | u8::from(!high_index) << 6 | u8::from(!high_base) << 5 | map;
            self.code.extend([0xc4, head, u8::from(wide) << 7 | tail, byte]);
        }
        let field = (first & 7) << 3;
        let (base, index, offset) = match last {
            Operand::Register(register) => return self.code.push(0xc0 | field | register & 7),
            Operand::Spilled(offset) => (7, None, offset),
            Operand::Constant(offset) => (6, None, offset),
            Operand::Row => (0, None, 0),
            Operand::Lanes { bytes, ahead } => (4, Some((bytes.ilog2() as u8) << 6), ahead * bytes),
        };
        self.address(field | base, index, offset);
    }

    /// Prefetches the cache line of an [`Operand::Lanes`].
    pub fn prefetch(&mut self, bytes: usize, ahead: usize) {
        self.code.extend([0x42, 0x0f, 0x18]); // prefetcht1
        self.address(2 << 3 | 4, Some((bytes.ilog2() as u8) << 6), ahead * bytes);
    }

    fn address(&mut self, fields: u8, index: Option<u8>, offset: usize) {
        let (mode, length) = if offset < 128 { (0x40, 1) } else { (0x80, 4) };
        self.code.push(mode | fields);
        self.code.extend(index);
        self.code.extend(&(offset as u32).to_le_bytes()[..length]);
    }

    /// Makes a stream the one that [`Operand::Row`] and [`Operand::Lanes`] refer to.
    pub fn select(&mut self, stream: usize) {
        if self.selected.replace(stream) != Some(stream) {
            self.code.extend([0x48, 0x8b]); // mov rax, [rdi + offset]
            self.address(7, None, stream * size_of::<Stream>());
        }
    }

    /// A whole function, which does `row` for each row.
    pub fn each_row(&mut self, streams: usize, row: impl FnOnce(&mut Self)) {
        self.code.extend([0xf3, 0x0f, 0x1e, 0xfa]); // endbr64
        let top = self.code.len();
        self.code.extend([0x45, 0x31, 0xc0]); // xor r8d, r8d
        row(self);
        for at in (0..streams).map(|stream| stream * size_of::<Stream>()) {
            self.code.extend([0x48, 0x8b]); // mov rax, [rdi + offset]
            self.address(7, None, at + std::mem::offset_of!(Stream, row_stride));
            self.code.extend([0x48, 0x01]); // add [rdi + offset], rax
            self.address(7, None, at);
        }
        self.code.extend([0x48, 0xff, 0xca]); // dec rdx
        self.jump(0x85, top); // jnz
        self.code.extend([0xc5, 0xf8, 0x77, 0xc3]); // vzeroupper; ret
    }

    /// Repeats `step` while the row has that many `lanes` left. If it `ends_row`, fewer are then
    /// done by a step that overlaps the one before.
    pub fn while_lanes(&mut self, lanes: u8, ends_row: bool, step: impl FnOnce(&mut Self)) {
        let compare = [0x49, 0x8d, 0x40, lanes, 0x48, 0x39, 0xc8]; // lea rax, [r8 + n]; cmp rax, rcx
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
        if ends_row {
            self.code.extend([0x49, 0x39, 0xc8]); // cmp r8, rcx
            self.code.extend([0x4c, 0x8d, 0x41, lanes.wrapping_neg()]); // lea r8, [rcx - n]
            self.jump(0x82, top); // jb
        }
    }

    fn jump(&mut self, condition: u8, target: usize) {
        self.code.extend([0x0f, condition]);
        let distance = target as i32 - (self.code.len() + 4) as i32;
        self.code.extend(distance.to_le_bytes());
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    #[ignore = "needs GNU objdump for x86-64"]
    fn objdump_reads_each_form_as_it_was_meant() {
        let mut assembler = Assembler::default();
        assembler.each_row(1, |code| {
            code.while_lanes(16, true, |code| {
                code.select(9);
                code.vector(Opcode::LOAD, 9, 0, Operand::Lanes { bytes: 4, ahead: 8 });
                code.vector(Opcode::packed(2, 0x31, false), 1, 0, Operand::Row);
                code.vector(Opcode::float(0x58, true), 2, 15, Operand::Register(8));
                code.vector(Opcode::packed(2, 0xa8, true), 12, 3, Operand::Constant(128));
                code.store(Operand::Spilled(96), 14, 32);
                code.store(Operand::Lanes { bytes: 2, ahead: 0 }, 7, 16);
                code.store(Operand::Lanes { bytes: 1, ahead: 8 }, 8, 8);
                code.prefetch(4, 16);
            })
        });
        let file = std::env::temp_dir().join(format!("rexla-code-{}", std::process::id()));
        std::fs::write(&file, &assembler.code).unwrap();
        let options = ["-D", "-bbinary", "-mi386:x86-64", "-Mintel", "--no-show-raw-insn"];
        let output = Command::new("objdump").args(options).arg(&file).output();
        std::fs::remove_file(file).unwrap();
        let text = String::from_utf8(output.unwrap().stdout).unwrap();
        let found = text.lines().filter_map(|line| line.split_once(":\t"));
        let found: Vec<_> =
            found.map(|(_, it)| Vec::from_iter(it.split_whitespace()).join(" ")).collect();
        let meant = "endbr64; xor r8d,r8d; lea rax,[r8+0x10]; cmp rax,rcx; ja 0x60; \
            mov rax,QWORD PTR [rdi+0x90]; vmovups ymm9,YMMWORD PTR [rax+r8*4+0x20]; \
            vpmovzxbd ymm1,QWORD PTR [rax+0x0]; vaddpd ymm2,ymm15,ymm8; \
            vfmadd213pd ymm12,ymm3,YMMWORD PTR [rsi+0x80]; vmovups YMMWORD PTR [rdi+0x60],ymm14; \
            vmovups XMMWORD PTR [rax+r8*2+0x0],xmm7; vmovq QWORD PTR [rax+r8*1+0x8],xmm8; \
            prefetcht1 BYTE PTR [rax+r8*4+0x40]; \
            add r8,0x10; lea rax,[r8+0x10]; cmp rax,rcx; jbe 0x14; \
            cmp r8,rcx; lea r8,[rcx-0x10]; jb 0x14; mov rax,QWORD PTR [rdi+0x8]; \
            add QWORD PTR [rdi+0x0],rax; dec rdx; jne 0x4; vzeroupper; ret";
        assert_eq!(found.join("; "), meant);
    }
}
