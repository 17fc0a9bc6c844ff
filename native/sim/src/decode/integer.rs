//! Integer arithmetic, including the carry chain of extended precision.

use super::Decoder;
use crate::exec::registers::Width;
use crate::ptx::Checked;
use crate::ptx::types::{Kind, Type};

pub const INTEGERS: &str = "u16 u32 u64 s16 s32 s64";

impl Decoder<'_> {
    /// Everything of the form `term + addend + carry`, where the term is an operand or a product.
    pub(super) fn sum_of_products(&mut self) -> Checked {
        let name = self.name;
        let (carry_in, narrow) = (name.ends_with('c'), name.ends_with("24"));
        let (multiplies, subtracts, adds) =
            (name.starts_with('m'), name.starts_with("sub"), !name.starts_with("mul"));
        let carry_out = adds && !narrow && self.flag("cc");
        let carries = carry_in || carry_out;
        let ty = self.ty(if narrow {
            "u32 s32"
        } else if carries {
            "u32 s32 u64 s64"
        } else {
            INTEGERS
        })?;
        let parts = if narrow || carries || ty.bits == 64 { "lo hi" } else { "lo hi wide" };
        let part = if multiplies { self.required(parts)? } else { "" };
        let saturates = adds
            && !carries
            && ty == Type::new(Kind::Signed, 32)
            && matches!(part, "" | "hi")
            && self.flag("sat");
        let result = if part == "wide" { Type::new(ty.kind, 2 * ty.bits) } else { ty };
        let shift = if part != "hi" {
            0
        } else if narrow {
            16
        } else {
            ty.bits
        };
        let factor = if narrow { Type::new(ty.kind, 24) } else { ty };
        // Carries are those of unsigned numbers, whatever the type.
        let summand = if carries { Type::new(Kind::Unsigned, ty.bits) } else { result };
        let total = move |[a, b, c, d]: [u64; 4]| {
            let product = || {
                (factor.integer(factor.extend(a)).wrapping_mul(factor.integer(factor.extend(b)))
                    >> shift) as u64
            };
            let (term, addend, carry) = if multiplies { (product(), c, d) } else { (a, b, c) };
            let [term, addend] = [term, addend].map(|bits| summand.integer(summand.extend(bits)));
            if subtracts {
                term - addend - i128::from(carry)
            } else {
                term + addend + i128::from(carry)
            }
        };
        let sum = move |operands| match total(operands) {
            total if saturates => total.clamp(i32::MIN.into(), i32::MAX.into()) as u64,
            total => total as u64,
        };
        let types = &[ty, ty, result][..if multiplies && adds { 3 } else { 2 }];
        if !carries {
            return self.compute(result, types, sum);
        }
        let args = self.args(1 + types.len())?;
        let mut operands = self.sources(&args[1..], types)?;
        let (target, flag, next) =
            (self.target(&args[0], ty)?, self.rows.carry(), self.rows.scratch(Width::Pred));
        operands.extend(carry_in.then_some((flag, Type::PRED)));
        self.emit(
            (next, Type::PRED),
            &operands,
            Box::new(move |operands| (total(operands) >> ty.bits != 0).into()),
        );
        self.emit((target, ty), &operands, Box::new(sum));
        if carry_out {
            self.copy(flag, next, Type::PRED);
        }
        Ok(())
    }

    pub(super) fn integer(&mut self) -> Checked {
        let ty =
            self.ty(if matches!(self.name, "abs" | "neg") { "s16 s32 s64" } else { INTEGERS })?;
        // Division by zero is unspecified. It gives all ones here.
        let (arity, operation): (usize, fn([i128; 4]) -> i128) = match self.name {
            "div" => (2, |[a, b, ..]| a.checked_div(b).unwrap_or(-1)),
            "rem" => (2, |[a, b, ..]| a.checked_rem(b).unwrap_or(-1)),
            "abs" => (1, |[a, ..]| a.abs()),
            "neg" => (1, |[a, ..]| -a),
            "min" => (2, |[a, b, ..]| a.min(b)),
            "max" => (2, |[a, b, ..]| a.max(b)),
            _ => (3, |[a, b, c, _]| (a - b).abs() + c),
        };
        self.compute(ty, &[ty; 3][..arity], move |operands| {
            operation(operands.map(|bits| ty.integer(bits))) as u64
        })
    }

    /// `dp4a` and `dp2a`.
    pub(super) fn packed_dot(&mut self) -> Checked {
        self.needs(50, 61)?;
        let (count, skip) = match self.name {
            "dp4a" => (4, 0),
            _ => (2, if self.required("lo hi")? == "hi" { 16 } else { 0 }),
        };
        let (left, right) = (self.ty("u32 s32")?, self.ty("u32 s32")?);
        let (x, y) = (Type::new(left.kind, 32 / count), Type::new(right.kind, 8));
        self.compute(Type::U32, &[left, right, Type::U32], move |[a, b, c, _]| {
            let product = |index| {
                x.extend(a >> (index * x.bits)).wrapping_mul(y.extend(b >> (skip + index * 8)))
            };
            (0..count).map(product).fold(c, u64::wrapping_add)
        })
    }
}
