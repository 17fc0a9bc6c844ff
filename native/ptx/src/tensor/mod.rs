//! The building blocks of a tensor-core kernel, shared by GEMM and attention.
//!
//! An operand is a [`Source`]: a value of the kernel over a *side* (M or N) and a *depth* (K). A
//! [`TileLoader`] or a [`TmaTensor`] copies it into a swizzled [`Tile`] of shared memory, from
//! which a warp reads fragments. The [`Epilogue`] turns accumulators into the kernel's stores.
//!
//! An *element* type is `f16`, `bf16`, or `f32`, which the tensor cores read as TF32.

mod epilogue;
mod generation;
mod loader;
mod source;
mod tile;
mod tma;

use rexla_ir::DType;

pub use epilogue::{Epilogue, SUBTILE, WarpTile, epilogue_values};
pub use generation::Generation;
pub use loader::{TileLoader, TileRequest};
pub use source::{Path, Source, Transfer};
pub use tile::{LINE_BYTES, Major, Shape, Tile};
pub use tma::TmaTensor;

/// The K of one `mma` or `wgmma` instruction.
pub fn step(element: DType) -> i64 {
    32 / element.bytes() as i64
}
