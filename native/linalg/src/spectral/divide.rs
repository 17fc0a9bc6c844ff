//! Divide and conquer, down to single elements: Cuppen's method for a symmetric tridiagonal matrix,
//! and Gu and Eisenstat's for a bidiagonal one.
//!
//! The vectors are rows, which start as those of the identity. The diagonal is replaced with the
//! values, unsorted, each at the row of its vectors. No off-diagonal element is negative.

use rexla_host::vector::Real;
use rexla_host::{Result, collect};

use super::merge::{Merge, rotate};
use super::secular::{Pole, Side};
use crate::context::Context;
use crate::matrix::binade;
use crate::scalar::Scalar;
use crate::view::MatMut;

/// The multiply-adds that take about as long as a problem of this order. Guessed.
fn work(n: usize) -> usize {
    (n * n).saturating_mul(n + 256)
}

/// The power of two by which a merge is scaled.
fn merge_scale(values: &[f64], couplings: [f64; 2]) -> f64 {
    binade::<f64>(values.iter().chain(&couplings).fold(0.0, |max, x| x.abs().max(max)))
}

/// For a symmetric tridiagonal matrix.
pub(super) fn eigen<R: Real + Scalar>(
    values: &mut [f64],
    off_diagonal: &[f64],
    mut vectors: MatMut<R>,
    cx: Context,
) -> Result<()> {
    let (n, half) = (values.len(), values.len() / 2);
    if n == 1 {
        return Ok(());
    }
    // Tear the matrix into two tridiagonal halves and a rank-1 term, a 2 x 2 block of `rho`s.
    let (rho, cx) = (off_diagonal[half - 1], cx.for_work(work(n)));
    values[half - 1..=half].iter_mut().for_each(|value| *value -= rho);
    let ((early, late), [mut first, _, _, mut second]) =
        (values.split_at_mut(half), vectors.reborrow().quadrants(half));
    cx.join(
        |cx| eigen(early, &off_diagonal[..half - 1], first.reborrow(), cx),
        |cx| eigen(late, &off_diagonal[half..], second.reborrow(), cx),
    )?;
    let scale = merge_scale(values, [rho; 2]);
    let poles = collect((0..n).map(|row| {
        let (side, corner) =
            if row < half { (Side::First, half - 1) } else { (Side::Second, half) };
        let z = vectors.view().row(row)[corner].real();
        Pole { row, side, value: values[row] / scale, z, weight: rho / scale * z * z }
    }))?;
    Merge { poles, scale, rho_bound: 2.0 * rho / scale, split: half, vectors, left: None }
        .run(values, cx)
}

/// For an upper bidiagonal matrix, which is square or has one more column. In that case the last
/// right vector spans its null space.
pub(super) fn singular<R: Real + Scalar>(
    values: &mut [f64],
    off_diagonal: &[f64],
    mut left: MatMut<R>,
    mut right: MatMut<R>,
    cx: Context,
) -> Result<()> {
    let (n, middle) = (values.len(), values.len() / 2);
    if n == 0 {
        return Ok(());
    }
    // Without the row `middle`, the matrix is two blocks, of which the first has one more column
    // than rows.
    let couplings =
        [std::mem::take(&mut values[middle]), off_diagonal.get(middle).copied().unwrap_or(0.0)];
    let (split, cx) = (middle + 1, cx.for_work(2 * work(n)));
    let (early, late) = values.split_at_mut(split);
    let [mut first_left, _, _, mut second_left] = left.reborrow().quadrants(split);
    let [mut first, _, _, mut second] = right.reborrow().quadrants(split);
    let rest = off_diagonal.get(split..).unwrap_or_default();
    cx.join(
        |cx| {
            let left = first_left.submatrix(..middle, ..middle);
            singular(&mut early[..middle], &off_diagonal[..middle], left, first.reborrow(), cx)
        },
        |cx| singular(late, rest, second_left.reborrow(), second.reborrow(), cx),
    )?;
    let scale = merge_scale(values, couplings);
    let pole = |row: usize| {
        let (side, end) = if row < split { (Side::First, 0) } else { (Side::Second, 1) };
        let z = couplings[end] / scale * right.view().row(row)[middle + end].real();
        Pole {
            row,
            side,
            value: values.get(row).map_or(0.0, |value| value / scale),
            z,
            weight: z * z,
        }
    };
    let mut poles = collect((0..right.rows()).map(pole))?;
    poles.swap(0, middle);
    // Both blocks may have a null vector. A rotation of the two leaves one that is null for the
    // whole.
    if let Some(extra) = poles.pop_if(|pole| pole.row == n)
        && extra.weight > f64::EPSILON.powi(4)
    {
        let rotation = poles[0].absorb(&extra);
        rotate(&mut right, [middle, n], rotation);
    }
    Merge { poles, scale, rho_bound: 1.0, split, vectors: right, left: Some(left) }.run(values, cx)
}
