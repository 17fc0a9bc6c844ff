//! The microkernel's loops: over the register tiles of a band, and along K inside each.

use fearless_simd::prelude::*;

use super::element::{Multiplier, Vector};
use super::{Accumulators, GemmArgs, MR, OperandA};
use crate::level::Isa;
use crate::view::{CACHE_LINE, View, load, prefetch, store};

/// How far down an unpacked B is prefetched. Guessed: about the latency of memory.
const ROWS_AHEAD: usize = 16;

/// The same [`MR`] rows of A meet every panel, so they stay in L1 while the panels stream from L2.
///
/// # Safety
/// As for [`super::GemmMicrokernel::run`].
#[inline(always)]
pub(super) unsafe fn run<S: Isa, M: Multiplier<S>, const VECTORS: usize, const HALF: usize>(
    simd: S,
    args: &GemmArgs,
) {
    let panel = VECTORS * Vector::<S, M>::LEN;
    for row in (0..args.m).step_by(MR) {
        for column in (0..args.n).step_by(panel) {
            let at = (row, column);
            // SAFETY: the tile starts inside C, and covers at most a panel.
            unsafe {
                match (args.m - row, args.n - column > panel / 2) {
                    _ if M::GROUP == 1 && row == 0 && args.unpacked.is_some() => {
                        tile::<S, M, MR, VECTORS, VECTORS, true>(simd, args, at)
                    }
                    (5.., true) => tile::<S, M, MR, VECTORS, VECTORS, false>(simd, args, at),
                    (3.., true) => tile::<S, M, 4, VECTORS, VECTORS, false>(simd, args, at),
                    (_, true) => tile::<S, M, 2, VECTORS, VECTORS, false>(simd, args, at),
                    (3.., false) => tile::<S, M, MR, HALF, VECTORS, false>(simd, args, at),
                    (_, false) => tile::<S, M, 2, HALF, VECTORS, false>(simd, args, at),
                }
            }
        }
    }
    for column in (0..args.n).step_by(panel).filter(|_| M::FLIPS) {
        // SAFETY: as above.
        unsafe { subtract_zero_row::<S, M, VECTORS>(simd, args, column) };
    }
}

/// The top bit of each byte. If the compiler knew that, it would flip a group before it is broadcast, and
/// so lose the broadcast from memory.
#[inline(always)]
fn top_bits<S: Isa, M: Multiplier<S>>(simd: S) -> S::u32s {
    let bits = S::u32s::splat(simd, 0x8080_8080);
    if M::FLIPS { std::hint::black_box(bits) } else { bits }
}

/// A vector of A's group at `at`, as the instruction takes it.
///
/// # Safety
/// The group is readable.
#[inline(always)]
unsafe fn broadcast<S: Isa, M: Multiplier<S>>(
    simd: S,
    at: *mut u8,
    flips: S::u32s,
) -> Vector<S, M> {
    // SAFETY: the caller's promise. Vectors of one level have one size, and any bits are a vector.
    unsafe {
        let group = Vector::<S, M>::splat(simd, load(at, 0));
        if !M::FLIPS {
            return group;
        }
        std::mem::transmute_copy(&(std::mem::transmute_copy::<_, S::u32s>(&group) ^ flips))
    }
}

/// See [`Multiplier::FLIPS`].
///
/// # Safety
/// As for [`run`], with `column` at the start of a panel.
#[inline(always)]
unsafe fn subtract_zero_row<S: Isa, M: Multiplier<S>, const VECTORS: usize>(
    simd: S,
    args: &GemmArgs,
    column: usize,
) {
    let (groups, lanes, mut zeros) = (args.k.div_ceil(M::GROUP), Vector::<S, M>::LEN, 0u64);
    let panel = args.b.wrapping_add(column * groups * size_of::<M::Sum>());
    // Two chains hide the instruction's latency.
    let mut sums = Accumulators::<S, M::Sum, 2, VECTORS>::new(simd).0;
    // SAFETY: reads stay within the panel, and writes within the padded output.
    unsafe {
        let zero = broadcast::<S, M>(simd, (&raw mut zeros).cast(), top_bits::<S, M>(simd));
        for group in 0..groups {
            sums.swap(0, 1);
            for at in 0..VECTORS {
                sums[0][at] = M::multiply_add(zero, load(panel, group * VECTORS + at), sums[0][at]);
            }
        }
        for row in 0..args.m {
            let c = args.c.at(row, column);
            for at in (0..VECTORS).filter(|at| column + at * lanes < args.n) {
                store(c, at, load::<Vector<S, M>>(c, at) - sums[0][at] - sums[1][at]);
            }
        }
    }
}

