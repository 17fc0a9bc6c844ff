//! GEMV and skinny GEMM: a few rows of A times a B that is read once, straight from its buffer.
//!
//! These are bound by memory, so packing B would only add a copy. Vectors run along whichever axis
//! of B is contiguous: along N as AXPYs, or along K as dot products.

use fearless_simd::prelude::*;
use rexla_ir::DType;

use super::widen::{Stored, Vector, for_stored};
use super::{
    Accumulators, CACHE_LINE, Element, MR, Prefetcher, Update, View, load, prefetch_to_l1, starts,
    store,
};
use crate::Level;
use rexla_host::level::Isa;

/// Dot products that run together when vectors run along K. Derived: with three rows of A they take
/// 12 of 16 registers.
const DOT_COLUMNS: usize = 4;

/// The least prefetch distance. Guessed, to cover the latency of memory.
const PREFETCH_BYTES: usize = 4096;

#[derive(Clone, Copy)]
pub(crate) struct GemvArgs {
    /// `m` by `k`, with contiguous rows.
    pub a: View,
    /// `k` by `n`.
    pub b: View,
    /// Where B's buffer ends.
    pub b_end: *mut u8,
    /// `m` by `n` with contiguous rows, padded to whole units.
    pub c: View,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// Rows of B that are read together when vectors run along N.
    pub group: usize,
    /// Whether all of B is so small that prefetching it would only take time.
    pub is_small: bool,
    /// Whether to add to `c` rather than overwrite it.
    pub adds: bool,
}

/// Both loops need the memory that [`GemvArgs`] describes.
#[derive(Clone, Copy)]
pub(crate) struct GemvMicrokernels {
    /// For a B that is contiguous along N.
    pub along_n: unsafe fn(&GemvArgs),
    /// For a B that is contiguous along K, which is at least a chunk.
    pub along_k: unsafe fn(&GemvArgs),
    /// Columns are written in multiples of this.
    pub unit: usize,
}

impl GemvMicrokernels {
    pub fn new(level: Level, stored: DType, sum: DType) -> Option<Self> {
        at_level!(level, S => for_stored!(S, stored, sum, W => Self::of::<S, W>()))
    }

    fn of<S: Isa, W: Stored<S>>() -> Self {
        Self {
            along_n: compiled!(S, |simd, args| along_n::<S, W>(simd, args)),
            along_k: compiled!(S, |simd, args| along_k::<S, W>(simd, args)),
            unit: Vector::<S, W>::LEN.max(DOT_COLUMNS),
        }
    }
}

/// With little arithmetic for each byte, the hardware prefetcher does better than software. Measured on Zen 5.
fn wants_prefetch<W>(args: &GemvArgs) -> bool {
    !args.is_small && (args.m > 2 || size_of::<W>() < 4)
}

/// Reads a group of rows of B from end to end, while it prefetches the next group.
///
/// # Safety
/// As for [`GemvMicrokernels::along_n`].
#[inline(always)]
unsafe fn along_n<S: Isa, W: Stored<S>>(simd: S, args: &GemvArgs) {
    let (mut prefetcher, mut wide, mut narrow) = (Prefetcher::default(), 0, 0);
    if args.group < args.k && wants_prefetch::<W>(args) {
        let strips = args.m.div_ceil(MR);
        let lines =
            |vectors: usize| (args.group * vectors * W::BYTES).div_ceil(CACHE_LINE * strips);
        let distance = args.group.max(PREFETCH_BYTES / (args.n * size_of::<W>()));
        prefetcher = Prefetcher::new(args.b.from(distance, 0), args.k, args.n);
        (wide, narrow) = (lines(4), lines(2));
    }
    let mut first = 0;
    while first < args.k {
        for row in (0..args.m).step_by(MR) {
            let part = GemvArgs {
                a: args.a.from(row, first),
                b: args.b.from(first, 0),
                c: args.c.from(row, 0),
                m: args.m - row,
                k: args.group.min(args.k - first),
                adds: args.adds || first > 0,
                ..*args
            };
            // SAFETY: the part lies inside the problem.
            unsafe {
                match part.m {
                    1 => axpys::<S, W, 1, 4>(simd, part, &mut prefetcher, wide),
                    2 => axpys::<S, W, 2, 4>(simd, part, &mut prefetcher, wide),
                    3 | 4 => axpys::<S, W, 4, 2>(simd, part, &mut prefetcher, narrow),
                    _ => axpys::<S, W, MR, 2>(simd, part, &mut prefetcher, narrow),
                }
            }
        }
        first += args.group;
    }
}

