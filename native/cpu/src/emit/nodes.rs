//! The JIT's IR: a loop's body in SSA form, where each node is one instruction on one vector.
//!
//! Its builder is an [`Arith`], so a function of `rexla-math` is traced into it from the same
//! source that the interpreter's loops are compiled from.

use std::cell::RefCell;

use rexla_math::Arith;
use smallvec::SmallVec;

use super::assembler::Machine;

/// A position in [`Nodes::list`].
pub(super) type Id = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rounding {
    Even,
    Down,
    Up,
}

/// Those of floats are false for a NaN. Those of integers need lanes of 32 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Comparison {
    Equal,
    Less,
    LessEqual,
    IntEqual,
    IntGreater,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shift {
    Left,
    Right,
    /// To the right, copying the sign. It needs lanes of 32 bits.
    Arithmetic,
}

/// What every instruction set does to a vector in one instruction, or in very few.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Op {
    Add,
    Subtract,
    Multiply,
    Divide,
    /// `x * y + z`.
    Fma,
    Sqrt,
    /// The second operand for a NaN or two zeros, unless [`Machine::has_ieee_extremes`].
    Min,
    Max,
    Round(Rounding),
    Compare(Comparison),
    /// Takes a mask, then the lanes for where it is false, then the others.
    Select,
    MaskAnd,
    MaskOr,
    /// Only with mask registers.
    MaskNot,
    IntToFloat,
    IntAdd,
    IntSubtract,
    IntMultiply,
    IntMin {
        is_signed: bool,
    },
    IntMax {
        is_signed: bool,
    },
    And,
    Or,
    Xor,
    /// By a constant from 1 to below the width.
    Shift(Shift, u8),
    /// By a count for each lane. One of the width or more shifts all bits out.
    ShiftBy(Shift),
    /// Puts elements of so many bytes side by side, at the low end of the vector.
    Pack(usize),
    /// The reverse of `Pack(2)`.
    UnpackHalves,
    /// Between `f32` lanes and `f16` elements that lie side by side.
    FromHalves,
    ToHalves,
}

impl Op {
    pub fn gives_mask(self) -> bool {
        matches!(self, Self::Compare(_) | Self::MaskAnd | Self::MaskOr | Self::MaskNot)
    }

    pub fn commutes(self) -> bool {
        use Op::*;
        matches!(
            self,
            Add | Multiply | IntAdd | IntMultiply | IntMin { .. } | IntMax { .. } | And | Or | Xor
        )
    }

    /// Whether its last operand may be in memory, on a machine that has such operands.
    pub fn takes_memory(self) -> bool {
        !matches!(
            self,
            Self::Shift(..)
                | Self::Pack(_)
                | Self::UnpackHalves
                | Self::FromHalves
                | Self::ToHalves
        )
    }

    /// The operands whose register an instruction may want for its result, best first.
    pub fn overwritten(self) -> &'static [usize] {
        match self {
            Self::Fma | Self::Select => &[2, 1, 0],
            _ => &[],
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    /// One of [`Nodes::constants`].
    Constant(usize),
    /// Elements of `bytes` from a stream, with zeros above those that are narrower than a lane.
    Load {
        stream: usize,
        bytes: usize,
        repeats: bool,
    },
    /// The operand's low bytes hold the elements side by side.
    Store {
        stream: usize,
        bytes: usize,
    },
    Prefetch {
        stream: usize,
        bytes: usize,
    },
    /// Adds its operand to the row's sums, which end up in a stream.
    Accumulate {
        stream: usize,
        add: Op,
    },
    Apply(Op),
}

impl Kind {
    /// Whether it is needed even though nothing reads it.
    pub fn has_effect(self) -> bool {
        matches!(self, Self::Store { .. } | Self::Prefetch { .. } | Self::Accumulate { .. })
    }
}

pub(super) struct Node {
    pub kind: Kind,
    pub operands: SmallVec<[Id; 3]>,
}

pub(super) struct Nodes {
    pub machine: Machine,
    pub list: Vec<Node>,
    /// The 64 bits that repeat through each.
    pub constants: Vec<u64>,
}

/// Adds nodes whose lanes have 64 bits if `DOUBLE`, and else 32.
#[derive(Clone, Copy)]
pub(super) struct Builder<'a, const DOUBLE: bool>(pub &'a RefCell<Nodes>);

