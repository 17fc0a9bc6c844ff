//! The phase split of a [`Conv`] with a dilated input: each phase is a GEMM of its own, which skips
//! the inserted zeros.
//!
//! They are right only for finite weights, so a launch that has another runs the kernel as it was.

use rexla_ir::{DType, Kernel};
use rexla_runtime::{Address, Result};
use rexla_schedule::{Conv, Gemm, Operand};

use super::gemm::BlockedGemm;
use crate::address::pointer;
use crate::arena::Arena;
use crate::pool::Tasks;
use crate::skeleton::config::Config;

pub(crate) struct PhaseSplit {
    whole: BlockedGemm,
    parts: Vec<BlockedGemm>,
    weights: Weights,
}

#[derive(Clone, Copy)]
struct Weights {
    buffer: usize,
    elements: usize,
    dtype: DType,
}

impl PhaseSplit {
    /// `None` if the kernel is not of this kind.
    pub fn new(kernel: &Kernel, config: Config) -> Option<Self> {
        let gemm = Gemm::new(kernel);
        let conv = Conv::dilated(gemm)?;
        // Narrowing could make a weight infinite.
        let Operand { buffer, elements, dtype, .. } = Operand::direct(kernel, conv.weights)
            .filter(|it| it.dtype.bytes() <= gemm.accumulator().bytes())?;
        let parts =
            conv.phases().iter().map(|it| BlockedGemm::new(it, config)).collect::<Option<_>>()?;
        let whole = BlockedGemm::new(kernel, config)?;
        Some(Self { whole, parts, weights: Weights { buffer, elements: elements as usize, dtype } })
    }

    /// See [`crate::skeleton::estimate`].
    pub fn estimate(&self) -> f64 {
        self.parts.iter().map(|part| part.estimate).sum()
    }

    pub fn tasks(&self) -> usize {
        self.whole.tasks().max(self.parts.iter().map(BlockedGemm::tasks).sum())
    }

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

    /// # Safety
    /// As for [`crate::skeleton::Schedule::run`].
    pub unsafe fn run(&self, buffers: &[Address], tasks: Tasks, scratch: &mut Arena) -> Result<()> {
        // SAFETY: the caller's promise. Every thread sees the same weights, and so makes the same
        // choice, and the phases' results are apart.
        unsafe {
            let is_finite = self.has_finite_weights(buffers);
            let parts = if is_finite { &self.parts[..] } else { std::slice::from_ref(&self.whole) };
            let numbered = parts.iter().scan(0, |end, part| {
                let first = std::mem::replace(end, *end + part.tasks());
                Some((part, first..*end))
            });
            let mut tasks = tasks.peekable();
            while let Some(&next) = tasks.peek() {
                // The launch has as many tasks as the choice with the most.
                let Some((part, numbers)) = numbered.clone().find(|it| it.1.contains(&next)) else {
                    tasks.next();
                    continue;
                };
                let own = || Some(tasks.next_if(|task| numbers.contains(task))? - numbers.start);
                part.run(buffers, &mut std::iter::from_fn(own), scratch)?;
            }
        }
        Ok(())
    }
}
