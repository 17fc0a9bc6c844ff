//! A short transform in registers, whose roots are immediates.

use std::f64::consts::TAU;

use rexla_ir::UnaryOp;

use crate::builder::{Builder, Val};

/// The real and the imaginary part.
pub type Complex = [Val; 2];

pub fn multiply(b: &Builder, [x, y]: Complex, [u, v]: Complex) -> Complex {
    [b.mul_add(x, u, b.unary(UnaryOp::Negate, b.mul(y, v))), b.mul_add(x, v, b.mul(y, u))]
}

/// The forward transform, by Cooley and Tukey's decimation in time down to primes.
pub fn transform(b: &Builder, signal: &[Complex]) -> Vec<Complex> {
    let n = signal.len();
    let Some(radix) = (2..n).find(|&radix| n.is_multiple_of(radix)) else {
        return of_prime(b, signal);
    };
    let decimated =
        |first: usize| signal[first..].iter().step_by(radix).copied().collect::<Vec<_>>();
    let parts: Vec<_> = (0..radix).map(|first| transform(b, &decimated(first))).collect();
    let mut spectrum = signal.to_vec();
    for k in 0..n / radix {
        let turned: Vec<_> = (0..radix).map(|at| turn(b, parts[at][k], at * k, n)).collect();
        for (at, value) in of_prime(b, &turned).into_iter().enumerate() {
            spectrum[k + at * (n / radix)] = value;
        }
    }
    spectrum
}

/// `z exp(-2πi turns / whole)`, which is exact at quarter turns.
fn turn(b: &Builder, z: Complex, turns: usize, whole: usize) -> Complex {
    if (4 * turns).is_multiple_of(whole) {
        return (0..4 * turns / whole).fold(z, |[x, y], _| [y, b.unary(UnaryOp::Negate, x)]);
    }
    multiply(b, z, root(z[0], turns, whole))
}

fn root(like: Val, turns: usize, whole: usize) -> Complex {
    let turns = (turns % whole) as f64;
    let nearest = if 2.0 * turns > whole as f64 { turns - whole as f64 } else { turns };
    let (sin, cos) = (-TAU * nearest / whole as f64).sin_cos();
    [cos, sin].map(|part| Val::float(like.dtype, part))
}

/// Elements that lie opposite each other meet conjugate roots, so their sum and difference are taken
/// first.
fn of_prime(b: &Builder, signal: &[Complex]) -> Vec<Complex> {
    let add = |x: Complex, y: Complex| [0, 1].map(|part| b.add(x[part], y[part]));
    let sub = |x: Complex, y: Complex| [0, 1].map(|part| b.sub(x[part], y[part]));
    if let &[x, y] = signal {
        return vec![add(x, y), sub(x, y)];
    }
    let (n, mut spectrum) = (signal.len(), signal.to_vec());
    let pairs = || (1..=n / 2).map(|j| (j, signal[j], signal[n - j]));
    spectrum[0] = pairs().fold(signal[0], |sum, (_, x, y)| add(sum, add(x, y)));
    for k in 1..=n / 2 {
        let (mut even, mut odd) = (signal[0], [signal[0][0].like(0); 2]);
        for (j, x, y) in pairs() {
            let [cos, sin] = root(x[0], j * k, n);
            even = [0, 1].map(|part| b.mul_add(add(x, y)[part], cos, even[part]));
            odd = [0, 1].map(|part| b.mul_add(sub(x, y)[part], sin, odd[part]));
        }
        let odd = turn(b, odd, 3, 4);
        (spectrum[k], spectrum[n - k]) = (add(even, odd), sub(even, odd));
    }
    spectrum
}
