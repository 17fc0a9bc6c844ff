//! One step's pass over the trailing matrix, in a tridiagonal or bidiagonal reduction.
//!
//! A step needs two matrix-vector products and then a rank-2 update, all bound by memory. The
//! update is deferred and fused into the next step's products, so each row is read once a step.
//! Rows and vectors are [`padded`] with zeros, and the vectors are zero before the current column,
//! so the loops run over whole aligned SIMD vectors.

use rexla_host::vector::*;
use rexla_host::{Level, Result, vectorized, zeros};

use crate::context::Context;
use crate::matrix::Matrix;
use crate::scalar::Scalar;
use crate::vector::{Dot, axpy, axpy_vector, load, store};
use crate::view::MatMut;

/// Rows that share each load of the vectors. Derived: their complex dot products take 8 of 16
/// registers.
const UNROLLED_ROWS: usize = 4;

/// Rows with a partial sum of their own, so that threads can share a pass and not change its
/// result. Guessed.
const TASK_ROWS: usize = 128;

pub(super) fn padded(columns: usize) -> usize {
    columns.next_multiple_of(MAX_LANES)
}

fn aligned(column: usize) -> usize {
    column - column % MAX_LANES
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Shape {
    /// A row's weight is the conjugate of its first element, once `v` has reflected it.
    General,
    /// Only the blocks on the diagonal and those above them are kept, as in SYMV. A row's weight is
    /// its element of `v`. Its diagonal block is left out of the weighted sum, since the dot
    /// products cover it.
    Hermitian,
}

pub(super) struct Sweep<T> {
    pub level: Level,
    shape: Shape,
    /// Before a pass, the multiples of `p` and `q` that are still to be subtracted from each row.
    /// After it, the row's weight, and the row times `v^H`.
    pub factors: Vec<[T; 2]>,
    pub p: Vec<T>,
    pub q: Vec<T>,
    pub v: Vec<T>,
    sums: Matrix<T>,
}

impl<T: Scalar> Sweep<T> {
    pub fn new(level: Level, shape: Shape, a: &MatMut<T>) -> Result<Self> {
        let (rows, vector) = (a.rows(), || zeros(a.columns()));
        let sums = Matrix::zeros(rows.div_ceil(TASK_ROWS), a.columns())?;
        Ok(Self {
            level,
            shape,
            factors: zeros(rows)?,
            p: vector()?,
            q: vector()?,
            v: vector()?,
            sums,
        })
    }

    /// Applies the deferred update to row `i` alone, from its diagonal on.
    pub fn update_row(&self, row: &mut [T], i: usize) {
        vectorized!(self.level, simd => for (factor, vector) in self.factors[i].into_iter().zip([&self.p, &self.q]) {
            axpy(simd, &mut row[i..], -factor, &vector[i..]);
        });
    }

    /// Passes over the rows after `i`. Then `p` is their weighted sum after column `i`, and `q` is
    /// `v`.
    pub fn run(&mut self, a: MatMut<T>, i: usize, cx: Context) {
        let (first, bands) = (i + 1, a.rows().div_ceil(TASK_ROWS));
        let cx = cx.for_work(4 * (a.rows() - first) * (a.columns() - i));
        let pass = Pass { shape: self.shape, column: i, p: &self.p, q: &self.q, v: &self.v };
        let tasks = a
            .row_blocks(TASK_ROWS)
            .zip(self.factors.chunks_mut(TASK_ROWS))
            .zip(self.sums.view_mut().row_blocks(1));
        cx.each(tasks.skip(first / TASK_ROWS), |(((start, mut band), factors), (_, mut sum))| {
            let sum = sum.row(0);
            sum.fill(T::from_real(0.0));
            vectorized!(self.level, simd => {
                let mut at = first.saturating_sub(start);
                while at < band.rows() {
                    let factors = &mut factors[at..];
                    if at.is_multiple_of(UNROLLED_ROWS) && at + UNROLLED_ROWS <= band.rows() {
                        pass.rows(simd, band.rows_mut([at, at + 1, at + 2, at + 3]), start + at, factors, sum);
                        at += UNROLLED_ROWS;
                    } else {
                        pass.rows(simd, band.rows_mut([at]), start + at, factors, sum);
                        at += 1;
                    }
                }
            });
        });
        self.p.fill(T::from_real(0.0));
        for band in first / TASK_ROWS..bands {
            let sum = &self.sums.view().row(band)[first..];
            vectorized!(self.level, simd => axpy(simd, &mut self.p[first..], T::from_real(1.0), sum));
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
            Shape::Hermitian => [aligned(first), aligned(first) + MAX_LANES],
        };
        let (end, factors) = (sum.len(), factors.first_chunk_mut::<N>().expect("one for each row"));
        let (p, q, v, pending) = (&self.p[..end], &self.q[..end], &self.v[..end], *factors);
        for row in &mut rows {
            *row = &mut std::mem::take(row)[..end];
        }
        let mut dots = [Dot::<T, S>::new(simd); N];
        for at in (kept / T::WIDTH..end / T::WIDTH).map(|vector| vector * T::WIDTH) {
            let columns = at..at + T::WIDTH;
            let [p, q, v] = [
                load(simd, &p[columns.clone()]),
                load(simd, &q[columns.clone()]),
                load(simd, &v[columns.clone()]),
            ];
            for row in 0..N {
                let (to, [of_p, of_q]) = (&mut rows[row][columns.clone()], pending[row]);
                let new = axpy_vector(axpy_vector(load(simd, to), -of_p, p), -of_q, q);
                store(new, to);
                dots[row].add(new, v);
            }
        }
        let mut weights = [T::from_real(0.0); N];
        for row in 0..N {
            let dot = dots[row].total();
            weights[row] = match self.shape {
                Shape::General => (rows[row][self.column] - dot * v[self.column]).conjugated(),
                Shape::Hermitian => v[first + row],
            };
            factors[row] = [weights[row], dot];
        }
        for at in (summed / T::WIDTH..end / T::WIDTH).map(|vector| vector * T::WIDTH) {
            let columns = at..at + T::WIDTH;
            let mut total = load(simd, &sum[columns.clone()]);
            for row in 0..N {
                total = axpy_vector(total, weights[row], load(simd, &rows[row][columns.clone()]));
            }
            store(total, &mut sum[columns]);
        }
    }
}
