//! Zeros, infinities, NaN, the ends of the range, and results that users expect to be exact.

use crate::catalogue::{DOUBLE, FUNCTIONS, SINGLE, Width, same};

const INF: f64 = f64::INFINITY;

/// Both signs of every value at which some function changes its behaviour.
pub fn edges(width: Width) -> Vec<f64> {
    let top = libm::ldexp(1.0, width.max_exponent);
    let (least, largest) = (width.ulp(0.0), top + (top - width.ulp(top)));
    let integers = libm::ldexp(1.0, width.precision - 1);
    let mut values = vec![0.0, least, 3.0 * least, largest, INF, f64::NAN, 2.5, 3.0, 1000.0];
    let overflow = largest.ln();
    let logarithms = [overflow, overflow + 2f64.ln(), -least.ln(), (-least.ln()).sqrt()];
    for centre in [2.0 / top, 0.5, 1.0, 2.0, integers, 2.0 * integers].into_iter().chain(logarithms)
    {
        let step = width.ulp(centre);
        let around = [centre - step, centre - step / 2.0, centre, centre + step];
        values.extend(around.map(width.round));
    }
    values.iter().flat_map(|&value| [value, -value]).collect()
}

#[test]
fn edges_match_the_reference() {
    for (width, bound) in [(SINGLE, 2.0), (DOUBLE, 4.0)] {
        let edges = edges(width);
        for function in FUNCTIONS {
            for &x in &edges {
                for &y in if function.binary { &edges[..] } else { &[0.0] } {
                    let (got, want) =
                        ((width.evaluate)(function, x, y), (function.reference)(x, y));
                    let special = x == 0.0 || x.is_infinite() || y.is_infinite();
                    let right = if special || function.is_exact() {
                        same(got, (width.round)(want))
                    } else {
                        width.error(got, want) <= bound
                    };
                    let (name, bits) = (function.name, width.precision);
                    assert!(right, "{name}({x:e}, {y:e}) = {got:e}, not {want:e}, in {bits} bits");
                }
            }
        }
    }
}

fn assert_exact(name: &str, x: f64, y: f64, want: f64) {
    let function = FUNCTIONS.iter().find(|function| function.name == name).unwrap();
    for width in [SINGLE, DOUBLE] {
        let got = (width.evaluate)(function, x, y);
        assert!(same(got, want), "{name}({x}, {y}) = {got} in {} bits", width.precision);
    }
}

#[test]
fn saturating_functions_reach_their_limits() {
    for (name, low, high) in [
        ("sigmoid", 0.0, 1.0),
        ("exp", 0.0, INF),
        ("expm1", -1.0, INF),
        ("tanh", -1.0, 1.0),
        ("erf", -1.0, 1.0),
        ("erfc", 2.0, 0.0),
    ] {
        assert_exact(name, -1000.0, 0.0, low);
        assert_exact(name, 1000.0, 0.0, high);
    }
}

#[test]
fn squares_and_cubes_are_plain_products() {
    for x in (0..=u32::MAX).step_by(100_003).map(f32::from_bits) {
        let pow = |y| f64::from(rexla_math::pow(rexla_math::Scalar32, x, y));
        assert!(same(pow(2.0), f64::from(x * x)) && same(pow(3.0), f64::from(x * x * x)), "{x}");
    }
}

#[test]
fn inverses_vanish_at_one() {
    for name in ["log", "acos", "acosh"] {
        assert_exact(name, 1.0, 0.0, 0.0);
    }
}

#[test]
fn representable_powers_and_roots_are_exact() {
    for n in (1..=4095).map(f64::from) {
        assert_exact("pow", -n, 1.0, -n);
        assert_exact("pow", -n, 2.0, n * n);
        assert_exact("pow", n * n, 0.5, n);
    }
    for n in (1..=255).map(f64::from) {
        assert_exact("pow", -n, 3.0, -n * n * n);
        assert_exact("cbrt", -n * n * n, 0.0, -n);
    }
    for n in -149..=127 {
        assert_exact("pow", 2.0, f64::from(n), 2f64.powi(n));
    }
    for n in 0..=10 {
        assert_exact("pow", 10.0, f64::from(n), 10f64.powi(n));
    }
}
