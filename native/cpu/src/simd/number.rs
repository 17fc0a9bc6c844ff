//! The element types that reductions accumulate in, with their vectors and their minima and maxima.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, f64x8, i32x16, i64x8, u32x16, u64x8};

use super::float::{maximum, minimum};
use rexla_host::gemm::Element;
use rexla_host::level::Isa;

pub(super) trait Accumulator<S: Isa>: Element<S> {
    /// 512 bits at every level, so that the order of a sum does not depend on the level.
    type Wide: SimdBase<S, Element = Self>;

    const LEAST: Self;
    const GREATEST: Self;
    const IS_FLOAT: bool;

    fn min(x: Self::Wide, y: Self::Wide) -> Self::Wide;
    fn max(x: Self::Wide, y: Self::Wide) -> Self::Wide;
    fn min_across(x: Self::Wide) -> Self;
    fn max_across(x: Self::Wide) -> Self;
}

macro_rules! accumulator {
    (
        $type:ident, $wide:ident, $least:ident..=$greatest:ident,
        |$x:ident, $y:ident|,
        $min:expr, $max:expr, $min_across:expr, $max_across:expr
    ) => {
        impl<S: Isa> Accumulator<S> for $type {
            type Wide = $wide<S>;

            const LEAST: Self = $type::$least;
            const GREATEST: Self = $type::$greatest;
            const IS_FLOAT: bool = 0.5 as $type != 0 as $type;

            #[inline(always)]
            fn min($x: $wide<S>, $y: $wide<S>) -> $wide<S> {
                $min
            }
            #[inline(always)]
            fn max($x: $wide<S>, $y: $wide<S>) -> $wide<S> {
                $max
            }
            #[inline(always)]
            fn min_across($x: $wide<S>) -> Self {
                $min_across
            }
            #[inline(always)]
            fn max_across($x: $wide<S>) -> Self {
                $max_across
            }
        }
    };
}

macro_rules! integer {
    ($type:ident, $wide:ident) => {
        accumulator!(
            $type,
            $wide,
            MIN..=MAX,
            |x, y|,
            x.min(y),
            x.max(y),
            x.reduce_min(),
            x.reduce_max()
        );
    };
}

macro_rules! float {
    ($type:ident, $wide:ident) => {
        accumulator!(
            $type,
            $wide,
            NEG_INFINITY..=INFINITY,
            |x, y|,
            minimum(x, y),
            maximum(x, y),
            least_lane(x, $type::NAN),
            -least_lane(-x, $type::NAN)
        );
    };
}

integer!(i32, i32x16);
integer!(u32, u32x16);
integer!(i64, i64x8);
integer!(u64, u64x8);
float!(f32, f32x16);
float!(f64, f64x8);

/// The hardware's minimum across lanes, corrected for NaN and for the sign of zero.
#[inline(always)]
fn least_lane<S: Isa, V: SimdFloat<S>>(x: V, nan: V::Element) -> V::Element {
    let (least, zero) = (x.reduce_min(), V::Element::default());
    if x.is_nan().any_true() {
        nan
    } else if least == zero && x.is_sign_negative().any_true() {
        -zero
    } else {
        least
    }
}
