//! Many tiny products, one after another, with no set-up between them.

use fearless_simd::prelude::*;
use rexla_ir::DType;

use super::{Element, View, load, starts, store};
use crate::Level;
use rexla_host::level::Isa;

/// Each view is of the first product, and comes with the bytes from one product to the next.
pub(crate) struct Entries {
    /// `rows` by `depth`.
    pub left: (View, isize),
    /// `depth` by `columns`, with adjacent lanes.
    pub right: (View, isize),
    /// `rows` by `columns`, with adjacent lanes.
    pub out: (View, isize),
    pub count: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
}

/// Needs rows of the right operand to be readable, and rows of the result writable, in whole chunks.
/// Rows are written in order, so a row's spare lanes may lie on later rows of the same call.
pub(crate) type Smalls = unsafe fn(&Entries);

pub(crate) fn smalls(level: Level, dtype: DType) -> Option<Smalls> {
    at_level!(level, S => match dtype {
        DType::F32 => Some(of::<S, f32>()),
        DType::F64 => Some(of::<S, f64>()),
        _ => None,
    })
}

fn of<S: Isa, T: Element<S>>() -> Smalls {
    compiled!(S, |simd, entries| match entries.rows {
        ..=4 | 9..=12 => run::<S, T, 4>(simd, entries),
        _ => run::<S, T, 8>(simd, entries),
    })
}

/// The last columns come first, since their spare lanes may lie on the next row's first.
///
/// # Safety
/// As for [`Smalls`].
#[inline(always)]
unsafe fn run<S: Isa, T: Element<S>, const ROWS: usize>(simd: S, entries: &Entries) {
    let Entries { mut left, mut right, mut out, count, rows, columns, depth } = *entries;
    for _ in 0..count {
        for strip in 0..rows.div_ceil(ROWS) {
            let (first, height) = (strip * ROWS, rows - strip * ROWS);
            let factors = starts::<ROWS>(left.0.from(first, 0), height);
            for column in (0..columns.div_ceil(T::Native::LEN)).rev().map(|it| it * T::Native::LEN)
            {
                let mut sums = [T::Native::splat(simd, T::default()); ROWS];
                // SAFETY: the elements are inside the operands, and the vectors inside their chunks.
                unsafe {
                    for step in 0..depth {
                        let vector = load(right.0.at(step, column), 0);
                        for row in 0..ROWS {
                            let factor = load::<T>(
                                factors[row].offset(step as isize * left.0.lane_stride),
                                0,
                            );
                            sums[row] =
                                T::multiply_add(T::Native::splat(simd, factor), vector, sums[row]);
                        }
                    }
                    for row in 0..ROWS {
                        if row < height {
                            store(out.0.at(first + row, column), 0, sums[row]);
                        }
                    }
                }
            }
        }
        for (view, step) in [&mut left, &mut right, &mut out] {
            view.start = view.start.wrapping_offset(*step);
        }
    }
}
