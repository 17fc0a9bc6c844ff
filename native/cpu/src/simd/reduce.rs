//! Reduces a tile along one of its two directions, in an order that depends on its shape alone.

use fearless_simd::prelude::*;
use rexla_ir::{DType, ReduceOp};

use super::number::Accumulator;
use super::{CHUNK, View, load, store};
use crate::Level;
use rexla_host::level::Isa;

/// From this length, a second sum across the vector costs less than exact comparisons along the
/// row. Guessed.
const MIN_FAST_EXTREME_LANES: usize = 8 * CHUNK;

/// From this length, several rows are read side by side. Guessed.
const MIN_INTERLEAVED_BYTES: usize = 3 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    /// Along each row, to one result for each row.
    Across,
    /// Down each column, to one result for each lane.
    Down,
}

#[derive(Clone, Copy)]
pub(crate) struct ReduceArgs {
    pub direction: Direction,
    /// Where the results go, side by side.
    pub out: *mut u8,
    /// The terms are the first, or for a dot product the products of the two.
    pub operands: [View; 2],
    pub rows: usize,
    pub lanes: usize,
}

/// Needs the operands and the results to be valid for whole chunks.
pub(crate) type ReduceFn = unsafe fn(&ReduceArgs);

/// The loop for a reduction, or with no `op` for a dot product.
pub(crate) fn reduce_fn(level: Level, op: Option<ReduceOp>, dtype: DType) -> ReduceFn {
    at_level!(level, S => for_type!(dtype, T => reduce_fn_of::<S, T>(op),
        DType::F32 => f32, DType::F64 => f64, DType::S32 => i32, DType::U32 => u32,
        DType::S64 => i64, DType::U64 => u64))
}

fn reduce_fn_of<S: Isa, T: Accumulator<S>>(op: Option<ReduceOp>) -> ReduceFn {
    macro_rules! run {
        ($simd:expr, $args:expr, $identity:expr, |$x:ident, $y:ident| $term:expr, $combine:expr, $across:expr, $interleaves:literal) => {
            run::<S, T::Wide, $interleaves>(
                $args,
                T::Wide::splat($simd, $identity),
                #[inline(always)]
                |$x, $y| $term,
                #[inline(always)]
                |$x, $y| $combine,
                #[inline(always)]
                |$x| $across,
            )
        };
    }
    macro_rules! reduction {
        ($identity:expr, |$x:ident, $y:ident| $combine:expr, $across:expr, $interleaves:literal) => {
            compiled!(S, |simd, args| run!(
                simd,
                *args,
                $identity,
                |$x, $y| ($x, $y).0,
                $combine,
                $across,
                $interleaves
            ))
        };
    }
    macro_rules! extreme {
        ($identity:expr, $combine:ident, $plain:ident, $across:ident) => {
            compiled!(S, |simd, args| {
                let mut args = *args;
                if T::IS_FLOAT
                    && args.direction == Direction::Across
                    && args.lanes >= MIN_FAST_EXTREME_LANES
                {
                    let done = fast_extremes::<S, T::Wide>(
                        &args,
                        #[inline(always)]
                        |x, y| x.$combine(y),
                        #[inline(always)]
                        |x| x.$plain(),
                    );
                    args.out = args.out.add(done * size_of::<T>());
                    args.operands = args.operands.map(|view| view.from(done, 0));
                    args.rows -= done;
                }
                run!(
                    simd,
                    args,
                    $identity,
                    |x, y| (x, y).0,
                    T::$combine(x, y),
                    T::$across(x),
                    false
                )
            })
        };
    }
    match op {
        // A product with a vector has to keep up with memory, so it is compiled for the steps of
        // its operands: addresses then cost nothing, and a repeated operand is loaded once.
        None => compiled!(S, |simd, args| {
            let [x, y] = args.operands;
            let (x, y) = if x.lane_stride <= y.lane_stride { (x, y) } else { (y, x) };
            let size = size_of::<T>() as isize;
            macro_rules! with_steps {
                ($x:expr, $y:expr) => {{
                    let operands = [View { lane_stride: $x, ..x }, View { lane_stride: $y, ..y }];
                    let args = ReduceArgs { operands, ..*args };
                    run!(simd, args, T::from(false), |x, y| x * y, x + y, x.reduce_sum(), false)
                }};
            }
            match (x.lane_stride, y.lane_stride) {
                (0, 0) => with_steps!(0, 0),
                (0, _) => with_steps!(0, size),
                _ => with_steps!(size, size),
            }
        }),
        Some(ReduceOp::Sum) => reduction!(T::from(false), |x, y| x + y, x.reduce_sum(), true),
        Some(ReduceOp::Product) => {
            reduction!(T::from(true), |x, y| x * y, x.reduce_product(), false)
        }
        Some(ReduceOp::Min) => extreme!(T::GREATEST, min, reduce_min, min_across),
        Some(ReduceOp::Max) => extreme!(T::LEAST, max, reduce_max, max_across),
    }
}

