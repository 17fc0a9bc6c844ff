//! Householder reflections of rows.
//!
//! A reflection is `I - v^H v`, for a row `v` whose squares add up to 2, or to 0 where none is needed.
//! It is its own adjoint and inverse. In a matrix of reflections, row `i` has zeros before column `i`.

use rexla_host::lanes::Real;
use rexla_host::{Result, Workers, vectorized};

use crate::matrix::{Matrix, adjoint, normalize};
use crate::product::{STRIP, Update, multiply};
use crate::triangular::{Triangle, solve};
use crate::vector::{add_scaled, dot, squares};
use crate::{Mut, Ref, Scalar};

/// With fewer rows or columns to reflect, joining reflections costs more than products save.
const LEAST_JOINED: usize = 32;

/// How many reflections are joined, to be applied to this many rows.
pub(crate) fn block(rows: usize) -> usize {
    if rows < 128 { 16 } else { 32 }
}

/// What the reflection of a row `x` makes of it.
pub(crate) struct Reflected<T> {
    /// The first element. The others become 0.
    pub head: T,
    /// `v` is `x`, with `head` taken from its first element, over this.
    pub divisor: f64,
}

/// Replaces a finite row of moderate or small elements with its reflection.
pub(crate) fn reflection<T: Scalar>(x: &mut [T]) -> Reflected<T> {
    let tail = |x: &[T]| vectorized!(simd => squares(simd, &x[1..]));
    let (mut rest, mut unit) = (tail(x), 1.0);
    if rest + x[0].size().powi(2) < T::Part::MIN_POSITIVE / T::Part::EPSILON.powi(2) {
        unit = normalize(Mut::of(x, x.len())).unwrap_or(f64::NAN);
        rest = tail(x);
    }
    let (first, size) = (x[0], x[0].magnitude());
    if rest == 0.0 {
        x.fill(T::of(0.0));
        return Reflected { head: first.scaled(unit), divisor: f64::INFINITY };
    }
    let length = (rest + size * size).sqrt();
    let (head, divisor) = (first.direction().scaled(-length), (length * (length + size)).sqrt());
    x[0] = first - head;
    vectorized!(_ => x.iter_mut().for_each(|x| *x = x.divided(divisor)));
    Reflected { head: head.scaled(unit), divisor: divisor * unit }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Order {
    FirstToLast,
    LastToFirst,
}

/// Takes the rows of `b` back through all of the reflections, last to first. If `b` is diagonal, each
/// leaves the rows above its own as they are.
pub(crate) fn undo<T: Scalar>(
    reflections: Ref<T>,
    mut b: Mut<T>,
    is_diagonal: bool,
    workers: Workers,
) -> Result<()> {
    let (count, block) = (reflections.rows(), block(b.rows()));
    (0..count).step_by(block).rev().try_for_each(|start| {
        let some = reflections.part(start..count.min(start + block), start..);
        let b = b.part(if is_diagonal { start } else { 0 }.., start..);
        reflect(some, Order::LastToFirst, b, workers)
    })
}

/// Reflects each row of `b` in a few reflections.
pub(crate) fn reflect<T: Scalar>(
    v: Ref<T>,
    order: Order,
    mut b: Mut<T>,
    workers: Workers,
) -> Result<()> {
    let (count, rows) = (v.rows(), b.rows());
    let workers = workers.for_work((rows * b.columns()).saturating_mul(2 * count));
    let height = rows.div_ceil(workers.threads).max(1);
    if count == 1 || rows.min(b.columns()) < LEAST_JOINED {
        workers.each(b.bands(height), |(_, mut b)| {
            vectorized!(simd => for turn in 0..count {
                let v = v.row(if order == Order::FirstToLast { turn } else { count - 1 - turn });
                for i in 0..b.rows() {
                    let row = b.row(i);
                    add_scaled(simd, row, -dot(simd, row, v), v);
                }
            })
        });
        return Ok(());
    }
    // Last to first, they make `I - v^H z`, where the unit lower triangle of `v v^H` takes `z` to `v`.
    let (mut left, mut z) = (Matrix::from(v, true)?, Matrix::from(v, false)?);
    let (mut overlaps, mut sums) = (Matrix::zeros(count, count)?, Matrix::zeros(rows, count)?);
    multiply(overlaps.edit(), Update::Assign, v, left.view(), workers);
    solve(overlaps.view(), Triangle::UnitLower, z.edit(), workers);
    if order == Order::FirstToLast {
        adjoint(left.edit(), z.view());
    }
    let right = if order == Order::FirstToLast { v } else { z.view() };
    let height = height.next_multiple_of(STRIP);
    let bands = b.again().bands(height).zip(sums.edit().bands(height));
    workers.each(bands, |((_, b), (_, mut sums))| {
        multiply(sums.again(), Update::Assign, b.view(), left.view(), Workers::SERIAL);
        multiply(b, Update::Subtract, sums.view(), right, Workers::SERIAL);
    });
    Ok(())
}
