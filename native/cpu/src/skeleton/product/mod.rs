//! The schedules of products: GEMM, convolution and attention.
//!
//! A is M x K, B is K x N and C is M x N. M, N and K are each a group of axes, numbered as one, and
//! are called rows, columns and depth. A *block* is a task's part of C, a *slice* is the part of K
//! that it takes at a time, and a *band* is the rows of one call to a microkernel.

mod affine;
mod attention;
mod axes;
mod batched;
mod columns;
mod depthwise;
mod factors;
mod gemm;
mod gemm_chain;
mod im2col;
mod indirection;
mod masking;
mod operand_a;
mod operand_b;
mod padding;
mod panels;
mod quantized;
mod tiling;
mod zero_point;

pub(crate) use attention::Attention;
pub(crate) use batched::BatchedGemm;
pub(crate) use depthwise::Depthwise;
pub(crate) use gemm::BlockedGemm;
pub(super) use gemm_chain::GemmChain;
