//! The PTX emitter: turns a kernel into PTX text and a launch shape.
//!
//! A schedule (`map`, `reduce`, `gemm`, `attention`) decides which points of the iteration domain
//! each thread visits. `body` evaluates the kernel at those points, with the exact operations of
//! `scalar`, `convert` and `math`. All of them write through `builder`, which eliminates common
//! subexpressions and hoists loop invariants.
//!
//! The same kernel and card always give the same PTX. No module touches a byte outside its buffers,
//! and none traps unless it has deadlocked. The order of every sum follows from the kernel and the
//! card alone: atomics are used only to count.
//!
//! Throughout, a *lane* is a thread of a warp, and a *width* is the number of elements in one
//! thread's vector access. A *derived* constant comes from arithmetic on NVIDIA's published
//! figures, and like a *guessed* one has not been timed against other values.

#![forbid(unsafe_code)]

mod access;
mod attention;
mod bit_field;
mod body;
mod builder;
mod convert;
mod cost;
mod family;
mod gemm;
mod gpu;
mod index;
mod launch;
mod map;
mod math;
mod reduce;
mod region;
mod routine;
mod scalar;
mod tensor;
mod variant;
mod watchdog;
mod weights;
mod workarounds;

use rexla_ir::Kernel;
use rexla_ir::kernel::Skeleton;

use crate::body::Body;
use crate::builder::Builder;

pub use attention::SharedScores;
pub use builder::DEADLOCK_TIMEOUT;
pub use family::Family;
pub use gpu::Gpu;
pub use launch::{Argument, Emitted, Launch, TensorMap};
pub use region::emit_region;
pub use routine::{RoutineProbe, emit_routine, routine_probe};
pub use variant::{Probe, Variant, variants};

/// Why a kernel cannot run on a card.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(String);

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

/// Choices that change the PTX.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// Computes indices in 64 bits even where 32 are enough, so that small tests reach that code.
    pub wide_indices: bool,
    /// The same for only a routine's positions in global memory, which is the code of a very large call.
    pub wide_positions: bool,
    /// Looks for the tiles that attention's mask leaves empty even where that would not pay, for the
    /// same reason.
    pub always_skips: bool,
    /// Uses only what the oldest card has, for when the driver refuses the PTX for its own card.
    pub portable: bool,
    /// One of the kernel's [`variants`], in place of the first. `portable` overrules it.
    pub variant: Option<Variant>,
    /// A deadlocked thread leaves its results unwritten and exits, where it would trap. The card stays
    /// usable, so this suits a [`Probe`], whose results are checked.
    pub exits_on_deadlock: bool,
}

/// The PTX of `kernel` for one card and driver.
pub fn emit(kernel: &Kernel, gpu: &Gpu) -> Result<Emitted, Error> {
    emit_with(kernel, gpu, Options::default())
}

/// [`emit`], with options.
pub fn emit_with(kernel: &Kernel, gpu: &Gpu, options: Options) -> Result<Emitted, Error> {
    gpu.verify()?;
    verify(kernel)?;
    let builder = Builder::new(*gpu, options);
    let body = Body::new(&builder, kernel);
    let grid = match kernel.skeleton {
        Skeleton::Map | Skeleton::Bundle => map::emit(&body),
        Skeleton::Contract if gemm::is_worth_tiling(kernel) => {
            return gemm::emit(kernel, gpu, options);
        }
        Skeleton::Reduce | Skeleton::Rows | Skeleton::Contract | Skeleton::Gemv => {
            return reduce::emit(kernel, gpu, options);
        }
        Skeleton::Attention => return attention::emit(kernel, gpu, options),
        Skeleton::GemmChain => return attention::chain::emit(kernel, gpu, options),
    };
    builder.finish(format!("rexla_{}", kernel.skeleton), grid).map(Emitted::from)
}

fn verify(kernel: &Kernel) -> Result<(), Error> {
    kernel.verify().map_err(|error| Error(format!("invalid kernel: {error}")))
}
