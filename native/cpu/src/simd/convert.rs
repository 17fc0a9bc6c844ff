//! Elementwise operations whose operands and result differ in type: conversions, comparisons and
//! selection.

use rexla_ir::{CompareOp, DType};

use super::ElementwiseFn;
use rexla_host::level::Isa;

/// `if`, as arithmetic: a branch would keep the lanes from becoming a vector.
macro_rules! choose {
    ($type:ty, $test:expr, $yes:expr, $no:expr) => {{
        let mask = <$type>::from($test).wrapping_neg();
        $yes & mask | $no & !mask
    }};
}

/// `Greater` and `GreaterEqual` have no loops: lowering swaps their operands.
pub(super) fn compare<S: Isa>(op: CompareOp, dtype: DType) -> ElementwiseFn {
    for_number!(dtype, T => match op {
        CompareOp::Equal => lanewise!(S, |x: T, y: T| -> u8 { (x == y).into() }),
        CompareOp::NotEqual => lanewise!(S, |x: T, y: T| -> u8 { (x != y).into() }),
        CompareOp::Less => lanewise!(S, |x: T, y: T| -> u8 { (x < y).into() }),
        CompareOp::LessEqual => lanewise!(S, |x: T, y: T| -> u8 { (x <= y).into() }),
        CompareOp::Greater | CompareOp::GreaterEqual => unreachable!("{op} is lowered away"),
    })
}

pub(super) fn select<S: Isa>(dtype: DType) -> ElementwiseFn {
    for_width!(dtype.bytes(), U => lanewise!(S, |test: u8, yes: U, no: U| -> U {
        choose!(U, test != 0, yes, no)
    }))
}

/// Rust's `as` has the semantics of [`rexla_ir::Literal::new`] for every pair of native types.
#[allow(clippy::unnecessary_cast, reason = "the table's diagonal casts a type to itself")]
pub(super) fn convert<S: Isa>(from: DType, to: DType) -> ElementwiseFn {
    // The compiler leaves a saturating `as` scalar, and vectorizes this. A NaN passes no test.
    macro_rules! truncate {
        ($float:ty) => {
            for_integer!(to, T => lanewise!(S, |x: $float| -> T {
                let (least, greatest) = (T::MIN as $float, T::MAX as $float);
                let inside = if (x > least) & (x < greatest) { x } else { 0.0 };
                let whole = inside.to_int_unchecked::<T>();
                choose!(T, x >= greatest, T::MAX, choose!(T, x <= least, T::MIN, whole))
            }))
        };
    }
    match (from, to) {
        #[cfg(target_arch = "x86_64")]
        (DType::F16, _) | (_, DType::F16) if S::HAS_FMA => f16c(from),
        (DType::F16, _) => lanewise!(S, |x: u16| -> f32 { widen_f16(x) }),
        (_, DType::F16) => lanewise!(S, |x: f32| -> u16 { narrow_f16(x) }),
        (DType::BF16, _) => lanewise!(S, |x: u16| -> u32 { u32::from(x) << 16 }),
        (_, DType::BF16) => lanewise!(S, |x: f32| -> u16 { narrow_bf16(x) }),
        (_, DType::F32) => for_number!(from, T => lanewise!(S, |x: T| -> f32 { x as f32 })),
        (_, DType::F64) => for_number!(from, T => lanewise!(S, |x: T| -> f64 { x as f64 })),
        (DType::F32, _) => truncate!(f32),
        (DType::F64, _) => truncate!(f64),
        _ => for_integer!(from, T => {
            for_width!(to.bytes(), U => lanewise!(S, |x: T| -> U { x as U }))
        }),
    }
}

/// Conversion from or to `f16` in hardware. Every x86 level with FMA includes AVX2 and F16C.
#[cfg(target_arch = "x86_64")]
fn f16c(from: DType) -> ElementwiseFn {
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

    use super::{CHUNK, each_chunk, load, store};

    macro_rules! by_eights {
        ($convert:expr) => {
            compiled!(fearless_simd::Avx2, |_, call| each_chunk(
                call,
                #[inline(always)]
                |out, [x]| {
                    for at in 0..CHUNK / 8 {
                        store(out, at, $convert(load(x, at)));
                    }
                }
            ))
        };
    }
    match from {
        DType::F16 => by_eights!(_mm256_cvtph_ps),
        _ => by_eights!(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>),
    }
}

/// The difference between the exponent biases of `f32` and `f16`, in an `f32`'s exponent field.
const REBIAS: u32 = (127 - 15) << 23;

/// From 0.5 to 1, consecutive `f32` values are one `f16` denormal step apart.
const DENORMAL_BASE: f32 = 0.5;

#[inline(always)]
fn widen_f16(half: u16) -> f32 {
    let (sign, magnitude) = (u32::from(half & 0x8000) << 16, u32::from(half & 0x7fff));
    let denormal = f32::from_bits(DENORMAL_BASE.to_bits() + magnitude) - DENORMAL_BASE;
    let normal = (magnitude << 13) + choose!(u32, magnitude >= 0x7c00, 2 * REBIAS, REBIAS);
    f32::from_bits(sign | choose!(u32, magnitude < 0x400, denormal.to_bits(), normal))
}

#[inline(always)]
fn narrow_f16(x: f32) -> u16 {
    let (sign, magnitude) = (x.to_bits() >> 16 & 0x8000, x.abs().to_bits());
    let denormal = (x.abs() + DENORMAL_BASE).to_bits().wrapping_sub(DENORMAL_BASE.to_bits());
    let normal = shift_to_even(magnitude.wrapping_sub(REBIAS), 13).min(0x7c00);
    let number = choose!(u32, magnitude < REBIAS + (1 << 23), denormal, normal);
    (sign | choose!(u32, x.is_nan(), 0x7e00, number)) as u16
}

#[inline(always)]
fn narrow_bf16(x: f32) -> u16 {
    choose!(u32, x.is_nan(), x.to_bits() >> 16 | 0x40, shift_to_even(x.to_bits(), 16)) as u16
}

/// A right shift that rounds to nearest, ties to even.
#[inline(always)]
fn shift_to_even(bits: u32, count: u32) -> u32 {
    bits.wrapping_add((1 << (count - 1)) - 1 + (bits >> count & 1)) >> count
}
