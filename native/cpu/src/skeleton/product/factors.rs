//! Picks a packed GEMM's microkernel, and the values that it takes: those of the sum's type, or the
//! narrow ones that they were widened from, where the processor multiplies those.

use rexla_ir::kernel::{Scalar, ValueId};
use rexla_ir::{DType, Kernel, Precision};

use super::affine::AffineLoad;
use super::axes::GemmAxes;
use super::zero_point::ZeroPoint;
use crate::Level;
use crate::simd::{GemmMicrokernel, NarrowTypes, gemm_microkernel};

#[derive(Clone, Copy)]
pub(super) struct Multiplication {
    pub microkernel: GemmMicrokernel,
    pub zero_point: Option<ZeroPoint>,
}

impl Multiplication {
    /// Of operands that have the type of their sum.
    pub fn plain(level: Level, sum: DType) -> Self {
        Self { microkernel: gemm_microkernel(level, sum), zero_point: None }
    }
}

/// Guessed: a shorter sum does not repay adding up its lanes.
const MIN_DEPTH_FOR_FEW_COLUMNS: usize = 24;

/// The microkernel for a narrow B, if A is contiguous along K in whole groups of its terms.
pub(super) fn for_few_columns(
    kernel: &Kernel,
    level: Level,
    dims: &GemmAxes,
) -> Option<GemmMicrokernel> {
    let (a, depth) = (dims.operands[0], &dims.depth);
    GemmMicrokernel::for_few_columns(level, dims.columns.count).filter(|it| {
        kernel.value(a).dtype == DType::F32
            && depth.count >= MIN_DEPTH_FOR_FEW_COLUMNS
            && depth.side(usize::MAX).length.is_multiple_of(it.group)
            && AffineLoad::of(kernel, a).is_some_and(|it| it.step(depth.last_axis()).index == 1)
    })
}

pub(super) fn factors(
    kernel: &Kernel,
    level: Level,
    values: [ValueId; 2],
    precision: Precision,
) -> ([ValueId; 2], Multiplication) {
    use DType::{BF16, F32, S8, S32, U8, U32};
    let sum = kernel.value(values[0]).dtype;
    let sources = values.map(|id| match kernel.value(id).scalar {
        Scalar::Convert(source) => source,
        _ => id,
    });
    let types = match (sum, sources.map(|id| kernel.value(id).dtype)) {
        // The instructions flush denormals to zero.
        (F32, [BF16, BF16]) if precision == Precision::Default => Some(NarrowTypes::Bf16),
        (S32 | U32, both @ [S8 | U8, S8 | U8]) => {
            Some(NarrowTypes::Bytes { is_signed: both.map(|it| it == S8) })
        }
        _ => None,
    };
    let narrow = |types, zero_point| {
        Some(Multiplication { microkernel: GemmMicrokernel::narrow(level, types)?, zero_point })
    };
    let shifted = || match types? {
        NarrowTypes::Bytes { is_signed: [a, b] } if a == b => narrow(
            NarrowTypes::Bytes { is_signed: [a, !b] },
            Some(ZeroPoint { level, is_signed: a }),
        ),
        _ => None,
    };
    let found = types.and_then(|types| narrow(types, None)).or_else(shifted);
    found.map_or_else(|| (values, Multiplication::plain(level, sum)), |it| (sources, it))
}
