//! Routines: the algorithms that are not a loop nest with a scalar body.
//!
//! Each has one plain form. Other axes, orders and types are movement and conversions around it,
//! which `syntax` adds and fusion mostly removes. A device runs a routine with code of its own, or
//! has the compiler expand it into ordinary ops.

use crate::error::{Result, bail, ensure};
use crate::{DType, Dims, ReduceOp, TensorType};

/// The factors of the lengths that a GPU's kernels transform.
pub const FFT_PRIMES: [i64; 6] = [2, 3, 5, 7, 11, 13];

/// One block of a GPU factors a panel of QR. With over this many rows, and this many for each column of
/// the batch, launches for each column are faster, since they use the whole card. Guessed.
const QR_SKINNY_ROWS: i64 = 1024;
const QR_SKINNY_RATIO: i64 = 8;

/// In the linear algebra, all axes but the last two are a batch, the element type is `f32`, `f64` or
/// complex, and `k` is the lesser of `m` and `n`. No input is an error: a matrix that does not meet
/// a routine's condition gives infinities or NaN, and one that holds a NaN still ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Routine {
    /// `u32` or `u64` keys `[..., n]` give `[..., count]`: the positions of each row's `count` least
    /// keys, rising, and equal keys in their order. They are `s32`, or `s64` if `n` needs that.
    Argsort { count: i64 },
    /// The inclusive running reduction along an axis, in a type of at least 32 bits. A float sum or
    /// product may associate in any order that depends only on the type and the extents.
    Scan { op: ReduceOp, axis: usize },
    /// `[rows, width]`, `s64` positions `[n]` and updates `[n, width]` give the first with each
    /// update put or added at its row. A position outside `0..rows` is dropped, and of several puts
    /// the last wins. Adding takes a real type of at least 32 bits, in an order that depends only on
    /// the operands.
    Scatter { add: bool },
    /// The discrete Fourier transform of the last axis of an `f32`, `f64` or complex tensor, which
    /// is complex. The inverse divides by the length.
    Fft { inverse: bool },
    /// `a [..., n, n]` and `b [..., n, m]` give the `x` of `a x = b`, reading one triangle of `a`.
    TriangularSolve { lower: bool },
    /// The lower triangle of a Hermitian positive definite `[..., n, n]` gives the lower triangular
    /// `l` of `a = l l^H`.
    Cholesky,
    /// `[..., n, n]` gives `s32` rows `[..., n]`, then `l` with ones on its diagonal, then `u`, where
    /// row `i` of `l u` is row `rows[i]` of `a`. The pivot is the first element of largest magnitude
    /// in its column, where a NaN counts as 0, and a column of zeros is left as it is.
    Lu,
    /// `[..., m, n]` gives `q [..., m, k]` and `r [..., k, n]`; if `complete`, `k` is `m`. The
    /// diagonal of `r` is real and not negative.
    Qr { complete: bool },
    /// The lower triangle of a Hermitian `[..., n, n]` gives its real eigenvalues `[..., n]` by
    /// descending magnitude, and a matrix with their eigenvectors as columns.
    Eigh,
    /// `[..., m, n]` gives `u [..., m, k]`, descending real `s [..., k]` and `v^H [..., k, n]`; if
    /// `complete`, `u` and `v^H` are square.
    Svd { complete: bool },
}

