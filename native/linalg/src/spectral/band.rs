//! Householder reduction to tridiagonal form, and Golub-Kahan reduction to bidiagonal form.
//!
//! The matrix is padded, and its largest element is near 1. Each row is replaced with its
//! reflector. A diagonal matrix of phases then makes the result real and not negative, so that one
//! real solver serves complex matrices too.

use rexla_host::vector::Real;
use rexla_host::{Result, collect, vectorized, zeros};

use super::sweep::{Shape, Sweep};
use crate::context::Context;
use crate::householder::make_reflector;
use crate::scalar::Scalar;
use crate::vector::{axpy, dot, norm_squared};
use crate::view::MatMut;

/// A real symmetric tridiagonal matrix, or a real bidiagonal one.
pub(super) struct Band {
    pub diagonal: Vec<f64>,
    pub off_diagonal: Vec<f64>,
}

impl Band {
    fn zeros(n: usize) -> Result<Self> {
        Ok(Self { diagonal: zeros(n)?, off_diagonal: zeros(n - 1)? })
    }
}

fn ones<T: Scalar>(n: usize) -> Result<Vec<T>> {
    collect(std::iter::repeat_n(T::from_real(1.0), n))
}

/// Makes the reflector of a row from a column on, as the sweep's `v`. Returns the one element that
/// remains.
fn start_step<T: Scalar>(sweep: &mut Sweep<T>, row: &mut [T], column: usize) -> T {
    row[..column].fill(T::from_real(0.0));
    let head = make_reflector(sweep.level, &mut row[column..]).head;
    sweep.v.copy_from_slice(row);
    head
}

/// Reduces a Hermitian matrix. Also returns the phases of the elements of its eigenvectors.
pub(super) fn tridiagonalize<T: Scalar>(mut a: MatMut<T>, cx: Context) -> Result<(Band, Vec<T>)> {
    let (n, mut sweep) = (a.rows(), Sweep::new(cx.level, Shape::Hermitian, &a)?);
    let (mut band, mut phases) = (Band::zeros(n)?, ones::<T>(n)?);
    for i in 0..n {
        sweep.update_row(a.row(i), i);
        band.diagonal[i] = a.row(i)[i].real();
        if i + 1 == n {
            break;
        }
        let head = start_step(&mut sweep, a.row(i), i + 1);
        (band.off_diagonal[i], phases[i + 1]) =
            (head.magnitude(), (phases[i] * head.phase()).phase());
        sweep.run(a.reborrow(), i, cx);
        // With `w = v a - (v a v^H) v / 2`, the rank-2 update subtracts `v^H w + w^H v`.
        let (w, v, factors) =
            (&mut sweep.p[i + 1..n], &sweep.v[i + 1..n], &mut sweep.factors[i + 1..]);
        w.iter_mut().zip(&*factors).for_each(|(w, [_, dot])| *w = *w + dot.conjugated());
        vectorized!(cx.level, simd => axpy(simd, w, T::from_real(-0.5 * dot(simd, w, v).real()), v));
        for ((factors, v), w) in factors.iter_mut().zip(v).zip(&*w) {
            *factors = [v.conjugated(), w.conjugated()];
        }
    }
    Ok((band, phases))
}

/// Reduces a matrix with no more rows than columns to lower bidiagonal form. Writes the reflectors
/// of its columns, which start one element later. Also returns the phases of the elements of `u^H`
/// and of `v^H`.
pub(super) fn bidiagonalize<T: Scalar>(
    mut a: MatMut<T>,
    mut column_reflectors: MatMut<T>,
    cx: Context,
) -> Result<(Band, [Vec<T>; 2])> {
    let (n, mut sweep) = (a.rows(), Sweep::new(cx.level, Shape::General, &a)?);
    let (mut band, mut left, mut right) = (Band::zeros(n)?, ones::<T>(n)?, ones(n)?);
    for i in 0..n {
        sweep.update_row(a.row(i), i);
        let head = start_step(&mut sweep, a.row(i), i);
        (band.diagonal[i], right[i]) = (head.magnitude(), (left[i] * head.phase()).phase());
        if i + 1 == n {
            break;
        }
        sweep.run(a.reborrow(), i, cx);
        let (g, factors) = (&mut column_reflectors.row(i)[i + 1..], &mut sweep.factors[i + 1..]);
        g.iter_mut().zip(&*factors).for_each(|(g, &[weight, _])| *g = weight);
        // So small a column is far below the rounding, and the sweep's products with it may
        // underflow.
        if vectorized!(cx.level, simd => norm_squared(simd, g)) < T::Part::EPSILON.powi(4) {
            g[1..].fill(T::from_real(0.0));
        }
        let column = make_reflector(cx.level, g);
        band.off_diagonal[i] = column.head.magnitude();
        left[i + 1] = (right[i] * column.head.phase()).phase();
        // With `y = a v^H` and `p = g (a - y v)`, the rank-2 update subtracts `g^H p + y v`.
        let mut overlap = T::from_real(0.0);
        for (&g, [weight, y]) in g.iter().zip(factors) {
            (*weight, overlap) = (g.conjugated(), overlap + g * *y);
        }
        let p = &mut sweep.p[i + 1..];
        vectorized!(cx.level, simd => {
            axpy(simd, p, -column.head, &a.row(i + 1)[i + 1..]);
            p.iter_mut().for_each(|p| *p = p.divided(column.divisor));
            axpy(simd, p, -overlap, &sweep.v[i + 1..]);
        });
    }
    Ok((band, [left, right]))
}
