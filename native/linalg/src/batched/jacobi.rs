//! The symmetric eigenproblem by cyclic Jacobi rotations, and the SVD by one-sided ones (Hestenes'
//! method), across lanes. A lane that has converged turns by an angle of 0 until the others have.

use rexla_host::vector::*;

use super::direct;
use super::matrices::{Lanes, Mask, Matrices};
use crate::spectral::TIE_FACTOR;

/// Convergence is quadratic, and takes about ten.
const MAX_SWEEPS: usize = 50;

const EPSILON_SQUARED: f64 = f64::EPSILON * f64::EPSILON;

/// In a normalized matrix, a smaller element has a square that would lose digits.
const NEGLIGIBLE: f64 = 1e-140;

#[derive(Clone, Copy)]
struct Rotation<S: Simd> {
    tangent: Lanes<S>,
    cosine: Lanes<S>,
    sine: Lanes<S>,
}

impl<S: Simd> Rotation<S> {
    /// Diagonalises `[first, off; off, second]` in the lanes of `mask`.
    #[inline(always)]
    fn new(mask: Mask<S>, [first, second, off]: [Lanes<S>; 3]) -> Self {
        // The smaller root of the quadratic in the tangent, in the form that does not cancel.
        let (gap, twice, zero) = (second - first, off * 2.0, Lanes::splat(off.token(), 0.0));
        let tangent = twice / (gap + (gap * gap + twice * twice).sqrt().copysign(gap));
        let tangent = mask.select(tangent, zero);
        let cosine = (zero + 1.0) / (tangent * tangent + 1.0).sqrt();
        Self { tangent, cosine, sine: tangent * cosine }
    }

    #[inline(always)]
    fn turn_columns(self, a: &mut Matrices<S>, p: usize, q: usize) {
        for i in 0..a.rows {
            let (x, y) = (a[(i, p)], a[(i, q)]);
            a[(i, p)] = self.cosine * x - self.sine * y;
            a[(i, q)] = self.sine * x + self.cosine * y;
        }
    }
}

/// Writes the eigenvalues of the lower triangle of `a`, and their vectors as columns.
#[inline(always)]
pub(super) fn eigh<S: Simd>(
    a: &mut Matrices<S>,
    values: &mut Matrices<S>,
    vectors: &mut Matrices<S>,
) {
    let n = a.rows;
    for i in 0..n {
        for j in 0..i {
            a[(j, i)] = a[(i, j)];
        }
    }
    let scale = a.normalize();
    vectors.set_identity();
    for _ in 0..MAX_SWEEPS {
        let mut has_turned = false;
        for q in 1..n {
            for p in 0..q {
                let corner @ [first, second, off] = [a[(p, p)], a[(q, q)], a[(p, q)]];
                let rounding = (first * second).abs() * (EPSILON_SQUARED / 4.0);
                let turns = (off * off).simd_gt(rounding) & off.abs().simd_gt(NEGLIGIBLE);
                if turns.all_false() {
                    continue;
                }
                has_turned = true;
                let rotation = Rotation::new(turns, corner);
                rotation.turn_columns(a, p, q);
                rotation.turn_columns(vectors, p, q);
                a[(p, p)] = first - rotation.tangent * off;
                a[(q, q)] = second + rotation.tangent * off;
                a[(p, q)] = turns.select(a.number(0.0), off);
                a[(q, p)] = a[(p, q)];
                for k in 0..n {
                    (a[(p, k)], a[(q, k)]) = (a[(k, p)], a[(k, q)]);
                }
            }
        }
        if !has_turned {
            break;
        }
    }
    for j in 0..n {
        values[(0, j)] = a[(j, j)];
    }
    sort(values, [vectors]);
    for j in 0..n {
        vectors.scale_column(j, sign_correction(vectors, j));
    }
    values.restore(scale);
    vectors.spoil(scale);
}

/// Writes the singular values of a tall `a`, and its left and right vectors as columns. The sign
/// convention is for the right ones if `is_transposed`.
#[inline(always)]
pub(super) fn svd<S: Simd>(
    a: &mut Matrices<S>,
    reflectors: &mut Matrices<S>,
    values: &mut Matrices<S>,
    [u, v]: [&mut Matrices<S>; 2],
    is_transposed: bool,
) {
    let (scale, n) = (a.normalize(), a.columns);
    v.set_identity();
    for _ in 0..MAX_SWEEPS {
        let mut has_turned = false;
        for q in 1..n {
            for p in 0..q {
                let [mut first, mut second, mut off] = [a.number(0.0); 3];
                for i in 0..a.rows {
                    let (x, y) = (a[(i, p)], a[(i, q)]);
                    (first, second, off) = (first + x * x, second + y * y, off + x * y);
                }
                // A column that is only rounding error would shrink for ever.
                let is_real = first.min(second).simd_gt(EPSILON_SQUARED * EPSILON_SQUARED);
                let rounding = first * second * (EPSILON_SQUARED * a.rows as f64);
                let turns = (off * off).simd_gt(rounding) & is_real;
                if turns.any_true() {
                    has_turned = true;
                    let rotation = Rotation::new(turns, [first, second, off]);
                    rotation.turn_columns(a, p, q);
                    rotation.turn_columns(v, p, q);
                }
            }
        }
        if !has_turned {
            break;
        }
    }
    for j in 0..n {
        let (size, rest) = a.scaled_tail(0, j);
        let first = a[(0, j)] / size;
        values[(0, j)] = (rest + first * first).sqrt() * size;
    }
    sort(values, [&mut *a, &mut *v]);
    // Dividing the columns by their norms would fail for those of 0.
    direct::qr(a, reflectors, u);
    let (leader, follower) = if is_transposed { (v, u) } else { (u, v) };
    for j in 0..leader.columns {
        let sign = sign_correction(leader, j);
        leader.scale_column(j, sign);
        if j < n {
            follower.scale_column(j, sign);
        }
    }
    values.restore(scale);
    leader.spoil(scale);
    follower.spoil(scale);
}

/// A stable bubble sort by descending magnitude, the positive first, which the columns follow.
#[inline(always)]
fn sort<S: Simd, const N: usize>(values: &mut Matrices<S>, mut others: [&mut Matrices<S>; N]) {
    for end in (1..values.columns).rev() {
        for j in 0..end {
            let (x, y) = (values[(0, j)], values[(0, j + 1)]);
            let swaps = y.abs().simd_gt(x.abs()) | (y.abs().simd_eq(x.abs()) & y.simd_gt(x));
            if swaps.any_true() {
                values.swap(swaps, (0, j), (0, j + 1));
                for other in &mut others {
                    for i in 0..other.rows {
                        other.swap(swaps, (i, j), (i, j + 1));
                    }
                }
            }
        }
    }
}

/// The sign of the first of a column's largest elements.
#[inline(always)]
fn sign_correction<S: Simd>(a: &Matrices<S>, column: usize) -> Lanes<S> {
    let (mut largest, mut leader) = (a.number(0.0), a.number(0.0));
    for i in 0..a.rows {
        largest = largest.max(a[(i, column)].abs());
    }
    for i in (0..a.rows).rev() {
        let x = a[(i, column)];
        leader = x.abs().simd_ge(largest * TIE_FACTOR).select(x, leader);
    }
    a.number(1.0).copysign(leader)
}
