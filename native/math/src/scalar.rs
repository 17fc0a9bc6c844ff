//! [`Arith`] on one plain `f32` or `f64`: the meaning that every other implementer must match.

use crate::Arith;

/// Arithmetic on one `f32`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scalar32;

/// Arithmetic on one `f64`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scalar64;

macro_rules! scalar_arith {
    ($name:ty, $float:ty, $int:ty) => {
        impl Arith for $name {
            const DOUBLE: bool = <$int>::BITS == 64;

            type Float = $float;
            type Int = $int;
            type Mask = bool;

            #[inline(always)]
            fn float(self, value: f64) -> $float {
                value as $float
            }
            #[inline(always)]
            fn int(self, value: u64) -> $int {
                value as $int
            }
            #[inline(always)]
            fn add(self, x: $float, y: $float) -> $float {
                x + y
            }
            #[inline(always)]
            fn sub(self, x: $float, y: $float) -> $float {
                x - y
            }
            #[inline(always)]
            fn mul(self, x: $float, y: $float) -> $float {
                x * y
            }
            #[inline(always)]
            fn div(self, x: $float, y: $float) -> $float {
                x / y
            }
            #[inline(always)]
            fn fma(self, x: $float, y: $float, z: $float) -> $float {
                x.mul_add(y, z)
            }
            #[inline(always)]
            fn sqrt(self, x: $float) -> $float {
                x.sqrt()
            }
            #[inline(always)]
            fn neg(self, x: $float) -> $float {
                -x
            }
            #[inline(always)]
            fn abs(self, x: $float) -> $float {
                x.abs()
            }
            #[inline(always)]
            fn round_even(self, x: $float) -> $float {
                x.round_ties_even()
            }
            #[inline(always)]
            fn lt(self, x: $float, y: $float) -> bool {
                x < y
            }
            #[inline(always)]
            fn le(self, x: $float, y: $float) -> bool {
                x <= y
            }
            #[inline(always)]
            fn eq(self, x: $float, y: $float) -> bool {
                x == y
            }
            #[inline(always)]
            fn mask_and(self, m: bool, n: bool) -> bool {
                m & n
            }
            #[inline(always)]
            fn mask_or(self, m: bool, n: bool) -> bool {
                m | n
            }
            #[inline(always)]
            fn mask_not(self, m: bool) -> bool {
                !m
            }
            #[inline(always)]
            fn select(self, m: bool, yes: $float, no: $float) -> $float {
                if m { yes } else { no }
            }
            #[inline(always)]
            fn as_int(self, x: $float) -> $int {
                x.to_bits()
            }
            #[inline(always)]
            fn as_float(self, i: $int) -> $float {
                <$float>::from_bits(i)
            }
            #[inline(always)]
            fn int_add(self, i: $int, j: $int) -> $int {
                i.wrapping_add(j)
            }
            #[inline(always)]
            fn int_sub(self, i: $int, j: $int) -> $int {
                i.wrapping_sub(j)
            }
            #[inline(always)]
            fn and(self, i: $int, j: $int) -> $int {
                i & j
            }
            #[inline(always)]
            fn or(self, i: $int, j: $int) -> $int {
                i | j
            }
            #[inline(always)]
            fn xor(self, i: $int, j: $int) -> $int {
                i ^ j
            }
            #[inline(always)]
            fn shl(self, i: $int, count: u32) -> $int {
                i << count
            }
            #[inline(always)]
            fn shr(self, i: $int, count: u32) -> $int {
                i >> count
            }

            #[inline(always)]
            fn when<const N: usize>(
                self,
                m: bool,
                otherwise: [$float; N],
                body: impl FnOnce() -> [$float; N],
            ) -> [$float; N] {
                if m { body() } else { otherwise }
            }

            #[inline(always)]
            fn repeat<const N: usize>(
                self,
                mut active: bool,
                mut state: [$float; N],
                step: impl Fn([$float; N]) -> ([$float; N], bool),
            ) -> [$float; N] {
                while active {
                    (state, active) = step(state);
                }
                state
            }
        }
    };
}

scalar_arith!(Scalar32, f32, u32);
scalar_arith!(Scalar64, f64, u64);
