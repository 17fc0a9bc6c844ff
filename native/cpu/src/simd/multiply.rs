//! The register kernels of products, and what they share.
//!
//! The order in which a result's terms are added depends on the depth alone, wherever the result
//! lies in a block. So the way rows and columns are shared among threads does not change it.

#![allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]

mod small;
mod softmax;
mod stored;
mod stream;
mod taps;

use rexla_host::gemm::{Accumulators as Sums, Element, ElementType};
use rexla_ir::DType;

pub(crate) use rexla_host::gemm::{
    BAND_ROWS as BAND, GemmArgs, GemmMicrokernel as Multiplier, MR as STRIP_ROWS, Update,
};
pub(crate) use small::{Entries, Smalls, smalls};
pub(crate) use softmax::{Softmax, Weights};
pub(crate) use stream::{Stream, Streamer};
pub(crate) use taps::{Line, TAP_ROWS, Tapper, Taps};

use super::{CACHE_LINE, LONG_STREAM, Lookahead, View, load, store};
use crate::Level;

/// The packed GEMM microkernel for sums of a type. Integers wrap, so their sign does not matter.
pub(crate) fn gemm_microkernel(level: Level, dtype: DType) -> Multiplier {
    let element = match dtype {
        DType::F32 => ElementType::F32,
        DType::F64 => ElementType::F64,
        DType::S32 | DType::U32 => ElementType::U32,
        DType::S64 | DType::U64 => ElementType::U64,
        other => unreachable!("no kernel sums in {other}"),
    };
    Multiplier::new(level, element)
}

/// The starts of the first `N` rows of a view that has `rows`. Missing ones repeat the last.
#[inline(always)]
fn starts<const N: usize>(view: View, rows: usize) -> [*mut u8; N] {
    let mut starts = [view.start; N];
    for row in 0..N {
        starts[row] = view.at(row.min(rows - 1), 0);
    }
    starts
}
