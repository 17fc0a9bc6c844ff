//! Plain matrix arithmetic in `c128`, and matrices that are hard to factor.

use std::ops::Index;

use num_complex::Complex64;
use rexla_ir::DType;

use crate::Tensor;
use crate::numbers::random;

pub struct Matrix {
    pub rows: usize,
    pub columns: usize,
    pub data: Vec<Complex64>,
}

impl Index<(usize, usize)> for Matrix {
    type Output = Complex64;

    fn index(&self, (i, j): (usize, usize)) -> &Complex64 {
        &self.data[i * self.columns + j]
    }
}

impl Matrix {
    pub fn new(rows: usize, columns: usize, at: impl Fn(usize, usize) -> Complex64) -> Self {
        let data = (0..rows * columns).map(|k| at(k / columns, k % columns)).collect();
        Self { rows, columns, data }
    }

    /// One member of a batch. A vector becomes a row.
    pub fn of(batch: &Tensor, number: usize) -> Self {
        let columns = batch.ty.dims[batch.ty.rank() - 1] as usize;
        let size = (batch.ty.elements() / batch.ty.dims[0]) as usize;
        Self {
            rows: size / columns,
            columns,
            data: batch.numbers()[number * size..][..size].into(),
        }
    }

    pub fn stack(dtype: DType, all: &[&Self]) -> Tensor {
        let data: Vec<Complex64> = all.iter().flat_map(|a| &a.data).copied().collect();
        Tensor::rounded(dtype, &[all.len(), all[0].rows, all[0].columns], &data)
    }

    pub fn map(&self, new: impl Fn(usize, usize, Complex64) -> Complex64) -> Self {
        Self::new(self.rows, self.columns, |i, j| new(i, j, self[(i, j)]))
    }

    pub fn all(&self, holds: impl Fn(usize, usize, Complex64) -> bool) -> bool {
        self.data.iter().enumerate().all(|(k, &x)| holds(k / self.columns, k % self.columns, x))
    }

    pub fn largest(&self) -> f64 {
        self.data.iter().map(|x| x.norm()).fold(0.0, f64::max)
    }

    pub fn adjoint(&self) -> Self {
        Self::new(self.columns, self.rows, |i, j| self[(j, i)].conj())
    }

    pub fn times(&self, other: &Self) -> Self {
        assert_eq!(self.columns, other.rows);
        let dot = |i, j| (0..self.columns).map(|k| self[(i, k)] * other[(k, j)]).sum();
        Self::new(self.rows, other.columns, dot)
    }

    /// Each element's error is within `tolerance` of the length of the longest possible column.
    #[track_caller]
    pub fn assert_near(&self, expected: &Self, tolerance: f64) {
        assert_eq!((self.rows, self.columns), (expected.rows, expected.columns));
        let bound = tolerance * expected.largest() * (self.rows as f64).sqrt();
        let errors = self.map(|i, j, x| x - expected[(i, j)]);
        assert!(errors.all(|_, _, x| x.norm() <= bound), "{:e} > {bound:e}", errors.largest());
    }

    #[track_caller]
    pub fn assert_orthonormal(&self, tolerance: f64) {
        let products = self.adjoint().times(self);
        products.assert_near(&products.map(|i, j, _| f64::from(i == j).into()), tolerance);
    }
}

/// A random matrix, then ones of low rank, with repeated or graded spectra, and of extreme scales.
pub fn awkward(rng: &mut fastrand::Rng, dtype: DType, rows: usize, columns: usize) -> Vec<Matrix> {
    let a = Matrix { rows, columns, data: random(rng, rows * columns) };
    let extreme = if dtype.real() == DType::F32 { 1e28 } else { 1e280 };
    let real = |at: &dyn Fn(usize, usize) -> f64| a.map(|i, j, _| at(i, j).into());
    vec![
        a.map(|_, _, x| x),
        real(&|_, _| 0.0),
        real(&|_, _| 1.0),
        real(&|i, j| f64::from(i == j)),
        real(&|i, j| f64::from(i.abs_diff(j) == 1)),
        real(&|i, j| 1.0 / (i + j + 1) as f64),
        a.map(|i, j, _| a[(i / 3, j / 3)]),
        a.map(|i, j, x| if i % 3 == 0 || j % 2 == 0 { 0.0.into() } else { x }),
        a.map(|i, j, x| x * 0.1f64.powi((i + j) as i32)),
        a.map(|_, _, x| x * extreme),
        a.map(|_, _, x| x / extreme),
    ]
}
