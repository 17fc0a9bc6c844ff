//! What the kernels of a differentiated attention have to agree on.
//!
//! The backward pass takes `exp(logit - greatest)`, with the forward pass's greatest logit. If a huge
//! score differed between the two by its last bit, that would overflow or vanish. So each kernel
//! chooses its arithmetic by one rule, from what all of them can see, and then computes its scores
//! with the same code: `simt`, or `fragments` in the type of [`score_element`].

use rexla_ir::kernel::{Role, Scalar, Skeleton, ValueId};
use rexla_ir::{DType, Kernel};
use rexla_schedule::narrow_type;

use super::choose::LARGE_MULTIPLICATIONS;
use crate::gpu::Isa;
use crate::{Family, Gpu};

/// The same for kernels that may compute the same scores. Those must run on one [`Family`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SharedScores {
    count: i64,
    depth: i64,
}

impl SharedScores {
    /// `None` if no other kernel depends on the bits of this one's scores.
    pub fn of(kernel: &Kernel) -> Option<Self> {
        let has_statistics =
            || kernel.values.iter().any(|it| matches!(it.scalar, Scalar::Statistic(..)));
        (kernel.skeleton == Skeleton::GemmChain || has_statistics()).then(|| {
            let extents = [Role::Outer, Role::Left, Role::Inner].map(|role| kernel.extent(role));
            let count = extents.into_iter().fold(1, i64::saturating_mul);
            Self { count, depth: kernel.extent(Role::Depth) }
        })
    }

    /// A gradient is `f32` whatever the layer's type, so the rule is that of TF32 for all types.
    pub(super) fn suit_tensor_cores(self, may_round: bool, gpu: &Gpu) -> bool {
        may_round
            && gpu.max_family > Family::Fma
            && Isa::AMPERE.runs_on(gpu)
            && self.count.saturating_mul(2 * self.depth) >= LARGE_MULTIPLICATIONS
    }
}

/// The type in which the tensor cores take a score's two operands.
pub fn score_element(kernel: &Kernel, operands: [ValueId; 2]) -> DType {
    narrow_type(kernel, &operands).unwrap_or(DType::F32)
}
