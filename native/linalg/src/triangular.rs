//! Triangular solves with many right-hand sides (TRSM).
//!
//! Recursive halving turns most of the work into GEMM. A small triangle is solved by substitution
//! on a packed panel, with the update and the solve fused in registers, as in BLIS. Nothing
//! branches on a value: a zero on the diagonal spreads infinities by arithmetic.

use std::ops::Range;

use arrayvec::ArrayVec;
use bytemuck::{cast_slice, cast_slice_mut};
use rexla_host::gemm::MR;
use rexla_host::vector::*;
use rexla_host::{Result, vectorized};

use crate::context::Context;
use crate::gemm::{Update, gemm, pack};
use crate::scalar::Scalar;
use crate::scalar::Vector;
use crate::vector::axpy_vector;
use crate::view::{MatMut, MatRef};

/// A larger triangle is halved. Derived: a panel of this many rows is 8 KiB, or 16 KiB if complex,
/// and stays in L1.
const MAX_UNBLOCKED_ROWS: usize = 128;

/// The part of a matrix that is read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Triangle {
    Lower,
    /// With ones in place of the diagonal.
    UnitLower,
    Upper,
}

/// Where a recursion splits: near the middle, at a multiple of the vector width.
pub(crate) fn split_point(extent: usize) -> usize {
    (extent / 2).next_multiple_of(MAX_LANES).min(extent - 1)
}

/// Replaces `b` with the `x` of `a x = b`.
pub(crate) fn trsm<T: Scalar>(
    a: MatRef<T>,
    triangle: Triangle,
    b: MatMut<T>,
    cx: Context,
) -> Result<()> {
    let (width, [across, within]) = split_threads(b.view(), cx);
    across.try_each(b.column_blocks(width), |(_, b)| trsm_recursive(a, triangle, b, within))
}