/// All columns of at most `ROWS` rows. Each block of `VECTORS` prefetches `lines` cache lines.
///
/// # Safety
/// As for [`GemvMicrokernels::along_n`].
#[inline(always)]
unsafe fn axpys<S: Isa, W: Stored<S>, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    args: GemvArgs,
    prefetcher: &mut Prefetcher,
    lines: usize,
) {
    let GemvArgs { b, c, m, n, k, adds, .. } = args;
    let (a, lanes) = (starts::<ROWS>(args.a, m), Vector::<S, W>::LEN);
    let zero = Vector::<S, W>::splat(simd, Default::default());
    let whole = n - n % (VECTORS * lanes);
    // SAFETY: whole blocks lie inside B, and the vectors of the others start there.
    unsafe {
        for column in (0..whole).step_by(VECTORS * lanes) {
            for _ in 0..lines {
                prefetcher.advance_to_l1();
            }
            let mut sums = Accumulators::<S, W::Sum, ROWS, VECTORS>::new(simd);
            for step in 0..k {
                let mut vectors = [zero; VECTORS];
                for at in 0..VECTORS {
                    vectors[at] = W::widen(simd, b.at(step, column).add(at * W::BYTES));
                }
                sums.add(simd, &a, step, vectors);
            }
            sums.write(c.from(0, column), m, Update::add_if(adds));
        }
        // Two vectors take no longer than one, since each step waits for the one before.
        let mut column = whole;
        if VECTORS > 2 && n - column > lanes {
            (0..lines.div_ceil(2)).for_each(|_| prefetcher.advance_to_l1());
            last_axpys::<S, W, ROWS, 2>(simd, &args, column);
            column += 2 * lanes;
        }
        for column in (column..n).step_by(lanes) {
            (0..lines.div_ceil(VECTORS)).for_each(|_| prefetcher.advance_to_l1());
            last_axpys::<S, W, ROWS, 1>(simd, &args, column);
        }
    }
}

/// At most two vectors from `column` on, of which the last may reach past B's columns.
///
/// # Safety
/// As for [`GemvMicrokernels::along_n`], and each vector starts inside B.
#[inline(always)]
unsafe fn last_axpys<S: Isa, W: Stored<S>, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    args: &GemvArgs,
    column: usize,
) {
    let a = starts::<ROWS>(args.a, args.m);
    let mut sums = Accumulators::<S, W::Sum, ROWS, VECTORS>::new(simd);
    let mut vectors = [Vector::<S, W>::splat(simd, Default::default()); VECTORS];
    let mut spare = [0u8; 2 * CACHE_LINE];
    // SAFETY: reads are checked against the end of B's buffer. Lanes past the last column go to the
    // output's padding.
    unsafe {
        for step in 0..args.k {
            let mut start = args.b.at(step, column);
            if start.wrapping_add(VECTORS * W::BYTES) > args.b_end {
                std::hint::cold_path();
                start.copy_to(spare.as_mut_ptr(), args.b_end.addr() - start.addr());
                start = spare.as_mut_ptr();
            }
            for at in 0..VECTORS {
                vectors[at] = W::widen(simd, start.add(at * W::BYTES));
            }
            sums.add(simd, &a, step, vectors);
        }
        sums.write(args.c.from(0, column), args.m, Update::add_if(args.adds));
    }
}

