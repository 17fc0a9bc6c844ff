//! The families of instructions that a GEMM, a convolution or attention can multiply with.

use std::fmt;

/// In order of speed. Each is the fallback of the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Family {
    /// Scalar fused multiply-adds, which every card has. Kernels with no GEMM count as these.
    Fma,
    /// The tensor cores through `mma.sync`, from Turing on.
    Mma,
    /// Hopper's asynchronous `wgmma`, fed by TMA.
    Wgmma,
}

impl Family {
    pub const ALL: [Self; 3] = [Self::Fma, Self::Mma, Self::Wgmma];

    pub fn name(self) -> &'static str {
        match self {
            Self::Fma => "fma",
            Self::Mma => "mma",
            Self::Wgmma => "wgmma",
        }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
