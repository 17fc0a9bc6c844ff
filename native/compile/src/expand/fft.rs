//! The Fourier transform: Stockham's passes for a length with small factors, and otherwise
//! Bluestein's convolution of a power-of-two length.
//!
//! A signal here is real, `[batch, n, 2]`, so that one kernel writes both parts. Angles are reduced in
//! integers, so roots of unity are accurate in the signal's own type, and exact at quarter turns.

use std::f64::consts::FRAC_PI_2;

use rexla_ir::graph::Axes;
use rexla_ir::{DType, Number, Op, ReduceOp, UnaryOp};

use super::tensor::{Tensor, for_each, index_type};

/// A pass does as many products for each element as its radix. Past this, Bluestein does fewer.
const MAX_RADIX: i64 = 61;

/// Transforms the rows of a complex `[batch, n]`.
pub(super) fn fft(a: Tensor, inverse: bool) -> Tensor {
    let [_, n] = a.dims();
    let signal = a.scope.add(Op::Parts, &[a]);
    let spectrum = match radices(n).iter().product::<i64>() == n {
        true => stockham(signal, inverse),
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

/// The transform without its division. Passes of one radix are one loop.
fn stockham(mut signal: Tensor, inverse: bool) -> Tensor {
    let [_, n] = signal.dims();
    let roots = roots(signal.scope.iota(index_type(n), &[n, 2], 0), n, inverse, signal.dtype());
    let mut length = 1;
    for same in radices(n).chunk_by(|a, b| a == b) {
        let radix = same[0];
        let lengths: Vec<i64> = (0..same.len() as u32).map(|at| length * radix.pow(at)).collect();
        [signal, _] = for_each(&lengths, [signal, roots], |length, [signal, roots]| {
            [pass(signal, roots, radix, length), roots]
        });
        length *= same.iter().product::<i64>();
    }
    signal
}

/// Joins transforms of `length` elements, `radix` at a time and `n / radix` elements apart.
fn pass<'s>(signal: Tensor<'s>, roots: Tensor<'s>, radix: i64, length: Tensor<'s>) -> Tensor<'s> {
    let [batch, n] = signal.dims();
    let (scope, index) = (signal.scope, index_type(batch * n * radix));
    let [row, place, part] = [0, 1, 2].map(|axis| scope.iota(index, &[batch, n, 2, 1], axis));
    let length = length.convert(index);
    let joined = length * radix;
    let first = (row * n + place / joined * length + place % length) * 2 + part;
    let turn = place % joined * (scope.fill(index, &[], Number::Int(n.into())) / joined);

    let term = scope.iota(index, &[batch, n, 2, radix], 3);
    let (source, root) = (first + term * (n / radix * 2), turn * term % n * 2);
    let own = [signal.take(source), signal.take(source ^ 1)];
    let terms = product(own, [roots.take(root), roots.take(root + 1)], part);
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
    let spectrum = multiply(stockham(weighted, false), stockham(filter, false) / padded);
    // Swapping the parts before and after inverts a transform, with the same roots and kernels.
    let convolved = swap_parts(stockham(swap_parts(spectrum), false));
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
    product([signal, swap_parts(signal)], factors, signal.scope.iota(DType::S32, &dims, 2))
}

/// One `part` of a complex product, from the same and the other part of its first factor.
fn product<'s>(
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
