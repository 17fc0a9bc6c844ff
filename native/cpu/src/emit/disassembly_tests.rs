//! The assemblers against GNU `objdump`, for instruction sets that the processor at hand may lack.

use std::process::Command;

use super::assembler::{Assembler, Operand, Rest};
use super::neon::Neon;
use super::nodes::{Comparison, Op, Rounding, Shift};
use super::x86::X86;

/// Each form of instruction once, with the highest registers too.
fn disassembly(assembler: &mut dyn Assembler, objdump: &str, options: &[&str]) -> String {
    let machine = assembler.machine();
    let (top, lanes) = (machine.vector_registers as u8 - 1, machine.vector_bytes / 4);
    let last =
        if machine.has_memory_operands { Operand::Constant(128) } else { Operand::Register(9) };
    assembler.each_row(1, 4, &mut |code| {
        code.while_lanes(16, Rest::Overlapped, &mut |code| {
            code.select(9, 2);
            code.load(top, Operand::Lanes { bytes: 2, ahead: lanes }, 2);
            code.load(1, Operand::Row(0), 1);
            code.apply(Op::Add, 2, &[top], Operand::Register(top - 1));
            code.apply(Op::Fma, 12, &[3, 12], last);
            code.apply(Op::Round(Rounding::Down), 4, &[], last);
            code.apply(Op::Compare(Comparison::Less), 5, &[top], last);
            code.apply(Op::MaskOr, 6, &[5], Operand::Register(0));
            code.apply(Op::Select, top, &[6, 2], last);
            code.apply(Op::Shift(Shift::Arithmetic, 7), top, &[], Operand::Register(3));
            code.apply(Op::ToHalves, top, &[], Operand::Register(3));
            code.apply(Op::Pack(1), 8, &[], Operand::Register(top));
            code.store(Operand::Lanes { bytes: 1, ahead: lanes }, 8, lanes);
            code.store(Operand::Spilled(1 << 16), top, machine.vector_bytes);
            code.prefetch(Operand::Lanes { bytes: 4, ahead: 16 });
        })
    });
    let file = std::env::temp_dir().join(format!("rexla-code-{}-{top}", std::process::id()));
    std::fs::write(&file, assembler.code()).unwrap();
    let mut command = Command::new(objdump);
    let output =
        command.args(["-D", "-bbinary", "--no-show-raw-insn"]).args(options).arg(&file).output();
    std::fs::remove_file(file).unwrap();
    let text = String::from_utf8(output.unwrap().stdout).unwrap();
    let lines = text.lines().filter_map(|line| line.split_once(":\t")?.1.split("//").next());
    Vec::from_iter(lines.map(|it| Vec::from_iter(it.split_whitespace()).join(" "))).join("; ")
}

