//! What the compiler knows of attention as a graph.
//!
//! `product` reads an expression as a multiple of a softmax, `row_sums` is the rewrite that frees a
//! gradient from a pass over the scores, and `recognize` tells fusion which nodes need never be stored.

mod product;
mod recognize;
mod row_sums;

pub(crate) use recognize::{Attention, Chain, Recognized, recognize};
pub(crate) use row_sums::rewrite_row_sums;

use rexla_ir::DType;

fn is_supported(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16 | DType::F32)
}
