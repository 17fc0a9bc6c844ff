//! The matrix product.
//!
//! A block of the right operand is packed on the stack, as *panels* one [`Line`] wide, and strips of
//! the left meet it where they lie. A complex row is packed twice, the second time multiplied by `i`,
//! so that the same real loop serves. An element's sum depends only on the depth, and not on the tile
//! that it falls in, so the result may be cut anywhere.

use std::ops::Range;

use arrayvec::ArrayVec;
use bytemuck::cast_slice;
use rexla_host::lanes::*;
use rexla_host::{Workers, vectorized};

use crate::scalar::Vector;
use crate::vector::{load, store};
use crate::{Mut, Ref, Scalar};

/// The rows of a tile. Its sums take twelve registers of AVX2's sixteen.
pub(crate) const STRIP: usize = 6;

/// The lines of a panel, and of a packed block.
const DEPTH: usize = 128;
const PACKED: usize = 1024;

/// Fewer rows would not repay packing the block again.
const LEAST_BAND: usize = 8 * STRIP;

/// One row of a tile or a panel.
pub(crate) type Pair<T, S> = [Vector<T, S>; 2];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Update {
    Assign,
    Subtract,
    /// What lies above the diagonal may or may not be touched.
    SubtractLower,
}

/// Updates `c` with `a b`.
pub(crate) fn multiply<T: Scalar>(
    c: Mut<T>,
    update: Update,
    a: Ref<T>,
    b: Ref<T>,
    workers: Workers,
) {
    let (rows, columns, whole) = (c.rows(), c.columns(), a.columns());
    assert!((a.rows(), b.rows(), b.columns()) == (rows, whole, columns));
    let depth = whole.div_ceil(whole.div_ceil(DEPTH / T::PARTS).max(1)).max(1);
    let width = PACKED / (depth * T::PARTS) * 2 * T::WIDTH;
    let workers = workers.for_work((rows * columns).saturating_mul(whole * T::PARTS * T::PARTS));
    let bands = (4 * workers.threads - 3).div_ceil(columns.div_ceil(width).max(1));
    let height = rows.div_ceil(bands).next_multiple_of(STRIP).max(LEAST_BAND);
    let blocks = (c.slabs(width))
        .flat_map(|(column, slab)| slab.bands(height).map(move |(row, c)| (row, column, c)));
    workers.each(blocks, |(row, column, mut c)| {
        let reach = match update {
            Update::SubtractLower => row as isize - column as isize,
            _ => columns as isize,
        };
        let (a, b) = (a.part(row..row + c.rows(), ..), b.part(.., column..column + c.columns()));
        for start in (0..whole.max(1)).step_by(depth) {
            let terms = start..whole.min(start + depth);
            let (a, b) = (a.part(.., terms.clone()), b.part(terms, ..));
            let onto = (update != Update::Assign || start > 0)
                .then(|| T::Part::rounded(if update == Update::Assign { 1.0 } else { -1.0 }));
            vectorized!(simd => block(simd, c.again(), onto, a, b, reach));
        }
    });
}

/// Adds `onto` times the product to `c`, or else overwrites it. Row `i` needs no column beyond
/// `i + reach`.
#[inline(always)]
fn block<T: Scalar, S: Simd>(
    simd: S,
    mut c: Mut<T>,
    onto: Option<T::Part>,
    a: Ref<T>,
    b: Ref<T>,
    reach: isize,
) {
    let (rows, width, lines) = (c.rows(), 2 * T::WIDTH, b.rows() * T::PARTS);
    let needed = |rows: usize| (rows as isize + reach).clamp(0, b.columns() as isize) as usize;
    let mut packed = ArrayVec::<Line, PACKED>::new();
    for column in (0..needed(rows)).step_by(width) {
        pack(simd, b.part(.., column..), &mut packed);
    }
    for first in (0..rows).step_by(STRIP) {
        let mut numbers = [0; STRIP];
        for (at, number) in numbers.iter_mut().enumerate() {
            *number = (first + at).min(rows - 1);
        }
        for number in 0..needed(numbers[STRIP - 1] + 1).div_ceil(width) {
            let sums = tile(simd, a, numbers, 0..b.rows(), &packed[number * lines..]);
            let mut c = c.part(first.., number * width..);
            if c.rows() >= STRIP && c.columns() >= width {
                for (at, sum) in sums.into_iter().enumerate() {
                    let (low, high) = c.row(at)[..2 * T::WIDTH].split_at_mut(T::WIDTH);
                    for (sum, to) in [(sum[0], low), (sum[1], high)] {
                        store(
                            match onto {
                                Some(sign) => sum.mul_add(sign, load(simd, to)),
                                None => sum,
                            },
                            to,
                        );
                    }
                }
            } else {
                let mut lines = [Line::ZERO; STRIP];
                for (line, sum) in lines.iter_mut().zip(sums) {
                    *line = Line::new::<T::Part, S>(sum);
                }
                finish_edge(c, onto, &lines);
            }
        }
    }
}

