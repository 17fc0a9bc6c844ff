//! Small real matrices, eight at a time with one in each SIMD lane (the interleaved, or compact, layout
//! of batched BLAS). Alone, such a matrix has rows too short for a vector, and costs mostly set-up.
//!
//! The algorithms are unblocked, in `f64`, and select where others branch. A lane's results depend on
//! its own matrix alone, and are the same at every SIMD level.

mod direct;
mod jacobi;
mod matrices;

use bytemuck::{cast_slice, cast_slice_mut};
use rexla_host::vector::*;
use rexla_host::vectorized;

use crate::{Operation, Problem};
pub use matrices::LANES;
use matrices::Matrices;

/// Guessed: the matrices of all lanes then take 64 KiB, and a larger one fills vectors by itself.
const MAX_EXTENT: usize = 32;

/// Guessed from the counts of rotations, which grow faster than the general method's work.
const MAX_JACOBI_EXTENT: usize = 24;

/// Up to this size even one matrix is faster here, with the other lanes idle. Guessed.
const MAX_LONE_EXTENT: usize = 6;

impl Problem {
    /// Whether [`Problem::run_batch`] is the faster way for this many matrices.
    pub fn suits_batch(&self, count: usize) -> bool {
        let max = match self.operation {
            _ if count < LANES / 2 => MAX_LONE_EXTENT,
            Operation::Eigh | Operation::Svd { .. } => MAX_JACOBI_EXTENT,
            _ => MAX_EXTENT,
        };
        !self.is_complex && self.rows.max(self.columns) <= max
    }

    /// As [`Problem::run`], for slices that each hold the same number of real matrices.
    pub fn run_batch(&self, inputs: &[&[u8]], results: &mut [&mut [u8]]) {
        let width = if self.is_f32 { size_of::<f32>() } else { size_of::<f64>() };
        let count = inputs[inputs.len() - 1].len() / (self.rows * self.columns * width);
        let tensors = Tensors { inputs, results, is_f32: self.is_f32, first: 0, count };
        vectorized!(self.level, simd => self.run_groups(simd, tensors))
    }

    #[inline(always)]
    fn run_groups<S: Simd>(&self, simd: S, mut tensors: Tensors) {
        let Self { operation, rows, columns, .. } = *self;
        let (short, long) = (rows.min(columns), rows.max(columns));
        let kept = |complete, extent| if complete { extent } else { short };
        // An SVD works on the tall one of the matrix and its transpose.
        let is_transposed = matches!(operation, Operation::Svd { .. }) && rows < columns;
        let (height, width) = if is_transposed { (long, short) } else { (rows, columns) };
        let [first, second] = match operation {
            Operation::TriangularSolve { .. } | Operation::Lu | Operation::Eigh => {
                [(rows, rows), (0, 0)]
            }
            Operation::Cholesky => [(0, 0); 2],
            Operation::Qr { complete } => [(rows, kept(complete, rows)), (0, 0)],
            Operation::Svd { complete } => [(long, kept(complete, long)), (short, short)],
        };
        let mut a = Matrices::zeros(simd, (height, width));
        let mut b = Matrices::zeros(simd, first);
        let mut c = Matrices::zeros(simd, second);
        let mut values = Matrices::zeros(simd, (1, short));
        let mut reflectors = Matrices::zeros(simd, (short, height));
        while tensors.first < tensors.count {
            tensors.read(tensors.inputs.len() - 1, &mut a, is_transposed);
            match operation {
                Operation::TriangularSolve { lower } => {
                    tensors.read(0, &mut b, false);
                    direct::substitute(&b, lower, &mut a);
                    tensors.write(0, &a, rows, false);
                }
                Operation::Cholesky => {
                    direct::cholesky(&mut a);
                    tensors.write(0, &a, rows, false);
                }
                Operation::Lu => {
                    direct::lu(&mut a, &mut values, &mut b);
                    let (from, to) = (tensors.first * rows, tensors.end() * rows);
                    let positions = &mut cast_slice_mut(tensors.results[0])[from..to];
                    values.scatter(positions, 1, false, |position| position as i32);
                    tensors.write(1, &b, rows, false);
                    tensors.write(2, &a, rows, false);
                }
                Operation::Qr { .. } => {
                    let scale = a.normalize();
                    direct::qr(&mut a, &mut reflectors, &mut b);
                    a.restore(scale);
                    b.spoil(scale);
                    tensors.write(0, &b, rows, false);
                    tensors.write(1, &a, b.columns, false);
                }
                Operation::Eigh => {
                    jacobi::eigh(&mut a, &mut values, &mut b);
                    tensors.write(0, &values, 1, false);
                    tensors.write(1, &b, rows, false);
                }
                Operation::Svd { .. } => {
                    let factors = [&mut b, &mut c];
                    jacobi::svd(&mut a, &mut reflectors, &mut values, factors, is_transposed);
                    let (u, v) = if is_transposed { (&c, &b) } else { (&b, &c) };
                    tensors.write(0, u, u.rows, false);
                    tensors.write(1, &values, 1, false);
                    tensors.write(2, v, v.rows, true);
                }
            }
            tensors.first += LANES;
        }
    }
}

/// The operands and the results, and the first of their matrices that is in the lanes.
struct Tensors<'a, 'b> {
    inputs: &'a [&'a [u8]],
    results: &'a mut [&'b mut [u8]],
    is_f32: bool,
    first: usize,
    count: usize,
}

impl Tensors<'_, '_> {
    fn end(&self) -> usize {
        self.count.min(self.first + LANES)
    }

    #[inline(always)]
    fn read<S: Simd>(&self, input: usize, to: &mut Matrices<S>, is_transposed: bool) {
        let (bytes, size) = (self.inputs[input], to.rows * to.columns);
        let part = self.first * size..self.end() * size;
        match self.is_f32 {
            true => to.gather(&cast_slice::<u8, f32>(bytes)[part], is_transposed),
            false => to.gather(&cast_slice::<u8, f64>(bytes)[part], is_transposed),
        }
    }

    /// Writes the first `rows` of each matrix.
    #[inline(always)]
    fn write<S: Simd>(
        &mut self,
        result: usize,
        from: &Matrices<S>,
        rows: usize,
        is_transposed: bool,
    ) {
        let part = self.first * rows * from.columns..self.end() * rows * from.columns;
        let bytes = &mut *self.results[result];
        match self.is_f32 {
            true => {
                from.scatter(&mut cast_slice_mut(bytes)[part], rows, is_transposed, |x| x as f32)
            }
            false => from.scatter(&mut cast_slice_mut(bytes)[part], rows, is_transposed, |x| x),
        }
    }
}
