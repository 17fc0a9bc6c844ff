//! Microkernels for products, beside the packed one of [`rexla_host::gemm`]: the innermost loops,
//! which hold their accumulators in registers. As there, A is M x K, B is K x N and C is M x N.
//!
//! The order in which a result's terms are added depends on K alone, wherever the result lies in a
//! block. So the way that threads split M and N does not change it.

#![allow(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]

mod batched;
mod depthwise;
mod dequantize;
mod gemv;
mod softmax;
mod widen;

use rexla_host::gemm::{Accumulators, Element, ElementType};
use rexla_ir::DType;

pub(crate) use batched::{BatchedGemmArgs, BatchedGemmFn, batched_gemm_fn};
pub(crate) use depthwise::{DepthwiseArgs, DepthwiseMicrokernel, TAP_ROWS, TapRun};
pub(crate) use dequantize::{
    Codes, Dequantizer, Format, Integer, QUANTIZED_COLUMNS, QuantizedArgs, UNIT,
};
pub(crate) use gemv::{GemvArgs, GemvMicrokernels};
pub(crate) use rexla_host::gemm::{BAND_ROWS, GemmArgs, GemmMicrokernel, MR, NarrowTypes, Update};
pub(crate) use softmax::{OnlineSoftmax, SoftmaxArgs};

use super::{CACHE_LINE, Prefetcher, View, load, prefetch_to_l1, store};
use crate::Level;

/// The packed GEMM microkernel for sums of a type. Integers wrap, so their sign does not matter.
pub(crate) fn gemm_microkernel(level: Level, dtype: DType) -> GemmMicrokernel {
    let element = match dtype {
        DType::F32 => ElementType::F32,
        DType::F64 => ElementType::F64,
        DType::S32 | DType::U32 => ElementType::U32,
        DType::S64 | DType::U64 => ElementType::U64,
        other => unreachable!("no kernel sums in {other}"),
    };
    GemmMicrokernel::new(level, element)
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
