//! Joins the solutions of two halves of a band.
//!
//! In their vectors, the whole is a diagonal of *poles* and one vector `z`: as `z^T z`, scaled, for
//! eigenvalues, and as the row of a *hub*, whose pole is 0, for singular values. A pole that `z` hardly
//! touches is a value already. The others move to the roots of the [secular equation](super::secular),
//! and their vectors mix. The mixtures come from the `z` for which the computed roots are exact, so
//! they are orthogonal however close those are. All of this is in double precision.

use rexla_host::lanes::Real;
use rexla_host::{Result, Workers, collect, vectorized, zeros};

use super::secular::{Equation, Root};
use crate::matrix::Matrix;
use crate::product::{Update, multiply};
use crate::vector::squares;
use crate::{Mut, Scalar};

/// The columns in which a vector is not zero.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Side {
    First,
    Both,
    Second,
}

#[derive(Clone, Copy)]
pub(super) struct Pole {
    pub row: usize,
    pub side: Side,
    pub value: f64,
    pub z: f64,
    /// In the secular equation: the square of `z`, times a factor that all poles share.
    pub weight: f64,
}

impl Pole {
    /// Takes over another's share of `z`, and gives the cosine and the sine of that rotation.
    pub fn absorb(&mut self, other: &Self) -> [f64; 2] {
        let z = (self.z * self.z + other.z * other.z).sqrt().copysign(self.z);
        let turn = [self.z / z, other.z / z];
        let side = if self.side == other.side { self.side } else { Side::Both };
        *self = Self { side, z, weight: self.weight + other.weight, ..*self };
        turn
    }
}

pub(super) fn rotate<R: Real>(
    vectors: &mut Mut<R>,
    [kept, other]: [usize; 2],
    [cosine, sine]: [f64; 2],
) {
    let (cosine, sine) = (R::rounded(cosine), R::rounded(if kept < other { sine } else { -sine }));
    let [upper, lower] = vectors.several([kept.min(other), kept.max(other)]);
    for (x, y) in upper.iter_mut().zip(lower) {
        (*x, *y) = (cosine * *x + sine * *y, cosine * *y - sine * *x);
    }
}

pub(super) struct Merge<'a, R> {
    /// Any hub is the first.
    pub poles: Vec<Pole>,
    /// What the poles have been divided by, to bring the matrix near 1.
    pub unit: f64,
    /// Dropping a weight changes the matrix by the root of this times it.
    pub reach: f64,
    /// The first column of the second half.
    pub seam: usize,
    /// The eigenvectors, or the right singular vectors.
    pub vectors: Mut<'a, R>,
    pub left: Option<Mut<'a, R>>,
}

