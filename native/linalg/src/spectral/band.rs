//! Reflects a padded matrix, whose largest element is near 1, until two diagonals are left. Phases
//! then make those real and not negative. Each row is replaced with the reflection that it gave.

use rexla_host::lanes::Real;
use rexla_host::{Result, Workers, collect, vectorized, zeros};

use super::sweep::{Shape, Sweep};
use crate::reflect::reflection;
use crate::vector::{add_scaled, dot, squares};
use crate::{Mut, Scalar};

pub(super) struct Band {
    pub diagonal: Vec<f64>,
    pub beside: Vec<f64>,
}

impl Band {
    fn zeros(n: usize) -> Result<Self> {
        Ok(Self { diagonal: zeros(n)?, beside: zeros(n - 1)? })
    }
}

fn ones<T: Scalar>(n: usize) -> Result<Vec<T>> {
    collect(std::iter::repeat_n(T::of(1.0), n))
}

/// Makes the reflection of a row from a column on, as the sweep's `v`. Gives what is left of the row.
fn start_step<T: Scalar>(sweep: &mut Sweep<T>, row: &mut [T], column: usize) -> T {
    row[..column].fill(T::of(0.0));
    let head = reflection(&mut row[column..]).head;
    sweep.v.copy_from_slice(row);
    head
}

/// For a Hermitian matrix. Also gives the phases of the elements of its vectors.
pub(super) fn tridiagonal<T: Scalar>(mut a: Mut<T>, workers: Workers) -> Result<(Band, Vec<T>)> {
    let (n, mut sweep) = (a.rows(), Sweep::new(Shape::Hermitian, &a)?);
    let (mut band, mut phases) = (Band::zeros(n)?, ones::<T>(n)?);
    for i in 0..n {
        sweep.settle(a.row(i), i);
        band.diagonal[i] = a.row(i)[i].real();
        if i + 1 == n {
            break;
        }
        let head = start_step(&mut sweep, a.row(i), i + 1);
        (band.beside[i], phases[i + 1]) =
            (head.magnitude(), (phases[i] * head.direction()).direction());
        sweep.run(a.again(), i, workers);
        // With `w = v a - (v a v^H) v / 2`, the matrix loses `v^H w + w^H v`.
        let (w, v, factors) =
            (&mut sweep.p[i + 1..n], &sweep.v[i + 1..n], &mut sweep.factors[i + 1..]);
        w.iter_mut().zip(&*factors).for_each(|(w, [_, dot])| *w = *w + dot.conjugated());
        vectorized!(simd => add_scaled(simd, w, T::of(-0.5 * dot(simd, w, v).real()), v));
        for ((factors, v), w) in factors.iter_mut().zip(v).zip(&*w) {
            *factors = [v.conjugated(), w.conjugated()];
        }
    }
    Ok((band, phases))
}

/// For a matrix with no more rows than columns, whose band ends below the diagonal. Writes the
/// reflections of its columns, which start one element later. Also gives the phases of the elements
/// of `u^H` and of `v^H`.
pub(super) fn bidiagonal<T: Scalar>(
    mut a: Mut<T>,
    mut of_columns: Mut<T>,
    workers: Workers,
) -> Result<(Band, [Vec<T>; 2])> {
    let (n, mut sweep) = (a.rows(), Sweep::new(Shape::General, &a)?);
    let (mut band, mut left, mut right) = (Band::zeros(n)?, ones::<T>(n)?, ones(n)?);
    for i in 0..n {
        sweep.settle(a.row(i), i);
        let head = start_step(&mut sweep, a.row(i), i);
        (band.diagonal[i], right[i]) = (head.magnitude(), (left[i] * head.direction()).direction());
        if i + 1 == n {
            break;
        }
        sweep.run(a.again(), i, workers);
        let (g, factors) = (&mut of_columns.row(i)[i + 1..], &mut sweep.factors[i + 1..]);
        g.iter_mut().zip(&*factors).for_each(|(g, &[weight, _])| *g = weight);
        // So small a column is far below the rounding, and the sweep's products with it may underflow.
        if vectorized!(simd => squares(simd, g)) < T::Part::EPSILON.powi(4) {
            g[1..].fill(T::of(0.0));
        }
        let column = reflection(g);
        band.beside[i] = column.head.magnitude();
        left[i + 1] = (right[i] * column.head.direction()).direction();
        // With `y = a v^H` and `p = g (a - y v)`, the matrix loses `g^H p + y v`.
        let mut overlap = T::of(0.0);
        for (&g, [weight, y]) in g.iter().zip(factors) {
            (*weight, overlap) = (g.conjugated(), overlap + g * *y);
        }
        let p = &mut sweep.p[i + 1..];
        vectorized!(simd => {
            add_scaled(simd, p, -column.head, &a.row(i + 1)[i + 1..]);
            p.iter_mut().for_each(|p| *p = p.divided(column.divisor));
            add_scaled(simd, p, -overlap, &sweep.v[i + 1..]);
        });
    }
    Ok((band, [left, right]))
}
