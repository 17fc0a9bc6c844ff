//! Logic, shifts, bit fields and byte permutation.

use super::Decoder;
use crate::exec::program::Definedness;
use crate::ptx::Checked;
use crate::ptx::ast::Literal;
use crate::ptx::flat::Arg;
use crate::ptx::types::{Kind, Type};

/// A mask of the lowest `count` bits.
fn low_bits(count: u64) -> u64 {
    !u64::MAX.unbounded_shl(count.min(64) as u32)
}

impl Decoder<'_> {
    pub(super) fn logic(&mut self) -> Checked {
        if self.name == "lop3" {
            return self.lookup_table();
        }
        let ty = self.ty(if self.name == "cnot" { "b16 b32 b64" } else { "pred b16 b32 b64" })?;
        let (arity, operation, settled_by): (usize, fn([u64; 4]) -> u64, _) = match self.name {
            "and" => (2, |[a, b, ..]| a & b, Some(false)),
            "or" => (2, |[a, b, ..]| a | b, Some(true)),
            "xor" => (2, |[a, b, ..]| a ^ b, None),
            "not" => (1, |[a, ..]| !a, None),
            _ => (1, |[a, ..]| (a == 0).into(), None),
        };
        let alu = self.compute_boxed(ty, &[ty; 2][..arity], Box::new(operation))?;
        if let (Type::PRED, Some(value)) = (ty, settled_by) {
            alu.definedness = Definedness::SettledBy(value);
        }
        Ok(())
    }

    fn lookup_table(&mut self) -> Checked {
        self.needs(43, 50)?;
        let ty = self.ty("b32")?;
        if !matches!(self.args(5)?[4], Arg::Literal(Literal::Integer(0..256))) {
            return self.refuse("the table must be a constant from 0 to 255");
        }
        self.compute(ty, &[ty; 4], |[a, b, c, table]| {
            let pick = |value: u64, wanted: u64| if wanted != 0 { value } else { !value };
            let rows = (0..8).filter(|row| table >> row & 1 == 1);
            rows.fold(0, |bits, row| bits | pick(a, row & 4) & pick(b, row & 2) & pick(c, row & 1))
        })
    }

    pub(super) fn shift(&mut self) -> Checked {
        if self.name == "shf" {
            let (left, clamps) =
                (self.required("l r")? == "l", self.required("clamp wrap")? == "clamp");
            let ty = self.ty("b32")?;
            return self.compute(ty, &[ty, ty, Type::U32], move |[low, high, count, _]| {
                let (both, count) =
                    (high << 32 | low, if clamps { count.min(32) } else { count & 31 });
                if left { both << count >> 32 } else { both >> count }
            });
        }
        let left = self.name == "shl";
        let ty =
            self.ty(if left { "b16 b32 b64" } else { "b16 b32 b64 u16 u32 u64 s16 s32 s64" })?;
        self.compute(ty, &[ty, Type::U32], move |[a, count, ..]| {
            if left {
                a.unbounded_shl(count as u32)
            } else {
                (ty.integer(a) >> count.min(64)) as u64
            }
        })
    }

    pub(super) fn bit_field(&mut self) -> Checked {
        let ty = self.ty(match self.name {
            "bfe" | "bfind" => "u32 u64 s32 s64",
            "bmsk" => "b32",
            "szext" => "u32 s32",
            _ => "b32 b64",
        })?;
        let (width, word) = (u64::from(ty.bits), Type::U32);
        match self.name {
            "popc" => self.compute(word, &[ty], |[a, ..]| a.count_ones().into()),
            "clz" => {
                self.compute(word, &[ty], move |[a, ..]| u64::from(a.leading_zeros()) + width - 64)
            }
            "brev" => self.compute(ty, &[ty], move |[a, ..]| a.reverse_bits() >> (64 - width)),
            "bfind" => {
                let as_shift = self.flag("shiftamt");
                self.compute(word, &[ty], move |[a, ..]| {
                    match (if ty.integer(a) < 0 { !a } else { a }).checked_ilog2() {
                        None => u64::MAX,
                        Some(top) if as_shift => width - 1 - u64::from(top),
                        Some(top) => top.into(),
                    }
                })
            }
            "bfe" => self.compute(ty, &[ty, word, word], move |[a, start, length, _]| {
                match length & 255 {
                    0 => 0,
                    length => Type::new(ty.kind, length.min(64) as u32)
                        .extend((ty.integer(a) >> (start & 255).min(64)) as u64),
                }
            }),
            "bfi" => self.compute(ty, &[ty, ty, word, word], |[field, base, start, length]| {
                let place = |bits: u64| bits.unbounded_shl(start as u32 & 255);
                let mask = place(low_bits(length & 255));
                base & !mask | place(field) & mask
            }),
            name => {
                self.needs(76, 70)?;
                let clamps = self.required("clamp wrap")? == "clamp";
                let count =
                    move |raw: u64| if clamps { (raw & 0xFFFF_FFFF).min(32) } else { raw & 31 };
                let is_mask = name == "bmsk";
                self.compute(ty, &[ty, word], move |[a, b, ..]| match count(b) {
                    0 => 0,
                    bits if is_mask => low_bits(bits) << count(a),
                    bits => Type::new(ty.kind, bits as u32).extend(a),
                })
            }
        }
    }

    pub(super) fn permute(&mut self) -> Checked {
        let ty = self.ty("b32")?;
        // Each named mode is a choice among four ordinary selectors.
        let selectors: Option<[u64; 4]> =
            self.choice("f4e b4e rc8 ecl ecr rc16").map(|mode| match mode {
                "f4e" => [0x3210, 0x4321, 0x5432, 0x6543],
                "b4e" => [0x5670, 0x6701, 0x7012, 0x0123],
                "rc8" => [0x0000, 0x1111, 0x2222, 0x3333],
                "ecl" => [0x3210, 0x3211, 0x3222, 0x3333],
                "ecr" => [0x0000, 0x1110, 0x2210, 0x3210],
                _ => [0x1010, 0x3232, 0x1010, 0x3232],
            });
        self.compute(ty, &[ty; 3], move |[a, b, c, _]| {
            let selector = selectors.map_or(c, |selectors| selectors[c as usize & 3]);
            (0..4).fold(0, |word, index| {
                let nibble = selector >> (4 * index);
                let byte = Type::new(Kind::Signed, 8).extend((b << 32 | a) >> (8 * (nibble & 7)));
                word | (if nibble & 8 != 0 { byte >> 8 } else { byte } & 255) << (8 * index)
            })
        })
    }
}
