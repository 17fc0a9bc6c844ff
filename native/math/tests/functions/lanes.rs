//! A lane's result depends neither on its neighbours nor on the bits of a NaN.
//!
//! [`Lanes`] runs slow paths on lanes that did not ask for them, as SIMD does, and gives the NaNs
//! of each lane a different sign and payload, as different machines do.

use std::array::from_fn;

use fastrand::Rng;
use rexla_math::Arith;

use crate::catalogue::{DOUBLE, FUNCTIONS, SINGLE, same};
use crate::special_values::edges;

pub const WIDTH: usize = 4;

const NAN_PATTERNS: [u64; WIDTH] = [0, u64::MAX, u64::MAX / 3, u64::MAX / 3 * 2];

#[derive(Clone, Copy)]
pub struct Lanes<A>(pub A);

macro_rules! lane_by_lane {
    ($($name:ident($($operand:ident: $kind:ident),*) -> $result:ident;)*) => {$(
        fn $name(self, $($operand: Self::$kind),*) -> Self::$result {
            from_fn(|lane| self.0.$name($($operand[lane]),*))
        }
    )*};
}

impl<A: Arith<Mask = bool>> Arith for Lanes<A> {
    const DOUBLE: bool = A::DOUBLE;

    type Float = [A::Float; WIDTH];
    type Int = [A::Int; WIDTH];
    type Mask = [bool; WIDTH];

    lane_by_lane! {
        add(x: Float, y: Float) -> Float;
        sub(x: Float, y: Float) -> Float;
        mul(x: Float, y: Float) -> Float;
        div(x: Float, y: Float) -> Float;
        fma(x: Float, y: Float, z: Float) -> Float;
        sqrt(x: Float) -> Float;
        neg(x: Float) -> Float;
        abs(x: Float) -> Float;
        round_even(x: Float) -> Float;
        lt(x: Float, y: Float) -> Mask;
        le(x: Float, y: Float) -> Mask;
        eq(x: Float, y: Float) -> Mask;
        mask_and(m: Mask, n: Mask) -> Mask;
        mask_or(m: Mask, n: Mask) -> Mask;
        mask_not(m: Mask) -> Mask;
        select(m: Mask, yes: Float, no: Float) -> Float;
        as_float(i: Int) -> Float;
        int_add(i: Int, j: Int) -> Int;
        int_sub(i: Int, j: Int) -> Int;
        and(i: Int, j: Int) -> Int;
        or(i: Int, j: Int) -> Int;
        xor(i: Int, j: Int) -> Int;
    }

    fn float(self, value: f64) -> Self::Float {
        [self.0.float(value); WIDTH]
    }

    fn int(self, value: u64) -> Self::Int {
        [self.0.int(value); WIDTH]
    }

    fn shl(self, i: Self::Int, count: u32) -> Self::Int {
        i.map(|i| self.0.shl(i, count))
    }

    fn shr(self, i: Self::Int, count: u32) -> Self::Int {
        i.map(|i| self.0.shr(i, count))
    }

    fn as_int(self, x: Self::Float) -> Self::Int {
        let a = self.0;
        from_fn(|lane| match a.eq(x[lane], x[lane]) {
            true => a.as_int(x[lane]),
            false => a.or(a.as_int(a.float(f64::NAN)), a.int(NAN_PATTERNS[lane])),
        })
    }

    fn when<const N: usize>(
        self,
        m: Self::Mask,
        otherwise: [Self::Float; N],
        body: impl FnOnce() -> [Self::Float; N],
    ) -> [Self::Float; N] {
        if !m.contains(&true) {
            return otherwise;
        }
        let values = body();
        from_fn(|k| self.select(m, values[k], otherwise[k]))
    }

    fn repeat<const N: usize>(
        self,
        mut active: Self::Mask,
        mut state: [Self::Float; N],
        step: impl Fn([Self::Float; N]) -> ([Self::Float; N], Self::Mask),
    ) -> [Self::Float; N] {
        while active.contains(&true) {
            let (next, go_on) = step(state);
            state = from_fn(|k| self.select(active, next[k], state[k]));
            active = self.mask_and(active, go_on);
        }
        state
    }
}

#[test]
fn lanes_give_the_bits_of_scalars() {
    let mut rng = Rng::with_seed(2);
    for width in [SINGLE, DOUBLE] {
        let edges = edges(width);
        for function in FUNCTIONS {
            for _ in 0..2000 {
                let operands: [_; WIDTH] = from_fn(|_| match rng.bool() {
                    true => width.operands(function, &mut rng),
                    false => (*rng.choice(&edges).unwrap(), *rng.choice(&edges).unwrap()),
                });
                let (x, y) = (operands.map(|pair| pair.0), operands.map(|pair| pair.1));
                let got = if width.precision == SINGLE.precision {
                    (function.single_lanes)(x.map(|x| x as f32), y.map(|y| y as f32)).map(f64::from)
                } else {
                    (function.double_lanes)(x, y)
                };
                for (got, (x, y)) in got.into_iter().zip(operands) {
                    let want = (width.evaluate)(function, x, y);
                    assert!(same(got, want), "{}({x:e}, {y:e}) = {got:e}", function.name);
                }
            }
        }
    }
}
