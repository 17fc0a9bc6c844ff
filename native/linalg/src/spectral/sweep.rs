//! One pass over the rows that a reduction to a band has still to reach.
//!
//! A step of the reduction needs the matrix times a vector from each side, and then changes it by two
//! outer products. The change is put off until the next step's pass, so each row is fetched once a
//! step. Rows and vectors are [`padded`] with zeros, and the vectors are zero before the current column,
//! so the loops run over whole aligned vectors.

use rexla_host::lanes::*;
use rexla_host::{Result, Workers, vectorized, zeros};

use crate::matrix::Matrix;
use crate::vector::{Dot, add_scaled, load, plus_scaled, store};
use crate::{Mut, Scalar};

/// Rows that share each load of the vectors.
const GROUP: usize = 4;

/// Rows with a sum of their own, so that threads can share a pass and not change its result.
const BAND: usize = 128;

pub(super) fn padded(columns: usize) -> usize {
    columns.next_multiple_of(MOST_LANES)
}

fn aligned(column: usize) -> usize {
    column - column % MOST_LANES
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Shape {
    /// A row's weight is the conjugate of its first element, once `v` has reflected it.
    General,
    /// Only the squares on the diagonal and what lies above them are kept. A row's weight is its
    /// element of `v`, and its square is left out of the sum, since the dots cover that.
    Hermitian,
}

pub(super) struct Sweep<T> {
    shape: Shape,
    /// Before a pass, each row has still to lose these multiples of `p` and `q`. After it, they are
    /// the row's weight, and the row times `v^H`.
    pub factors: Vec<[T; 2]>,
    pub p: Vec<T>,
    pub q: Vec<T>,
    pub v: Vec<T>,
    sums: Matrix<T>,
}

impl<T: Scalar> Sweep<T> {
    pub fn new(shape: Shape, a: &Mut<T>) -> Result<Self> {
        let (rows, vector) = (a.rows(), || zeros(a.columns()));
        let sums = Matrix::zeros(rows.div_ceil(BAND), a.columns())?;
        Ok(Self { shape, factors: zeros(rows)?, p: vector()?, q: vector()?, v: vector()?, sums })
    }

    /// Brings row `i` up to date by itself, from its diagonal on.
    pub fn settle(&self, row: &mut [T], i: usize) {
        vectorized!(simd => for (factor, vector) in self.factors[i].into_iter().zip([&self.p, &self.q]) {
            add_scaled(simd, &mut row[i..], -factor, &vector[i..]);
        });
    }

    /// Passes over the rows after `i`. Then `p` is their weighted sum after column `i`, and `q` is `v`.
    pub fn run(&mut self, a: Mut<T>, i: usize, workers: Workers) {
        let (first, bands) = (i + 1, a.rows().div_ceil(BAND));
        let workers = workers.for_work(4 * (a.rows() - first) * (a.columns() - i));
        let pass = Pass { shape: self.shape, column: i, p: &self.p, q: &self.q, v: &self.v };
        let pieces =
            a.bands(BAND).zip(self.factors.chunks_mut(BAND)).zip(self.sums.edit().bands(1));
        workers.each(pieces.skip(first / BAND), |(((start, mut band), factors), (_, mut sum))| {
            let sum = sum.row(0);
            sum.fill(T::of(0.0));
            vectorized!(simd => {
                let mut at = first.saturating_sub(start);
                while at < band.rows() {
                    let factors = &mut factors[at..];
                    if at.is_multiple_of(GROUP) && at + GROUP <= band.rows() {
                        pass.rows(simd, band.several([at, at + 1, at + 2, at + 3]), start + at, factors, sum);
                        at += GROUP;
                    } else {
                        pass.rows(simd, band.several([at]), start + at, factors, sum);
                        at += 1;
                    }
                }
            });
        });
        self.p.fill(T::of(0.0));
        for band in first / BAND..bands {
            let sum = &self.sums.view().row(band)[first..];
            vectorized!(simd => add_scaled(simd, &mut self.p[first..], T::of(1.0), sum));
        }
        self.q.copy_from_slice(&self.v);
    }
}

struct Pass<'a, T> {
    shape: Shape,
    column: usize,
    p: &'a [T],
    q: &'a [T],
    v: &'a [T],
}

impl<T: Scalar> Pass<'_, T> {
    #[inline(always)]
    fn rows<S: Simd, const N: usize>(
        &self,
        simd: S,
        mut rows: [&mut [T]; N],
        first: usize,
        factors: &mut [[T; 2]],
        sum: &mut [T],
    ) {
        let [kept, summed] = match self.shape {
            Shape::General => [aligned(self.column); 2],
            Shape::Hermitian => [aligned(first), aligned(first) + MOST_LANES],
        };
        let (end, factors) = (sum.len(), factors.first_chunk_mut::<N>().expect("one for each row"));
        let (p, q, v, pending) = (&self.p[..end], &self.q[..end], &self.v[..end], *factors);
        for row in &mut rows {
            *row = &mut std::mem::take(row)[..end];
        }
        let mut dots = [Dot::<T, S>::new(simd); N];
        for at in (kept / T::WIDTH..end / T::WIDTH).map(|vector| vector * T::WIDTH) {
            let lanes = at..at + T::WIDTH;
            let [p, q, v] = [
                load(simd, &p[lanes.clone()]),
                load(simd, &q[lanes.clone()]),
                load(simd, &v[lanes.clone()]),
            ];
            for row in 0..N {
                let (to, [of_p, of_q]) = (&mut rows[row][lanes.clone()], pending[row]);
                let new = plus_scaled(plus_scaled(load(simd, to), -of_p, p), -of_q, q);
                store(new, to);
                dots[row].add(new, v);
            }
        }
        let mut weights = [T::of(0.0); N];
        for row in 0..N {
            let dot = dots[row].total();
            weights[row] = match self.shape {
                Shape::General => (rows[row][self.column] - dot * v[self.column]).conjugated(),
                Shape::Hermitian => v[first + row],
            };
            factors[row] = [weights[row], dot];
        }
        for at in (summed / T::WIDTH..end / T::WIDTH).map(|vector| vector * T::WIDTH) {
            let lanes = at..at + T::WIDTH;
            let mut total = load(simd, &sum[lanes.clone()]);
            for row in 0..N {
                total = plus_scaled(total, weights[row], load(simd, &rows[row][lanes.clone()]));
            }
            store(total, &mut sum[lanes]);
        }
    }
}
