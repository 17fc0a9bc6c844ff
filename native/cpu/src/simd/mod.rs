//! The inner loops. Each is written once and compiled for every level.
//!
//! Arithmetic loops work on whole chunks of [`CHUNK`] lanes, so they have no scalar tail: the
//! caller makes sure that the lanes past the end can be read and written. Every operation is total,
//! so whatever those lanes hold is harmless. A loop is a plain function pointer, which is sound to
//! call only on a processor that has the level it was picked for.

/// A function pointer whose body is compiled with the instructions of the level `$isa`. The body
/// is an unsafe context, which relies on the contract of the pointer's type.
macro_rules! compiled {
    ($isa:ty, |$simd:pat_param, $argument:ident| $body:expr) => {
        |$argument| {
            // SAFETY: the pointer's type is unsafe to call. Its caller vouches for the level and
            // for the memory that the argument describes.
            unsafe {
                let simd = <$isa as $crate::level::Isa>::assume();
                fearless_simd::Simd::vectorize(
                    simd,
                    #[inline(always)]
                    || {
                        let $simd = simd;
                        $body
                    },
                )
            }
        }
    };
}

/// A [`Routine`] that applies a scalar expression to each lane. The trip count is fixed and loads
/// precede stores, which is the form that the compiler turns into straight vector code.
macro_rules! lanewise {
    ($isa:ty, |$($name:ident: $type:ty),+| -> $result:ty $body:block) => {
        compiled!($isa, |_, call| $crate::simd::sweep(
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
mod fold;
mod integer;
mod lookahead;
mod multiply;
mod number;
mod transpose;

use rexla_ir::{BinaryOp, CompareOp, DType, UnaryOp};

pub(crate) use copy::{Copier, Transfer, copier};
pub(crate) use fold::{Direction, Fold, Folder, folder};
pub(crate) use lookahead::Lookahead;
pub(crate) use multiply::*;
pub(crate) use transpose::{SQUARES, Turn, Turner, turner};

use crate::Level;
use crate::level::{Isa, at_level};

/// Lanes in a chunk. It is the same at every level, and so is the order of a reduction.
pub(crate) const CHUNK: usize = 16;

pub(crate) const CACHE_LINE: usize = 64;

/// Bytes of adjacent memory that repay the time that the hardware takes to notice a stream.
const LONG_STREAM: usize = 6 << 10;

/// Rows of lanes in memory. Steps are in bytes, and a step of 0 repeats.
///
/// Arithmetic needs `lane` to be the element's size, or else 0 with a whole chunk of equal lanes at
/// the start of each row. So one loop serves full and broadcast operands alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct View {
    pub start: *mut u8,
    pub row: isize,
    pub lane: isize,
}

impl View {
    pub fn new(start: *mut u8, row: usize, lane: usize) -> Self {
        Self { start, row: row as isize, lane: lane as isize }
    }

    #[inline(always)]
    pub fn at(self, row: usize, lane: usize) -> *mut u8 {
        self.start.wrapping_offset(row as isize * self.row + lane as isize * self.lane)
    }

    /// The part that starts at a row and a lane.
    #[inline(always)]
    pub fn from(self, row: usize, lane: usize) -> Self {
        Self { start: self.at(row, lane), ..self }
    }

    /// Starts to fetch rows of adjacent lanes, in the order of memory.
    pub fn prefetch(self, rows: usize, lanes: usize) {
        for row in 0..rows {
            for line in 0..(lanes * self.lane as usize).div_ceil(CACHE_LINE) {
                prefetch(self.at(row, 0).wrapping_add(line * CACHE_LINE));
            }
        }
    }

    #[inline(always)]
    pub fn transposed(self) -> Self {
        Self { row: self.lane, lane: self.row, ..self }
    }
}

/// One elementwise operation over `rows` rows of `chunks` chunks, at least one of each.
pub(crate) struct Call {
    pub out: View,
    pub operands: [View; 3],
    pub rows: usize,
    pub chunks: usize,
}

/// Needs the views to be valid for whole chunks, and `out` to be one of the operands or apart
/// from all of them.
pub(crate) type Routine = unsafe fn(&Call);

/// An elementwise operation, with the type of its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    Unary(UnaryOp, DType),
    Binary(BinaryOp, DType),
    Compare(CompareOp, DType),
    Select(DType),
    Convert { from: DType, to: DType },
}

/// The loop for an operation that a verified kernel may hold.
pub(crate) fn routine(level: Level, operation: Operation) -> Routine {
    at_level!(level, S => routine_at::<S>(operation))
}

fn routine_at<S: Isa>(operation: Operation) -> Routine {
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
fn sweep<const N: usize>(call: &Call, body: impl Fn(*mut u8, [*mut u8; N])) {
    let Call { out, operands, rows, chunks } = *call;
    for row in 0..rows {
        let mut to = out.at(row, 0);
        let mut from = [to; N];
        for operand in 0..N {
            from[operand] = operands[operand].at(row, 0);
        }
        for _ in 0..chunks {
            body(to, from);
            to = to.wrapping_offset(out.lane * CHUNK as isize);
            for operand in 0..N {
                let step = operands[operand].lane * CHUNK as isize;
                from[operand] = from[operand].wrapping_offset(step);
            }
        }
    }
}

/// Starts to bring a cache line near. Any address will do.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub(crate) fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
}

/// Reads the `index`th vector from `start`.
///
/// # Safety
/// Those bytes are readable, and the processor has the level of `V`.
#[inline(always)]
unsafe fn load<V: Copy>(start: *mut u8, index: usize) -> V {
    // SAFETY: the caller's promise. A vector is plain lanes and a token of no size.
    unsafe { start.cast::<V>().add(index).read_unaligned() }
}

/// Writes the `index`th vector from `start`.
///
/// # Safety
/// Those bytes are writable.
#[inline(always)]
unsafe fn store<V: Copy>(start: *mut u8, index: usize, vector: V) {
    // SAFETY: the caller's promise.
    unsafe { start.cast::<V>().add(index).write_unaligned(vector) }
}
