//! Kernel to PTX text and launch shape.

#![forbid(unsafe_code)]

mod gpu;

use rexla_ir::Kernel;

pub use gpu::Gpu;

/// Why a kernel cannot run on a card.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(String);

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

/// A module with one entry point, and how to launch it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Emitted {
    pub text: String,
    pub entry: String,
    /// Blocks along x, the only dimension in use.
    pub blocks: u32,
    /// Threads in a block, along x.
    pub threads: u32,
    /// The 64-bit parameters that follow the address of each of the kernel's buffers.
    pub scalars: Vec<u64>,
}

/// Choices that change the text and never the results.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// Computes indices in 64 bits even where 32 are enough, so that small tests reach that code.
    pub wide_indices: bool,
}

/// The PTX of `kernel` for one card and driver.
pub fn emit(kernel: &Kernel, gpu: &Gpu) -> Result<Emitted, Error> {
    emit_with(kernel, gpu, Options::default())
}

/// [`emit`], with options.
pub fn emit_with(_: &Kernel, gpu: &Gpu, _: Options) -> Result<Emitted, Error> {
    gpu.verify()?;
    Err(Error("the PTX emitter is not written yet".into()))
}
