//! The inner loops. Each is written once and compiled for every level, by [`rexla_host::level`].
//!
//! Arithmetic loops work on whole chunks of [`CHUNK`] lanes, so they have no scalar tail: the
//! caller makes sure that the lanes past the end can be read and written. Every operation is total,
//! so whatever those lanes hold is harmless. A loop is a plain function pointer, which is sound to
//! call only on a processor that has the level it was picked for.

/// An [`ElementwiseFn`] that applies a scalar expression to each lane. The iteration count is fixed
/// and loads precede stores, which is the form that LLVM auto-vectorizes.
macro_rules! lanewise {
    ($isa:ty, |$($name:ident: $type:ty),+| -> $result:ty $body:block) => {
        compiled!($isa, |_, call| $crate::simd::each_chunk(
            call,
            #[inline(always)]
            |out, [$($name),+]| {
                $(let $name = $name.cast::<[$type; $crate::simd::CHUNK]>().read_unaligned();)+
                let mut results = [<$result>::default(); $crate::simd::CHUNK];
                let mut lane = 0;
                while lane < $crate::simd::CHUNK {
                    $(let $name = $name[lane];)+
                    results[lane] = $body;
                    lane += 1;
                }
                out.cast::<[$result; $crate::simd::CHUNK]>().write_unaligned(results);
            }
        ))
    };
}

/// Matches a value to a Rust type, and evaluates an expression with `$alias` naming that type.
macro_rules! for_type {
    ($value:expr, $alias:ident => $body:expr, $($pattern:pat => $type:ty),*) => {
        match $value {
            $($pattern => {
                type $alias = $type;
                $body
            })*
            other => unreachable!("no kernel asks this of {other}"),
        }
    };
}

/// [`for_type`] from a size in bytes to an unsigned type.
macro_rules! for_width {
    ($bytes:expr, $alias:ident => $body:expr) => {
        for_type!($bytes, $alias => $body, 1 => u8, 2 => u16, 4 => u32, 8 => u64)
    };
}

/// [`for_type`] over the integer types, and any others that are listed.
macro_rules! for_integer {
    ($dtype:expr, $alias:ident => $body:expr $(, $pattern:pat => $type:ty)*) => {
        for_type!($dtype, $alias => $body, DType::S8 => i8, DType::S16 => i16, DType::S32 => i32,
            DType::S64 => i64, DType::U8 => u8, DType::U16 => u16, DType::U32 => u32,
            DType::U64 => u64 $(, $pattern => $type)*)
    };
}

/// [`for_type`] over the types that kernels compute in.
macro_rules! for_number {
    ($dtype:expr, $alias:ident => $body:expr) => {
        for_integer!($dtype, $alias => $body, DType::F32 => f32, DType::F64 => f64)
    };
}

mod arith;
mod convert;
mod copy;
mod float;
mod integer;
mod interleave;
mod microkernel;
mod number;
mod reduce;
mod transpose;

pub(crate) use rexla_host::view::{CACHE_LINE, Prefetcher, View, load, prefetch_to_l1, store};
use rexla_ir::kernel::{Scalar, ValueId};
use rexla_ir::{BinaryOp, CompareOp, DType, Kernel, UnaryOp};
use smallvec::SmallVec;

pub(crate) use copy::{CopyFn, copy_fn};
pub(crate) use interleave::pack_groups;
pub(crate) use microkernel::*;
pub(crate) use reduce::{Direction, ReduceArgs, ReduceFn, reduce_fn};
pub(crate) use transpose::{TransposeArgs, TransposeFn, transpose_fn};

use crate::Level;
use rexla_host::level::Isa;

/// Lanes in a chunk. Derived: the widest vector of `f32`. It is the same at every level, and so is
/// the order of a reduction.
pub(crate) const CHUNK: usize = 16;

#[derive(Clone, Copy)]
pub(crate) struct CopyArgs {
    pub to: View,
    pub from: View,
    pub rows: usize,
    pub lanes: usize,
}

