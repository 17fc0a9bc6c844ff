//! Factorisations and solves of one row-major matrix, on the calling thread.
//!
//! Nothing public is generic, so `faer` is instantiated here and nowhere else, and only in double
//! precision: single precision is widened on the way in and rounded once on the way out.
//!
//! `faer` gives the products, the reflections, and the eigenvalue and singular value algorithms.
//! The other factorisations are short recursions over those, since `faer`'s own stop at a bad pivot,
//! choose complex pivots by another measure, or drop nearly dependent columns.
//!
//! No value is an error: a matrix that does not meet a condition gives infinities or NaN. The
//! operations and their conventions are those of `rexla_ir::routine::Routine`, and `rexla-routines`
//! tests them.

#![forbid(unsafe_code)]

mod elimination;
mod matrix;
mod qr;
mod scalar;
mod spectral;

use faer::c64;

use matrix::Precision;
use scalar::Scalar;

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

/// The host has no room for this much working memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OutOfMemory {
    pub bytes: usize,
}

type Result<T> = std::result::Result<T, OutOfMemory>;

impl Problem {
    /// # Panics
    /// Unless there is an aligned slice of the right size for each operand and each result.
    // Inlining would move the instantiation into the calling crate.
    #[inline(never)]
    pub fn run(&self, inputs: &[&[u8]], results: &mut [&mut [u8]]) -> Result<()> {
        if self.complex {
            self.run_as::<c64>(inputs, results)
        } else {
            self.run_as::<f64>(inputs, results)
        }
    }

    fn run_as<T: Scalar>(&self, inputs: &[&[u8]], results: &mut [&mut [u8]]) -> Result<()> {
        let Self { operation, rows, columns, .. } = *self;
        let precision = if self.single { Precision::Single } else { Precision::Double };
        let mut a = precision.read::<T>(inputs[inputs.len() - 1], rows, columns)?;
        let (zero, one) = (T::from(0.0), T::from(1.0));
        let least = rows.min(columns);
        match operation {
            Operation::TriangularSolve { lower } => {
                let triangle = precision.read(inputs[0], rows, rows)?;
                elimination::solve(triangle.as_ref(), lower, a.as_mut());
                precision.write(results[0], columns, &|i, j| a[(i, j)]);
            }
            Operation::Cholesky => {
                elimination::cholesky(a.as_mut());
                precision.write(results[0], rows, &|i, j| if j <= i { a[(i, j)] } else { zero });
            }
            Operation::Lu => {
                elimination::lu(a.as_mut(), bytemuck::cast_slice_mut(results[0]));
                let unit = |i, j| if i == j { one } else { zero };
                precision
                    .write(results[1], rows, &|i, j| if j < i { a[(i, j)] } else { unit(i, j) });
                precision.write(results[2], rows, &|i, j| if j < i { zero } else { a[(i, j)] });
            }
            Operation::Qr { complete } => {
                let q = qr::qr(a.as_mut(), if complete { rows } else { least })?;
                precision.write(results[0], q.ncols(), &|i, j| q[(i, j)]);
                precision.write(results[1], columns, &|i, j| if j < i { zero } else { a[(i, j)] });
            }
            Operation::Eigh => {
                let (values, vectors) = spectral::eigh(a.as_mut())?;
                precision.write(results[0], rows, &|_, j| values[(j, 0)].parts().0);
                precision.write(results[1], rows, &|i, j| vectors[(i, j)]);
            }
            Operation::Svd { complete } => {
                let [u, s, v] = spectral::svd(a, complete)?;
                precision.write(results[0], u.ncols(), &|i, j| u[(i, j)]);
                precision.write(results[1], least, &|_, j| s[(j, 0)].parts().0);
                precision.write(results[2], columns, &|i, j| v[(j, i)].conjugated());
            }
        }
        Ok(())
    }
}
