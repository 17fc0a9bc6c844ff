//! Warp-level primitives: shuffles and votes, which need no shared memory. Also a shared atomic
//! counter.
//!
//! A shuffle or a vote names all 32 lanes, so the whole warp must reach it together.

use rexla_ir::DType;

use super::memory::prefix;
use super::value::{Class, Reg};
use super::{Array, Builder, Place, Pred, Val, list};
use crate::gpu::Isa;

impl Builder {
    /// `x` from the lane `distance` below. The lanes that have none keep their own.
    pub fn shuffle_up(&self, x: Val, distance: i64) -> Val {
        self.shuffle("up", x, Val::int(DType::U32, distance), 0)
    }

    /// `x` from lane number `lane`.
    pub fn shuffle_from(&self, x: Val, lane: Val) -> Val {
        self.shuffle("idx", x, self.resize(lane, DType::U32), 31)
    }

    /// A `u32` with a bit for each lane in which `condition` holds.
    pub fn ballot(&self, condition: Pred) -> Val {
        self.enable(Isa::SHUFFLE);
        let lanes = self.fresh(Class::B32);
        self.line(format_args!("vote.sync.ballot.b32 {lanes}, {condition}, 0xffffffff"));
        Val::in_register(DType::U32, lanes)
    }

    /// Adds 1 to a 32-bit counter in shared memory, which other threads may count on too.
    pub fn atomic_increment(&self, counters: Array, (index, guard): &Place) {
        let ((pointer, offset), guard) = (self.address(counters, index), prefix(*guard));
        self.line(format_args!("{guard}red.shared.add.u32 [{pointer}+{offset}], 1"));
    }

    /// `edge` is the lane past which `mode` finds no source.
    pub(super) fn shuffle(&self, mode: &str, x: Val, operand: Val, edge: u32) -> Val {
        self.enable(Isa::SHUFFLE);
        let exchange = |word: Reg| {
            let result = self.fresh(Class::B32);
            self.line(format_args!(
                "shfl.sync.{mode}.b32 {result}, {word}, {operand}, {edge}, 0xffffffff"
            ));
            result
        };
        let whole = self.register(x);
        if whole.class == Class::B32 {
            return Val::in_register(x.dtype, exchange(whole));
        }
        let halves = [Class::B32; 2].map(|class| self.fresh(class));
        self.line(format_args!("mov.b64 {{{}}}, {whole}", list(&halves)));
        let result = self.fresh(Class::B64);
        let halves = halves.map(exchange);
        self.line(format_args!("mov.b64 {result}, {{{}}}", list(&halves)));
        Val::in_register(x.dtype, result)
    }
}
