//! Run-time SIMD dispatch, by function multiversioning.
//!
//! A loop is written once, generic over an [`Isa`] token of `fearless_simd`, and compiled for each
//! [`Level`] of the architecture. So one binary uses the best instructions of any processor, and
//! tests can run every level on one machine.
//!
//! [`at_level!`](crate::at_level) turns a level into its token's type.
//! [`vectorized!`](crate::vectorized) runs a loop at once, and [`compiled!`](crate::compiled) makes
//! a function pointer, for a loop that is picked once and called often.

pub use fearless_simd::Simd;

/// A family of SIMD instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Level {
    /// What every processor of the architecture has: SSE2 on x86-64.
    Baseline,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX-512 as on Skylake and Cascade Lake, for GEMM and generated loops. Other loops are AVX2.
    Avx512Skylake,
    /// AVX-512 as on Ice Lake, Zen 4 and later.
    Avx512,
    /// 64-bit Arm.
    Neon,
}

impl Level {
    const ALL: [Self; 5] =
        [Self::Baseline, Self::Avx2, Self::Avx512Skylake, Self::Avx512, Self::Neon];

    /// The levels that this processor can run, from slowest to fastest. There is at least one.
    pub fn available() -> Vec<Self> {
        Self::ALL.into_iter().filter(|level| level.is_available()).collect()
    }

    /// The fastest level that this processor can run.
    pub fn best() -> Self {
        Self::ALL.into_iter().rfind(|level| level.is_available()).unwrap_or(Self::Baseline)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Baseline => "baseline",
            Self::Avx2 => "avx2",
            Self::Avx512Skylake => "avx512-skylake",
            Self::Avx512 => "avx512",
            Self::Neon => "neon",
        }
    }

    pub fn has_avx512(self) -> bool {
        matches!(self, Self::Avx512Skylake | Self::Avx512)
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|level| level.name() == name)
    }

    #[inline]
    pub fn is_available(self) -> bool {
        match self {
            Self::Baseline => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => fearless_simd::Level::new().as_avx2().is_some(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => fearless_simd::Level::new().as_avx512().is_some(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Skylake => {
                Self::Avx2.is_available()
                    && is_x86_feature_detected!("avx512dq")
                    && is_x86_feature_detected!("avx512vl")
            }
            Self::Neon => cfg!(target_arch = "aarch64"),
            #[cfg(not(target_arch = "x86_64"))]
            Self::Avx2 | Self::Avx512Skylake | Self::Avx512 => false,
        }
    }
}

/// The token of a level: a value of no size which proves that the processor has it.
pub trait Isa: Simd {
    /// Whether the hardware has a fused multiply-add.
    const HAS_FMA: bool;
    /// The number of vector registers.
    const REGISTERS: usize;

    /// # Safety
    /// The processor has this level.
    unsafe fn assume() -> Self;

    /// Calls `body` in a function that is compiled for this level.
    ///
    /// # Panics
    /// If the processor lacks the level.
    fn run<T>(body: impl FnOnce(Self) -> T) -> T;
}

/// A baseline's `run` is never inlined, so that no stack frame holds two versions of a loop. The
/// compiler already keeps the others apart, since their target features differ from the caller's.
macro_rules! isa {
    ($token:ident::$make:ident, $level:ident, $inline:ident, fma: $fma:literal, registers: $count:literal) => {
        impl Isa for $token {
            const HAS_FMA: bool = $fma;
            const REGISTERS: usize = $count;

            #[inline(always)]
            #[allow(unused_unsafe, reason = "a level that the target guarantees is safe to assume")]
            unsafe fn assume() -> Self {
                // SAFETY: the caller's promise.
                unsafe { Self::$make() }
            }

            #[inline($inline)]
            fn run<T>(body: impl FnOnce(Self) -> T) -> T {
                assert!(Level::$level.is_available(), "this processor lacks the SIMD level");
                // SAFETY: checked above.
                let simd = unsafe { Self::assume() };
                simd.vectorize(
                    #[inline(always)]
                    || body(simd),
                )
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
pub use fearless_simd::{Avx2, Avx512, Sse2 as Baseline};
#[cfg(target_arch = "x86_64")]
isa!(Baseline::assume_supported, Baseline, never, fma: false, registers: 16);
#[cfg(target_arch = "x86_64")]
isa!(Avx2::assume_supported, Avx2, always, fma: true, registers: 16);
#[cfg(target_arch = "x86_64")]
isa!(Avx512::assume_supported, Avx512, always, fma: true, registers: 32);

#[cfg(target_arch = "aarch64")]
pub use fearless_simd::Neon as Baseline;
#[cfg(target_arch = "aarch64")]
isa!(Baseline::assume_supported, Baseline, never, fma: true, registers: 32);

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub use fearless_simd::Fallback as Baseline;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
isa!(Baseline::new, Baseline, never, fma: false, registers: 16);

/// Evaluates an expression with `$isa` naming the [`Isa`] of a level.
#[macro_export]
macro_rules! at_level {
    ($level:expr, $isa:ident => $body:expr) => {
        match $level {
            #[cfg(target_arch = "x86_64")]
            $crate::Level::Avx2 | $crate::Level::Avx512Skylake => {
                type $isa = $crate::level::Avx2;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::Level::Avx512 => {
                type $isa = $crate::level::Avx512;
                $body
            }
            _ => {
                type $isa = $crate::level::Baseline;
                $body
            }
        }
    };
}

/// Evaluates an expression with the instructions of a level, whose token gets the name `$simd`.
/// Whatever it calls with the token must be `#[inline(always)]`, closures included.
#[macro_export]
macro_rules! vectorized {
    ($level:expr, $simd:pat_param => $body:expr) => {
        $crate::at_level!($level, Token => <Token as $crate::level::Isa>::run(
            #[inline(always)]
            |$simd| $body,
        ))
    };
}

/// An `unsafe fn` pointer whose body is compiled with the instructions of `$isa`. The body is an
/// unsafe context, which relies on the contract of the pointer's type.
#[macro_export]
#[allow(clippy::macro_metavars_in_unsafe, reason = "the body is an unsafe context by design")]
macro_rules! compiled {
    ($isa:ty, |$simd:pat_param, $argument:ident| $body:expr) => {
        |$argument| {
            // SAFETY: the pointer's type is unsafe to call. Its caller vouches for the level and
            // for the memory that the argument describes.
            unsafe {
                let simd = <$isa as $crate::level::Isa>::assume();
                $crate::level::Simd::vectorize(
                    simd,
                    #[inline(always)]
                    || {
                        let $simd = simd;
                        $body
                    },
                )
            }
        }
    };
}
