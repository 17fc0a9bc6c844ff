//! What both devices need to know about a kernel, and the rewrites that they share.
//!
//! A *view* reads a [`Kernel`](rexla_ir::Kernel) as a [`Gemm`], a [`Conv`], [`Attention`], a [`GemmChain`], a
//! [`Transpose`] or a [`Window`], and an [`Operand`] says where one of its inputs lies in memory. A
//! *rewrite* makes other kernels that together do the same work, each of which passes the verifier.
//! Whether a rewrite pays, the size of tiles and the instructions are each device's own business.
//!
//! A rewrite keeps the kernel's buffers in their places. Working memory is more buffers after them.

#![forbid(unsafe_code)]

mod attention;
mod channels_last;
mod conv;
mod edit;
mod gemm;
mod gemm_chain;
mod masking;
mod operand;
mod packing;
mod relayout;
mod slide;
mod span;
mod split_k;
mod term;
mod transpose;
mod window;

pub use attention::Attention;
pub use conv::Conv;
pub use gemm::Gemm;
pub use gemm_chain::{ChainMask, GemmChain, Score, WeightedSum};
pub use masking::{PaddingRule, masked_logit_rises};
pub use operand::{Operand, narrow_type, widened_from};
pub use relayout::Relayout;
pub use span::Span;
pub use split_k::SplitK;
pub use transpose::{Transpose, first_step};
pub use window::Window;

/// A rewritten kernel, and the kernels that fill the scratch memory which it reads.
pub struct Staged {
    pub before: Vec<rexla_ir::Kernel>,
    pub kernel: rexla_ir::Kernel,
}
