//! Triangular solves. Nothing branches on a value: a zero on the diagonal spreads by arithmetic.

use arrayvec::ArrayVec;
use rexla_host::lanes::*;
use rexla_host::{Workers, vectorized};

use crate::product::{STRIP, Update, multiply, pack, set_row, tile};
use crate::scalar::Vector;
use crate::vector::plus_scaled;
use crate::{Mut, Ref, Scalar};

/// Up to this many rows, a panel of the solution stays in the first cache. More are halved.
const SUBSTITUTED_ROWS: usize = 128;

/// The part of a matrix that is read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Triangle {
    Lower,
    /// With ones in place of the diagonal.
    UnitLower,
    Upper,
}

/// Near the middle, and on a whole number of vectors.
pub(crate) fn middle(extent: usize) -> usize {
    (extent / 2).next_multiple_of(MOST_LANES).min(extent - 1)
}

/// Replaces `b` with the `x` of `a x = b`.
pub(crate) fn solve<T: Scalar>(a: Ref<T>, triangle: Triangle, b: Mut<T>, workers: Workers) {
    let (width, [across, within]) = sharing(b.view(), workers);
    across.each(b.slabs(width), |(_, b)| halve(a, triangle, b, within));
}

/// The columns of a solve are independent. Gives the width of a slab of them, the threads across the
/// slabs, and those within one.
pub(crate) fn sharing<'a, T: Scalar>(b: Ref<T>, workers: Workers<'a>) -> (usize, [Workers<'a>; 2]) {
    let workers = workers.for_work((b.rows() * b.columns()).saturating_mul(b.rows() / 2));
    let panel = 2 * T::WIDTH;
    let width = b.columns().div_ceil(workers.threads).next_multiple_of(panel).min(8 * panel);
    (width, [workers, if width >= b.columns() { workers } else { Workers::SERIAL }])
}

fn halve<T: Scalar>(a: Ref<T>, triangle: Triangle, mut b: Mut<T>, workers: Workers) {
    let n = a.rows();
    if n <= SUBSTITUTED_ROWS {
        return vectorized!(simd => substitute(simd, a, triangle, b.again()));
    }
    let (top, bottom) = b.split_rows(middle(n));
    let halves = [(0..middle(n), top), (middle(n)..n, bottom)];
    let [(early, mut known), (late, mut rest)] = match (triangle, halves) {
        (Triangle::Upper, [top, bottom]) => [bottom, top],
        (_, halves) => halves,
    };
    halve(a.part(early.clone(), early.clone()), triangle, known.again(), workers);
    multiply(rest.again(), Update::Subtract, a.part(late.clone(), early), known.view(), workers);
    halve(a.part(late.clone(), late), triangle, rest, workers);
}

/// Rows in the order of their solving, with their own corner of the triangle. The last strip repeats
/// its last row.
struct Strip<T> {
    rows: [usize; STRIP],
    corner: [[T; STRIP]; STRIP],
}

/// Solves each panel where it is packed. A strip takes off the rows that are known, as a tile of a
/// product, and is finished in registers.
#[inline(always)]
fn substitute<T: Scalar, S: Simd>(simd: S, a: Ref<T>, triangle: Triangle, mut b: Mut<T>) {
    let (n, is_upper) = (a.rows(), triangle == Triangle::Upper);
    let mut strips = ArrayVec::<_, { SUBSTITUTED_ROWS.div_ceil(STRIP) }>::new();
    for done in (0..n).step_by(STRIP) {
        let mut strip = Strip { rows: [0; STRIP], corner: [[T::of(1.0); STRIP]; STRIP] };
        for at in 0..STRIP {
            let turn = (done + at).min(n - 1);
            strip.rows[at] = if is_upper { n - 1 - turn } else { turn };
            for before in 0..at + usize::from(triangle != Triangle::UnitLower) {
                strip.corner[at][before] = a.row(strip.rows[at])[strip.rows[before]];
            }
        }
        strips.push(strip);
    }
    let mut panel = ArrayVec::<Line, { 2 * SUBSTITUTED_ROWS }>::new();
    for column in (0..b.columns()).step_by(2 * T::WIDTH) {
        let mut b = b.part(.., column..);
        panel.clear();
        pack(simd, b.view(), &mut panel);
        for (Strip { rows, corner }, done) in strips.iter().zip((0..).step_by(STRIP)) {
            let mut x = tile(simd, a, *rows, if is_upper { n - done..n } else { 0..done }, &panel);
            for (x, row) in x.iter_mut().zip(rows) {
                let given = panel[row * T::PARTS].vectors::<T::Part, S>(simd);
                *x = [given[0] - x[0], given[1] - x[1]];
            }
            for at in 0..STRIP {
                let known =
                    [over(simd, x[at][0], corner[at][at]), over(simd, x[at][1], corner[at][at])];
                for later in 0..STRIP {
                    if later > at {
                        let ([low, high], factor) = (x[later], -corner[later][at]);
                        x[later] = [
                            plus_scaled(low, factor, known[0]),
                            plus_scaled(high, factor, known[1]),
                        ];
                    }
                }
                x[at] = known;
            }
            // Backwards, so that a true row overwrites its repetitions.
            for (&x, row) in x.iter().zip(rows).rev() {
                set_row::<T, S>(&mut panel[row * T::PARTS..], x);
            }
        }
        for (row, line) in panel.iter().step_by(T::PARTS).enumerate() {
            match b.row(row) {
                row if row.len() >= 2 * T::WIDTH => {
                    row[..2 * T::WIDTH].copy_from_slice(line.lanes())
                }
                row => row.copy_from_slice(&line.lanes()[..row.len()]),
            }
        }
    }
}

/// [`Scalar::over`] for each element.
#[inline(always)]
fn over<T: Scalar, S: Simd>(simd: S, x: Vector<T, S>, divisor: T) -> Vector<T, S> {
    if !T::IS_COMPLEX {
        return x / divisor.parts()[0];
    }
    let moderate = divisor.divided(divisor.size());
    let turned = plus_scaled(T::Part::default().splat(simd), moderate.conjugated(), x);
    turned / (moderate * moderate.conjugated()).parts()[0] / T::Part::rounded(divisor.size())
}
