//! The Fourier transform: Pease's constant-geometry passes for a length with small factors, and otherwise
//! Bluestein's convolution of a power-of-two length.
//!
//! A signal here is real, `[batch, n, 2]`, so that one kernel writes both parts. Angles are reduced in
//! integers, so roots of unity are accurate in the signal's own type, and exact at quarter turns.

use std::f64::consts::FRAC_PI_2;

use rexla_ir::graph::Axes;
use rexla_ir::{DType, Literal, Number, Op, ReduceOp, TensorType, UnaryOp};

use super::tensor::{Tensor, for_each, index_type};

/// A pass does as many products for each element as its radix. Past this, Bluestein does fewer.
/// Guessed.
const MAX_RADIX: i64 = 61;

/// Up to this radix a pass spells its terms out, so that one point computes both parts of a result.
/// Guessed.
const MAX_SPELLED_RADIX: i64 = 7;

/// Transforms the rows of a `[batch, n]`, which is real or complex, in the precision of `dtype`.
pub(super) fn fft(a: Tensor, dtype: DType, inverse: bool) -> Tensor {
    let [batch, n] = a.dims();
    let signal = match a.dtype().is_complex() {
        true => a.scope.add(Op::Parts, &[a.convert(dtype)]),
        false => a.convert(dtype.real()).reshape(&[batch, n, 1]).pad(2, 0, 1, Number::Int(0)),
    };
    let spectrum = match radices(n).iter().product::<i64>() == n {
        true => pease(signal, inverse),
        false => bluestein(signal, inverse),
    };
    a.scope.add(Op::FromParts, &[if inverse { spectrum / n } else { spectrum }])
}

/// The factors of `n` up to `MAX_RADIX`, with equal ones together. Fours halve the number of passes,
/// and their own roots are still exact.
fn radices(mut n: i64) -> Vec<i64> {
    let mut radices = Vec::new();
    for radix in std::iter::once(4).chain(2..=MAX_RADIX) {
        while n % radix == 0 {
            radices.push(radix);
            n /= radix;
        }
    }
    radices
}

/// The transform without its division, by decimation in frequency. Every pass reads and writes in
/// the same order, so those of one radix are one loop and all their accesses are coalesced.
fn pease(mut signal: Tensor, inverse: bool) -> Tensor {
    let [batch, n] = signal.dims();
    let (scope, radices) = (signal.scope, radices(n));
    let roots = roots(scope.iota(index_type(n), &[n, 2], 0), n, inverse, signal.dtype());
    let mut done = 1;
    for same in radices.chunk_by(|a, b| a == b) {
        let radix = same[0];
        let steps: Vec<i64> = (0..same.len() as u32).map(|at| done * radix.pow(at)).collect();
        [signal, _] = for_each(&steps, [signal, roots], |done, [signal, roots]| match radix {
            ..=MAX_SPELLED_RADIX => [spelled_pass(signal, roots, radix, done, inverse), roots],
            _ => [summed_pass(signal, roots, radix, done), roots],
        });
        done *= same.iter().product::<i64>();
    }
    if radices.len() < 2 {
        return signal;
    }
    // Each pass has put its digit of the frequency last, so the digits are now reversed.
    let index = index_type(batch * n);
    let [row, mut rest, part] = [0, 1, 2].map(|axis| scope.iota(index, &[batch, n, 2], axis));
    let mut place = row;
    for radix in radices {
        (place, rest) = (place * radix + rest % radix, rest / radix);
    }
    signal.take(place * 2 + part)
}

/// A butterfly takes elements `n / radix` apart, and its results are neighbours. Result `q` of
/// butterfly `at` is turned by root `q * twiddle(at)`, where the earlier radices multiply to `done`.
fn twiddle<'s>(at: Tensor<'s>, done: Tensor<'s>) -> Tensor<'s> {
    at - at % done.convert(at.dtype())
}

fn spelled_pass<'s>(
    signal: Tensor<'s>,
    roots: Tensor<'s>,
    radix: i64,
    done: Tensor<'s>,
    inverse: bool,
) -> Tensor<'s> {
    let [batch, n] = signal.dims();
    let (scope, count) = (signal.scope, n / radix);
    let dims = [batch, count, radix, 1];
    let [at, q] = [1, 2].map(|axis| scope.iota(index_type(n), &dims, axis));
    let parts = |pairs: Tensor<'s>| [0, 1].map(|part| pairs.slice(3, part, 1).broadcast(&dims));
    let element = |j: i64| parts(signal.slice(1, j * count, count).reshape(&[batch, count, 1, 2]));
    let butterfly = butterfly(signal, radix, inverse);
    let factor = |j: i64| parts(butterfly.slice(0, j * radix, radix).reshape(&[1, 1, radix, 2]));
    let root = |turns: Tensor<'s>| [0, 1].map(|part| roots.take(turns * 2 + part));
    // The twiddle comes last, so that the terms of a constant signal cancel exactly.
    let terms = (1..radix).map(|j| complex_multiply(element(j), factor(j)));
    let sum = terms.fold(element(0), |[a, b], [c, d]| [a + c, b + d]);
    scope
        .add(Op::Concat(3), &complex_multiply(sum, root(twiddle(at, done) * q)))
        .reshape(&[batch, n, 2])
}

