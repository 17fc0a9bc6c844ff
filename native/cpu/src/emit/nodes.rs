//! The JIT's IR: a loop's body in SSA form, where each node is one instruction on one vector.
//!
//! Its builder is an [`Arith`], so a function of `rexla-math` is traced into it from the same
//! source that the interpreter's loops are compiled from.

use std::cell::RefCell;

use rexla_math::Arith;
use smallvec::SmallVec;

use super::encode::Opcode;

/// A position in [`Nodes::list`].
pub(super) type Id = usize;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C, align(32))]
pub(super) struct Constant([u64; 4]);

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
    Unary {
        opcode: Opcode,
        immediate: Option<u8>,
    },
    Binary {
        opcode: Opcode,
        immediate: Option<u8>,
        commutes: bool,
    },
    /// By a constant. The opcode goes on in the field `reg`.
    Shift {
        opcode: Opcode,
        extension: u8,
        count: u8,
    },
    /// `x * y + z`.
    Fma,
    /// Takes a mask, then the lanes for where it is true, then the others.
    Blend(Opcode),
}

impl Kind {
    /// Whether it is needed even though nothing reads it.
    pub fn has_effect(self) -> bool {
        matches!(self, Self::Store { .. } | Self::Prefetch { .. })
    }
}

pub(super) struct Node {
    pub kind: Kind,
    pub operands: SmallVec<[Id; 3]>,
}

#[derive(Default)]
pub(super) struct Nodes {
    pub list: Vec<Node>,
    pub constants: Vec<Constant>,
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
        Some(nodes.constants[at].0[0] >> (64 - Self::BITS))
    }

    pub fn sign(self) -> Id {
        self.int(1 << (Self::BITS - 1))
    }

    pub fn unary(self, opcode: Opcode, immediate: Option<u8>, x: Id) -> Id {
        self.push(Kind::Unary { opcode, immediate }, &[x])
    }

    pub fn ordered(self, opcode: Opcode, x: Id, y: Id) -> Id {
        self.push(Kind::Binary { opcode, immediate: None, commutes: false }, &[x, y])
    }

    pub fn commuting(self, opcode: Opcode, x: Id, y: Id) -> Id {
        self.push(Kind::Binary { opcode, immediate: None, commutes: true }, &[x, y])
    }

    /// `vcmpps` with one of its predicates.
    pub fn compare(self, predicate: u8, x: Id, y: Id) -> Id {
        let opcode = Opcode::float(0xc2, DOUBLE);
        self.push(Kind::Binary { opcode, immediate: Some(predicate), commutes: false }, &[x, y])
    }

    /// `vroundps` in one of its modes, raising no exception.
    pub fn round(self, mode: u8, x: Id) -> Id {
        self.unary(Opcode::packed(3, 0x08 + u8::from(DOUBLE), false), Some(8 | mode), x)
    }

    /// A shift that copies the sign, which only lanes of 32 bits have.
    pub fn sar(self, i: Id, count: u32) -> Id {
        self.shift(4, i, count)
    }

    /// A count of the width or more shifts all bits out.
    fn shift(self, extension: u8, i: Id, count: u32) -> Id {
        let opcode = Opcode::packed(1, 0x72 + u8::from(DOUBLE), false);
        self.push(Kind::Shift { opcode, extension, count: count.min(Self::BITS) as u8 }, &[i])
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
        let constant =
            Constant([if DOUBLE { value } else { value << 32 | value & 0xffff_ffff }; 4]);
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
        add(x, y) = a.commuting(Opcode::float(0x58, DOUBLE), x, y);
        sub(x, y) = a.ordered(Opcode::float(0x5c, DOUBLE), x, y);
        mul(x, y) = a.commuting(Opcode::float(0x59, DOUBLE), x, y);
        div(x, y) = a.ordered(Opcode::float(0x5e, DOUBLE), x, y);
        fma(x, y, z) = a.push(Kind::Fma, &[x, y, z]);
        sqrt(x) = a.unary(Opcode::float(0x51, DOUBLE), None, x);
        neg(x) = a.xor(x, a.sign());
        abs(x) = a.and(x, a.int(u64::MAX >> (65 - Self::BITS)));
        round_even(x) = a.round(0, x);
        at_most(x, limit) = a.ordered(Opcode::float(0x5d, DOUBLE), limit, x);
        at_least(x, limit) = a.ordered(Opcode::float(0x5f, DOUBLE), limit, x);

        lt(x, y) = a.compare(1, x, y);
        le(x, y) = a.compare(2, x, y);
        eq(x, y) = a.compare(0, x, y);
        mask_and(m, n) = a.and(m, n);
        mask_or(m, n) = a.or(m, n);
        mask_not(m) = a.xor(m, a.int(u64::MAX));
        select(m, yes, no) =
            a.push(Kind::Blend(Opcode::packed(3, 0x4a + u8::from(DOUBLE), false)), &[m, yes, no]);

        int_add(i, j) = a.commuting(Opcode::packed(1, if DOUBLE { 0xd4 } else { 0xfe }, false), i, j);
        int_sub(i, j) = a.ordered(Opcode::packed(1, 0xfa + u8::from(DOUBLE), false), i, j);
        and(i, j) = a.commuting(Opcode::float(0x54, false), i, j);
        or(i, j) = a.commuting(Opcode::float(0x56, false), i, j);
        xor(i, j) = a.commuting(Opcode::float(0x57, false), i, j);
    }

    fn as_int(self, x: Id) -> Id {
        x
    }

    fn as_float(self, i: Id) -> Id {
        i
    }

    fn shl(self, i: Id, count: u32) -> Id {
        self.shift(6, i, count)
    }

    fn shr(self, i: Id, count: u32) -> Id {
        self.shift(2, i, count)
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