/// The columns of a solve are independent. Gives the width of a block of them, the threads across
/// the blocks, and those within one.
pub(crate) fn split_threads<'a, T: Scalar>(
    b: MatRef<T>,
    cx: Context<'a>,
) -> (usize, [Context<'a>; 2]) {
    let cx = cx.for_work((b.rows() * b.columns()).saturating_mul(b.rows() / 2));
    let panel = 2 * T::WIDTH;
    let width = b.columns().div_ceil(cx.threads).next_multiple_of(panel).min(8 * panel);
    (width, [cx, if width >= b.columns() { cx } else { cx.serial() }])
}

fn trsm_recursive<T: Scalar>(
    a: MatRef<T>,
    triangle: Triangle,
    mut b: MatMut<T>,
    cx: Context,
) -> Result<()> {
    let n = a.rows();
    if n <= MAX_UNBLOCKED_ROWS {
        vectorized!(cx.level, simd => substitute(simd, a, triangle, b.reborrow()));
        return Ok(());
    }
    let (top, bottom) = b.split_rows(split_point(n));
    let halves = [(0..split_point(n), top), (split_point(n)..n, bottom)];
    let [(early, mut known), (late, mut rest)] = match (triangle, halves) {
        (Triangle::Upper, [top, bottom]) => [bottom, top],
        (_, halves) => halves,
    };
    trsm_recursive(a.submatrix(early.clone(), early.clone()), triangle, known.reborrow(), cx)?;
    gemm(rest.reborrow(), Update::Subtract, a.submatrix(late.clone(), early), known.view(), cx)?;
    trsm_recursive(a.submatrix(late.clone(), late), triangle, rest, cx)
}

/// [`MR`] rows in the order that they are solved, with their corner of the triangle. The last block
/// repeats its last row.
struct DiagonalBlock<T> {
    rows: [usize; MR],
    corner: [[T; MR]; MR],
}

/// Forward or back substitution, in a packed panel of two vectors at a time. Each block of rows
/// subtracts what the known rows contribute, and is then solved in registers.
#[inline(always)]
fn substitute<T: Scalar, S: Simd>(simd: S, a: MatRef<T>, triangle: Triangle, mut b: MatMut<T>) {
    let (n, is_upper) = (a.rows(), triangle == Triangle::Upper);
    let mut blocks = ArrayVec::<_, { MAX_UNBLOCKED_ROWS.div_ceil(MR) }>::new();
    for done in (0..n).step_by(MR) {
        let mut block = DiagonalBlock { rows: [0; MR], corner: [[T::from_real(1.0); MR]; MR] };
        for at in 0..MR {
            let step = (done + at).min(n - 1);
            block.rows[at] = if is_upper { n - 1 - step } else { step };
            for before in 0..at + usize::from(triangle != Triangle::UnitLower) {
                block.corner[at][before] = a.row(block.rows[at])[block.rows[before]];
            }
        }
        blocks.push(block);
    }
    let mut panel = ArrayVec::<CacheLine, { 2 * MAX_UNBLOCKED_ROWS }>::new();
    panel.extend(std::iter::repeat_n(CacheLine::ZERO, n * T::PARTS));
    for column in (0..b.columns()).step_by(2 * T::WIDTH) {
        let mut b = b.submatrix(.., column..);
        pack(simd, b.view(), 2 * T::WIDTH, cast_slice_mut(&mut panel));
        for (DiagonalBlock { rows, corner }, done) in blocks.iter().zip((0..).step_by(MR)) {
            let mut x = multiply_known(
                simd,
                a,
                *rows,
                if is_upper { n - done..n } else { 0..done },
                &panel,
            );
            for (x, row) in x.iter_mut().zip(rows) {
                let given = panel[row * T::PARTS].vectors::<T::Part, S>(simd);
                *x = [given[0] - x[0], given[1] - x[1]];
            }
            for at in 0..MR {
                let known = [
                    safe_div(simd, x[at][0], corner[at][at]),
                    safe_div(simd, x[at][1], corner[at][at]),
                ];
                for later in 0..MR {
                    if later > at {
                        let ([low, high], factor) = (x[later], -corner[later][at]);
                        x[later] = [
                            axpy_vector(low, factor, known[0]),
                            axpy_vector(high, factor, known[1]),
                        ];
                    }
                }
                x[at] = known;
            }
            // Backwards, so that a true row overwrites its repetitions.
            for (&x, row) in x.iter().zip(rows).rev() {
                panel[row * T::PARTS] = CacheLine::new::<T::Part, S>(x);
                if T::IS_COMPLEX {
                    let times_i = [T::times_i(x[0]), T::times_i(x[1])];
                    panel[2 * row + 1] = CacheLine::new::<T::Part, S>(times_i);
                }
            }
        }
        for (row, line) in panel.iter().step_by(T::PARTS).enumerate() {
            match b.row(row) {
                row if row.len() >= 2 * T::WIDTH => {
                    row[..2 * T::WIDTH].copy_from_slice(line.elements())
                }
                row => row.copy_from_slice(&line.elements()[..row.len()]),
            }
        }
    }
}

/// What the rows that are already solved contribute to `rows`: those columns of `a`, times the same
/// rows of the panel.
#[inline(always)]
fn multiply_known<T: Scalar, S: Simd>(
    simd: S,
    a: MatRef<T>,
    rows: [usize; MR],
    known: Range<usize>,
    panel: &[CacheLine],
) -> [[Vector<T, S>; 2]; MR] {
    let panel = &panel[known.start * T::PARTS..known.end * T::PARTS];
    let a = a.submatrix(.., known);
    let mut factors: [&[T::Part]; MR] = [&[]; MR];
    for (factors, row) in factors.iter_mut().zip(rows) {
        *factors = &cast_slice(a.row(row))[..panel.len()];
    }
    let mut sums = [[T::Part::default().splat(simd); 2]; MR];
    for k in 0..panel.len() {
        let x = panel[k].vectors::<T::Part, S>(simd);
        for (sum, factors) in sums.iter_mut().zip(factors) {
            let factor = factors[k].splat(simd);
            *sum = [factor.mul_add(x[0], sum[0]), factor.mul_add(x[1], sum[1])];
        }
    }
    sums
}

/// [`Scalar::safe_div`] for each element.
#[inline(always)]
fn safe_div<T: Scalar, S: Simd>(simd: S, x: Vector<T, S>, divisor: T) -> Vector<T, S> {
    if !T::IS_COMPLEX {
        return x / divisor.parts()[0];
    }
    let moderate = divisor.divided(divisor.max_part());
    let product = axpy_vector(T::Part::default().splat(simd), moderate.conjugated(), x);
    product / (moderate * moderate.conjugated()).parts()[0] / T::Part::rounded(divisor.max_part())
}
