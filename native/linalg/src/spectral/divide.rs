//! Divide and conquer for a real band, down to single elements: Cuppen's method for eigenvalues, and
//! Gu and Eisenstat's for singular values.
//!
//! The vectors are rows, which start as those of the identity. A diagonal is replaced with the values,
//! each at the row of its vectors, in no order. No element beside the diagonal is negative.

use rexla_host::lanes::Real;
use rexla_host::{Result, Workers, collect};

use super::merge::{Merge, Pole, Side, rotate};
use crate::matrix::binade;
use crate::{Mut, Scalar};

/// Multiply-adds that take about as long as solving a band.
fn work(n: usize) -> usize {
    (n * n).saturating_mul(n + 256)
}

/// The power of two by which a merge is scaled.
fn unit(values: &[f64], links: [f64; 2]) -> f64 {
    binade::<f64>(values.iter().chain(&links).fold(0.0, |most, x| x.abs().max(most)))
}

/// For a symmetric tridiagonal matrix.
pub(super) fn eigen<R: Real + Scalar>(
    values: &mut [f64],
    beside: &[f64],
    mut vectors: Mut<R>,
    workers: Workers,
) -> Result<()> {
    let (n, half) = (values.len(), values.len() / 2);
    if n == 1 {
        return Ok(());
    }
    // The matrix is its two halves, less `link` at the corners that meet, plus a square of `link`s.
    let (link, workers) = (beside[half - 1], workers.for_work(work(n)));
    values[half - 1..=half].iter_mut().for_each(|value| *value -= link);
    let ((early, late), [mut first, _, _, mut second]) =
        (values.split_at_mut(half), vectors.again().quarters(half));
    workers.both(
        |workers| eigen(early, &beside[..half - 1], first.again(), workers),
        |workers| eigen(late, &beside[half..], second.again(), workers),
    )?;
    let unit = unit(values, [link; 2]);
    let poles = collect((0..n).map(|row| {
        let (side, corner) =
            if row < half { (Side::First, half - 1) } else { (Side::Second, half) };
        let z = vectors.view().row(row)[corner].real();
        Pole { row, side, value: values[row] / unit, z, weight: link / unit * z * z }
    }))?;
    Merge { poles, unit, reach: 2.0 * link / unit, seam: half, vectors, left: None }
        .run(values, workers)
}

/// For an upper bidiagonal matrix, which is square or has one more column. Then the last right vector
/// is the one with no value.
pub(super) fn singular<R: Real + Scalar>(
    values: &mut [f64],
    beside: &[f64],
    mut left: Mut<R>,
    mut right: Mut<R>,
    workers: Workers,
) -> Result<()> {
    let (n, hub) = (values.len(), values.len() / 2);
    if n == 0 {
        return Ok(());
    }
    // Without the row `hub`, the matrix is two blocks, of which the first has a column to spare.
    let links = [std::mem::take(&mut values[hub]), beside.get(hub).copied().unwrap_or(0.0)];
    let (seam, workers) = (hub + 1, workers.for_work(2 * work(n)));
    let (early, late) = values.split_at_mut(seam);
    let [mut first_left, _, _, mut second_left] = left.again().quarters(seam);
    let [mut first, _, _, mut second] = right.again().quarters(seam);
    let rest = beside.get(seam..).unwrap_or_default();
    workers.both(
        |workers| {
            let left = first_left.part(..hub, ..hub);
            singular(&mut early[..hub], &beside[..hub], left, first.again(), workers)
        },
        |workers| singular(late, rest, second_left.again(), second.again(), workers),
    )?;
    let unit = unit(values, links);
    let pole = |row: usize| {
        let (side, end) = if row < seam { (Side::First, 0) } else { (Side::Second, 1) };
        let z = links[end] / unit * right.view().row(row)[hub + end].real();
        Pole {
            row,
            side,
            value: values.get(row).map_or(0.0, |value| value / unit),
            z,
            weight: z * z,
        }
    };
    let mut poles = collect((0..right.rows()).map(pole))?;
    poles.swap(0, hub);
    // Both blocks may have a vector with no value. One mixture of those still has none.
    if let Some(spare) = poles.pop_if(|pole| pole.row == n)
        && spare.weight > f64::EPSILON.powi(4)
    {
        let turn = poles[0].absorb(&spare);
        rotate(&mut right, [hub, n], turn);
    }
    Merge { poles, unit, reach: 1.0, seam, vectors: right, left: Some(left) }.run(values, workers)
}
