//! `sin`, `cos` and `tan`, and their inverses.
//!
//! The forward functions reduce `|x|` to quarter turns and a remainder. The inverses run the other
//! way: a polynomial gives an angle of at most an eighth of a turn, and quarter turns are added in
//! extended precision. Odd functions restore the sign last, which keeps the sign of zero.

use crate::Arith;
use crate::number::Num;
use crate::pair::Pair;
use crate::quadrant::reduce;
use crate::tables::{ASIN, ATAN, COS, HALF_PI, SIN, TAN};

/// `sin(n pi/2 + r)`.
#[inline(always)]
fn sine_in_quadrant<A: Arith>(n: Num<A>, r: Pair<A>) -> Num<A> {
    let z = r.hi * r.hi;
    let sine = r.hi + (r.hi * z).fma(z.polynomial(SIN), r.lo);
    let cosine = 1.0 + z.fma(z.polynomial(COS), -(r.hi * r.lo));
    let value = n.has_bit(0).select(cosine, sine);
    n.has_bit(1).select(-value, value)
}

/// The sine.
#[inline(always)]
pub fn sin<A: Arith>(a: A, x: A::Float) -> A::Float {
    let x = Num { a, raw: x };
    let (n, r) = reduce(x.abs());
    sine_in_quadrant(n, r).times_sign_of(x).raw
}

/// The cosine.
#[inline(always)]
pub fn cos<A: Arith>(a: A, x: A::Float) -> A::Float {
    let (n, r) = reduce(Num { a, raw: x }.abs());
    sine_in_quadrant(n + 1.0, r).raw
}

/// The tangent.
#[inline(always)]
pub fn tan<A: Arith>(a: A, x: A::Float) -> A::Float {
    let x = Num { a, raw: x };
    let (n, r) = reduce(x.abs());
    let square = Pair::product(r.hi, r.hi);
    let (z, cube) = (square.hi, square.times(r.hi));
    let p = z.polynomial(TAN);
    // The slope that r.lo meets is 1 + tan(r)^2, of which 1 + z is enough.
    let tail = cube.hi.fma(p, cube.lo.fma(p, r.lo.fma(z, r.lo)));
    let tangent = Pair::ordered_sum(r.hi, tail);
    let cotangent = tangent.dividing(x.constant(-1.0)).rounded();
    n.has_bit(0).select(cotangent, tangent.hi).times_sign_of(x).raw
}

/// `quarters pi/2 + angle`, for 0, 1 or 2 quarters and `|angle.hi| < 2`; `angle.lo` may be large.
#[inline(always)]
fn add_quarter_turns<A: Arith>(quarters: Num<A>, angle: Pair<A>) -> Num<A> {
    let turns = Pair::constant(quarters, HALF_PI).scaled(quarters);
    Pair::ordered_sum(turns.hi, angle.hi).plus_small(turns.lo).plus_small(angle.lo).rounded()
}

/// `asin(v)` up to one half, and `acos(v) = 2 asin(sqrt((1 - v) / 2))` above it.
#[inline(always)]
fn arc_from_nearer_end<A: Arith>(v: Num<A>) -> Pair<A> {
    let outer = v.gt(0.5);
    let z = outer.select(v.fma(-0.5, 0.5), v * v);
    let root = Pair { hi: z, lo: v.constant(0.0) }.sqrt().scaled(2.0);
    let hi = outer.select(root.hi, v);
    Pair { hi, lo: (hi * z).fma(z.polynomial(ASIN), outer.select(root.lo, 0.0)) }
}

/// The inverse sine; NaN beyond ±1.
#[inline(always)]
pub fn asin<A: Arith>(a: A, x: A::Float) -> A::Float {
    let x = Num { a, raw: x };
    let v = x.abs();
    let arc = arc_from_nearer_end(v);
    let complement = add_quarter_turns(x.constant(1.0), -arc);
    v.gt(0.5).select(complement, arc.rounded()).times_sign_of(x).raw
}

/// The inverse cosine; NaN beyond ±1.
#[inline(always)]
pub fn acos<A: Arith>(a: A, x: A::Float) -> A::Float {
    let x = Num { a, raw: x };
    let v = x.abs();
    let outer = v.gt(0.5);
    let quarters = outer.select(x.lt(0.0).select(2.0, 0.0), 1.0);
    let direction = outer.select(1.0, -1.0).times_sign_of(x);
    add_quarter_turns(quarters, arc_from_nearer_end(v).scaled(direction)).raw
}

/// `atan(t)` for `t = rise / run` in [0, 1], corrected for the rounding of that quotient.
#[inline(always)]
fn arc_of_slope<A: Arith>(t: Num<A>, rise: Num<A>, run: Num<A>) -> Pair<A> {
    let z = t * t;
    let error = (-t).fma(run, rise) / run.fma(z, run);
    // A zero or infinite run has no error to correct, and gives NaN here.
    let error = error.abs().lt(1.0).select(error, 0.0);
    Pair { hi: t, lo: (t * z).fma(z.polynomial(ATAN), error) }
}

/// The inverse tangent.
#[inline(always)]
pub fn atan<A: Arith>(a: A, x: A::Float) -> A::Float {
    let x = Num { a, raw: x };
    let v = x.abs();
    let steep = v.gt(1.0);
    let (rise, run) = (steep.select(1.0, v), steep.select(v, 1.0));
    let arc = arc_of_slope(rise / run, rise, run);
    let complement = add_quarter_turns(x.constant(1.0), -arc);
    steep.select(complement, arc.rounded()).times_sign_of(x).raw
}

/// The angle of the point `(x, y)`, in [-pi, pi], with the special cases of C99.
#[inline(always)]
pub fn atan2<A: Arith>(a: A, y: A::Float, x: A::Float) -> A::Float {
    let (x, y) = (Num { a, raw: x }, Num { a, raw: y });
    let (width, height) = (x.abs(), y.abs());
    let steep = height.gt(width);
    let (rise, run) = (steep.select(width, height), steep.select(height, width));
    // Two zeros have slope 0 and two infinities slope 1.
    let t = rise.eq(run).select(run.eq(0.0).select(0.0, 1.0), rise / run);
    let side = x.constant(1.0).times_sign_of(x);
    let arc = arc_of_slope(t, rise, run).scaled(steep.select(-side, side));
    add_quarter_turns(steep.select(1.0, 1.0 - side), arc).times_sign_of(y).raw
}
