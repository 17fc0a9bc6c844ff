//! The phase split of a [`Conv`] with a dilated input: each phase is a launch of its own, which skips
//! the inserted zeros.
//!
//! They are right only for finite weights, so a launch that has another runs the kernel as it was.

use rexla_ir::kernel::Skeleton;
use rexla_ir::{DType, Kernel};
use rexla_runtime::{Address, Program, Result};
use rexla_schedule::{Conv, Gemm, Operand};

use crate::address::{check_buffers, pointer};

/// A phase with fewer multiplications would not make up for its launch. Guessed.
pub(crate) const MIN_PHASE_MULTIPLICATIONS: i64 = 1 << 12;

struct PhaseSplit {
    whole: Box<dyn Program>,
    parts: Vec<Box<dyn Program>>,
    buffers: usize,
    weights: Weights,
}

#[derive(Clone, Copy)]
struct Weights {
    buffer: usize,
    elements: usize,
    dtype: DType,
}

/// What `load` makes of the kernel, with its phases if it has any of `min_multiplications` each.
pub(crate) fn load(
    kernel: &Kernel,
    min_multiplications: i64,
    load: impl Fn(&Kernel) -> Result<Box<dyn Program>>,
) -> Result<Box<dyn Program>> {
    let split = |gemm: Gemm| {
        let conv = Conv::dilated(gemm)
            .filter(|it| gemm.multiplications() / it.phase_count() >= min_multiplications)?;
        // Narrowing could make a weight infinite.
        let Operand { buffer, elements, dtype, .. } = Operand::direct(kernel, conv.weights)
            .filter(|it| it.dtype.bytes() <= gemm.accumulator().bytes())?;
        Some((conv.phases(), Weights { buffer, elements: elements as usize, dtype }))
    };
    let (whole, gemm) =
        (load(kernel)?, (kernel.skeleton == Skeleton::Contract).then(|| Gemm::new(kernel)));
    let Some((phases, weights)) = gemm.and_then(split) else { return Ok(whole) };
    let parts = phases.iter().map(load).collect::<Result<_>>()?;
    Ok(Box::new(PhaseSplit { whole, parts, buffers: kernel.buffers.len(), weights }))
}

impl PhaseSplit {
    /// # Safety
    /// The buffers are the kernel's.
    unsafe fn has_finite_weights(&self, buffers: &[Address]) -> bool {
        let Weights { buffer, elements, dtype } = self.weights;
        // A fold with no early exit becomes a vector loop.
        macro_rules! all {
            ($type:ty, $test:expr) => {
                // SAFETY: the buffer has this many aligned elements, and the launch only reads it.
                unsafe {
                    std::slice::from_raw_parts(pointer(buffers[buffer]).cast::<$type>(), elements)
                }
                .iter()
                .fold(true, |all, &element| all & $test(element))
            };
        }
        match dtype {
            DType::F64 => all!(f64, f64::is_finite),
            DType::F32 => all!(f32, f32::is_finite),
            DType::BF16 => all!(u16, |bits: u16| bits & 0x7fff < 0x7f80),
            DType::F16 => all!(u16, |bits: u16| bits & 0x7fff < 0x7c00),
            _ => true,
        }
    }
}

impl Program for PhaseSplit {
    fn scratch_bytes(&self) -> u64 {
        self.parts.iter().fold(self.whole.scratch_bytes(), |most, it| it.scratch_bytes().max(most))
    }

    unsafe fn launch(&self, buffers: &[Address]) -> Result<()> {
        let count = |program: &dyn Program| self.buffers + usize::from(program.scratch_bytes() > 0);
        check_buffers(count(self), buffers)?;
        // SAFETY: the caller vouches for the kernel's buffers, and for scratch memory that suits each part.
        unsafe {
            let is_finite = self.has_finite_weights(buffers);
            let parts = if is_finite { &self.parts[..] } else { std::slice::from_ref(&self.whole) };
            parts.iter().try_for_each(|part| part.launch(&buffers[..count(&**part)]))
        }
    }
}