/// One register tile, from a panel that is `PANEL` vectors wide, and that it fills if it `PACKS`. Missing
/// rows repeat the last.
///
/// # Safety
/// As for [`run`], with `first` and `column` inside C.
#[inline(always)]
unsafe fn tile<
    S: Isa,
    M: Multiplier<S>,
    const ROWS: usize,
    const VECTORS: usize,
    const PANEL: usize,
    const PACKS: bool,
>(
    simd: S,
    args: &GemmArgs,
    (first, column): (usize, usize),
) {
    let (size, width) = (size_of::<M::Sum>(), PANEL * size_of::<Vector<S, M>>());
    let mut sums = Accumulators::<S, M::Sum, ROWS, VECTORS>::new(simd);
    let mut panel = args.b.wrapping_add(column * args.k.div_ceil(M::GROUP) * size);
    let mut source =
        args.unpacked.filter(|_| PACKS).map_or(View::default(), |it| it.from(0, column));
    let flips = top_bits::<S, M>(simd);
    let (c, rows) = (args.c.from(first, column), args.m - first);
    for row in 0..ROWS {
        prefetch(c.at(row, 0));
    }
    // SAFETY: reads stay within A and within B or its panel, and writes within the panel and the padded
    // output.
    unsafe {
        // Adds the outer product of a column of A and the next row of B.
        macro_rules! step {
            (|$row:ident| $a:expr) => {
                let b: [Vector<S, M>; VECTORS] = load(if PACKS { source.start } else { panel }, 0);
                if PACKS {
                    store(panel, 0, b);
                    for line in (0..width).step_by(CACHE_LINE) {
                        prefetch(source.at(ROWS_AHEAD, 0).wrapping_add(line));
                    }
                    source = source.from(1, 0);
                }
                for $row in 0..ROWS {
                    let a = broadcast::<S, M>(simd, $a, flips);
                    for at in 0..VECTORS {
                        sums.0[$row][at] = M::multiply_add(a, b[at], sums.0[$row][at]);
                    }
                }
                panel = panel.wrapping_add(width);
            };
        }
        // Unrolling by four shares the loop's overhead and the rows' address arithmetic.
        macro_rules! unrolled {
            ($depth:expr, |$k:ident| $step:block, $prefetch:expr) => {
                for four in 0..$depth / 4 {
                    let $k = 4 * four;
                    $prefetch;
                    $step;
                    let $k = $k + 1;
                    $step;
                    let $k = $k + 1;
                    $step;
                    let $k = $k + 1;
                    $step;
                }
            };
        }
        // Between the steps goes a prefetch: the caller's, or else `$idle`.
        macro_rules! steps {
            ($depth:expr, |$k:ident| $step:block, $idle:expr) => {
                if let Some(urgent) = (*args.prefetchers).iter_mut().find(|it| !it.is_done()) {
                    let mut prefetcher = *urgent;
                    unrolled!($depth, |$k| $step, prefetcher.advance());
                    *urgent = prefetcher;
                } else {
                    unrolled!($depth, |$k| $step, $idle);
                }
                for $k in $depth & !3..$depth {
                    $step;
                }
            };
        }
        match args.a {
            OperandA::Rows { starts, segments, row_stride } => {
                // The next rows of A are too short for the hardware prefetcher to notice in time. Each of
                // the first few panels prefetches one of them.
                let number = column / (PANEL * Vector::<S, M>::LEN);
                let next = (MR + number.min(MR - 1)) as isize * row_stride;
                for (starts, &depth) in starts.iter().zip(segments) {
                    let mut a = [panel; ROWS];
                    for row in 0..ROWS {
                        a[row] = *starts.get_unchecked(first + row.min(rows - 1));
                    }
                    let (groups, next) = (depth.div_ceil(M::GROUP), a[0].wrapping_offset(next));
                    steps!(
                        groups,
                        |k| {
                            step!(|row| a[row].add(k * size));
                        },
                        prefetch(next.wrapping_add(k * size))
                    );
                }
            }
            OperandA::Columns { starts, offset } if M::GROUP == 1 => {
                let mut offsets = [0; ROWS];
                for row in 0..ROWS {
                    offsets[row] = offset + (first + row.min(rows - 1)) * size;
                }
                steps!(
                    starts.len(),
                    |k| {
                        let start = *starts.get_unchecked(k);
                        prefetch(start.wrapping_add(offsets[0] + 2 * CACHE_LINE));
                        step!(|row| start.add(offsets[row]));
                    },
                    ()
                );
            }
            OperandA::Columns { .. } => unreachable!("a group is contiguous along K"),
        }
        sums.write(c, rows, args.update);
    }
}