impl Routine {
    /// The name in the text form.
    pub fn name(self) -> &'static str {
        match self {
            Self::Argsort { .. } => "rank_keys",
            Self::Scan { .. } => "scan",
            Self::Scatter { .. } => "scatter_rows",
            Self::Fft { .. } => "fft",
            Self::TriangularSolve { .. } => "triangular_solve",
            Self::Cholesky => "cholesky",
            Self::Lu => "lu",
            Self::Qr { .. } => "qr",
            Self::Eigh => "eigh",
            Self::Svd { .. } => "svd",
        }
    }

    /// Whether its results are taken with `Op::Result`.
    pub fn has_several_results(self) -> bool {
        matches!(self, Self::Lu | Self::Qr { .. } | Self::Eigh | Self::Svd { .. })
    }

    /// Whether a GPU has kernels for it, given the first operand. The compiler expands the rest, but
    /// for `Eigh` and `Svd`, which run on the host.
    pub fn has_gpu_kernels(self, a: &TensorType) -> bool {
        match self {
            Self::Argsort { .. } | Self::Scan { .. } | Self::Scatter { .. } => true,
            Self::Fft { .. } => {
                let mut rest = a.dims[a.rank() - 1];
                for prime in FFT_PRIMES {
                    while rest % prime == 0 {
                        rest /= prime;
                    }
                }
                rest == 1
            }
            Self::TriangularSolve { .. } | Self::Cholesky | Self::Lu => !a.dtype.is_complex(),
            Self::Qr { .. } => {
                let rows = a.dims[a.rank() - 2];
                let is_skinny = rows
                    > QR_SKINNY_ROWS.max((a.elements() / rows).saturating_mul(QR_SKINNY_RATIO));
                !a.dtype.is_complex() && !is_skinny
            }
            Self::Eigh | Self::Svd { .. } => false,
        }
    }

    /// Checks the operands, and gives the types of the results.
    pub fn result_types(self, args: &[&TensorType]) -> Result<Vec<TensorType>> {
        let refuse = || -> Result<Vec<TensorType>> {
            bail!("cannot take the operands ({})", TensorType::list(args))
        };
        let accumulates = |ty: &TensorType| ty.dtype.accumulator() == ty.dtype;
        Ok(match (self, args) {
            (Self::Argsort { count }, &[keys]) if matches!(keys.dtype, DType::U32 | DType::U64) => {
                let Some((&length, rows)) = keys.dims.split_last() else { return refuse() };
                ensure!((1..=length).contains(&count), "cannot take {count} of {length} keys");
                let dtype = if length <= i32::MAX.into() { DType::S32 } else { DType::S64 };
                vec![TensorType::new(dtype, &[rows, &[count]].concat())]
            }
            (Self::Scan { op, axis }, &[a])
                if axis < a.rank() && accumulates(a) && op.combiner().accepts(a.dtype) =>
            {
                vec![a.clone()]
            }
            (Self::Scatter { add }, &[a, positions, updates])
                if matches!((&a.dims[..], &positions.dims[..]), (&[_, width], &[count])
                    if *updates == TensorType::new(a.dtype, &[count, width]))
                    && positions.dtype == DType::S64
                    && (!add || (accumulates(a) && !a.dtype.is_complex())) =>
            {
                vec![a.clone()]
            }
            (Self::Fft { .. }, &[a]) if a.rank() > 0 => match a.dtype.real().complex() {
                Some(dtype) => vec![a.with_dtype(dtype)],
                None => return refuse(),
            },
            _ => return self.matrix_result_types(args).map_or_else(refuse, Ok),
        })
    }

    fn matrix_result_types(self, args: &[&TensorType]) -> Option<Vec<TensorType>> {
        let a = *args.first().filter(|a| a.dtype.real().complex().is_some())?;
        let (batch, &[m, n]) = a.dims.split_last_chunk()?;
        let batched = |dtype, dims: &[i64]| TensorType {
            dtype,
            dims: batch.iter().chain(dims).copied().collect::<Dims>(),
        };
        let matrix = |rows, columns| batched(a.dtype, &[rows, columns]);
        let or_least = |complete: bool, extent: i64| if complete { extent } else { m.min(n) };
        Some(match (self, &args[1..]) {
            (Self::TriangularSolve { .. }, &[b]) if m == n && *b == matrix(n, *b.dims.last()?) => {
                vec![b.clone()]
            }
            (Self::Cholesky, []) if m == n => vec![a.clone()],
            (Self::Lu, []) if m == n => vec![batched(DType::S32, &[n]), a.clone(), a.clone()],
            (Self::Qr { complete }, []) => {
                vec![matrix(m, or_least(complete, m)), matrix(or_least(complete, m), n)]
            }
            (Self::Eigh, []) if m == n => vec![batched(a.dtype.real(), &[n]), a.clone()],
            (Self::Svd { complete }, []) => vec![
                matrix(m, or_least(complete, m)),
                batched(a.dtype.real(), &[m.min(n)]),
                matrix(or_least(complete, n), n),
            ],
            _ => return None,
        })
    }
}

/// A routine with its types: what a device loads. Its buffers are the operands and then the results.
/// A scatter's first operand is left out, since its result already holds those bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Call {
    pub routine: Routine,
    pub args: Vec<TensorType>,
    pub results: Vec<TensorType>,
}

impl Call {
    /// The operands that have a buffer of their own.
    pub fn inputs(&self) -> &[TensorType] {
        &self.args[usize::from(matches!(self.routine, Routine::Scatter { .. }))..]
    }

    /// A rough count of scalar operations, on the scale of [`crate::Kernel::work`].
    pub fn work(&self) -> u64 {
        let largest =
            self.inputs().iter().chain(&self.results[1..]).map(TensorType::elements).max();
        let longest = self.args[0].dims.iter().rev().take(2).max().copied().unwrap_or(1) as u64;
        let each = match self.routine {
            Routine::Scan { .. } | Routine::Scatter { .. } => 4,
            Routine::Argsort { .. } | Routine::Fft { .. } => 100,
            Routine::Eigh | Routine::Svd { .. } => 1000 + 30 * longest,
            _ => 100 + 2 * longest,
        };
        let written =
            if self.inputs().len() < self.args.len() { 0 } else { self.results[0].elements() };
        (largest.unwrap_or(1).max(written) as u64).saturating_mul(each)
    }
}