/// One elementwise operation over `rows` rows of `chunks` chunks, at least one of each.
///
/// A view's lane stride is the element's size, or else 0 with a whole chunk of equal lanes at the
/// start of each row. So one loop serves full and broadcast operands alike.
pub(crate) struct ElementwiseArgs {
    pub out: View,
    pub operands: [View; 3],
    pub rows: usize,
    pub chunks: usize,
}

/// Needs the views to be valid for whole chunks, and `out` to be one of the operands or apart
/// from all of them.
pub(crate) type ElementwiseFn = unsafe fn(&ElementwiseArgs);

/// An elementwise operation, with the type of its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Operation {
    Unary(UnaryOp, DType),
    Binary(BinaryOp, DType),
    Compare(CompareOp, DType),
    Select(DType),
    Convert { from: DType, to: DType },
}

impl Operation {
    /// What a value does and its operands, if it is arithmetic.
    pub fn of(kernel: &Kernel, id: ValueId) -> Option<(Self, SmallVec<[ValueId; 3]>)> {
        let type_of = |id: ValueId| kernel.value(id).dtype;
        let (operation, operands): (_, &[ValueId]) = match kernel.value(id).scalar {
            Scalar::Unary(op, a) => (Self::Unary(op, type_of(id)), &[a]),
            Scalar::Binary(op, a, b) => (Self::Binary(op, type_of(id)), &[a, b]),
            Scalar::Compare(CompareOp::Greater, a, b) => {
                (Self::Compare(CompareOp::Less, type_of(a)), &[b, a])
            }
            Scalar::Compare(CompareOp::GreaterEqual, a, b) => {
                (Self::Compare(CompareOp::LessEqual, type_of(a)), &[b, a])
            }
            Scalar::Compare(op, a, b) => (Self::Compare(op, type_of(a)), &[a, b]),
            Scalar::Select(a, b, c) => (Self::Select(type_of(id)), &[a, b, c]),
            Scalar::Convert(a) => (Self::Convert { from: type_of(a), to: type_of(id) }, &[a]),
            _ => return None,
        };
        Some((operation, SmallVec::from_slice(operands)))
    }
}

/// The loop for an operation that a verified kernel may hold.
pub(crate) fn elementwise_fn(level: Level, operation: Operation) -> ElementwiseFn {
    at_level!(level, S => elementwise_fn_at::<S>(operation))
}

fn elementwise_fn_at<S: Isa>(operation: Operation) -> ElementwiseFn {
    match operation {
        Operation::Unary(op, dtype) if dtype.is_float() => float::unary::<S>(op, dtype),
        Operation::Unary(op, dtype) => integer::unary::<S>(op, dtype),
        Operation::Binary(op, dtype) if dtype.is_float() => float::binary::<S>(op, dtype),
        Operation::Binary(op, dtype) => integer::binary::<S>(op, dtype),
        Operation::Compare(op, dtype) => convert::compare::<S>(op, dtype),
        Operation::Select(dtype) => convert::select::<S>(dtype),
        Operation::Convert { from, to } => convert::convert::<S>(from, to),
    }
}

/// Calls `body` with the address of each chunk of the output and of the first `N` operands.
#[inline(always)]
fn each_chunk<const N: usize>(call: &ElementwiseArgs, body: impl Fn(*mut u8, [*mut u8; N])) {
    let ElementwiseArgs { out, operands, rows, chunks } = *call;
    for row in 0..rows {
        let mut to = out.at(row, 0);
        let mut from = [to; N];
        for operand in 0..N {
            from[operand] = operands[operand].at(row, 0);
        }
        for _ in 0..chunks {
            body(to, from);
            to = to.wrapping_offset(out.lane_stride * CHUNK as isize);
            for operand in 0..N {
                let step = operands[operand].lane_stride * CHUNK as isize;
                from[operand] = from[operand].wrapping_offset(step);
            }
        }
    }
}
