//! Picks a packed GEMM's microkernel, and the values that it takes: those of the sum's type, or the
//! narrow ones that they were widened from, where the processor multiplies those.

use rexla_ir::kernel::{Scalar, ValueId};
use rexla_ir::{DType, Kernel, Precision};

use crate::Level;
use crate::simd::{GemmMicrokernel, NarrowTypes, gemm_microkernel};

pub(super) fn factors(
    kernel: &Kernel,
    level: Level,
    values: [ValueId; 2],
    precision: Precision,
) -> ([ValueId; 2], GemmMicrokernel) {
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
    let narrow = types.and_then(|types| GemmMicrokernel::narrow(level, types));
    narrow.map_or_else(|| (values, gemm_microkernel(level, sum)), |it| (sources, it))
}
