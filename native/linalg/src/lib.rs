//! Factorisations and solves of one row-major matrix.
//!
//! Nearly all of the work is in one matrix product, which threads share. No cut changes the order of
//! a sum, so no result depends on their number, nor on where a tensor lies.
//!
//! No value is an error: a matrix that does not meet a condition gives infinities or NaN. The
//! operations and their conventions are those of `rexla_ir::routine::Routine`, and `rexla-routines`
//! tests them. Nothing public is generic, so the loops are instantiated here and nowhere else.

#![deny(unsafe_code)]

mod elimination;
mod matrix;
mod product;
mod qr;
mod reflect;
mod scalar;
mod spare;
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
use rexla_host::{Result, Workers};

use scalar::Scalar;
use spare::Buffer;
use triangular::Triangle;
use view::{Mut, Ref};

/// An `f32` matrix with fewer rows or columns is computed in double precision, which costs it little.
const LEAST_SINGLE: usize = 64;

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
    pub complex: bool,
    /// Whether a real number, or each part of a complex one, is an `f32` and not an `f64`.
    pub single: bool,
    /// The extents of the last operand.
    pub rows: usize,
    pub columns: usize,
}

impl Problem {
    /// A bound on the working memory, given the bytes of the operands and the results together.
    pub fn heap_bytes(&self, tensors: usize) -> usize {
        let copies = match self.operation {
            Operation::TriangularSolve { .. } | Operation::Cholesky | Operation::Lu => 0,
            Operation::Qr { .. } => 3,
            Operation::Eigh | Operation::Svd { .. } => 5,
        };
        tensors.saturating_mul(if self.is_widened() { 2 * (copies + 1) } else { copies })
    }

    /// # Panics
    /// Unless there is an aligned slice of the right size for each operand and each result.
    pub fn run(&self, inputs: &[&[u8]], results: &mut [&mut [u8]], workers: Workers) -> Result<()> {
        // The rows of an LU factorisation are integers in any precision.
        let (rows, results) = results.split_at_mut(usize::from(self.operation == Operation::Lu));
        let rows = rows.first_mut().map_or(&mut [][..], |rows| cast_slice_mut(rows));
        let run = match (self.complex, self.single && !self.is_widened()) {
            (true, _) => Self::run_as::<Complex64>,
            (false, true) => Self::run_as::<f32>,
            (false, false) => Self::run_as::<f64>,
        };
        if !self.is_widened() {
            return run(self, inputs, rows, results, workers);
        }
        let wide = |single: &[u8]| Buffer::zeros::<f64>(single.len() / size_of::<f32>());
        let mut from = inputs.iter().map(|it| wide(it)).collect::<Result<ArrayVec<_, 2>>>()?;
        let mut to = results.iter().map(|it| wide(it)).collect::<Result<ArrayVec<_, 3>>>()?;
        for (wide, input) in from.iter_mut().zip(inputs) {
            convert(wide.elements_mut(), cast_slice(input), |x: f32| f64::from(x));
        }
        run(
            self,
            &from.iter().map(Buffer::elements).collect::<ArrayVec<_, 2>>(),
            rows,
            &mut to.iter_mut().map(Buffer::elements_mut).collect::<ArrayVec<_, 3>>(),
            workers,
        )?;
        for (result, wide) in results.iter_mut().zip(&to) {
            convert(cast_slice_mut(result), wide.elements(), |x: f64| x as f32);
        }
        Ok(())
    }

    /// Whether single precision is widened on the way in, and rounded once on the way out.
    fn is_widened(&self) -> bool {
        let order = match self.operation {
            Operation::TriangularSolve { .. } => self.rows,
            _ => self.rows.min(self.columns),
        };
        self.single && (self.complex || order < LEAST_SINGLE)
    }

    fn run_as<T: Scalar>(
        &self,
        inputs: &[&[u8]],
        pivots: &mut [i32],
        results: &mut [&mut [u8]],
        workers: Workers,
    ) -> Result<()> {
        let Self { operation, rows, columns, .. } = *self;
        let a = Ref::<T>::of(cast_slice(inputs[inputs.len() - 1]), columns);
        fn matrix<T: Scalar>(bytes: &mut [u8], columns: usize) -> Mut<'_, T> {
            Mut::of(cast_slice_mut(bytes), columns)
        }
        let left = |complete| if complete { rows } else { rows.min(columns) };
        match (operation, results) {
            (Operation::TriangularSolve { lower }, [x]) => {
                let triangle = if lower { Triangle::Lower } else { Triangle::Upper };
                let mut x = matrix(x, columns);
                matrix::copy(x.again(), a);
                triangular::solve(Ref::of(cast_slice(inputs[0]), rows), triangle, x, workers);
                Ok(())
            }
            (Operation::Cholesky, [l]) => {
                elimination::cholesky(a, matrix(l, rows), workers);
                Ok(())
            }
            (Operation::Lu, [l, u]) => {
                elimination::lu(a, pivots, matrix(l, rows), matrix(u, rows), workers)
            }
            (Operation::Qr { complete }, [q, r]) => {
                qr::qr(a, matrix(q, left(complete)), matrix(r, columns), workers)
            }
            (Operation::Eigh, [values, vectors]) => {
                spectral::eigh(a, cast_slice_mut(values), matrix(vectors, rows), workers)
            }
            (Operation::Svd { complete }, [u, s, vh]) => {
                let (u, vh) = (matrix(u, left(complete)), matrix(vh, columns));
                spectral::svd(a, u, cast_slice_mut(s), vh, workers)
            }
            (_, results) => panic!("{operation:?} does not have {} results", results.len()),
        }
    }
}

fn convert<From: Copy, To>(to: &mut [To], from: &[From], convert: impl Fn(From) -> To) {
    to.iter_mut().zip(from).for_each(|(to, &from)| *to = convert(from));
}
