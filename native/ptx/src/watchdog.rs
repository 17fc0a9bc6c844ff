//! Cuts a long kernel into several launches, on a card that drives a display.
//!
//! The system resets such a card if one launch runs for about two seconds, and CUDA is then lost to
//! the process. Blocks are independent, so each launch takes a range of them and no result changes.

use rexla_ir::Kernel;
use rexla_ir::kernel::Scalar;

use crate::Gpu;

/// The operations that a multiprocessor is trusted to do in a cycle. Guessed: an eighth of the
/// lanes of the narrowest, which leaves room for indices and for waiting on memory.
const OPERATIONS_PER_CYCLE: u64 = 8;

/// How much slower 64-bit floats are on the cards that drive displays, from NVIDIA's tables.
const F64_SLOWDOWN: u64 = 32;

/// How much slower a kernel is whose loads may each miss every cache. Guessed.
const GATHER_SLOWDOWN: u64 = 8;

/// A launch aims at this part of the limit, since the estimate is rough. Guessed.
const SAFETY: u64 = 8;

/// Bounds the memory that the launches of an absurdly large kernel take. Guessed.
const MAX_LAUNCHES: u64 = 4096;

/// Into how many launches `kernel` should be cut.
pub fn launches(kernel: &Kernel, gpu: &Gpu) -> u64 {
    let Some(cycles) = gpu.watchdog_cycles else { return 1 };
    let has_f64 = kernel.values.iter().any(|value| value.dtype == rexla_ir::DType::F64);
    let gathers = kernel
        .values
        .iter()
        .any(|value| matches!(value.scalar, Scalar::Load { .. }) && !value.scalar.is_direct_load());
    let slowdown = match (has_f64, gathers) {
        (true, _) => F64_SLOWDOWN,
        (false, true) => GATHER_SLOWDOWN,
        (false, false) => 1,
    };
    let operations = kernel.work().max(kernel.flops()).saturating_mul(slowdown);
    let allowed = cycles / SAFETY * OPERATIONS_PER_CYCLE * u64::from(gpu.multiprocessors);
    operations.div_ceil(allowed.max(1)).clamp(1, MAX_LAUNCHES)
}

/// The most blocks in each of about so many launches: whole waves, so that no multiprocessor idles.
pub fn blocks_each(blocks: u64, launches: u64, gpu: &Gpu) -> u64 {
    let wave = u64::from(gpu.multiprocessors.max(1));
    // Up to eight blocks share a multiprocessor, and a power of two is a whole number of most counts.
    let waves = (blocks.div_ceil(launches) / wave).max(1);
    wave * if waves < 8 { 1 << waves.ilog2() } else { waves / 8 * 8 }
}
