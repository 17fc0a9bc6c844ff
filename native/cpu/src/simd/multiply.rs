//! The matrix product's register kernel: a few rows of the left operand times packed panels of
//! the right one.
//!
//! Each result is one chain of multiply-adds in the order of the depth, wherever it lies in a
//! block. So the way rows and columns are shared among threads does not change it.

use fearless_simd::prelude::*;
use rexla_ir::DType;

use super::number::Accumulator;
use super::{CACHE_LINE, View, load, prefetch, store};
use crate::Level;
use crate::level::{Isa, at_level};

/// Rows that are held in registers together.
pub(crate) const STRIP_ROWS: usize = 6;

#[derive(Clone, Copy)]
pub(crate) struct Strip {
    /// `rows` by `depth`, with adjacent lanes.
    pub left: View,
    /// Panels one after another, each `depth` by [`Multiplier::panel`].
    pub right: *mut u8,
    /// `rows` by `columns` with adjacent lanes, and room for an even count of rows of half panels.
    pub out: View,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// Whether to add to `out` rather than overwrite it.
    pub adds: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Multiplier {
    /// Needs the memory that [`Strip`] describes.
    pub run: unsafe fn(&Strip),
    /// Columns in a panel.
    pub panel: usize,
}

impl Multiplier {
    pub fn new(level: Level, dtype: DType) -> Self {
        at_level!(level, S => for_type!(dtype, T => Self::of::<S, T>(), DType::F32 => f32,
            DType::F64 => f64, DType::S32 | DType::U32 => u32, DType::S64 | DType::U64 => u64))
    }

    /// The sums take three quarters of the registers, and the operands the rest.
    fn of<S: Isa, T: Accumulator<S>>() -> Self {
        if const { S::REGISTERS >= 32 } {
            Self::with::<S, T, 4, 2>()
        } else {
            Self::with::<S, T, 2, 1>()
        }
    }

    fn with<S: Isa, T: Accumulator<S>, const VECTORS: usize, const HALF: usize>() -> Self {
        Self {
            run: compiled!(S, |simd, strip| run::<S, T, VECTORS, HALF>(simd, *strip)),
            panel: VECTORS * T::Native::LEN,
        }
    }
}

/// The same few left rows meet every panel, so they stay in the first cache while the panels
/// stream from the second.
///
/// # Safety
/// As for [`Multiplier::run`].
#[inline(always)]
unsafe fn run<S: Isa, T: Accumulator<S>, const VECTORS: usize, const HALF: usize>(
    simd: S,
    strip: Strip,
) {
    let panel = VECTORS * T::Native::LEN;
    let panels = strip.columns.div_ceil(panel);
    let lines = (strip.depth * size_of::<T>()).div_ceil(CACHE_LINE);
    let share = lines.div_ceil(panels);
    for row in (0..strip.rows).step_by(STRIP_ROWS) {
        for number in 0..panels {
            // The next rows are too short a stream for the hardware to notice in time.
            for line in number * share..lines.min((number + 1) * share) {
                for next in row + STRIP_ROWS..row + 2 * STRIP_ROWS {
                    prefetch(strip.left.at(next, 0).wrapping_add(line * CACHE_LINE));
                }
            }
            let column = number * panel;
            let part = Strip {
                left: strip.left.from(row, 0),
                right: strip.right.wrapping_add(column * strip.depth * size_of::<T>()),
                out: strip.out.from(row, column),
                rows: strip.rows - row,
                ..strip
            };
            // SAFETY: each shape covers the part's rows, rounded up to even, and at most a panel.
            unsafe {
                match (part.rows, strip.columns - column > panel / 2) {
                    (5.., true) => block::<S, T, STRIP_ROWS, VECTORS, VECTORS>(simd, part),
                    (3.., true) => block::<S, T, 4, VECTORS, VECTORS>(simd, part),
                    (_, true) => block::<S, T, 2, VECTORS, VECTORS>(simd, part),
                    (5.., false) => block::<S, T, STRIP_ROWS, HALF, VECTORS>(simd, part),
                    (3.., false) => block::<S, T, 4, HALF, VECTORS>(simd, part),
                    (_, false) => block::<S, T, 2, HALF, VECTORS>(simd, part),
                }
            }
        }
    }
}

/// `ROWS` by `VECTORS` sums from a panel that is `PANEL` vectors wide. A missing last row repeats
/// the one before it.
///
/// # Safety
/// As for [`Multiplier::run`], with `ROWS` at most one more than the strip has.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
unsafe fn block<
    S: Isa,
    T: Accumulator<S>,
    const ROWS: usize,
    const VECTORS: usize,
    const PANEL: usize,
>(
    simd: S,
    strip: Strip,
) {
    let zero = T::Native::splat(simd, T::default());
    let mut sums = [[zero; VECTORS]; ROWS];
    let mut left = [strip.left.start; ROWS];
    for row in 0..ROWS {
        left[row] = strip.left.at(row.min(strip.rows - 1), 0);
    }
    // SAFETY: reads stay within the depth of the left rows and of the panel, and writes within
    // the padded output.
    unsafe {
        macro_rules! step {
            ($step:expr) => {
                let mut right = [zero; VECTORS];
                for at in 0..VECTORS {
                    right[at] = load(strip.right, $step * PANEL + at);
                }
                for row in 0..ROWS {
                    let factor = T::Native::splat(simd, load::<T>(left[row], $step));
                    for at in 0..VECTORS {
                        sums[row][at] = T::multiply_add(factor, right[at], sums[row][at]);
                    }
                }
            };
        }
        // Four steps share the upkeep of the loop and of the rows' addresses.
        for four in 0..strip.depth / 4 {
            step!(4 * four);
            step!(4 * four + 1);
            step!(4 * four + 2);
            step!(4 * four + 3);
        }
        for last in strip.depth & !3..strip.depth {
            step!(last);
        }
        for row in 0..ROWS {
            let out = strip.out.at(row, 0);
            for at in 0..VECTORS {
                let before = if strip.adds { load(out, at) } else { zero };
                store(out, at, before + sums[row][at]);
            }
        }
    }
}