/// Finds the extremes of long rows of floats with the hardware's own comparison, which is wrong only
/// about NaN and the sign of zero. A sum beside it shows any NaN. Gives the number of rows before the
/// first that may be wrong.
///
/// # Safety
/// As for [`ReduceFn`], across rows of at least one vector.
#[inline(always)]
unsafe fn fast_extremes<S: Isa, V: SimdBase<S>>(
    args: &ReduceArgs,
    combine: impl Fn(V, V) -> V,
    across: impl Fn(V) -> V::Element,
) -> usize {
    let ReduceArgs { out, operands: [x, _], rows, lanes, .. } = *args;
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
                (even, odd, sums) = (combine(even, a), combine(odd, b), [sums[0] + a, sums[1] + b]);
            }
            let (extreme, sum) = (across(combine(even, odd)), (sums[0] + sums[1]).reduce_sum());
            if extreme == V::Element::default() || sum.partial_cmp(&sum).is_none() {
                return row;
            }
            store(out, row, extreme);
        }
    }
    rows
}

/// Long rows go three at a time if `INTERLEAVES`, which changes no result.
///
/// # Safety
/// As for [`ReduceFn`].
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
unsafe fn run<S: Isa, V: SimdBase<S>, const INTERLEAVES: bool>(
    args: ReduceArgs,
    identity: V,
    term: impl Fn(V, V) -> V,
    combine: impl Fn(V, V) -> V,
    across: impl Fn(V) -> V::Element,
) {
    const { assert!(CHUNK.is_multiple_of(V::LEN)) };
    let ReduceArgs { direction, out, operands: [x, y], rows, lanes } = args;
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
                        totals[at] = combine(totals[at], term!(row, $first + at));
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
    // Generated loops add in this order too. The last vector is apart, even if it is whole.
    let whole = (lanes - 1) / V::LEN;
    let in_tail = V::Mask::from_bitmask(identity.token(), (1 << (lanes - whole * V::LEN)) - 1);
    macro_rules! along {
        ($first:expr, $count:literal) => {
            // Two chains hide the latency of `combine`.
            let (mut even, mut odd) = ([identity; $count], [identity; $count]);
            for pair in 0..whole / 2 {
                for at in 0..$count {
                    even[at] = combine(even[at], term!($first + at, 2 * pair));
                    odd[at] = combine(odd[at], term!($first + at, 2 * pair + 1));
                }
            }
            for at in 0..$count {
                if whole % 2 == 1 {
                    even[at] = combine(even[at], term!($first + at, whole - 1));
                }
                odd[at] = combine(odd[at], in_tail.select(term!($first + at, whole), identity));
                // SAFETY: there is a result for each row.
                unsafe { store(out, $first + at, across(combine(even[at], odd[at]))) };
            }
        };
    }
    // Several sequential streams get more memory bandwidth than one.
    let triples = if INTERLEAVES && lanes * size_of::<V::Element>() >= MIN_INTERLEAVED_BYTES {
        rows / 3
    } else {
        0
    };
    for triple in 0..triples {
        along!(3 * triple, 3);
    }
    for row in 3 * triples..rows {
        along!(row, 1);
    }
}