/// Out of line, so that whole tiles stay in registers. Multiplying by the sign is exact, so this
/// rounds as they do.
#[inline(never)]
fn finish_edge<T: Scalar>(mut c: Mut<T>, onto: Option<T::Part>, sums: &[Line; STRIP]) {
    for (row, sums) in sums.iter().enumerate().take(c.rows()) {
        for (to, &sum) in c.row(row).iter_mut().zip(sums.lanes::<T>()) {
            *to = onto.map_or(sum, |sign| *to + sum.scaled(sign.into()));
        }
    }
}

/// Appends the panel of the first columns of `b`, with zeros for any that it lacks.
#[inline(always)]
pub(crate) fn pack<T: Scalar, S: Simd, const N: usize>(
    simd: S,
    b: Ref<T>,
    to: &mut ArrayVec<Line, N>,
) {
    let start = to.len();
    if b.columns() >= 2 * T::WIDTH && !T::IS_COMPLEX {
        for row in 0..b.rows() {
            let row = b.row(row);
            to.push(Line::new::<T::Part, S>([load(simd, row), load(simd, &row[T::WIDTH..])]));
        }
        return;
    }
    let width = b.columns().min(2 * T::WIDTH);
    (0..b.rows() * T::PARTS).for_each(|_| to.push(Line::ZERO));
    for (row, lines) in to[start..].chunks_exact_mut(T::PARTS).enumerate() {
        lines[0].lanes_mut()[..width].copy_from_slice(&b.row(row)[..width]);
        if T::IS_COMPLEX {
            let pair = lines[0].vectors::<T::Part, S>(simd);
            set_row::<T, S>(lines, pair);
        }
    }
}

/// Writes the first row of a panel.
#[inline(always)]
pub(crate) fn set_row<T: Scalar, S: Simd>(panel: &mut [Line], pair: Pair<T, S>) {
    panel[0] = Line::new::<T::Part, S>(pair);
    if T::IS_COMPLEX {
        panel[1] = Line::new::<T::Part, S>([T::turned(pair[0]), T::turned(pair[1])]);
    }
}

/// Some columns of some rows of `a`, times the same rows of a panel.
#[inline(always)]
pub(crate) fn tile<T: Scalar, S: Simd>(
    simd: S,
    a: Ref<T>,
    rows: [usize; STRIP],
    terms: Range<usize>,
    panel: &[Line],
) -> [Pair<T, S>; STRIP] {
    let (a, panel) =
        (a.part(.., terms.clone()), &panel[terms.start * T::PARTS..terms.end * T::PARTS]);
    let mut left: [&[T::Part]; STRIP] = [&[]; STRIP];
    for (left, row) in left.iter_mut().zip(rows) {
        *left = &cast_slice(a.row(row))[..panel.len()];
    }
    let mut sums = [[T::Part::default().splat(simd); 2]; STRIP];
    for term in 0..panel.len() {
        let right = panel[term].vectors::<T::Part, S>(simd);
        for (sum, left) in sums.iter_mut().zip(left) {
            let left = left[term].splat(simd);
            *sum = [left.mul_add(right[0], sum[0]), left.mul_add(right[1], sum[1])];
        }
    }
    sums
}