/// Takes a few columns through all of K, while it prefetches later ones.
///
/// # Safety
/// As for [`GemvMicrokernels::along_k`].
#[inline(always)]
unsafe fn along_k<S: Isa, W: Stored<S>>(simd: S, args: &GemvArgs) {
    let columns = (PREFETCH_BYTES / (args.k * size_of::<W>())).max(DOT_COLUMNS);
    let distance =
        if wants_prefetch::<W>(args) { columns as isize * args.b.lane_stride } else { 0 };
    for column in (0..args.n).step_by(DOT_COLUMNS) {
        for row in (0..args.m).step_by(3) {
            let part = GemvArgs {
                a: args.a.from(row, 0),
                b: args.b.from(0, column),
                c: args.c.from(row, column),
                m: args.m - row,
                n: args.n - column,
                ..*args
            };
            let ahead = if row == 0 { distance } else { 0 };
            // SAFETY: the part lies inside the problem.
            unsafe {
                match part.m {
                    1 => dots::<S, W, 1>(simd, part, ahead),
                    2 => dots::<S, W, 2>(simd, part, ahead),
                    _ => dots::<S, W, 3>(simd, part, ahead),
                }
            }
        }
    }
}

/// `ROWS` by [`DOT_COLUMNS`] results. Missing columns repeat the last. It prefetches
/// that many bytes `ahead` of each load, unless that is 0.
///
/// # Safety
/// As for [`GemvMicrokernels::along_k`], with at least `ROWS` rows.
#[inline(always)]
unsafe fn dots<S: Isa, W: Stored<S>, const ROWS: usize>(simd: S, args: GemvArgs, ahead: isize) {
    let a = starts::<ROWS>(args.a, ROWS);
    let b = starts::<DOT_COLUMNS>(args.b.transposed(), args.n);
    let (zero, lanes) = (Vector::<S, W>::splat(simd, Default::default()), Vector::<S, W>::LEN);
    let mut sums = [[zero; DOT_COLUMNS]; ROWS];

    // SAFETY: every vector lies within K, and the output is padded to whole units.
    unsafe {
        macro_rules! step {
            ($first:expr, |$vector:ident| $keep:expr) => {
                let mut factors = [zero; ROWS];
                for row in 0..ROWS {
                    let $vector = load(a[row].add($first * size_of::<W::Sum>()), 0);
                    factors[row] = $keep;
                }
                for at in 0..DOT_COLUMNS {
                    let $vector = W::widen(simd, b[at].add($first * size_of::<W>()));
                    let vector = $keep;
                    for row in 0..ROWS {
                        sums[row][at] = W::Sum::multiply_add(factors[row], vector, sums[row][at]);
                    }
                }
            };
        }
        let prefetch = |first: usize| {
            for at in 0..if ahead == 0 { 0 } else { DOT_COLUMNS } {
                prefetch_to_l1(b[at].add(first * size_of::<W>()).wrapping_offset(ahead));
            }
        };
        let line = CACHE_LINE / size_of::<W>();
        let lined = args.k - args.k % line;
        for first in (0..lined).step_by(line) {
            prefetch(first);
            for vector in 0..line / lanes {
                step!((first + vector * lanes), |vector| vector);
            }
        }
        if lined < args.k {
            prefetch(lined);
        }
        // The last vector ends with K, and leaves out the lanes that are done.
        for first in (lined..args.k).step_by(lanes) {
            let start = first.min(args.k - lanes);
            let new: <Vector<S, W> as SimdBase<S>>::Mask =
                SimdMask::from_bitmask(simd, u64::MAX << (first - start));
            step!(start, |vector| new.select(vector, zero));
        }
        for row in 0..ROWS {
            let c = args.c.at(row, 0);
            for at in 0..DOT_COLUMNS {
                let sum = sums[row][at].reduce_sum();
                store(c, at, if args.adds { load::<W::Sum>(c, at) + sum } else { sum });
            }
        }
    }
}
