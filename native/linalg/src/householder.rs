//! Householder reflectors, applied to rows.
//!
//! A reflector is `I - v^H v`, for a row `v` whose squared norm is 2, or 0 where none is needed. So
//! it needs no separate `tau`, and is its own adjoint and inverse. In a matrix of reflectors, row
//! `i` has zeros before column `i`. A block of them is applied in WY form, as two GEMMs.

use rexla_host::gemm::MR;
use rexla_host::interrupt::Pacer;
use rexla_host::vector::Real;
use rexla_host::{Level, Result, vectorized};

use crate::context::Context;
use crate::gemm::{Update, gemm};
use crate::matrix::{Matrix, adjoint, normalize};
use crate::scalar::Scalar;
use crate::triangular::{Triangle, trsm};
use crate::vector::{axpy, dot, norm_squared};
use crate::view::{MatMut, MatRef};

/// With fewer rows or columns to reflect, building the WY form costs more than GEMM saves. Guessed.
const MIN_BLOCKED_ORDER: usize = 32;

/// How many reflectors make a block, when they are applied to this many rows. Guessed.
pub(crate) fn block_size(rows: usize) -> usize {
    if rows < 128 { 16 } else { 32 }
}

/// What a row `x` becomes under its own reflector.
pub(crate) struct Reflection<T> {
    /// The first element. The others become 0.
    pub head: T,
    /// `v` is `x`, with `head` taken from its first element, over this.
    pub divisor: f64,
}

/// Replaces a row with the reflector that zeroes all but its first element, like LAPACK's `larfg`.
/// The row is finite, and small enough that its squares do not overflow.
pub(crate) fn make_reflector<T: Scalar>(level: Level, x: &mut [T]) -> Reflection<T> {
    let tail = |x: &[T]| vectorized!(level, simd => norm_squared(simd, &x[1..]));
    let (mut rest, mut scale) = (tail(x), 1.0);
    if rest + x[0].max_part().powi(2) < T::Part::MIN_POSITIVE / T::Part::EPSILON.powi(2) {
        scale = normalize(level, MatMut::new(x, x.len())).unwrap_or(f64::NAN);
        rest = tail(x);
    }
    let (first, size) = (x[0], x[0].magnitude());
    if rest == 0.0 {
        x.fill(T::from_real(0.0));
        return Reflection { head: first.scaled(scale), divisor: f64::INFINITY };
    }
    let norm = (rest + size * size).sqrt();
    let (head, divisor) = (first.phase().scaled(-norm), (norm * (norm + size)).sqrt());
    x[0] = first - head;
    vectorized!(level, _ => x.iter_mut().for_each(|x| *x = x.divided(divisor)));
    Reflection { head: head.scaled(scale), divisor: divisor * scale }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Order {
    FirstToLast,
    LastToFirst,
}

/// Applies all of the reflectors to the rows of `b`, last to first, which undoes a factorisation.
/// If `b` is diagonal, each reflector can skip the rows above its own.
pub(crate) fn apply_q<T: Scalar>(
    reflectors: MatRef<T>,
    mut b: MatMut<T>,
    is_diagonal: bool,
    cx: Context,
) -> Result<()> {
    let (count, block_size) = (reflectors.rows(), block_size(b.rows()));
    (0..count).step_by(block_size).rev().try_for_each(|start| {
        let block = reflectors.submatrix(start..count.min(start + block_size), start..);
        let b = b.submatrix(if is_diagonal { start } else { 0 }.., start..);
        apply_reflectors(block, Order::LastToFirst, b, cx)
    })
}

/// Applies one block of reflectors to each row of `b`.
pub(crate) fn apply_reflectors<T: Scalar>(
    v: MatRef<T>,
    order: Order,
    mut b: MatMut<T>,
    cx: Context,
) -> Result<()> {
    let (count, rows) = (v.rows(), b.rows());
    let cx = cx.for_work((rows * b.columns()).saturating_mul(2 * count));
    let height = rows.div_ceil(cx.threads).max(1);
    if count == 1 || rows.min(b.columns()) < MIN_BLOCKED_ORDER {
        cx.each(b.row_blocks(height), |(_, mut b)| {
            let mut pacer = Pacer::default();
            vectorized!(cx.level, simd => for step in 0..count {
                let v = v.row(if order == Order::FirstToLast { step } else { count - 1 - step });
                for i in 0..b.rows() {
                    pacer.step(v.len());
                    let row = b.row(i);
                    axpy(simd, row, -dot(simd, row, v), v);
                }
            })
        });
        return Ok(());
    }
    // Last to first, their product is `I - v^H z`. Here `l z = v`, and `l` is the unit lower triangle
    // of the Gram matrix `v v^H`.
    let (mut left, mut z) =
        (Matrix::copy_of(cx.level, v, true)?, Matrix::copy_of(cx.level, v, false)?);
    let (mut gram, mut sums) = (Matrix::zeros(count, count)?, Matrix::zeros(rows, count)?);
    gemm(gram.view_mut(), Update::Assign, v, left.view(), cx)?;
    trsm(gram.view(), Triangle::UnitLower, z.view_mut(), cx)?;
    if order == Order::FirstToLast {
        adjoint(cx.level, left.view_mut(), z.view());
    }
    let right = if order == Order::FirstToLast { v } else { z.view() };
    let height = height.next_multiple_of(MR);
    let bands = b.reborrow().row_blocks(height).zip(sums.view_mut().row_blocks(height));
    cx.try_each(bands, |((_, b), (_, mut sums))| {
        gemm(sums.reborrow(), Update::Assign, b.view(), left.view(), cx.serial())?;
        gemm(b, Update::Subtract, sums.view(), right, cx.serial())
    })
}
