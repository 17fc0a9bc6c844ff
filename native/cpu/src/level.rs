//! The instruction sets that the inner loops are compiled for, and which of them this CPU has.

use fearless_simd::Simd;

/// A family of SIMD instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Level {
    /// What every processor of the architecture has: SSE2 on x86-64.
    Baseline,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX-512 as on Ice Lake, Zen 4 and later.
    Avx512,
    /// 64-bit Arm.
    Neon,
}

impl Level {
    const ALL: [Self; 4] = [Self::Baseline, Self::Avx2, Self::Avx512, Self::Neon];

    /// The levels that this processor can run, from slowest to fastest. There is at least one.
    pub fn available() -> Vec<Self> {
        Self::ALL.into_iter().filter(|level| level.is_available()).collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Baseline => "baseline",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Neon => "neon",
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|level| level.name() == name)
    }

    fn is_available(self) -> bool {
        match self {
            Self::Baseline => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => fearless_simd::Level::new().as_avx2().is_some(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => fearless_simd::Level::new().as_avx512().is_some(),
            Self::Neon => cfg!(target_arch = "aarch64"),
            #[cfg(not(target_arch = "x86_64"))]
            Self::Avx2 | Self::Avx512 => false,
        }
    }
}

/// What the generic loops need to know of a level.
pub(crate) trait Isa: Simd {
    /// Whether the hardware fuses a multiply with an add.
    const FUSED: bool;
    /// The number of vector registers.
    const REGISTERS: usize;

    /// # Safety
    /// The processor has this level.
    unsafe fn assume() -> Self;
}

macro_rules! isa {
    ($token:ty, $make:ident, fused: $fused:literal, registers: $registers:literal) => {
        impl Isa for $token {
            const FUSED: bool = $fused;
            const REGISTERS: usize = $registers;

            #[inline(always)]
            #[allow(unused_unsafe, reason = "a level that the target guarantees is safe to assume")]
            unsafe fn assume() -> Self {
                // SAFETY: the caller's promise.
                unsafe { Self::$make() }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod tokens {
    use super::Isa;

    pub(crate) type Guaranteed = fearless_simd::Sse2;
    isa!(fearless_simd::Sse2, assume_supported, fused: false, registers: 16);
    isa!(fearless_simd::Avx2, assume_supported, fused: true, registers: 16);
    isa!(fearless_simd::Avx512, assume_supported, fused: true, registers: 32);
}

#[cfg(target_arch = "aarch64")]
mod tokens {
    use super::Isa;

    pub(crate) type Guaranteed = fearless_simd::Neon;
    isa!(fearless_simd::Neon, assume_supported, fused: true, registers: 32);
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod tokens {
    use super::Isa;

    pub(crate) type Guaranteed = fearless_simd::Fallback;
    isa!(fearless_simd::Fallback, new, fused: false, registers: 16);
}

pub(crate) use tokens::Guaranteed;

/// Evaluates an expression with `$isa` naming the [`Isa`] of a level.
macro_rules! at_level {
    ($level:expr, $isa:ident => $body:expr) => {
        match $level {
            #[cfg(target_arch = "x86_64")]
            $crate::Level::Avx2 => {
                type $isa = fearless_simd::Avx2;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::Level::Avx512 => {
                type $isa = fearless_simd::Avx512;
                $body
            }
            _ => {
                type $isa = $crate::level::Guaranteed;
                $body
            }
        }
    };
}
pub(crate) use at_level;
