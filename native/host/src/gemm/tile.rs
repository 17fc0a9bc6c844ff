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
pub(super) unsafe fn run<M: Multiplier, const VECTORS: usize>(args: &GemmArgs) {
    let panel = VECTORS * lanes::<M>();
    for row in (0..args.m).step_by(MR) {
        for column in (0..args.n).step_by(panel) {
            let at = (row, column);
            // SAFETY: the tile starts inside C, and covers at most a panel.
            unsafe {
                // No tile is wider than a panel.
                macro_rules! tile {
                    ($rows:expr, $vectors:literal) => {
                        if const { $vectors <= VECTORS } {
                            tile::<M, $rows, $vectors, VECTORS, false>(args, at)
                        }
                    };
                }
                match (args.m - row, (args.n - column).min(panel).div_ceil(lanes::<M>())) {
                    _ if M::GROUP <= 2 && row == 0 && args.unpacked.is_some() => {
                        tile::<M, MR, VECTORS, VECTORS, true>(args, at)
                    }
                    (5.., 4) => tile!(MR, 4),
                    (3.., 4) => tile!(4, 4),
                    (_, 4) => tile!(2, 4),
                    (3.., 3) => tile!(MR, 3),
                    (_, 3) => tile!(2, 3),
                    (5.., 2) => tile!(MR, 2),
                    (3.., 2) => tile!(4, 2),
                    (_, 2) => tile!(2, 2),
                    _ => tile!(MR, 1),
                }
            }
        }
    }
}

pub(super) const fn lanes<M: Multiplier>() -> usize {
    size_of::<M::Register>() / M::Register::LANE_BYTES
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
        let mut sums: [[M::Register; VECTORS]; ROWS] = std::mem::zeroed();
        // Adds the outer product of a column of A and the next row of B.
        macro_rules! step {
            (|$row:ident| $a:expr) => {
                let mut b: [M::Register; VECTORS] =
                    load(if PACKS && M::GROUP == 1 { source.start } else { panel }, 0);
                if PACKS {
                    for at in 0..if M::GROUP == 2 { VECTORS } else { 0 } {
                        b[at] = M::Register::pairs([
                            source.at(0, at * lanes::<M>()),
                            source.at(1, at * lanes::<M>()),
                        ]);
                    }
                    store(panel, 0, b);
                    for row in 0..M::GROUP {
                        for line in (0..width / M::GROUP).step_by(CACHE_LINE) {
                            prefetch(source.at(ROWS_AHEAD * M::GROUP + row, 0).wrapping_add(line));
                        }
                    }
                    source = source.from(M::GROUP, 0);
                }
                for $row in 0..ROWS {
                    let a = M::Register::splat($a);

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
                    {}
                );
            }
            OperandA::Columns { .. } => unreachable!("a group is contiguous along K"),
        }
        macro_rules! write {
            ($update:expr) => {
                for row in 0..ROWS {
                    if row >= rows {
                        break;
                    }
                    for at in 0..VECTORS {
                        M::write(c.at(row, 0), at, sums[row][at], $update);
                    }
                }
            };
        }
        match args.update {
            Update::Assign => write!(Update::Assign),
            Update::Add => write!(Update::Add),
            Update::Subtract => write!(Update::Subtract),
        }
    }
}
