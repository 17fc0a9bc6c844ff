//! `mma.sync`, and the `ldmatrix` and `cp.async` that bring it operands.
//!
//! The whole warp must reach each matrix instruction. Lane `4g + t` holds these parts of a matrix,
//! where a word is two 16-bit elements or one TF32, and a step is eight words deep:
//!
//! | matrix | registers |
//! | --- | --- |
//! | left, 16 rows of a step | word `t` of rows `g` and `g + 8`, then word `t + 4` of the same |
//! | right, 8 columns of a step | words `t` and `t + 4` of column `g` |
//! | sums, 16 by 8 | columns `2t` and `2t + 1` of row `g`, then of row `g + 8` |

use rexla_ir::{DType, Index};

use super::memory::{braced, prefix};
use super::value::{Class, Reg};
use super::{Array, Builder, Guard, Place, VECTOR_BYTES, Val, count};
use crate::gpu::Isa;

impl Builder {
    /// Four matrices of eight 16-byte rows. Lane `8m + r` names row `r` of matrix `m`, and lane
    /// `4g + t` gets word `t` of each one's row `g`, or, if `transposed`, of its column `g`.
    pub fn ldmatrix(&self, shared: Array, row: &Index, transposed: bool) -> [Val; 4] {
        self.enable(Isa::TURING);
        let (pointer, offset) = self.address(shared, row);
        let words = [Class::B32; 4].map(|class| self.fresh(class));
        self.line(format_args!(
            "ldmatrix.sync.aligned.m8n8.x4{}.shared.b16 {}, [{pointer}+{offset}]",
            if transposed { ".trans" } else { "" },
            braced(&words)
        ));
        words.map(|word| Val::in_register(DType::U32, word))
    }

    /// `left * right + sums` for one step. An `element` of `f32` stands for TF32.
    pub fn mma(&self, element: DType, left: [Val; 4], right: [Val; 2], sums: [Val; 4]) -> [Val; 4] {
        let issue = |depth: i64, left: &[Val], right: &[Val], sums: [Val; 4]| {
            let [left, right, sums] = [left, right, &sums].map(|values| self.vector_of(values));
            let (results, name) = ([Class::B32; 4].map(|class| self.fresh(class)), factor(element));
            self.line(format_args!(
                "mma.sync.aligned.m16n8k{depth}.row.col.f32.{name}.{name}.f32 {}, {left}, {right}, {sums}",
                braced(&results)
            ));
            results.map(|result| Val::in_register(DType::F32, result))
        };
        if self.enable(Isa::AMPERE) {
            return issue(32 / element.bytes() as i64, &left, &right, sums);
        }
        self.enable(Isa::TURING);
        issue(8, &left[2..], &right[1..], issue(8, &left[..2], &right[..1], sums))
    }

    /// To nearest: halves go away from zero, or in a module for Hopper to even, as TMA
    /// rounds. Tensor cores would cut the low bits off instead, which shrinks every product a little.
    pub fn round_to_tf32(&self, x: Val) -> Val {
        if self.state.borrow().isa == Isa::HOPPER {
            return self.op("cvt.rn.tf32.f32", DType::U32, &[&x]);
        }
        self.enable(Isa::AMPERE);
        self.op("cvt.rna.tf32.f32", DType::U32, &[&x])
    }

    /// Where `wanted`, starts a copy of `width` elements, which are 4, 8 or 16 aligned bytes, from
    /// global to shared memory. Where the source's guard fails it writes zeros and reads nothing.
    pub fn cp_async(
        &self,
        (shared, cell): (Array, &Index),
        (global, (index, guard)): (Array, &Place),
        width: i64,
        wanted: Guard,
    ) {
        self.enable(Isa::AMPERE);
        let bytes = width * global.dtype.bytes() as i64;
        let (to, to_offset) = self.address(shared, cell);
        let (from, from_offset) = self.address(global, index);
        let read = guard.map(|inside| self.select(inside, count(bytes as u32), count(0)));
        // Only a whole vector can go around the L1 cache.
        self.line(format_args!(
            "{}cp.async.{}.shared.global [{to}+{to_offset}], [{from}+{from_offset}], {bytes}{}",
            prefix(wanted),
            if bytes == VECTOR_BYTES { "cg" } else { "ca" },
            read.map(|read| format!(", {read}")).unwrap_or_default()
        ));
    }

    /// Makes a group of the thread's copies since the last group. It may be empty.
    pub fn cp_async_commit(&self) {
        self.line("cp.async.commit_group");
    }

    /// Waits for all but the thread's `pending` latest groups. Other threads need a barrier too.
    pub fn cp_async_wait(&self, pending: i64) {
        self.line(format_args!("cp.async.wait_group {pending}"));
    }

    /// Orders the warp's accesses to shared memory. The whole warp must reach it.
    pub fn sync_warp(&self) {
        self.enable(Isa::SHUFFLE);
        self.line("bar.warp.sync 0xffffffff");
    }

    /// `x`, which is the same in the whole warp, in a form from which `ptxas` can tell so.
    pub fn uniform(&self, x: Val) -> Val {
        self.enable(Isa::SHUFFLE);
        let result = self.fresh(Class::B32);
        self.line(format_args!("shfl.sync.idx.b32 {result}, {x}, 0, 31, 0xffffffff"));
        Val::in_register(x.dtype, result)
    }

    /// A vector operand, which has braces even around one register.
    pub(super) fn vector_of(&self, values: &[Val]) -> String {
        let registers: Vec<Reg> = values.iter().map(|&value| self.register(value)).collect();
        format!("{{{}}}", super::list(&registers))
    }
}

/// What an instruction calls the type of its factors.
pub(super) fn factor(element: DType) -> &'static str {
    if element == DType::F32 { "tf32" } else { element.name() }
}
