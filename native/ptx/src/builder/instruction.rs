//! Instructions on registers, with their suffixes taken from the operands' types.
//!
//! These act on whole registers: `scalar` wraps narrow results. Float arithmetic always carries
//! `.rn`, which also forbids `ptxas` to contract it, and never `.ftz`.

use rexla_ir::{CompareOp, DType};

use super::value::{Class, Reg, Source};
use super::{Builder, Guard, Name, Operand, Pred, Val, list, suffix};
use crate::gpu::Isa;

impl Builder {
    /// Any instruction with one result and no side effect.
    pub fn op(&self, opcode: &str, dtype: DType, operands: &[&dyn Operand]) -> Val {
        Val::in_register(dtype, self.pure(opcode, Class::of(dtype), operands))
    }

    /// An instruction whose suffix and result are of its first operand's type.
    pub fn typed(&self, name: &str, operands: &[Val]) -> Val {
        self.suffixed(name, suffix(operands[0].dtype), operands)
    }

    /// The same for an instruction on plain bits.
    pub fn bitwise(&self, name: &str, operands: &[Val]) -> Val {
        self.suffixed(name, Class::of(operands[0].dtype).name(), operands)
    }

    pub fn add(&self, x: Val, y: Val) -> Val {
        self.arithmetic("add.rn", "add", &[x, y])
    }

    pub fn sub(&self, x: Val, y: Val) -> Val {
        self.arithmetic("sub.rn", "sub", &[x, y])
    }

    pub fn mul(&self, x: Val, y: Val) -> Val {
        self.arithmetic("mul.rn", "mul.lo", &[x, y])
    }

    /// `x * y + z`, rounded once.
    pub fn mul_add(&self, x: Val, y: Val, z: Val) -> Val {
        self.arithmetic("fma.rn", "mad.lo", &[x, y, z])
    }

    /// `count` is a `u32`, and acts as the register's width if it is more.
    pub fn shl(&self, x: Val, count: Val) -> Val {
        self.bitwise("shl", &[x, count])
    }

    /// Arithmetic for a signed `x`. `count` is as for [`Builder::shl`].
    pub fn shr(&self, x: Val, count: Val) -> Val {
        self.typed("shr", &[x, count])
    }

    /// The narrow element that starts at bit `position` of a 32-bit register.
    pub fn extract(&self, word: Val, position: u32, dtype: DType) -> Val {
        let element =
            self.typed("bfe", &[word.retyped(dtype), count(position), count(dtype.bits())]);
        self.state.borrow_mut().extracted.insert(element, (word.unsigned(), position));
        element
    }

    /// `word` with the narrow `element` put at bit `position`.
    pub fn insert(&self, word: Val, position: u32, element: Val) -> Val {
        self.bitwise("bfi", &[element, word, count(position), count(element.dtype.bits())])
    }

    /// An integer in a register of `dtype`'s width: truncated, or extended by its own sign.
    pub fn resize(&self, x: Val, dtype: DType) -> Val {
        match (Class::of(x.dtype), Class::of(dtype)) {
            (Class::B64, Class::B32) => self.op("cvt.u32.u64", dtype, &[&x]),
            (Class::B32, Class::B64) if x.dtype.is_signed_int() => {
                self.op("cvt.s64.s32", dtype, &[&x])
            }
            (Class::B32, Class::B64) => self.op("cvt.u64.u32", dtype, &[&x]),
            _ => x.retyped(dtype),
        }
    }

    /// An `f32` rounded to a 16-bit float by the hardware.
    pub fn narrow_float(&self, x: Val, dtype: DType) -> Val {
        let narrow = if dtype == DType::BF16 {
            self.round_pair(dtype, x, x.like(0)).retyped(dtype)
        } else {
            let half = self.pure("cvt.rn.f16.f32", Class::B16, &[&x]);
            self.op("cvt.u32.u16", dtype, &[&half])
        };
        self.state.borrow_mut().unrounded.insert(narrow, x);
        narrow
    }

    /// One register of narrow elements, with the first in its lowest bits.
    pub fn pack(&self, elements: &[Val]) -> Val {
        let (first, dtype) = (elements[0], elements[0].dtype);
        let unrounded = |x: &Val| self.state.borrow().unrounded.get(x).copied();
        if let [low, high] = elements
            && let (Some(low), Some(high)) = (unrounded(low), unrounded(high))
            && self.enable(Isa::AMPERE)
        {
            return self.round_pair(dtype, low, high);
        }
        let rest = elements.iter().zip(0..).skip(1);
        rest.fold(first, |word, (&element, elem)| self.insert(word, elem * dtype.bits(), element))
    }

