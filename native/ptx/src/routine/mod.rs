//! The routines that have kernels of their own: sorting, top-k, scans, scatter, the Fourier transform,
//! and real triangular solves, Cholesky, LU and QR.
//!
//! Every extent but a transform's length is a parameter, so a module depends only on types and on a
//! class of sizes, and the launches of one routine share few modules. No block waits for another, and
//! the only atomics count in shared memory, so runs repeat bit for bit.

mod fft;
mod linalg;
mod number;
mod prefix;
mod probe;
mod scan;
mod scatter;
mod sort;

use rexla_ir::routine::Call;
use rexla_ir::{DType, Routine, TensorType};

use self::number::Int;
pub use self::probe::{RoutineProbe, routine_probe};
use crate::builder::{Builder, Grid};
use crate::{Argument, Emitted, Error, Gpu, Options};

/// Threads in a block of every routine. Guessed.
const THREADS: i64 = 256;

/// In a tensor of up to this many elements and words, positions and a tile past them fit 32 bits.
const NARROW_ELEMENTS: i64 = 1 << 30;

/// Stands for an array that a launch does not touch.
const UNUSED: Argument = Argument::Scalar(0);

/// The PTX of `call`, or `None` if it has to run on the host.
pub fn emit_routine(call: &Call, gpu: &Gpu, options: Options) -> Result<Option<Emitted>, Error> {
    gpu.verify()?;
    if !call.routine.has_gpu_kernels(&call.args[0]) {
        return Ok(None);
    }
    let mut sequence = Sequence {
        gpu: *gpu,
        options,
        index: if has_wide_positions(call, options) { DType::S64 } else { DType::S32 },
        emitted: Emitted { launches: Vec::new(), scratch_bytes: 0 },
    };
    match call.routine {
        Routine::Argsort { count } => sort::emit(&mut sequence, call, count)?,
        Routine::Scan { op, axis } => scan::emit(&mut sequence, &call.args[0], op, axis)?,
        Routine::Scatter { add } => scatter::emit(&mut sequence, call, add)?,
        Routine::Fft { inverse } => fft::emit(&mut sequence, call, inverse)?,
        Routine::TriangularSolve { lower } => linalg::triangular_solve(&mut sequence, call, lower)?,
        Routine::Cholesky => linalg::cholesky(&mut sequence, call)?,
        Routine::Lu => linalg::lu(&mut sequence, call)?,
        Routine::Qr { .. } => linalg::qr(&mut sequence, call)?,
        Routine::Eigh | Routine::Svd { .. } => {
            unreachable!("it has no kernel")
        }
    }
    Ok(Some(sequence.emitted))
}

fn has_wide_positions(call: &Call, options: Options) -> bool {
    let is_large = |ty: &TensorType| ty.elements().max(ty.bytes() as i64 / 4) > NARROW_ELEMENTS;
    options.wide_indices
        || options.wide_positions
        || call.args.iter().chain(&call.results).any(is_large)
}

/// The launches of a routine so far.
struct Sequence {
    gpu: Gpu,
    options: Options,
    /// The type of positions in global memory.
    index: DType,
    emitted: Emitted,
}

impl Sequence {
    /// Working memory for `elements` of `dtype`.
    fn scratch(&mut self, dtype: DType, elements: i64) -> Argument {
        let start = self.emitted.scratch_bytes;
        let bytes = elements as u64 * dtype.bytes() as u64;
        self.emitted.scratch_bytes += bytes.next_multiple_of(256);
        Argument::Scratch(start)
    }

    /// Adds a launch of `blocks` blocks, whose threads run what `write` emits.
    fn launch(&mut self, name: &str, blocks: i64, write: impl FnOnce(Thread)) -> Result<(), Error> {
        let b = Builder::new(self.gpu, self.options);
        write(Thread {
            b: &b,
            block: Int::new(&b, b.block_number()).to(self.index),
            number: Int::new(&b, b.special("%tid.x")),
        });
        let launch = b.finish(format!("rexla_{name}"), Grid { blocks, threads: THREADS })?;
        self.emitted.launches.push(launch);
        Ok(())
    }
}

/// One thread of a launch.
#[derive(Clone, Copy)]
struct Thread<'a> {
    b: &'a Builder,
    /// In the type of positions.
    block: Int<'a>,
    /// Within the block, as an `s32`.
    number: Int<'a>,
}

impl<'a> Thread<'a> {
    /// A parameter in the type of positions.
    fn extent(self, value: i64) -> Int<'a> {
        Int::new(self.b, self.b.scalar_parameter(value)).to(self.block.dtype())
    }

    /// The thread's number among all of the launch.
    fn in_grid(self) -> Int<'a> {
        self.block * THREADS + self.number
    }
}
