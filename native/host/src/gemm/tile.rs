//! The microkernel's loops: over the register tiles of a band, and along K inside each.

use super::register::{Multiplier, Register};
use super::{GemmArgs, MR, OperandA, Update};
use crate::view::{CACHE_LINE, View, load, prefetch, store};

/// How far down an unpacked B is prefetched. Guessed: about the latency of memory.
const ROWS_AHEAD: usize = 16;

/// The same [`MR`] rows of A meet every panel, so they stay in L1 while the panels stream from L2.
///
/// # Safety
/// As for [`super::GemmMicrokernel::run`].
#[inline(always)]
pub(super) unsafe fn run<M: Multiplier, const VECTORS: usize, const HALF: usize>(args: &GemmArgs) {
    let panel = VECTORS * lanes::<M>();
    for row in (0..args.m).step_by(MR) {
        for column in (0..args.n).step_by(panel) {
            let at = (row, column);
            // SAFETY: the tile starts inside C, and covers at most a panel.
            unsafe {
                match (args.m - row, args.n - column > panel / 2) {
                    _ if M::GROUP == 1 && row == 0 && args.unpacked.is_some() => {
                        tile::<M, MR, VECTORS, VECTORS, true>(args, at)
                    }
                    (5.., true) => tile::<M, MR, VECTORS, VECTORS, false>(args, at),
                    (3.., true) => tile::<M, 4, VECTORS, VECTORS, false>(args, at),
                    (_, true) => tile::<M, 2, VECTORS, VECTORS, false>(args, at),
                    (3.., false) => tile::<M, MR, HALF, VECTORS, false>(args, at),
                    (_, false) => tile::<M, 2, HALF, VECTORS, false>(args, at),
                }
            }
        }
    }
    for column in (0..args.n).step_by(panel).filter(|_| M::FLIPS) {
        // SAFETY: as above.
        unsafe { subtract_zero_row::<M, VECTORS>(args, column) };
    }
}

pub(super) const fn lanes<M: Multiplier>() -> usize {
    size_of::<M::Register>() / M::Register::LANE_BYTES
}

/// The top bit of each byte. If the compiler knew that, it would flip a group before it is broadcast, and
/// so lose the broadcast from memory.
///
/// # Safety
/// As for [`Register`].
#[inline(always)]
unsafe fn top_bits<M: Multiplier>() -> M::Register {
    // SAFETY: the caller's promise, and no lane is wider than this.
    let bits = unsafe { M::Register::splat([0x80u8; 8].as_mut_ptr()) };
    if M::FLIPS { std::hint::black_box(bits) } else { bits }
}

/// See [`Multiplier::FLIPS`].
///
/// # Safety
/// As for [`run`], with `column` at the start of a panel.
#[inline(always)]
unsafe fn subtract_zero_row<M: Multiplier, const VECTORS: usize>(args: &GemmArgs, column: usize) {
    let (groups, lanes) = (args.k.div_ceil(M::GROUP), lanes::<M>());
    let panel = args.b.wrapping_add(column * groups * M::Register::LANE_BYTES);
    // SAFETY: reads stay within the panel, and writes within the padded output.
    unsafe {
        // Two chains hide the instruction's latency.
        let (zero, mut sums) = (top_bits::<M>(), std::mem::zeroed::<[[M::Register; VECTORS]; 2]>());
        for group in 0..groups {
            sums.swap(0, 1);
            for at in 0..VECTORS {
                sums[0][at] = M::step(zero, load(panel, group * VECTORS + at), sums[0][at]);
            }
        }
        for row in 0..args.m {
            let c = args.c.at(row, column);
            for at in (0..VECTORS).filter(|at| column + at * lanes < args.n) {
                store(c, at, load::<M::Register>(c, at).subtract(sums[0][at].add(sums[1][at])));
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
    M: Multiplier,
    const ROWS: usize,
    const VECTORS: usize,
    const PANEL: usize,
    const PACKS: bool,
>(
    args: &GemmArgs,
    (first, column): (usize, usize),
) {
    let (size, width) = (M::Register::LANE_BYTES, PANEL * size_of::<M::Register>());
    let mut panel = args.b.wrapping_add(column * args.k.div_ceil(M::GROUP) * size);
    let mut source =
        args.unpacked.filter(|_| PACKS).map_or(View::default(), |it| it.from(0, column));
    let (c, rows) = (args.c.from(first, column), args.m - first);
    for row in 0..ROWS {
        prefetch(c.at(row, 0));
    }
    // SAFETY: reads stay within A and within B or its panel, and writes within the panel and the padded
    // output.
    unsafe {
        let (flips, mut sums) =
            (top_bits::<M>(), std::mem::zeroed::<[[M::Register; VECTORS]; ROWS]>());
        // Adds the outer product of a column of A and the next row of B.
        macro_rules! step {
            (|$row:ident| $a:expr) => {
                let b: [M::Register; VECTORS] = load(if PACKS { source.start } else { panel }, 0);
                if PACKS {
                    store(panel, 0, b);
                    for line in (0..width).step_by(CACHE_LINE) {
                        prefetch(source.at(ROWS_AHEAD, 0).wrapping_add(line));
                    }
                    source = source.from(1, 0);
                }
                for $row in 0..ROWS {
                    let a = M::Register::splat($a);
                    let a = if M::FLIPS { a.xor(flips) } else { a };
                    for at in 0..VECTORS {
                        sums[$row][at] = M::step(a, b[at], sums[$row][at]);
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
                let number = column / (PANEL * lanes::<M>());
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
        macro_rules! write {
            (|$old:ident, $sum:ident| $new:expr) => {
                for row in 0..ROWS {
                    if row >= rows {
                        break;
                    }
                    for at in 0..VECTORS {
                        let ($old, $sum) =
                            (c.at(row, 0).cast::<M::Register>().add(at), sums[row][at]);

                        $old.write_unaligned($new);
                    }
                }
            };
        }
        match args.update {
            Update::Assign => write!(|old, sum| sum),
            Update::Add => write!(|old, sum| old.read_unaligned().add(sum)),
            Update::Subtract => write!(|old, sum| old.read_unaligned().subtract(sum)),
        }
    }
}
