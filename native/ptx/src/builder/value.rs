//! Operands of instructions.
//!
//! Registers have no type but their width, so a bit cast is free. An element narrower than 32 bits
//! lives in a 32-bit register: sign-extended if it is a signed integer, and else zero-extended.

use std::fmt;

use rexla_ir::{DType, Literal, Number};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    Pred,
    B16,
    B32,
    B64,
}

impl Class {
    pub const ALL: [Self; 4] = [Self::Pred, Self::B16, Self::B32, Self::B64];

    pub fn of(dtype: DType) -> Self {
        if dtype.bytes() == 8 { Self::B64 } else { Self::B32 }
    }

    pub fn name(self) -> &'static str {
        ["pred", "b16", "b32", "b64"][self as usize]
    }

    pub fn prefix(self) -> &'static str {
        ["%p", "%rs", "%r", "%rd"][self as usize]
    }
}

/// The type suffix of arithmetic on registers that hold `dtype`.
pub fn suffix(dtype: DType) -> &'static str {
    match dtype {
        DType::F16 | DType::BF16 => "u32",
        _ => dtype.accumulator().name(),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reg {
    pub(super) class: Class,
    pub(super) number: u32,
    /// The nesting depth of the scope that defines it.
    pub(super) depth: usize,
}

impl fmt::Display for Reg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.class.prefix(), self.number)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Source {
    Reg(Reg),
    Bits(u64),
}

/// A number that never changes: a register or an immediate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Val {
    pub dtype: DType,
    pub(super) source: Source,
}

impl Val {
    pub fn int(dtype: DType, value: i64) -> Self {
        Literal::int(dtype, value).into()
    }

    pub fn float(dtype: DType, value: f64) -> Self {
        Literal::new(dtype, Number::Float(value)).into()
    }

    pub(super) fn in_register(dtype: DType, reg: Reg) -> Self {
        Self { dtype, source: Source::Reg(reg) }
    }

    /// An integer immediate of this value's type.
    pub fn like(self, value: i64) -> Self {
        Self::int(self.dtype, value)
    }

    /// The same register bits under another type. Does not extend a narrow type again.
    pub fn retyped(self, dtype: DType) -> Self {
        debug_assert_eq!(Class::of(dtype), Class::of(self.dtype));
        Self { dtype, ..self }
    }

    /// The register's bits as an unsigned integer of the register's width.
    pub fn unsigned(self) -> Self {
        self.retyped(if self.dtype.bytes() == 8 { DType::U64 } else { DType::U32 })
    }
}

impl From<Literal> for Val {
    fn from(literal: Literal) -> Self {
        let bits = match literal.number() {
            Number::Int(value) => value as u64,
            Number::Float(_) => literal.bits,
        };
        Self { dtype: literal.dtype, source: Source::Bits(bits) }
    }
}

impl fmt::Display for Val {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.source, self.dtype) {
            (Source::Reg(reg), _) => reg.fmt(f),
            (Source::Bits(bits), DType::F32) => write!(f, "0f{:08X}", bits as u32),
            (Source::Bits(bits), DType::F64) => write!(f, "0d{bits:016X}"),
            (Source::Bits(bits), DType::S64) if bits as i64 != i64::MIN => (bits as i64).fmt(f),
            (Source::Bits(bits), DType::S64 | DType::U64) => write!(f, "0x{bits:X}"),
            (Source::Bits(bits), dtype) if dtype.is_signed_int() => (bits as i32).fmt(f),
            (Source::Bits(bits), _) => (bits as u32).fmt(f),
        }
    }
}

/// A truth value that never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pred(pub(super) Reg);

impl fmt::Display for Pred {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A condition, where `None` is one that is known to hold.
pub type Guard = Option<Pred>;

/// What an instruction can read.
pub trait Operand: fmt::Display {
    /// The depth of the outermost scope in which it is available.
    fn depth(&self) -> usize;
}

impl Operand for Reg {
    fn depth(&self) -> usize {
        self.depth
    }
}

impl Operand for Val {
    fn depth(&self) -> usize {
        match self.source {
            Source::Reg(reg) => reg.depth,
            Source::Bits(_) => 0,
        }
    }
}

impl Operand for Pred {
    fn depth(&self) -> usize {
        self.0.depth
    }
}
