//! The merge step of divide and conquer, as in LAPACK's `laed1` and `lasd1`.
//!
//! In the basis of the two halves' vectors, the matrix is a diagonal of *poles* plus one vector
//! `z`. For eigenvalues `z` gives a rank-1 update. For singular values it is the *arrow* row, whose
//! own pole is 0. Deflation removes each pole that `z` hardly touches, which is a value already.
//! The others move to the roots of the [secular equation](super::secular).
//!
//! The new vectors come from the `z` for which the computed roots are exact (Gu and Eisenstat), so
//! they are orthogonal however close the roots are. All but the final GEMM is in `f64`.

use rexla_host::interrupt::paced;
use rexla_host::vector::Real;
use rexla_host::{Level, Result, collect, vectorized, zeros};

use super::secular::{Equation, Pole, Root, Side};
use crate::context::Context;
use crate::gemm::{Update, gemm};
use crate::matrix::Matrix;
use crate::scalar::Scalar;
use crate::vector::norm_squared;
use crate::view::MatMut;

/// Applies a Givens rotation to two rows.
pub(super) fn rotate<R: Real>(
    vectors: &mut MatMut<R>,
    [kept, other]: [usize; 2],
    [cosine, sine]: [f64; 2],
) {
    let (cosine, sine) = (R::rounded(cosine), R::rounded(if kept < other { sine } else { -sine }));
    let [upper, lower] = vectors.rows_mut([kept.min(other), kept.max(other)]);
    for (x, y) in upper.iter_mut().zip(lower) {
        (*x, *y) = (cosine * *x + sine * *y, cosine * *y - sine * *x);
    }
}

pub(super) struct Merge<'a, R> {
    /// For singular values, the arrow's is the first.
    pub poles: Vec<Pole>,
    /// What the poles have been divided by, to bring the matrix near 1.
    pub scale: f64,
    /// Dropping a pole changes the matrix by the square root of this times its weight.
    pub rho_bound: f64,
    /// The first column of the second half.
    pub split: usize,
    /// The eigenvectors, or the right singular vectors.
    pub vectors: MatMut<'a, R>,
    pub left: Option<MatMut<'a, R>>,
}

impl<R: Real + Scalar> Merge<'_, R> {
    pub fn run(mut self, values: &mut [f64], cx: Context) -> Result<()> {
        self.deflate(values);
        let Self { mut poles, scale, split, mut vectors, left, .. } = self;
        match (&poles[..], left) {
            ([], _) => {}
            ([pole], None) => values[pole.row] = (pole.value + pole.weight) * scale,
            ([arrow], Some(mut left)) => {
                values[arrow.row] = arrow.z.abs() * scale;
                left.row(arrow.row)[arrow.row] = R::rounded(arrow.z.signum());
            }
            (_, left) => {
                // The arrow is needed even if it has no weight. Then its value is 0, to far within
                // rounding.
                let min_weight = f64::EPSILON.powi(4);
                let is_singular = left.is_some() && poles[0].weight < min_weight;
                if is_singular {
                    poles[0].weight = min_weight;
                }
                let equation = Equation { poles: &poles, squared: left.is_some() };
                let roots = equation.roots(cx)?;
                for (pole, root) in poles.iter().zip(&roots).skip(usize::from(is_singular)) {
                    values[pole.row] = root.value() * scale;
                }
                let update = VectorUpdate::new(cx.level, &poles, &roots, split)?;
                match left {
                    None => update.apply(vectors, false, cx)?,
                    Some(mut left) => cx.join(
                        |cx| update.apply(vectors.reborrow(), false, cx),
                        |cx| update.apply(left.reborrow(), true, cx),
                    )?,
                }
            }
        }
        Ok(())
    }

    /// Keeps the poles that move, in increasing order and apart by more than the rounding. Where
    /// poles are closer, Givens rotations give all of `z` to the first.
    fn deflate(&mut self, values: &mut [f64]) {
        let arrows = usize::from(self.left.is_some());
        self.poles[arrows..]
            .sort_unstable_by(|a, b| a.value.total_cmp(&b.value).then(a.row.cmp(&b.row)));
        let mut kept = arrows;
        for at in paced(arrows..self.poles.len(), self.vectors.columns()) {
            let pole = self.poles[at];
            if pole.weight * self.rho_bound <= R::EPSILON * R::EPSILON {
                continue;
            }
            match self.poles[..kept].last_mut() {
                Some(last) if pole.value - last.value <= R::EPSILON => {
                    let (rows, rotation) = ([last.row, pole.row], last.absorb(&pole));
                    rotate(&mut self.vectors, rows, rotation);
                    match &mut self.left {
                        Some(_) if kept == 1 => values[pole.row] *= rotation[0],
                        Some(left) => rotate(left, rows, rotation),
                        None => {}
                    }
                }
                _ => (self.poles[kept], kept) = (pole, kept + 1),
            }
        }
        self.poles.truncate(kept);
    }
}