#[test]
#[ignore = "needs GNU objdump for x86-64"]
fn objdump_reads_avx2_and_avx512_as_they_were_meant() {
    let found = [false, true]
        .map(|it| disassembly(&mut X86::new(it), "objdump", &["-mi386:x86-64", "-Mintel"]));
    let avx2 = "endbr64; xor r8d,r8d; lea rax,[r8+0x10]; cmp rax,rcx; ja 0x98; \
        mov rax,QWORD PTR [rdi+0x90]; vpmovzxwd ymm15,XMMWORD PTR [rax+r8*2+0x10]; \
        vpmovzxbd ymm1,QWORD PTR [rax+0x0]; vaddps ymm2,ymm15,ymm14; \
        vfmadd213ps ymm12,ymm3,YMMWORD PTR [rsi+0x80]; \
        vroundps ymm4,YMMWORD PTR [rsi+0x80],0x9; vcmpltps ymm5,ymm15,YMMWORD PTR [rsi+0x80]; \
        vorps ymm6,ymm5,ymm0; vblendvps ymm15,ymm2,YMMWORD PTR [rsi+0x80],ymm6; \
        vpsrad ymm15,ymm3,0x7; vcvtps2ph xmm15,ymm3,0x0; vpackusdw ymm8,ymm15,ymm15; \
        vpermq ymm8,ymm8,0x8; vpackuswb ymm8,ymm8,ymm8; vmovq QWORD PTR [rax+r8*1+0x8],xmm8; \
        vmovups YMMWORD PTR [rdi+0x10000],ymm15; prefetcht1 BYTE PTR [rax+r8*4+0x40]; \
        add r8,0x10; lea rax,[r8+0x10]; cmp rax,rcx; jbe 0x14; cmp r8,rcx; lea r8,[rcx-0x10]; \
        jb 0x14; mov rax,QWORD PTR [rdi+0x8]; add QWORD PTR [rdi+0x0],rax; dec rdx; jne 0x4; \
        vzeroupper; ret";
    let avx512 = "endbr64; xor r8d,r8d; lea rax,[r8+0x10]; cmp rax,rcx; ja 0x8f; \
        mov rax,QWORD PTR [rdi+0x90]; vpmovzxwd zmm31,YMMWORD PTR [rax+r8*2+0x20]; \
        vpmovzxbd zmm1,XMMWORD PTR [rax+0x0]; vaddps zmm2,zmm31,zmm30; \
        vfmadd213ps zmm12,zmm3,ZMMWORD PTR [rsi+0x80]; \
        vrndscaleps zmm4,ZMMWORD PTR [rsi+0x80],0x9; vcmpltps k6,zmm31,ZMMWORD PTR [rsi+0x80]; \
        korw k7,k6,k1; vblendmps zmm31{k7},zmm2,ZMMWORD PTR [rsi+0x80]; vpsrad zmm31,zmm3,0x7; \
        vcvtps2ph ymm31,zmm3,0x0; vpmovdb xmm8,zmm31; vmovups XMMWORD PTR [rax+r8*1+0x10],xmm8; \
        vmovups ZMMWORD PTR [rdi+0x10000],zmm31; prefetcht1 BYTE PTR [rax+r8*4+0x40]; \
        add r8,0x10; lea rax,[r8+0x10]; cmp rax,rcx; jbe 0x14; cmp r8,rcx; lea r8,[rcx-0x10]; \
        jb 0x14; mov rax,QWORD PTR [rdi+0x8]; add QWORD PTR [rdi+0x0],rax; dec rdx; jne 0x4; \
        vzeroupper; ret";
    // Only some versions mark an instruction that has a shorter encoding.
    assert_eq!(found.map(|it| it.replace("{evex} ", "")), [avx2, avx512]);
}

#[test]
#[ignore = "needs GNU objdump for AArch64, named by REXLA_ARM_OBJDUMP"]
fn objdump_reads_neon_as_it_was_meant() {
    let objdump = std::env::var("REXLA_ARM_OBJDUMP").unwrap_or("aarch64-linux-gnu-objdump".into());
    let meant = "bti c; mov x4, #0x0; add x7, x4, #0x10; cmp x7, x3; b.hi 0x84; ldr x5, [x0, #144]; \
        add x6, x5, x4, lsl #1; ldr d30, [x6, #8]; uxtl v30.4s, v30.4h; ldr s1, [x5]; \
        uxtl v1.8h, v1.8b; uxtl v1.4s, v1.4h; fadd v2.4s, v30.4s, v29.4s; mov v31.16b, v17.16b; \
        fmla v31.4s, v3.4s, v20.4s; mov v20.16b, v31.16b; frintm v4.4s, v17.4s; \
        fcmgt v5.4s, v17.4s, v30.4s; orr v6.16b, v5.16b, v0.16b; mov v30.16b, v6.16b; \
        bsl v30.16b, v17.16b, v2.16b; sshr v30.4s, v3.4s, #7; fcvtn v30.4h, v3.4s; \
        xtn v16.4h, v30.4s; xtn v16.8b, v16.8h; str s16, [x6, #4]; add x7, x0, #0x10, lsl #12; \
        str q30, [x7]; prfm pldl2keep, [x6, #64]; add x4, x4, #0x10; add x7, x4, #0x10; \
        cmp x7, x3; b.ls 0x14; cmp x4, x3; sub x4, x3, #0x10; b.cc 0x14; ldr x5, [x0]; \
        ldr x6, [x0, #8]; add x5, x5, x6; str x5, [x0]; subs x2, x2, #0x1; b.ne 0x4; ret";
    assert_eq!(disassembly(&mut Neon::default(), &objdump, &["-maarch64"]), meant);
}
