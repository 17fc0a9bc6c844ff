//! Reduces a tile along one of its two directions, in an order that depends on its shape alone.

use fearless_simd::prelude::*;
use rexla_ir::{DType, ReduceOp};

use super::number::Accumulator;
use super::{CHUNK, LONG_STREAM, View, load, store};
use crate::Level;
use rexla_host::level::Isa;

/// Lanes from which a second sum across the vector costs less than exact comparisons along the row.
const LONG_ROW: usize = 8 * CHUNK;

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
        ($simd:expr, $fold:expr, $identity:expr, |$x:ident, $y:ident| $term:expr, $join:expr, $across:expr, $abreast:literal) => {
            run::<S, T::Wide, $abreast>(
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
        ($identity:expr, |$x:ident, $y:ident| $join:expr, $across:expr, $abreast:literal) => {
            compiled!(S, |simd, fold| run!(
                simd,
                *fold,
                $identity,
                |$x, $y| ($x, $y).0,
                $join,
                $across,
                $abreast
            ))
        };
    }
    macro_rules! extreme {
        ($identity:expr, $join:ident, $plain:ident, $across:ident) => {
            compiled!(S, |simd, fold| {
                let mut fold = *fold;
                if T::IS_FLOAT && fold.direction == Direction::Across && fold.lanes >= LONG_ROW {
                    let done = plain_extremes::<S, T::Wide>(
                        &fold,
                        #[inline(always)]
                        |x, y| x.$join(y),
                        #[inline(always)]
                        |x| x.$plain(),
                    );
                    fold.out = fold.out.add(done * size_of::<T>());
                    fold.operands = fold.operands.map(|view| view.from(done, 0));
                    fold.rows -= done;
                }
                run!(simd, fold, $identity, |x, y| (x, y).0, T::$join(x, y), T::$across(x), false)
            })
        };
    }
    match op {
        // A product with a vector has to keep up with memory, so it is compiled for the steps of
        // its operands: addresses then cost nothing, and a repeated operand is loaded once.
        None => compiled!(S, |simd, fold| {
            let [x, y] = fold.operands;
            let (x, y) = if x.lane_stride <= y.lane_stride { (x, y) } else { (y, x) };
            let size = size_of::<T>() as isize;
            macro_rules! with_steps {
                ($x:expr, $y:expr) => {{
                    let operands = [View { lane_stride: $x, ..x }, View { lane_stride: $y, ..y }];
                    let fold = Fold { operands, ..*fold };
                    run!(simd, fold, T::from(false), |x, y| x * y, x + y, x.reduce_sum(), false)
                }};
            }
            match (x.lane_stride, y.lane_stride) {
                (0, 0) => with_steps!(0, 0),
                (0, _) => with_steps!(0, size),
                _ => with_steps!(size, size),
            }
        }),
        Some(ReduceOp::Sum) => folder!(T::from(false), |x, y| x + y, x.reduce_sum(), true),
        Some(ReduceOp::Product) => folder!(T::from(true), |x, y| x * y, x.reduce_product(), false),
        Some(ReduceOp::Min) => extreme!(T::GREATEST, min, reduce_min, min_across),
        Some(ReduceOp::Max) => extreme!(T::LEAST, max, reduce_max, max_across),
    }
}

/// Finds the extremes of long rows of floats with the hardware's own comparison, which is wrong only
/// about NaN and the sign of zero. A sum beside it shows any NaN. Gives the number of rows before the
/// first that may be wrong.
///
/// # Safety
/// As for [`Folder`], across rows of at least one vector.
#[inline(always)]
unsafe fn plain_extremes<S: Isa, V: SimdBase<S>>(
    fold: &Fold,
    join: impl Fn(V, V) -> V,
    across: impl Fn(V) -> V::Element,
) -> usize {
    let Fold { out, operands: [x, _], rows, lanes, .. } = *fold;
    for row in 0..rows {
        // SAFETY: no vector ends past the row, and there is a result for each row.
        unsafe {
            // An element may count twice, so the row's last vector covers its ragged end.
            let (first, last) =
                (load::<V>(x.at(row, 0), 0), load::<V>(x.at(row, lanes - V::LEN), 0));
            let (mut even, mut odd, mut sums) = (first, last, [first, last]);
            let whole = lanes / V::LEN;
            for pair in 0..whole / 2 {
                let vector = whole % 2 + 2 * pair;
                let a = load::<V>(x.at(row, vector * V::LEN), 0);
                let b = load::<V>(x.at(row, (vector + 1) * V::LEN), 0);
                (even, odd, sums) = (join(even, a), join(odd, b), [sums[0] + a, sums[1] + b]);
            }
            let (extreme, sum) = (across(join(even, odd)), (sums[0] + sums[1]).reduce_sum());
            if extreme == V::Element::default() || sum.partial_cmp(&sum).is_none() {
                return row;
            }
            store(out, row, extreme);
        }
    }
    rows
}

/// Long rows go three at a time if `ABREAST`, which changes no result.
///
/// # Safety
/// As for [`Folder`].
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
unsafe fn run<S: Isa, V: SimdBase<S>, const ABREAST: bool>(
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
    macro_rules! along {
        ($first:expr, $count:literal) => {
            // Two chains hide the latency of `join`.
            let (mut even, mut odd) = ([identity; $count], [identity; $count]);
            for pair in 0..whole / 2 {
                for at in 0..$count {
                    even[at] = join(even[at], term!($first + at, 2 * pair));
                    odd[at] = join(odd[at], term!($first + at, 2 * pair + 1));
                }
            }
            for at in 0..$count {
                if whole % 2 == 1 {
                    even[at] = join(even[at], term!($first + at, whole - 1));
                }
                if spare > 0 {
                    odd[at] = join(odd[at], in_tail.select(term!($first + at, whole), identity));
                }
                // SAFETY: there is a result for each row.
                unsafe { store(out, $first + at, across(join(even[at], odd[at]))) };
            }
        };
    }
    // Memory gives several streams more than it gives one.
    let triples =
        if ABREAST && lanes * size_of::<V::Element>() >= LONG_STREAM / 2 { rows / 3 } else { 0 };
    for triple in 0..triples {
        along!(3 * triple, 3);
    }
    for row in 3 * triples..rows {
        along!(row, 1);
    }
}
