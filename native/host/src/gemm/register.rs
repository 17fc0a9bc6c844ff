//! The registers that a packed microkernel computes in.
//!
//! Those of AVX-512 are written with intrinsics, since the portable ones need an Ice Lake and these run on
//! a Skylake too.

use std::marker::PhantomData;

use fearless_simd::prelude::*;

use super::element::{Element, Update};
use crate::level::Isa;
use crate::view::{load, store};

/// Every method needs the processor to have the register's instructions. All zero bits are a register.
pub(super) trait Register: Copy {
    /// How many the processor has.
    const COUNT: usize;
    /// The size of a lane.
    const LANE_BYTES: usize;

    /// Calls `body` in a function that is compiled for those instructions.
    unsafe fn enabled(body: impl FnOnce());
    /// Also needs a lane to be readable at `at`.
    unsafe fn splat(at: *mut u8) -> Self;
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn subtract(self, other: Self) -> Self;
    /// Also needs a lane's worth of 16-bit elements at each of `rows`, which become the halves of each lane.
    unsafe fn pairs(rows: [*mut u8; 2]) -> Self;
    /// `self * other + sum`.
    unsafe fn multiply_add(self, other: Self, sum: Self) -> Self;
}

/// What a microkernel does for each group of terms.
pub(super) trait Multiplier {
    /// Its lanes are sums, and as large as a group.
    type Register: Register;
    /// The terms in a group.
    const GROUP: usize;

    /// # Safety
    /// The processor has the instruction.
    unsafe fn step(a: Self::Register, b: Self::Register, sum: Self::Register) -> Self::Register;

    /// Updates the results of the `number`th register in a row of C.
    ///
    /// # Safety
    /// The same, and the row has those results.
    #[inline(always)]
    unsafe fn write(row: *mut u8, number: usize, sums: Self::Register, update: Update) {
        // SAFETY: the caller's promise.
        unsafe {
            let new = match update {
                Update::Assign => sums,
                Update::Add => load::<Self::Register>(row, number).add(sums),
                Update::Subtract => load::<Self::Register>(row, number).subtract(sums),
            };
            store(row, number, new);
        }
    }
}

/// One term at a time, in the type of the sum.
impl<R: Register> Multiplier for R {
    type Register = R;
    const GROUP: usize = 1;

    #[inline(always)]
    unsafe fn step(a: R, b: R, sum: R) -> R {
        // SAFETY: the caller's promise.
        unsafe { a.multiply_add(b, sum) }
    }
}

#[repr(transparent)]
pub(super) struct Portable<S: Isa, T: Element<S>>(T::Native, PhantomData<S>);

impl<S: Isa, T: Element<S>> Clone for Portable<S, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S: Isa, T: Element<S>> Copy for Portable<S, T> {}

impl<S: Isa, T: Element<S>> Register for Portable<S, T> {
    const COUNT: usize = S::REGISTERS;
    const LANE_BYTES: usize = size_of::<T>();

    #[inline(always)]
    unsafe fn enabled(body: impl FnOnce()) {
        // SAFETY: the caller's promise.
        unsafe { S::assume() }.vectorize(body)
    }

    #[inline(always)]
    unsafe fn splat(at: *mut u8) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self(T::Native::splat(S::assume(), load(at, 0)), PhantomData) }
    }

    #[inline(always)]
    unsafe fn pairs(rows: [*mut u8; 2]) -> Self {
        // SAFETY: the caller's promise. The registers of one level have one size, and any bits are one.
        unsafe {
            let [low, high] = rows;
            let pair =
                |lane| u32::from(load::<u16>(low, lane)) | u32::from(load::<u16>(high, lane)) << 16;
            std::mem::transmute_copy(&S::u32s::from_fn(S::assume(), pair))
        }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        Self(self.0 + other.0, PhantomData)
    }

    #[inline(always)]
    unsafe fn subtract(self, other: Self) -> Self {
        Self(self.0 - other.0, PhantomData)
    }

    #[inline(always)]
    unsafe fn multiply_add(self, other: Self, sum: Self) -> Self {
        Self(T::multiply_add(self.0, other.0, sum.0), PhantomData)
    }
}

#[cfg(target_arch = "x86_64")]
pub(super) use zmm::{Fours, Zmm};

#[cfg(target_arch = "x86_64")]
mod zmm {
    use std::arch::x86_64::*;
    use std::mem::transmute_copy;

    use super::*;

    #[derive(Clone, Copy)]
    #[repr(transparent)]
    pub struct Zmm<T>(__m512i, PhantomData<T>);

