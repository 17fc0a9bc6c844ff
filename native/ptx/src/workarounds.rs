//! Forms that steer NVIDIA's assembler away from rewrites that it gets wrong.
//!
//! `ptxas` finds each pattern through its own algebra too, so spelling an op another way is
//! not enough. Most forms here hide a value from it instead. docs/internals/compatibility.md lists the
//! faults and their checks.

use rexla_ir::DType;

use crate::builder::{Builder, Val};
use crate::gpu::Isa;

impl Builder {
    /// The result of an integer `min` or `max`. From Hopper on, two of 32 bits become one instruction:
    /// releases 12.8 to 13.3 then drop an operand's negation, and XLA reports wrong clamps before
    /// 12.6.3.
    pub fn guard_extreme(&self, x: Val) -> Val {
        let is_joined = self.gpu.capability >= Isa::HOPPER.target && x.dtype.bytes() <= 4;
        if is_joined { self.opaque(x) } else { x }
    }

    /// `ptxas` takes every magnitude to be positive, but the least integer is its own.
    pub fn wrapping_abs(&self, x: Val) -> Val {
        self.opaque(self.typed("abs", &[x]))
    }

    /// If `x` is a sign-extended byte or half word, `ptxas` converts that part, with its sign.
    pub fn unsigned_to_float(&self, x: Val, to: DType) -> Val {
        self.op(&format!("cvt.rn.{to}.{}", x.dtype), to, &[&self.opaque(x)])
    }

    /// Negates an `f64`. `ptxas` folds `neg` into a choice of constants, and there keeps 0 positive.
    pub fn flip_sign(&self, x: Val) -> Val {
        self.bitwise("xor", &[self.materialize(x), Val::int(DType::U64, i64::MIN)])
    }

    /// An optimisation barrier: the integer `x`, after an `xor` with a zero that is known only at the
    /// launch. Every grid has one dimension, and the negation hides that a block's number is small.
    fn opaque(&self, x: Val) -> Val {
        let zero = self.typed("neg", &[self.special("%ctaid.y")]);
        self.bitwise("xor", &[x, self.resize(zero, x.dtype)])
    }
}
