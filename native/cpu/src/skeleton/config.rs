//! What a schedule is made for.

use std::sync::LazyLock;

use rexla_ir::Kernel;

use crate::Level;

/// Operands smaller than this are likely to be in L2 already. Guessed. It can decide the order of a sum,
/// so it is the same on every processor.
const CACHED_BYTES: usize = 512 << 10;

/// The size of a core's L2, or a common one where the processor does not say. Only for blocking that
/// changes no result.
pub(crate) static L2_BYTES: LazyLock<usize> = LazyLock::new(|| {
    // Intel and AMD both give its KiB here.
    #[cfg(target_arch = "x86_64")]
    if let kib @ 1.. = std::arch::x86_64::__cpuid(0x8000_0006).ecx >> 16 {
        return (kib as usize).clamp(256, 2048) << 10;
    }
    512 << 10
});

#[derive(Clone, Copy)]
pub(crate) struct Config {
    pub level: Level,
    /// Guides how finely a kernel is cut, and changes no result.
    pub threads: usize,
    /// Divides each size that was chosen to suit a cache. It is 1 except in stress mode.
    pub shrink: usize,
}

impl Config {
    pub fn sized(self, size: usize) -> usize {
        (size / self.shrink).max(1)
    }

    /// Whether a kernel reads more than `caches` times what is likely to be in cache already.
    pub fn overflows_cache(self, kernel: &Kernel, caches: u64) -> bool {
        kernel.bytes_read() >= caches * self.sized(CACHED_BYTES) as u64
    }
}
