//! Widening loads. A microkernel reads narrow weights straight from their buffer and converts them
//! in registers, so they cost only their own bandwidth.

use fearless_simd::prelude::*;

use super::{Element, load};
use rexla_host::level::Isa;

pub(super) type Vector<S, W> = <<W as Stored<S>>::Sum as Element<S>>::Native;

pub(super) trait Stored<S: Isa>: Copy {
    type Sum: Element<S>;

    /// The size in memory of the elements that fill a vector.
    const BYTES: usize = size_of::<Self>() * Vector::<S, Self>::LEN;

    /// # Safety
    /// [`Stored::BYTES`] from `start` are readable.
    unsafe fn widen(simd: S, start: *mut u8) -> Vector<S, Self>;
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Bf16(u16);

#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct F16(u16);

/// `$vector` is an unsafe context. The compiler makes one widening load of a fixed run of lanes.
macro_rules! stored {
    ($type:ty => $sum:ty, |$simd:pat_param, $start:ident| $vector:expr) => {
        impl<S: Isa> Stored<S> for $type {
            type Sum = $sum;

            #[inline(always)]
            unsafe fn widen($simd: S, $start: *mut u8) -> Vector<S, Self> {
                // SAFETY: the caller's promise.
                unsafe { $vector }
            }
        }
    };
    ($type:ty, |$element:ident| $lane:expr) => {
        stored!($type => f32, |simd, start| {
            let mut vector = S::f32s::splat(simd, 0.0);
            for lane in 0..S::f32s::LEN {
                let $element = load::<$type>(start, lane);
                vector.as_mut_slice()[lane] = $lane;
            }
            vector
        });
    };
}

stored!(f32 => f32, |_, start| load(start, 0));
stored!(f64 => f64, |_, start| load(start, 0));
stored!(u32 => u32, |_, start| load(start, 0));
stored!(Bf16, |x| f32::from_bits(u32::from(x.0) << 16));
stored!(i8, |x| f32::from(x));
stored!(u8, |x| f32::from(x));

// Only for levels with FMA, which all have F16C and vectors of at least eight lanes.
#[cfg(target_arch = "x86_64")]
stored!(F16 => f32, |simd, start| {
    let mut vector = S::f32s::splat(simd, 0.0);
    for eight in 0..S::f32s::LEN / 8 {
        let wide = std::arch::x86_64::_mm256_cvtph_ps(load(start, eight));
        super::store((&raw mut vector).cast(), eight, wide);
    }
    vector
});

/// `Some` of an expression, in which `$alias` is the [`Stored`] type for elements of `$stored` that
/// are summed as `$sum`, if the level `$isa` has one.
macro_rules! for_stored {
    ($isa:ty, $stored:expr, $sum:expr, $alias:ident => $body:expr) => {
        for_stored!(@($stored, $sum), $alias => $body,
            (DType::F32, DType::F32) => f32,
            (DType::F64, DType::F64) => f64,
            (DType::S32, DType::S32) => u32,
            (DType::U32, DType::U32) => u32,
            (DType::BF16, DType::F32) => super::widen::Bf16,
            #[cfg(target_arch = "x86_64")]
            (DType::F16, DType::F32) if const { <$isa>::HAS_FMA } => super::widen::F16,
            (DType::S8, DType::F32) => i8,
            (DType::U8, DType::F32) => u8)
    };
    (@$value:expr, $alias:ident => $body:expr,
        $($(#[$meta:meta])? ($a:pat, $b:pat) $(if $guard:expr)? => $type:ty),*) => {
        match $value {
            $($(#[$meta])? ($a, $b) $(if $guard)? => {
                type $alias = $type;
                Some($body)
            })*
            _ => None,
        }
    };
}
pub(super) use for_stored;
