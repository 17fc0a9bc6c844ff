//! What the compiler knows of attention as a graph.
//!
//! `product` reads an expression as a multiple of a softmax, `rewrite` prepares attention and its
//! gradient for fusion, and `recognize` tells fusion which nodes need never be stored.

mod product;
mod recognize;
mod rewrite;

pub(crate) use recognize::{Attention, Chain, Recognized, recognize};
pub(crate) use rewrite::rewrite;

use rexla_ir::DType;

fn is_supported(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16 | DType::F32)
}
