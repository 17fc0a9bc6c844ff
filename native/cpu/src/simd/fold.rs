//! Reduces a tile along one of its two directions, in an order that depends on its shape alone.

use fearless_simd::prelude::*;
use rexla_ir::{DType, ReduceOp};

use super::number::Accumulator;
use super::{CHUNK, View, load, store};
use crate::Level;
use crate::level::{Isa, at_level};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    /// Along each row, to one result for each row.
    Across,
    /// Down each column, to one result for each lane.
    Down,
}

#[derive(Clone, Copy)]
pub(crate) struct Fold {
    pub direction: Direction,
    /// Where the results go, side by side.
    pub out: *mut u8,
    /// The terms are the first, or for a dot product the products of the two.
    pub operands: [View; 2],
    pub rows: usize,
    pub lanes: usize,
}

/// Needs the operands and the results to be valid for whole chunks.
pub(crate) type Folder = unsafe fn(&Fold);

/// The loop for a reduction, or with no `op` for a dot product.
pub(crate) fn folder(level: Level, op: Option<ReduceOp>, dtype: DType) -> Folder {
    at_level!(level, S => for_type!(dtype, T => folder_of::<S, T>(op),
        DType::F32 => f32, DType::F64 => f64, DType::S32 => i32, DType::U32 => u32,
        DType::S64 => i64, DType::U64 => u64))
}

fn folder_of<S: Isa, T: Accumulator<S>>(op: Option<ReduceOp>) -> Folder {
    macro_rules! run {
        ($simd:expr, $fold:expr, $identity:expr, |$x:ident, $y:ident| $term:expr, $join:expr, $across:expr) => {
            run::<S, T::Wide>(
                $fold,
                T::Wide::splat($simd, $identity),
                #[inline(always)]
                |$x, $y| $term,
                #[inline(always)]
                |$x, $y| $join,
                #[inline(always)]
                |$x| $across,
            )
        };
    }
    macro_rules! folder {
        ($identity:expr, |$x:ident, $y:ident| $join:expr, $across:expr) => {
            compiled!(S, |simd, fold| run!(
                simd,
                *fold,
                $identity,
                |$x, $y| ($x, $y).0,
                $join,
                $across
            ))
        };
    }
    match op {
        // A product with a vector has to keep up with memory, so it is compiled for the steps of
        // its operands: addresses then cost nothing, and a repeated operand is loaded once.
        None => compiled!(S, |simd, fold| {
            let [x, y] = fold.operands;
            let (x, y) = if x.lane <= y.lane { (x, y) } else { (y, x) };
            let size = size_of::<T>() as isize;
            macro_rules! with_steps {
                ($x:expr, $y:expr) => {{
                    let operands = [View { lane: $x, ..x }, View { lane: $y, ..y }];
                    let fold = Fold { operands, ..*fold };
                    run!(simd, fold, T::from(false), |x, y| x * y, x + y, x.reduce_sum())
                }};
            }
            match (x.lane, y.lane) {
                (0, 0) => with_steps!(0, 0),
                (0, _) => with_steps!(0, size),
                _ => with_steps!(size, size),
            }
        }),
        Some(ReduceOp::Sum) => folder!(T::from(false), |x, y| x + y, x.reduce_sum()),
        Some(ReduceOp::Product) => folder!(T::from(true), |x, y| x * y, x.reduce_product()),
        Some(ReduceOp::Min) => folder!(T::GREATEST, |x, y| T::min(x, y), T::min_across(x)),
        Some(ReduceOp::Max) => folder!(T::LEAST, |x, y| T::max(x, y), T::max_across(x)),
    }
}

/// # Safety
/// As for [`Folder`].
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
unsafe fn run<S: Isa, V: SimdBase<S>>(
    fold: Fold,
    identity: V,
    term: impl Fn(V, V) -> V,
    join: impl Fn(V, V) -> V,
    across: impl Fn(V) -> V::Element,
) {
    const { assert!(CHUNK.is_multiple_of(V::LEN)) };
    let Fold { direction, out, operands: [x, y], rows, lanes } = fold;
    macro_rules! term {
        ($row:expr, $vector:expr) => {{
            let (x, y) = (x.at($row, $vector * V::LEN), y.at($row, $vector * V::LEN));
            // SAFETY: the vector starts inside the tile, and so ends inside one of its chunks.
            unsafe { term(load(x, 0), load(y, 0)) }
        }};
    }
    if direction == Direction::Down {
        let vectors = lanes.div_ceil(V::LEN);
        macro_rules! down {
            ($first:expr, $count:literal) => {
                let mut totals = [identity; $count];
                for row in 0..rows {
                    for at in 0..$count {
                        totals[at] = join(totals[at], term!(row, $first + at));
                    }
                }
                // SAFETY: the results are padded to whole chunks.
                unsafe { store(out.add($first * size_of::<V>()), 0, totals) };
            };
        }
        for four in 0..vectors / 4 {
            down!(4 * four, 4);
        }
        for last in vectors & !3..vectors {
            down!(last, 1);
        }
        return;
    }
    let (whole, spare) = (lanes / V::LEN, lanes % V::LEN);
    let in_tail = V::Mask::from_bitmask(identity.token(), (1 << spare) - 1);
    for row in 0..rows {
        // Two chains hide the latency of `join`.
        let (mut even, mut odd) = (identity, identity);
        for pair in 0..whole / 2 {
            even = join(even, term!(row, 2 * pair));
            odd = join(odd, term!(row, 2 * pair + 1));
        }
        if whole % 2 == 1 {
            even = join(even, term!(row, whole - 1));
        }
        if spare > 0 {
            odd = join(odd, in_tail.select(term!(row, whole), identity));
        }
        // SAFETY: there is a result for each row.
        unsafe { store(out, row, across(join(even, odd))) };
    }
}