    #[target_feature(enable = "avx512f,avx512dq")]
    fn with_avx512(body: impl FnOnce()) {
        body()
    }

    /// For a B of few columns, which would leave most lanes idle. Each result has four lanes of `f32`, which
    /// take every fourth term.
    pub struct Fours;

    impl Multiplier for Fours {
        type Register = Zmm<[f32; 4]>;
        const GROUP: usize = 4;

        #[inline(always)]
        unsafe fn step(
            a: Self::Register,
            b: Self::Register,
            sum: Self::Register,
        ) -> Self::Register {
            // SAFETY: the caller's promise.
            unsafe { a.multiply_add(b, sum) }
        }

        #[inline(always)]
        unsafe fn write(row: *mut u8, number: usize, sums: Self::Register, update: Update) {
            // SAFETY: the caller's promise.
            unsafe {
                let mut sums: __m512 = transmute_copy(&sums);
                sums = _mm512_add_ps(sums, _mm512_permute_ps::<0b10_11_00_01>(sums));
                sums = _mm512_add_ps(sums, _mm512_permute_ps::<0b01_00_11_10>(sums));
                let totals = _mm512_castps512_ps128(_mm512_maskz_compress_ps(0x1111, sums));
                let new = match update {
                    Update::Assign => totals,
                    Update::Add => _mm_add_ps(load(row, number), totals),
                    Update::Subtract => _mm_sub_ps(load(row, number), totals),
                };
                store(row, number, new);
            }
        }
    }

    /// Methods that are each one expression on registers of the intrinsics' own type.
    macro_rules! methods {
        ($own:ty: $($name:ident($first:ident $(, $other:ident)*) = $body:expr;)*) => {$(
            #[inline(always)]
            unsafe fn $name(self $(, $other: Self)*) -> Self {
                // SAFETY: the caller vouches for the instructions, and all these types are 64 plain bytes.
                unsafe {
                    let $first: $own = transmute_copy(&self);
                    $(let $other: $own = transmute_copy(&$other);)*
                    transmute_copy(&$body)
                }
            }
        )*};
    }

    macro_rules! register {
        ($lane:ty, $own:ty, $splat:ident, $add:ident, $subtract:ident, |$x:ident, $y:ident, $z:ident| $multiply_add:expr) => {
            impl Register for Zmm<$lane> {
                const COUNT: usize = 32;
                const LANE_BYTES: usize = size_of::<$lane>();

                #[inline(always)]
                unsafe fn enabled(body: impl FnOnce()) {
                    // SAFETY: the caller's promise.
                    unsafe { with_avx512(body) }
                }

                #[inline(always)]
                unsafe fn splat(at: *mut u8) -> Self {
                    // SAFETY: the caller's promise.
                    unsafe { transmute_copy(&$splat(load(at, 0))) }
                }

                #[inline(always)]
                unsafe fn pairs([low, high]: [*mut u8; 2]) -> Self {
                    // SAFETY: the caller's promise.
                    unsafe {
                        let high = _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(load(high, 0)));
                        transmute_copy(&_mm512_or_si512(_mm512_cvtepu16_epi32(load(low, 0)), high))
                    }
                }

                methods! { $own:
                    add(x, y) = $add(x, y);
                    subtract(x, y) = $subtract(x, y);
                    multiply_add($x, $y, $z) = $multiply_add;
                }
            }
        };
    }
    register!(
        f32,
        __m512,
        _mm512_set1_ps,
        _mm512_add_ps,
        _mm512_sub_ps,
        |x, y, z| _mm512_fmadd_ps(x, y, z)
    );
    register!([f32; 4], __m512, _mm512_broadcast_f32x4, _mm512_add_ps, _mm512_sub_ps, |x, y, z| {
        _mm512_fmadd_ps(x, y, z)
    });
    register!(f64, __m512d, _mm512_set1_pd, _mm512_add_pd, _mm512_sub_pd, |x, y, z| {
        _mm512_fmadd_pd(x, y, z)
    });
    register!(u32, __m512i, _mm512_set1_epi32, _mm512_add_epi32, _mm512_sub_epi32, |x, y, z| {
        _mm512_add_epi32(_mm512_mullo_epi32(x, y), z)
    });
    register!(u64, __m512i, _mm512_set1_epi64, _mm512_add_epi64, _mm512_sub_epi64, |x, y, z| {
        _mm512_add_epi64(_mm512_mullo_epi64(x, y), z)
    });
}
