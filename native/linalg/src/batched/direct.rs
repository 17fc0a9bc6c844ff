//! Substitution, Cholesky, LU and QR across lanes, with the conventions of the general forms.

use rexla_host::vector::*;

use super::matrices::Matrices;

/// Replaces `b` with the `x` of `a x = b`.
#[inline(always)]
pub(super) fn substitute<S: Simd>(a: &Matrices<S>, is_lower: bool, b: &mut Matrices<S>) {
    let n = a.rows;
    for step in 0..n {
        let (i, known) = if is_lower { (step, 0..step) } else { (n - 1 - step, n - step..n) };
        for j in 0..b.columns {
            let mut x = b[(i, j)];
            for k in known.clone() {
                x -= a[(i, k)] * b[(k, j)];
            }
            b[(i, j)] = x / a[(i, i)];
        }
    }
}

/// Replaces `a` with the factor of its lower triangle.
#[inline(always)]
pub(super) fn cholesky<S: Simd>(a: &mut Matrices<S>) {
    for j in 0..a.rows {
        let mut divisor = a.number(0.0);
        for i in j..a.rows {
            let mut x = a[(i, j)];
            for k in 0..j {
                x -= a[(i, k)] * a[(j, k)];
            }
            if i == j {
                a[(j, j)] = x.sqrt() + 0.0;
                // See `cholesky::zero_root`.
                divisor = x.simd_eq(0.0).select(a.number(f64::MIN_POSITIVE), a[(j, j)]);
            } else {
                (a[(i, j)], a[(j, i)]) = (x / divisor, a.number(0.0));
            }
        }
    }
}

/// Replaces `a` with `u`, and writes `l` and the row of `a` that each of their rows came from.
#[inline(always)]
pub(super) fn lu<S: Simd>(a: &mut Matrices<S>, permutation: &mut Matrices<S>, l: &mut Matrices<S>) {
    let n = a.rows;
    for i in 0..n {
        permutation[(0, i)] = a.number(i as f64);
    }
    for k in 0..n {
        let (mut best, mut largest) = (a.number(k as f64), a.number(0.0));
        for i in k..n {
            let wins = a[(i, k)].abs().simd_gt(largest);
            best = wins.select(a.number(i as f64), best);
            largest = wins.select(a[(i, k)].abs(), largest);
        }
        for i in k + 1..n {
            let is_pivot = best.simd_eq(i as f64);
            if is_pivot.any_true() {
                permutation.swap(is_pivot, (0, k), (0, i));
                for j in 0..n {
                    a.swap(is_pivot, (k, j), (i, j));
                }
            }
        }
        let divisor = a[(k, k)].simd_eq(0.0).select(a.number(1.0), a[(k, k)]);
        for i in k + 1..n {
            let factor = a[(i, k)] / divisor;
            a[(i, k)] = factor;
            for j in k + 1..n {
                a[(i, j)] = a[(i, j)] - factor * a[(k, j)];
            }
        }
    }
    l.set_identity();
    for i in 0..n {
        for j in 0..i {
            (l[(i, j)], a[(i, j)]) = (a[(i, j)], a.number(0.0));
        }
    }
}

/// Replaces a normalized `a` with `r`, and writes `q`. The rows of `v` take the reflectors, as in
/// [`crate::householder`].
#[inline(always)]
pub(super) fn qr<S: Simd>(a: &mut Matrices<S>, v: &mut Matrices<S>, q: &mut Matrices<S>) {
    let (zero, one, steps) = (a.number(0.0), a.number(1.0), a.rows.min(a.columns));
    for k in 0..steps {
        let (scale, rest) = a.scaled_tail(k, k);
        let (factor, is_done) = (one / scale, rest.simd_eq(0.0));
        let first = a[(k, k)] * factor;
        let norm = (rest + first * first).sqrt();
        let head = -norm.copysign(first);
        let shrink = is_done.select(zero, one / (norm * (norm + first.abs())).sqrt());
        v[(k, k)] = (first - head) * shrink;
        a[(k, k)] = is_done.select(a[(k, k)], head * scale);
        for i in k + 1..a.rows {
            (v[(k, i)], a[(i, k)]) = (a[(i, k)] * factor * shrink, zero);
        }
        reflect(v, k, a, k + 1);
    }
    q.set_identity();
    for k in (0..steps).rev() {
        let sign = a[(k, k)].simd_lt(0.0).select(-one, one);
        q[(k, k)] = sign;
        for j in k..a.columns {
            a[(k, j)] *= sign;
        }
        reflect(v, k, q, k);
    }
}

/// Applies reflector `k` to the columns of `a` from `first` on.
#[inline(always)]
fn reflect<S: Simd>(v: &Matrices<S>, k: usize, a: &mut Matrices<S>, first: usize) {
    for j in first..a.columns {
        let mut overlap = a.number(0.0);
        for i in k..a.rows {
            overlap += v[(k, i)] * a[(i, j)];
        }
        for i in k..a.rows {
            a[(i, j)] -= overlap * v[(k, i)];
        }
    }
}
