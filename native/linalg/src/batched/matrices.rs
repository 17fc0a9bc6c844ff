//! A matrix whose elements are vectors, and so holds one matrix in each lane.

use std::ops::{Index, IndexMut};

use rexla_host::vector::*;

/// The matrices that are worked on together.
pub const LANES: usize = 8;

pub(super) type Lanes<S> = f64x8<S>;
pub(super) type Mask<S> = <Lanes<S> as SimdBase<S>>::Mask;

pub(super) struct Matrices<S: Simd> {
    simd: S,
    pub rows: usize,
    pub columns: usize,
    elements: Vec<Lanes<S>>,
}

impl<S: Simd> Index<(usize, usize)> for Matrices<S> {
    type Output = Lanes<S>;

    #[inline(always)]
    fn index(&self, (row, column): (usize, usize)) -> &Lanes<S> {
        &self.elements[row * self.columns + column]
    }
}

impl<S: Simd> IndexMut<(usize, usize)> for Matrices<S> {
    #[inline(always)]
    fn index_mut(&mut self, (row, column): (usize, usize)) -> &mut Lanes<S> {
        &mut self.elements[row * self.columns + column]
    }
}

impl<S: Simd> Matrices<S> {
    #[inline(always)]
    pub fn zeros(simd: S, (rows, columns): (usize, usize)) -> Self {
        Self { simd, rows, columns, elements: vec![Lanes::splat(simd, 0.0); rows * columns] }
    }

    #[inline(always)]
    pub fn number(&self, number: f64) -> Lanes<S> {
        Lanes::splat(self.simd, number)
    }

    #[inline(always)]
    pub fn set_identity(&mut self) {
        for i in 0..self.rows {
            for j in 0..self.columns {
                self[(i, j)] = self.number(f64::from(i == j));
            }
        }
    }

    /// Takes up to [`LANES`] row-major matrices. Lanes that get none repeat the last.
    #[inline(always)]
    pub fn gather<T: Copy + Into<f64>>(&mut self, from: &[T], is_transposed: bool) {
        let size = self.elements.len();
        let mut matrices = [from; LANES];
        for (lane, matrix) in matrices.iter_mut().enumerate() {
            *matrix = &from[(lane * size).min(from.len() - size)..][..size];
        }
        let [down, across] = if is_transposed { [1, self.rows] } else { [self.columns, 1] };
        for i in 0..self.rows {
            for j in 0..self.columns {
                let mut lanes = [0.0; LANES];
                for (to, matrix) in lanes.iter_mut().zip(matrices) {
                    *to = matrix[i * down + j * across].into();
                }
                self[(i, j)] = Lanes::load_array(self.simd, lanes);
            }
        }
    }

    /// Writes the first `rows` of as many matrices as `to` holds.
    #[inline(always)]
    pub fn scatter<T: Copy>(
        &self,
        to: &mut [T],
        rows: usize,
        is_transposed: bool,
        convert: impl Fn(f64) -> T,
    ) {
        let [down, across] = if is_transposed { [1, rows] } else { [self.columns, 1] };
        for i in 0..rows {
            for j in 0..self.columns {
                for (lane, &x) in self[(i, j)].as_array().iter().enumerate() {
                    if let Some(to) = to.get_mut(lane * rows * self.columns + i * down + j * across)
                    {
                        *to = convert(x);
                    }
                }
            }
        }
    }

    /// Divides by the power of two that brings the largest element near 1, and returns that power. A
    /// matrix that is not finite becomes zeros, and its power is NaN.
    #[inline(always)]
    pub fn normalize(&mut self) -> Lanes<S> {
        let (mut largest, mut poison) = (self.number(0.0), self.number(0.0));
        for &x in &self.elements {
            (largest, poison) = (largest.max(x.abs()), poison + x * 0.0);
        }
        let (scale, zero) = (binade(largest) + poison, self.number(0.0));
        let (factor, is_spoilt) = (self.number(1.0) / scale, scale.is_nan());
        for x in &mut self.elements {
            *x = is_spoilt.select(zero, *x * factor);
        }
        scale
    }

    /// Undoes [`Matrices::normalize`].
    #[inline(always)]
    pub fn restore(&mut self, scale: Lanes<S>) {
        for x in &mut self.elements {
            *x = *x * scale + 0.0;
        }
    }

    /// Fills the matrices whose `scale` is NaN with that.
    #[inline(always)]
    pub fn spoil(&mut self, scale: Lanes<S>) {
        self.restore(scale * 0.0 + 1.0);
    }

    /// Multiplies a column by a factor.
    #[inline(always)]
    pub fn scale_column(&mut self, column: usize, factor: Lanes<S>) {
        for i in 0..self.rows {
            self[(i, column)] *= factor;
        }
    }

    /// Exchanges two elements in the lanes of `mask`.
    #[inline(always)]
    pub fn swap(&mut self, mask: Mask<S>, a: (usize, usize), b: (usize, usize)) {
        (self[a], self[b]) = (mask.select(self[b], self[a]), mask.select(self[a], self[b]));
    }

    /// The [`binade`] of a column from a row on, and the sum of the squares below that row after
    /// dividing by it, which neither overflows nor vanishes.
    #[inline(always)]
    pub fn scaled_tail(&self, row: usize, column: usize) -> (Lanes<S>, Lanes<S>) {
        let (mut largest, mut squares) = (self.number(0.0), self.number(0.0));
        for i in row..self.rows {
            largest = largest.max(self[(i, column)].abs());
        }
        let factor = self.number(1.0) / binade(largest);
        for i in row + 1..self.rows {
            let x = self[(i, column)] * factor;
            squares += x * x;
        }
        (binade(largest), squares)
    }
}

/// As [`crate::matrix::binade`].
#[inline(always)]
fn binade<S: Simd>(magnitude: Lanes<S>) -> Lanes<S> {
    Lanes::from_bits(magnitude.to_bits() & f64::INFINITY.to_bits()).max(f64::MIN_POSITIVE)
}
