//! Batched GEMM of tiny matrices, in one loop with no packing and no set-up between them, which
//! would cost more than their arithmetic.

use fearless_simd::prelude::*;
use rexla_ir::DType;

use super::{Element, View, load, starts, store};
use crate::Level;
use rexla_host::level::Isa;

/// Each view is of the first product, and comes with the bytes from one product to the next.
pub(crate) struct BatchedGemmArgs {
    /// `m` by `k`.
    pub a: (View, isize),
    /// `k` by `n`, with contiguous rows.
    pub b: (View, isize),
    /// `m` by `n`, with contiguous rows.
    pub c: (View, isize),
    pub count: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

/// Needs rows of B to be readable, and rows of the result writable, in whole chunks.
/// Rows are written in order, so a row's spare lanes may lie on later rows of the same call.
pub(crate) type BatchedGemmFn = unsafe fn(&BatchedGemmArgs);

pub(crate) fn batched_gemm_fn(level: Level, dtype: DType) -> Option<BatchedGemmFn> {
    at_level!(level, S => match dtype {
        DType::F32 => Some(of::<S, f32>()),
        DType::F64 => Some(of::<S, f64>()),
        _ => None,
    })
}

fn of<S: Isa, T: Element<S>>() -> BatchedGemmFn {
    compiled!(S, |simd, args| match args.m {
        ..=4 | 9..=12 => run::<S, T, 4>(simd, args),
        _ => run::<S, T, 8>(simd, args),
    })
}

/// The last columns come first, since their spare lanes may lie on the next row's first.
///
/// # Safety
/// As for [`BatchedGemmFn`].
#[inline(always)]
unsafe fn run<S: Isa, T: Element<S>, const ROWS: usize>(simd: S, args: &BatchedGemmArgs) {
    let BatchedGemmArgs { mut a, mut b, mut c, count, m, n, k } = *args;
    for _ in 0..count {
        for strip in 0..m.div_ceil(ROWS) {
            let (first, height) = (strip * ROWS, m - strip * ROWS);
            let factors = starts::<ROWS>(a.0.from(first, 0), height);
            for column in (0..n.div_ceil(T::Native::LEN)).rev().map(|it| it * T::Native::LEN) {
                let mut sums = [T::Native::splat(simd, T::default()); ROWS];
                // SAFETY: the elements are inside the operands, and the vectors inside their chunks.
                unsafe {
                    for step in 0..k {
                        let vector = load(b.0.at(step, column), 0);
                        for row in 0..ROWS {
                            let factor =
                                load::<T>(factors[row].offset(step as isize * a.0.lane_stride), 0);
                            sums[row] =
                                T::multiply_add(T::Native::splat(simd, factor), vector, sums[row]);
                        }
                    }
                    for row in 0..ROWS {
                        if row < height {
                            store(c.0.at(first + row, column), 0, sums[row]);
                        }
                    }
                }
            }
        }
        for (view, step) in [&mut a, &mut b, &mut c] {
            view.start = view.start.wrapping_offset(*step);
        }
    }
}
