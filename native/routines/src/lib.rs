//! Runs every [`Routine`] on the host, on byte slices.
//!
//! No result depends on the number of threads. Scratch memory whose size follows a tensor's is lent
//! by the caller or asked for in a way that can fail, and its lack is an [`Error`].

#![forbid(unsafe_code)]

mod linalg;
mod scan;
mod scatter;
mod sort;

use rexla_fft::Transform;
use rexla_host::{Result, ScratchSize};
use rexla_ir::routine::{Call, Routine};
use rexla_ir::{DType, ReduceOp, TensorType};
use rexla_linalg::Operation;

pub use rexla_host::{Drain, Error, Level, Workers, zeros};

/// A checked call, with whatever can be worked out before its operands are known.
pub struct Prepared {
    call: Call,
    method: Method,
}

enum Method {
    Sort(sort::Sort),
    Scan { op: ReduceOp, axis: usize, level: Level },
    Scatter { add: bool },
    Fft(Transform),
    Linalg(linalg::Batch),
}

impl Prepared {
    /// The routine will run at `level`.
    pub fn new(call: &Call, level: Level) -> Result<Self> {
        if !level.is_available() {
            return Err(Error::Invalid(format!(
                "this processor has no {} instructions",
                level.name()
            )));
        }
        let invalid = |error: rexla_ir::Error| Error::Invalid(error.0);
        call.args.iter().chain(&call.results).try_for_each(TensorType::verify).map_err(invalid)?;
        let args: Vec<&TensorType> = call.args.iter().collect();
        if call.routine.result_types(&args).map_err(invalid)? != call.results {
            return Err(Error::Invalid(format!("{} has other results", call.routine.name())));
        }
        let linalg = |operation| Method::Linalg(linalg::Batch::new(operation, call, level));
        let method = match call.routine {
            Routine::Argsort { .. } => {
                Method::Sort(sort::Sort::new(args[0], &call.results[0], level))
            }
            Routine::Scan { op, axis } => Method::Scan { op, axis, level },
            Routine::Scatter { add } => Method::Scatter { add },
            Routine::Fft { inverse } => Method::Fft(Transform::new(rexla_fft::Problem {
                level,
                rows: args[0].elements() as usize / last_extent(args[0]),
                length: last_extent(args[0]),
                is_f32: args[0].dtype.real() == DType::F32,
                is_real: !args[0].dtype.is_complex(),
                inverse,
            })?),
            Routine::TriangularSolve { lower } => linalg(Operation::TriangularSolve { lower }),
            Routine::Cholesky => linalg(Operation::Cholesky),
            Routine::Lu => linalg(Operation::Lu),
            Routine::Qr { complete } => linalg(Operation::Qr { complete }),
            Routine::Eigh => linalg(Operation::Eigh),
            Routine::Svd { complete } => linalg(Operation::Svd { complete }),
        };
        Ok(Self { call: call.clone(), method })
    }

    pub fn call(&self) -> &Call {
        &self.call
    }

    /// The scratch memory that [`Prepared::run_in`] can use on this many threads.
    pub fn scratch_bytes(&self, threads: usize) -> usize {
        match &self.method {
            Method::Sort(sort) => sort.scratch_size(threads),
            Method::Fft(transform) => transform.scratch_size(threads),
            _ => ScratchSize::default(),
        }
        .worth_lending()
    }

    /// About the most that the next run takes from the heap, besides what it can be lent.
    pub fn heap_bytes(&self, threads: usize) -> usize {
        match &self.method {
            Method::Sort(_) | Method::Scatter { .. } => 0,
            Method::Scan { axis, .. } => scan::heap_bytes(&self.call.args[0], *axis),
            Method::Fft(transform) => transform.plan_bytes(),
            Method::Linalg(batch) => batch.heap_bytes(threads),
        }
    }

    /// Splits a launch's buffers into inputs and results, each with its size in bytes.
    pub fn split<'a, B>(
        &'a self,
        buffers: &'a [B],
    ) -> Result<[impl Iterator<Item = (&'a B, usize)>; 2]> {
        let (inputs, results) = (self.call.inputs(), &self.call.results[..]);
        if buffers.len() != inputs.len() + results.len() {
            return Err(self.mismatch());
        }
        let sized = |buffers: &'a [B], types: &'a [TensorType]| {
            buffers.iter().zip(types.iter().map(|ty| ty.bytes() as usize))
        };
        Ok([sized(buffers, inputs), sized(&buffers[inputs.len()..], results)])
    }

    fn mismatch(&self) -> Error {
        Error::Invalid(format!("the buffers do not fit {}", self.call.routine.name()))
    }

    /// There is a slice for each of [`Call::inputs`] and each result, of exactly its size and
    /// aligned to its element (to one part, if that is complex).
    pub fn run(&self, inputs: &[&[u8]], results: &mut [&mut [u8]], workers: Workers) -> Result<()> {
        self.run_in(inputs, results, &mut [], workers)
    }

    /// As [`Prepared::run`], but works in `scratch`, as far as that goes, before it takes any
    /// from the thread's cache.
    pub fn run_in(
        &self,
        inputs: &[&[u8]],
        results: &mut [&mut [u8]],
        scratch: &mut [u8],
        workers: Workers,
    ) -> Result<()> {
        if !(fit(inputs, self.call.inputs()) && fit(results, &self.call.results)) {
            return Err(self.mismatch());
        }
        let a = &self.call.args[0];
        match &self.method {
            Method::Sort(sort) => sort.run(inputs[0], results[0], scratch, workers),
            Method::Scan { op, axis, level } => {
                scan::run(*level, *op, a, *axis, inputs[0], results[0], workers)
            }
            Method::Scatter { add } => {
                scatter::run(*add, a, inputs[0], inputs[1], results[0], workers);
                Ok(())
            }
            Method::Fft(transform) => transform.run(inputs[0], results[0], scratch, workers),
            Method::Linalg(batch) => batch.run(inputs, results, workers),
        }
    }
}

fn fit(buffers: &[impl AsRef<[u8]>], types: &[TensorType]) -> bool {
    let fits = |buffer: &[u8], ty: &TensorType| {
        buffer.len() as u64 == ty.bytes()
            && buffer.as_ptr().addr().is_multiple_of(ty.dtype.real().bytes())
    };
    buffers.len() == types.len() && buffers.iter().zip(types).all(|(b, ty)| fits(b.as_ref(), ty))
}

fn last_extent(ty: &TensorType) -> usize {
    ty.dims[ty.rank() - 1] as usize
}

fn unsupported(dtype: DType) -> ! {
    unreachable!("`Routine::result_types` refuses {dtype}")
}
