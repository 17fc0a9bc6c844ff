//! The parts of a tensor-core kernel, shared by products and attention.
//!
//! An operand is a [`Source`]: a value of the kernel over a *side* and a *depth*, which is what the
//! product contracts. A [`Stager`] or [`Boxes`] brings windows of it into a swizzled [`Tile`] of
//! shared memory, from which a warp takes fragments. [`Results`] turns sums into the kernel's stores.
//!
//! An *element* type is `f16`, `bf16`, or `f32`, which the tensor cores read as TF32.

mod boxes;
mod generation;
mod results;
mod source;
mod stager;
mod tile;

use rexla_ir::DType;

pub use boxes::Boxes;
pub use generation::Generation;
pub use results::{PIECE, Patch, Results, epilogue};
pub use source::{Feed, Path, Source};
pub use stager::{Stager, Window};
pub use tile::{LINE_BYTES, Major, Tile};

/// The depth of one `mma` or `wgmma`.
pub fn step(element: DType) -> i64 {
    32 / element.bytes() as i64
}
