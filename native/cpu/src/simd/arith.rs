//! [`Arith`] on SIMD vectors, so that `rexla-math` gives the bits that it gives on scalars.

use std::marker::PhantomData;

use fearless_simd::prelude::*;
use rexla_math::Arith;

use rexla_host::level::Isa;

/// `f32` or `f64`.
pub(super) trait Real: SimdFloatElement {
    fn from_f64(value: f64) -> Self;
    fn bits_from_u64(value: u64) -> Self::Bits;
}

macro_rules! real {
    ($($float:ty),*) => {$(
        impl Real for $float {
            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value as _
            }
            #[inline(always)]
            fn bits_from_u64(value: u64) -> Self::Bits {
                value as _
            }
        }
    )*};
}
real!(f32, f64);

#[derive(Clone, Copy)]
pub(super) struct Vectors<S, V>(S, PhantomData<V>);

impl<S, V> Vectors<S, V> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        Self(simd, PhantomData)
    }
}

/// An exact multiply-add from separate operations. It is long, so it is kept out of line.
#[inline(never)]
fn emulated_fma<S: Isa, V: SimdFloat<S>>(x: V, y: V, z: V) -> V {
    x.mul_add_precise(y, z)
}

/// `if x < y { x } else { y }`, which is one instruction on x86.
#[inline(always)]
pub(super) fn lesser<S: Isa, V: SimdFloat<S>>(x: V, y: V) -> V {
    if cfg!(target_arch = "x86_64") { x.min(y) } else { x.simd_lt(y).select(x, y) }
}

/// `if x > y { x } else { y }`, likewise.
#[inline(always)]
fn greater<S: Isa, V: SimdFloat<S>>(x: V, y: V) -> V {
    if cfg!(target_arch = "x86_64") { x.max(y) } else { x.simd_gt(y).select(x, y) }
}

/// Defines methods that are each one expression.
macro_rules! methods {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            $body
        }
    )*};
}

impl<S: Isa, V: SimdFloat<S, Element: Real>> Arith for Vectors<S, V> {
    const DOUBLE: bool = size_of::<V::Element>() == 8;

    type Float = V;
    type Int = V::Bits;
    type Mask = V::Mask;

    #[inline(always)]
    fn float(self, value: f64) -> V {
        V::splat(self.0, V::Element::from_f64(value))
    }

    #[inline(always)]
    fn int(self, value: u64) -> V::Bits {
        V::Bits::splat(self.0, V::Element::bits_from_u64(value))
    }

    methods! {
        add(x: V, y: V) -> V = x + y;
        sub(x: V, y: V) -> V = x - y;
        mul(x: V, y: V) -> V = x * y;
        div(x: V, y: V) -> V = x / y;
        fma(x: V, y: V, z: V) -> V =
            if S::HAS_FMA { x.mul_add_precise(y, z) } else { emulated_fma(x, y, z) };
        sqrt(x: V) -> V = x.sqrt();
        neg(x: V) -> V = -x;
        abs(x: V) -> V = x.abs();
        round_even(x: V) -> V = x.round_ties_even();
        at_most(x: V, limit: V) -> V = lesser(limit, x);
        at_least(x: V, limit: V) -> V = greater(limit, x);

        lt(x: V, y: V) -> V::Mask = x.simd_lt(y);
        le(x: V, y: V) -> V::Mask = x.simd_le(y);
        eq(x: V, y: V) -> V::Mask = x.simd_eq(y);
        mask_and(m: V::Mask, n: V::Mask) -> V::Mask = m & n;
        mask_or(m: V::Mask, n: V::Mask) -> V::Mask = m | n;
        mask_not(m: V::Mask) -> V::Mask = !m;
        select(m: V::Mask, yes: V, no: V) -> V = m.select(yes, no);

        as_int(x: V) -> V::Bits = x.bitcast();
        as_float(i: V::Bits) -> V = i.bitcast();
        int_add(i: V::Bits, j: V::Bits) -> V::Bits = i + j;
        int_sub(i: V::Bits, j: V::Bits) -> V::Bits = i - j;
        and(i: V::Bits, j: V::Bits) -> V::Bits = i & j;
        or(i: V::Bits, j: V::Bits) -> V::Bits = i | j;
        xor(i: V::Bits, j: V::Bits) -> V::Bits = i ^ j;
        shl(i: V::Bits, count: u32) -> V::Bits = i << count;
        shr(i: V::Bits, count: u32) -> V::Bits = i >> count;
    }

    #[inline(always)]
    fn when<const N: usize>(
        self,
        m: V::Mask,
        otherwise: [V; N],
        body: impl FnOnce() -> [V; N],
    ) -> [V; N] {
        if m.any_true() { blend::<S, V, N>(m, body(), otherwise) } else { otherwise }
    }

    #[inline(always)]
    fn repeat<const N: usize>(
        self,
        mut active: V::Mask,
        mut state: [V; N],
        step: impl Fn([V; N]) -> ([V; N], V::Mask),
    ) -> [V; N] {
        while active.any_true() {
            let (next, goes_on) = step(state);
            state = blend::<S, V, N>(active, next, state);
            active &= goes_on;
        }
        state
    }
}

#[inline(always)]
fn blend<S: Isa, V: SimdFloat<S>, const N: usize>(
    m: V::Mask,
    yes: [V; N],
    mut no: [V; N],
) -> [V; N] {
    for at in 0..N {
        no[at] = m.select(yes[at], no[at]);
    }
    no
}