/// The vectors of the roots, in terms of those of the poles.
struct VectorUpdate<'a> {
    sorted: &'a [Pole],
    roots: &'a [Root],
    /// Sorted by side, so that the GEMMs can skip blocks of zeros. So are the next two fields.
    by_side: Vec<Pole>,
    poles: Vec<f64>,
    z: Vec<f64>,
    split: usize,
}

impl<'a> VectorUpdate<'a> {
    fn new(level: Level, sorted: &'a [Pole], roots: &'a [Root], split: usize) -> Result<Self> {
        let mut by_side = collect(sorted.iter().copied())?;
        by_side.sort_unstable_by_key(|pole| (pole.side, pole.row));
        let poles = collect(by_side.iter().map(|pole| pole.value))?;
        // Löwner's formula, with each root set against the pole that it came from.
        let mut z = collect(by_side.iter().map(|_| 1.0))?;
        vectorized!(level, _ => for (root, from) in paced(roots.iter().zip(sorted), poles.len()) {
            let from = root.moved_to(from.value);
            for (z, &pole) in z.iter_mut().zip(&poles) {
                *z *= root.gap(pole) / if pole == from.origin { -1.0 } else { from.gap(pole) };
            }
        });
        z.iter_mut().zip(&by_side).for_each(|(z, pole)| *z = z.sqrt().copysign(pole.z));
        Ok(Self { sorted, roots, by_side, poles, z, split })
    }

    fn apply<R: Real + Scalar>(
        &self,
        mut vectors: MatMut<R>,
        is_left: bool,
        cx: Context,
    ) -> Result<()> {
        let (count, width) = (self.by_side.len(), vectors.columns());
        let mut scratch = Matrix::<R>::zeros(count, 2 * width + count)?;
        let (mut old, rest) = scratch.view_mut().split_columns(width);
        let (mut new, mut coefficients) = rest.split_columns(width);
        let (mut exact, arrow) = (zeros(count)?, self.poles.iter().position(|&pole| pole == 0.0));
        vectorized!(cx.level, simd => for (at, (root, pole)) in paced(self.roots.iter().zip(&self.by_side).enumerate(), width) {
            old.row(at).copy_from_slice(vectors.row(pole.row));
            for ((to, &z), &pole) in exact.iter_mut().zip(&self.z).zip(&self.poles) {
                *to = if is_left { pole * z } else { z } / root.gap(pole);
            }
            if let Some(arrow) = arrow.filter(|_| is_left) {
                exact[arrow] = -1.0;
            }
            let factor = norm_squared(simd, &exact).sqrt().recip();
            for (to, x) in coefficients.row(at).iter_mut().zip(&exact) {
                *to = R::rounded(x * factor);
            }
        });
        let before = |side| self.by_side.partition_point(|pole| pole.side < side);
        for (terms, columns) in [
            (0..before(Side::Second), 0..self.split),
            (before(Side::Both)..count, self.split..width),
        ] {
            let (a, b) = (
                coefficients.view().submatrix(.., terms.clone()),
                old.view().submatrix(terms, columns.clone()),
            );
            gemm(new.submatrix(.., columns), Update::Assign, a, b, cx)?;
        }
        for (at, pole) in paced(self.sorted.iter().enumerate(), width) {
            vectors.row(pole.row).copy_from_slice(new.row(at));
        }
        Ok(())
    }
}
