//! Dense factorisations and solves of row-major matrices: one at a time, or small ones side by side.
//!
//! The algorithms are LAPACK's in their recursive or blocked forms, so that nearly all of the work
//! is GEMM, which threads share. No split changes the order of a sum, so no result depends on the
//! number of threads, nor on a tensor's address.
//!
//! No value is an error: a matrix that does not meet a condition gives infinities or NaN. The
//! operations and their conventions are those of `rexla_ir::routine::Routine`, and `rexla-routines`
//! tests them. Nothing public is generic, so the loops are instantiated here and nowhere else.

#![deny(unsafe_code)]

mod batched;
mod cholesky;
mod context;
mod gemm;
mod householder;
mod lu;
mod matrix;
mod qr;
mod scalar;
mod spectral;
mod triangular;
mod vector;
#[allow(
    unsafe_code,
    reason = "the columns of a row-major matrix interleave, so slices cannot part them"
)]
mod view;

use arrayvec::ArrayVec;
use bytemuck::{cast_slice, cast_slice_mut};
use num_complex::Complex64;
use rexla_host::interrupt::zip_paced;
use rexla_host::view::CACHE_LINE;
use rexla_host::{Level, Result, Scratch, Workers};

pub use batched::LANES;
use context::Context;
use scalar::Scalar;
use triangular::Triangle;
use view::{MatMut, MatRef};

/// An `f32` matrix with fewer rows or columns is computed in `f64`. Guessed: at this size the
/// accuracy costs little time.
const MIN_F32_ORDER: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    TriangularSolve { lower: bool },
    Cholesky,
    Lu,
    Qr { complete: bool },
    Eigh,
    Svd { complete: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Problem {
    pub operation: Operation,
    pub level: Level,
    pub is_complex: bool,
    /// Whether a real number, or each part of a complex one, is an `f32` and not an `f64`.
    pub is_f32: bool,
    /// The extents of the last operand.
    pub rows: usize,
    pub columns: usize,
}

impl Problem {
    /// A bound on the scratch memory, given the bytes of the operands and the results together.
    pub fn heap_bytes(&self, tensors: usize) -> usize {
        let copies = match self.operation {
            Operation::TriangularSolve { .. } | Operation::Cholesky | Operation::Lu => 0,
            Operation::Qr { .. } => 3,
            Operation::Eigh | Operation::Svd { .. } => 5,
        };
        tensors.saturating_mul(if self.is_widened() { 2 * (copies + 1) } else { copies })
    }

    /// Writes the results.
    ///
    /// # Panics
    /// Unless the processor has the level, and there is an aligned slice of the right size for each
    /// operand and each result.
    pub fn run(&self, inputs: &[&[u8]], results: &mut [&mut [u8]], workers: Workers) -> Result<()> {
        let cx = Context { level: self.level, workers };
        // The permutation of an LU factorisation is integers in any precision.
        let (rows, results) = results.split_at_mut(usize::from(self.operation == Operation::Lu));
        let rows = rows.first_mut().map_or(&mut [][..], |rows| cast_slice_mut(rows));
        let run = match (self.is_complex, self.is_f32 && !self.is_widened()) {
            (true, _) => Self::run_as::<Complex64>,
            (false, true) => Self::run_as::<f32>,
            (false, false) => Self::run_as::<f64>,
        };
        if !self.is_widened() {
            return run(self, inputs, rows, results, cx);
        }
        // One block holds all the wide copies, each on cache lines of its own.
        let padded = |single: &[u8]| (2 * single.len()).next_multiple_of(CACHE_LINE);
        let tensors = inputs.iter().copied().chain(results.iter().map(|it| &**it));
        let mut scratch = Scratch::zeros::<u8>(tensors.map(padded).sum())?;
        let mut rest = scratch.elements_mut::<u8>();
        let mut wide = |single: &[u8]| {
            &mut rest.split_off_mut(..padded(single)).expect("counted")[..2 * single.len()]
        };
        let (mut from, mut to) = (ArrayVec::<&[u8], 2>::new(), ArrayVec::<_, 3>::new());
        for input in inputs {
            let wide = wide(input);
            convert(cast_slice_mut(wide), cast_slice(input), |x: f32| f64::from(x));
            from.push(wide);
        }
        to.extend(results.iter().map(|result| wide(result)));
        run(self, &from, rows, &mut to, cx)?;
        for (result, wide) in results.iter_mut().zip(&to) {
            convert(cast_slice_mut(result), cast_slice(wide), |x: f64| x as f32);
        }
        Ok(())
    }

    /// Whether single precision is widened on the way in, and rounded once on the way out.
    fn is_widened(&self) -> bool {
        let order = match self.operation {
            Operation::TriangularSolve { .. } => self.rows,
            _ => self.rows.min(self.columns),
        };
        self.is_f32 && (self.is_complex || order < MIN_F32_ORDER)
    }

    fn run_as<T: Scalar>(
        &self,
        inputs: &[&[u8]],
        pivots: &mut [i32],
        results: &mut [&mut [u8]],
        cx: Context,
    ) -> Result<()> {
        let Self { operation, rows, columns, .. } = *self;
        let a = MatRef::<T>::new(cast_slice(inputs[inputs.len() - 1]), columns);
        fn matrix<T: Scalar>(bytes: &mut [u8], columns: usize) -> MatMut<'_, T> {
            MatMut::new(cast_slice_mut(bytes), columns)
        }
        let left = |complete| if complete { rows } else { rows.min(columns) };
        match (operation, results) {
            (Operation::TriangularSolve { lower }, [x]) => {
                let triangle = if lower { Triangle::Lower } else { Triangle::Upper };
                let mut x = matrix(x, columns);
                matrix::copy(x.reborrow(), a);
                triangular::trsm(MatRef::new(cast_slice(inputs[0]), rows), triangle, x, cx)
            }
            (Operation::Cholesky, [l]) => cholesky::cholesky(a, matrix(l, rows), cx),
            (Operation::Lu, [l, u]) => lu::lu(a, pivots, matrix(l, rows), matrix(u, rows), cx),
            (Operation::Qr { complete }, [q, r]) => {
                qr::qr(a, matrix(q, left(complete)), matrix(r, columns), cx)
            }
            (Operation::Eigh, [values, vectors]) => {
                spectral::eigh(a, cast_slice_mut(values), matrix(vectors, rows), cx)
            }
            (Operation::Svd { complete }, [u, s, vh]) => {
                let (u, vh) = (matrix(u, left(complete)), matrix(vh, columns));
                spectral::svd(a, u, cast_slice_mut(s), vh, cx)
            }
            (_, results) => panic!("{operation:?} does not have {} results", results.len()),
        }
    }
}

fn convert<From: Copy, To>(to: &mut [To], from: &[From], convert: impl Fn(From) -> To) {
    zip_paced(to, from, |to, &from| *to = convert(from));
}