impl<const DOUBLE: bool> Builder<'_, DOUBLE> {
    pub const BITS: u32 = if DOUBLE { 64 } else { 32 };

    #[inline(never)]
    pub fn push(self, kind: Kind, operands: &[Id]) -> Id {
        let list = &mut self.0.borrow_mut().list;
        list.push(Node { kind, operands: SmallVec::from_slice(operands) });
        list.len() - 1
    }

    /// The bits in each lane of a constant.
    pub fn known(self, id: Id) -> Option<u64> {
        let nodes = self.0.borrow();
        let Kind::Constant(at) = nodes.list[id].kind else { return None };
        Some(nodes.constants[at] >> (64 - Self::BITS))
    }

    pub fn sign(self) -> Id {
        self.int(1 << (Self::BITS - 1))
    }

    pub fn machine(self) -> Machine {
        self.0.borrow().machine
    }

    pub fn op(self, op: Op, operands: &[Id]) -> Id {
        self.push(Kind::Apply(op), operands)
    }

    /// See [`Op::Pack`].
    pub fn packed(self, x: Id, bytes: usize) -> Id {
        let source = match &self.0.borrow().list[x] {
            Node { kind: Kind::Apply(Op::UnpackHalves), operands } if bytes == 2 => {
                Some(operands[0])
            }
            _ => (bytes >= 4).then_some(x),
        };
        source.unwrap_or_else(|| self.op(Op::Pack(bytes), &[x]))
    }

    /// A count of the width or more shifts all bits out.
    pub fn shift(self, shift: Shift, i: Id, count: u32) -> Id {
        match count {
            0 => i,
            _ if count >= Self::BITS && shift != Shift::Arithmetic => self.int(0),
            _ => self.op(Op::Shift(shift, count.min(Self::BITS - 1) as u8), &[i]),
        }
    }
}

/// Defines methods that are each one expression in `$this`.
macro_rules! methods {
    ($this:ident: $($name:ident($($argument:ident),*) = $body:expr;)*) => {$(
        fn $name(self, $($argument: Id),*) -> Id {
            let $this = self;
            $body
        }
    )*};
}

impl<const DOUBLE: bool> Arith for Builder<'_, DOUBLE> {
    const DOUBLE: bool = DOUBLE;

    type Float = Id;
    type Int = Id;
    type Mask = Id;

    fn float(self, value: f64) -> Id {
        self.int(if DOUBLE { value.to_bits() } else { (value as f32).to_bits().into() })
    }

    #[inline(never)]
    fn int(self, value: u64) -> Id {
        let constant = if DOUBLE { value } else { value << 32 | value & 0xffff_ffff };
        let at = {
            let constants = &mut self.0.borrow_mut().constants;
            constants.iter().position(|it| *it == constant).unwrap_or_else(|| {
                constants.push(constant);
                constants.len() - 1
            })
        };
        self.push(Kind::Constant(at), &[])
    }

    methods! { a:
        add(x, y) = a.op(Op::Add, &[x, y]);
        sub(x, y) = a.op(Op::Subtract, &[x, y]);
        mul(x, y) = a.op(Op::Multiply, &[x, y]);
        div(x, y) = a.op(Op::Divide, &[x, y]);
        fma(x, y, z) = a.op(Op::Fma, &[x, y, z]);
        sqrt(x) = a.op(Op::Sqrt, &[x]);
        neg(x) = a.xor(x, a.sign());
        abs(x) = a.and(x, a.int(u64::MAX >> (65 - Self::BITS)));
        round_even(x) = a.op(Op::Round(Rounding::Even), &[x]);
        at_most(x, limit) = a.op(Op::Min, &[limit, x]);
        at_least(x, limit) = a.op(Op::Max, &[limit, x]);

        lt(x, y) = a.op(Op::Compare(Comparison::Less), &[x, y]);
        le(x, y) = a.op(Op::Compare(Comparison::LessEqual), &[x, y]);
        eq(x, y) = a.op(Op::Compare(Comparison::Equal), &[x, y]);
        mask_and(m, n) = a.op(Op::MaskAnd, &[m, n]);
        mask_or(m, n) = a.op(Op::MaskOr, &[m, n]);
        mask_not(m) = match a.machine().mask_registers {
            0 => a.xor(m, a.int(u64::MAX)),
            _ => a.op(Op::MaskNot, &[m]),
        };
        select(m, yes, no) = a.op(Op::Select, &[m, no, yes]);

        int_add(i, j) = a.op(Op::IntAdd, &[i, j]);
        int_sub(i, j) = a.op(Op::IntSubtract, &[i, j]);
        and(i, j) = a.op(Op::And, &[i, j]);
        or(i, j) = a.op(Op::Or, &[i, j]);
        xor(i, j) = a.op(Op::Xor, &[i, j]);
    }

    fn as_int(self, x: Id) -> Id {
        x
    }

    fn as_float(self, i: Id) -> Id {
        i
    }

    fn shl(self, i: Id, count: u32) -> Id {
        self.shift(Shift::Left, i, count)
    }

    fn shr(self, i: Id, count: u32) -> Id {
        self.shift(Shift::Right, i, count)
    }

    fn when<const N: usize>(self, m: Id, no: [Id; N], body: impl FnOnce() -> [Id; N]) -> [Id; N] {
        let yes = body();
        std::array::from_fn(|at| self.select(m, yes[at], no[at]))
    }

    fn repeat<const N: usize>(
        self,
        _: Id,
        _: [Id; N],
        _: impl Fn([Id; N]) -> ([Id; N], Id),
    ) -> [Id; N] {
        unreachable!("functions that loop are left to the interpreter")
    }
}