    /// In one instruction from whatever `x` was made of, which mostly leaves `x` itself unused.
    pub fn widen_bf16(&self, x: Val) -> Val {
        let unrounded = self.state.borrow().unrounded.get(&x).copied();
        let extracted = self.state.borrow().extracted.get(&x).copied();
        let bits = match (unrounded, extracted) {
            (Some(wide), _) => self.round_pair(x.dtype, wide.like(0), wide),
            (_, Some((word, 0))) => self.shl(word, count(16)),
            (_, Some((word, _))) => self.bitwise("and", &[word, word.like(0xffff_0000)]),
            _ => self.shl(x, count(16)),
        };
        bits.retyped(DType::F32)
    }

    /// The instruction for one `bf16` runs on a slower unit than this one for two.
    fn round_pair(&self, dtype: DType, low: Val, high: Val) -> Val {
        let [low, high] = [low, high].map(|x| self.materialize(x));
        self.op(&format!("cvt.rn.{dtype}x2.f32"), DType::U32, &[&high, &low])
    }

    pub fn widen_f16(&self, x: Val) -> Val {
        let half = self.pure("cvt.u16.u32", Class::B16, &[&x]);
        self.op("cvt.f32.f16", DType::F32, &[&half])
    }

    pub fn compare(&self, op: CompareOp, x: Val, y: Val) -> Pred {
        let relation = match op {
            CompareOp::Equal => "eq",
            CompareOp::NotEqual if x.dtype.is_float() => "neu",
            CompareOp::NotEqual => "ne",
            CompareOp::Less => "lt",
            CompareOp::LessEqual => "le",
            CompareOp::Greater => "gt",
            CompareOp::GreaterEqual => "ge",
        };
        self.predicate(&format!("setp.{relation}.{}", suffix(x.dtype)), &[&x, &y])
    }

    pub fn either_is_nan(&self, x: Val, y: Val) -> Pred {
        self.predicate(&format!("setp.nan.{}", x.dtype), &[&x, &y])
    }

    pub fn and(&self, p: Pred, q: Pred) -> Pred {
        self.predicate("and.pred", &[&p, &q])
    }

    pub fn or(&self, p: Pred, q: Pred) -> Pred {
        self.predicate("or.pred", &[&p, &q])
    }

    pub fn not(&self, p: Pred) -> Pred {
        self.predicate("not.pred", &[&p])
    }

    pub fn both(&self, p: Guard, q: Guard) -> Guard {
        p.into_iter().chain(q).reduce(|p, q| self.and(p, q))
    }

    pub fn select(&self, guard: impl Into<Guard>, yes: Val, no: Val) -> Val {
        let Some(condition) = guard.into() else {
            return yes;
        };
        self.op(&format!("selp.{}", suffix(yes.dtype)), yes.dtype, &[&yes, &no, &condition])
    }

    /// A special register such as `%tid.x`.
    pub fn special(&self, name: &str) -> Val {
        self.op("mov.u32", DType::S32, &[&Name(name)])
    }

    /// `x` from the lane whose number differs by the bits of `mask`. The whole warp must get here.
    pub fn shuffle_xor(&self, x: Val, mask: i64) -> Val {
        self.shuffle("bfly", x, Val::int(DType::U32, mask), 31)
    }

    /// `x`, moved to a register if it is an immediate.
    pub fn materialize(&self, x: Val) -> Val {
        Val::in_register(x.dtype, self.register(x))
    }

    pub(super) fn register(&self, x: Val) -> Reg {
        match x.source {
            Source::Reg(reg) => reg,
            Source::Bits(_) => {
                self.pure(&format!("mov.{}", suffix(x.dtype)), Class::of(x.dtype), &[&x])
            }
        }
    }

    fn arithmetic(&self, float: &str, int: &str, operands: &[Val]) -> Val {
        self.typed(if operands[0].dtype.is_float() { float } else { int }, operands)
    }

    fn suffixed(&self, name: &str, suffix: &str, operands: &[Val]) -> Val {
        let erased: Vec<&dyn Operand> = operands.iter().map(|value| value as _).collect();
        self.op(&format!("{name}.{suffix}"), operands[0].dtype, &erased)
    }

    pub(super) fn predicate(&self, opcode: &str, operands: &[&dyn Operand]) -> Pred {
        Pred(self.pure(opcode, Class::Pred, operands))
    }

    pub(super) fn pure(&self, opcode: &str, class: Class, operands: &[&dyn Operand]) -> Reg {
        self.shared(opcode, operands, || {
            let result = self.fresh(class);
            self.line(format_args!("{opcode} {result}, {}", list(operands)));
            vec![result]
        })[0]
    }
}

/// A number of bits, as an operand.
pub fn count(bits: u32) -> Val {
    Val::int(DType::U32, bits.into())
}

/// Joins at least one value in pairs, so that no instruction waits for the one before it.
pub fn tree(values: &[Val], combine: &impl Fn(Val, Val) -> Val) -> Val {
    match values.split_at(values.len() / 2) {
        ([], [only]) => *only,
        (low, high) => combine(tree(low, combine), tree(high, combine)),
    }
}