/// The matrix of a transform of length `radix`, as a constant `[radix * radix, 2]` beside `like`.
fn butterfly(like: Tensor, radix: i64, inverse: bool) -> Tensor {
    let dtype = like.dtype();
    let root = |at: i64| {
        let turns = at / radix * at % radix;
        let (sin, cos) = (4.0 * FRAC_PI_2 * turns as f64 / radix as f64).sin_cos();
        let parts = [cos, if inverse { sin } else { -sin }];
        if 4 * turns % radix == 0 { parts.map(f64::round) } else { parts }
    };
    let parts = (0..radix * radix).flat_map(root);
    let bytes = parts.flat_map(|part| Literal::new(dtype, Number::Float(part)).to_bytes());
    like.scope.add(Op::Const(TensorType::new(dtype, &[radix * radix, 2]), bytes.collect()), &[])
}

fn complex_multiply<'s>([a, b]: [Tensor<'s>; 2], [c, d]: [Tensor<'s>; 2]) -> [Tensor<'s>; 2] {
    [a * c - b * d, a * d + b * c]
}

/// Each part of each result is a sum of its own.
fn summed_pass<'s>(
    signal: Tensor<'s>,
    roots: Tensor<'s>,
    radix: i64,
    done: Tensor<'s>,
) -> Tensor<'s> {
    let [batch, n] = signal.dims();
    let (scope, index, count) = (signal.scope, index_type(batch * n * radix), n / radix);
    let [row, place, part] = [0, 1, 2].map(|axis| scope.iota(index, &[batch, n, 2, 1], axis));
    let (at, q) = (place / radix, place % radix);

    let term = scope.iota(index, &[batch, n, 2, radix], 3);
    let source = (row * n + at) * 2 + part + term * (count * 2);
    let root = (term * count + twiddle(at, done)) * q % n * 2;
    let own = [signal.take(source), signal.take(source ^ 1)];
    let terms = complex_multiply_part(own, [roots.take(root), roots.take(root + 1)], part);
    terms.reduce(ReduceOp::Sum, 3).reshape(&[batch, n, 2])
}

/// With `jk = (j² + k² - (k - j)²) / 2`, the transform is a convolution between two products with a
/// chirp. The convolution may be padded to any length.
fn bluestein<'s>(signal: Tensor<'s>, inverse: bool) -> Tensor<'s> {
    let [_, n] = signal.dims();
    let padded = (2 * n as u64 - 1).next_power_of_two() as i64;
    // The squares fit for an `n` up to 2^32, where each buffer already has 64 GiB.
    let chirp = |k: Tensor<'s>, inverse| {
        let turns = (k * k).convert(DType::U64) % (2 * n);
        roots(turns.convert(DType::S64), 2 * n, inverse, signal.dtype())
    };
    let weights = chirp(signal.scope.iota(DType::S64, &[n, 2], 0), inverse);
    let place = signal.scope.iota(DType::S64, &[padded, 2], 0);
    let distance = place.min(-place + padded);
    let filter = distance.lt(n).select(chirp(distance, !inverse), 0).reshape(&[1, padded, 2]);

    let weighted = multiply(signal, weights).pad(1, 0, padded - n, Number::Int(0));
    let spectrum = multiply(pease(weighted, false), pease(filter, false) / padded);
    // Swapping the parts before and after inverts a transform, with the same roots and kernels.
    let convolved = swap_parts(pease(swap_parts(spectrum), false));
    multiply(convolved.slice(1, 0, n), weights)
}

/// `exp(-2πi turns / whole)`, or its conjugate. `turns` is `[n, 2]`, with equal columns.
fn roots(turns: Tensor, whole: i64, conjugate: bool, dtype: DType) -> Tensor {
    let quarters = (turns * 4 + whole / 2) / whole;
    let rest = (turns * 4 - quarters * whole).convert(dtype);
    let angle = rest * Number::Float(FRAC_PI_2 / whole as f64);
    // The imaginary part is the cosine too, a quarter or three quarters of a turn later.
    let part = turns.scope.iota(turns.dtype(), &turns.dims::<2>(), 1);
    let quarters = quarters + part * if conjugate { 3 } else { 1 };
    let value = (quarters & 1).eq(0).select(angle.unary(UnaryOp::Cos), angle.unary(UnaryOp::Sin));
    ((quarters + 1) & 2).eq(0).select(value, -value)
}

/// The complex product of each row of `signal` with the one row of `factors`.
fn multiply<'s>(signal: Tensor<'s>, factors: Tensor<'s>) -> Tensor<'s> {
    let dims @ [_, n, _] = signal.dims();
    let factors = [0, 1].map(|part| factors.reshape(&[n, 2]).slice(1, part, 1));
    complex_multiply_part(
        [signal, swap_parts(signal)],
        factors,
        signal.scope.iota(DType::S32, &dims, 2),
    )
}

/// One `part` of a complex product, from the same and the other part of its first factor.
/// One part of [`complex_multiply`], for a point that computes only the part numbered `part`.
fn complex_multiply_part<'s>(
    [same, other]: [Tensor<'s>; 2],
    [real, imaginary]: [Tensor<'s>; 2],
    part: Tensor<'s>,
) -> Tensor<'s> {
    let cross = other * imaginary;
    same * real + part.eq(0).select(-cross, cross)
}

fn swap_parts(signal: Tensor) -> Tensor {
    signal.scope.add(Op::Reverse(Axes::from_slice(&[2])), &[signal])
}
