//! The Fourier transform of a length with a large prime factor, by Bluestein's algorithm.
//!
//! With `jk = (j² + k² - (k - j)²) / 2`, the transform is a convolution between two products with a
//! chirp. The convolution may be padded to any length, so it takes three transforms of a power of two.

use std::f64::consts::FRAC_PI_2;

use rexla_ir::{DType, Number, Op, Routine, UnaryOp};

use super::tensor::Tensor;

/// Transforms the rows of a complex `[batch, n]`.
pub(super) fn fft<'s>(signal: Tensor<'s>, inverse: bool) -> Tensor<'s> {
    let (scope, dtype, [_, n]) = (signal.scope, signal.dtype().real(), signal.dims());
    let padded = (2 * n as u64 - 1).next_power_of_two() as i64;
    // The squares fit for an `n` up to 2^32, where each buffer already has 64 GiB.
    let chirp = |k: Tensor<'s>, inverse| {
        let turns = (k * k).convert(DType::U64) % (2 * n);
        roots(turns.convert(DType::S64), 2 * n, inverse, dtype)
    };
    let weights = scope.add(Op::FromParts, &[chirp(scope.iota(DType::S64, &[n, 2], 0), inverse)]);
    let place = scope.iota(DType::S64, &[padded, 2], 0);
    let distance = place.min(-place + padded);
    let filter = scope.add(Op::FromParts, &[distance.lt(n).select(chirp(distance, !inverse), 0)]);

    let transform = |a, inverse| scope.add(Op::Routine(Routine::Fft { inverse }), &[a]);
    let weighted = (signal * weights).pad(1, 0, padded - n, Number::Int(0));
    let convolved = transform(transform(weighted, false) * transform(filter, false), true);
    let spectrum = convolved.slice(1, 0, n) * weights;
    if inverse {
        spectrum.over_real(scope.fill(dtype, &[], Number::Int(n.into())))
    } else {
        spectrum
    }
}

/// The parts of `exp(-2πi turns / whole)`, or of its conjugate. `turns` is `[n, 2]`, with equal columns.
/// Angles are reduced in integers, so the roots are accurate in `dtype`.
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