impl<R: Real + Scalar> Merge<'_, R> {
    pub fn run(mut self, values: &mut [f64], workers: Workers) -> Result<()> {
        self.deflate(values);
        let Self { mut poles, unit, seam, mut vectors, left, .. } = self;
        match (&poles[..], left) {
            ([], _) => {}
            ([pole], None) => values[pole.row] = (pole.value + pole.weight) * unit,
            ([hub], Some(mut left)) => {
                values[hub.row] = hub.z.abs() * unit;
                left.row(hub.row)[hub.row] = R::rounded(hub.z.signum());
            }
            (_, left) => {
                // The hub is needed even if it has no weight. Then its value is 0, to far within rounding.
                let least = f64::EPSILON.powi(4);
                let is_singular = left.is_some() && poles[0].weight < least;
                if is_singular {
                    poles[0].weight = least;
                }
                let equation = Equation { poles: &poles, squared: left.is_some() };
                let roots = equation.roots(workers)?;
                for (pole, root) in poles.iter().zip(&roots).skip(usize::from(is_singular)) {
                    values[pole.row] = root.value() * unit;
                }
                let mixture = Mixture::new(&poles, &roots, seam)?;
                match left {
                    None => mixture.apply(vectors, false, workers)?,
                    Some(mut left) => workers.both(
                        |workers| mixture.apply(vectors.again(), false, workers),
                        |workers| mixture.apply(left.again(), true, workers),
                    )?,
                }
            }
        }
        Ok(())
    }

    /// Leaves the poles that move, rising and apart by more than the rounding. Of poles that are
    /// closer, rotations give all of `z` to the first.
    fn deflate(&mut self, values: &mut [f64]) {
        let hubs = usize::from(self.left.is_some());
        self.poles[hubs..]
            .sort_unstable_by(|a, b| a.value.total_cmp(&b.value).then(a.row.cmp(&b.row)));
        let mut kept = hubs;
        for at in hubs..self.poles.len() {
            let pole = self.poles[at];
            if pole.weight * self.reach <= R::EPSILON * R::EPSILON {
                continue;
            }
            match self.poles[..kept].last_mut() {
                Some(last) if pole.value - last.value <= R::EPSILON => {
                    let (rows, turn) = ([last.row, pole.row], last.absorb(&pole));
                    rotate(&mut self.vectors, rows, turn);
                    match &mut self.left {
                        Some(_) if kept == 1 => values[pole.row] *= turn[0],
                        Some(left) => rotate(left, rows, turn),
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
struct Mixture<'a> {
    rising: &'a [Pole],
    roots: &'a [Root],
    /// By side, so that the products can skip the zeros. So are the two lists after it.
    sided: Vec<Pole>,
    poles: Vec<f64>,
    z: Vec<f64>,
    seam: usize,
}

impl<'a> Mixture<'a> {
    fn new(rising: &'a [Pole], roots: &'a [Root], seam: usize) -> Result<Self> {
        let mut sided = collect(rising.iter().copied())?;
        sided.sort_unstable_by_key(|pole| (pole.side, pole.row));
        let poles = collect(sided.iter().map(|pole| pole.value))?;
        // Löwner's formula, with each root set against the pole that it came from.
        let mut z = collect(sided.iter().map(|_| 1.0))?;
        vectorized!(_ => for (root, from) in roots.iter().zip(rising) {
            let from = root.moved_to(from.value);
            for (z, &pole) in z.iter_mut().zip(&poles) {
                *z *= root.gap(pole) / if pole == from.origin { -1.0 } else { from.gap(pole) };
            }
        });
        z.iter_mut().zip(&sided).for_each(|(z, pole)| *z = z.sqrt().copysign(pole.z));
        Ok(Self { rising, roots, sided, poles, z, seam })
    }

    fn apply<R: Real + Scalar>(
        &self,
        mut vectors: Mut<R>,
        is_left: bool,
        workers: Workers,
    ) -> Result<()> {
        let (count, width) = (self.sided.len(), vectors.columns());
        let mut room = Matrix::<R>::zeros(count, 2 * width + count)?;
        let (mut old, rest) = room.edit().split_columns(width);
        let (mut new, mut mixtures) = rest.split_columns(width);
        let (mut exact, hub) = (zeros(count)?, self.poles.iter().position(|&pole| pole == 0.0));
        vectorized!(simd => for (at, (root, pole)) in self.roots.iter().zip(&self.sided).enumerate() {
            old.row(at).copy_from_slice(vectors.row(pole.row));
            for ((to, &z), &pole) in exact.iter_mut().zip(&self.z).zip(&self.poles) {
                *to = if is_left { pole * z } else { z } / root.gap(pole);
            }
            if let Some(hub) = hub.filter(|_| is_left) {
                exact[hub] = -1.0;
            }
            let factor = squares(simd, &exact).sqrt().recip();
            for (to, x) in mixtures.row(at).iter_mut().zip(&exact) {
                *to = R::rounded(x * factor);
            }
        });
        let before = |side| self.sided.partition_point(|pole| pole.side < side);
        for (terms, columns) in
            [(0..before(Side::Second), 0..self.seam), (before(Side::Both)..count, self.seam..width)]
        {
            let (a, b) =
                (mixtures.view().part(.., terms.clone()), old.view().part(terms, columns.clone()));
            multiply(new.part(.., columns), Update::Assign, a, b, workers);
        }
        for (at, pole) in self.rising.iter().enumerate() {
            vectors.row(pole.row).copy_from_slice(new.row(at));
        }
        Ok(())
    }
}
