//! What a schedule is made for.

use rexla_ir::Kernel;

use crate::Level;

/// Operands smaller than this are likely to be in L2 already. Guessed.
const CACHED_BYTES: usize = 512 << 10;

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
