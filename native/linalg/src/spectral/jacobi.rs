//! The eigenproblem of a tiny real matrix, by cyclic Jacobi rotations on the stack. At this size the
//! general method spends most of its time allocating and setting up.

use rexla_host::Level;
use rexla_host::vector::Real;

use super::{rank, sign_correction};
use crate::matrix::{fill, normalize};
use crate::scalar::Scalar;
use crate::view::{MatMut, MatRef};

/// Guessed from the counts of rotations: near 8 they take as long as the general method.
pub(super) const MAX_ORDER: usize = 6;

/// Convergence is quadratic, and takes fewer than ten.
const MAX_SWEEPS: usize = 50;

type Square = [[f64; MAX_ORDER]; MAX_ORDER];

/// As [`super::eigh`], for a real matrix of up to [`MAX_ORDER`] rows.
pub(super) fn eigh<T: Scalar>(
    lower: MatRef<T>,
    values: &mut [T::Part],
    mut vectors: MatMut<T>,
    level: Level,
) {
    let n = lower.rows();
    let (mut a, mut rows) = (Square::default(), Square::default());
    for i in 0..n {
        rows[i][i] = 1.0;
        for (j, x) in lower.row(i)[..=i].iter().enumerate() {
            (a[i][j], a[j][i]) = (x.real(), x.real());
        }
    }
    let Some(scale) = normalize(level, MatMut::new(a[..n].as_flattened_mut(), MAX_ORDER)) else {
        values.fill(T::Part::rounded(f64::NAN));
        return fill(vectors, f64::NAN);
    };
    for _ in 0..MAX_SWEEPS {
        let pairs = (1..n).flat_map(|q| (0..q).map(move |p| (p, q)));
        if !pairs.fold(false, |any, (p, q)| rotate(&mut a, &mut rows, n, p, q) | any) {
            break;
        }
    }
    let mut order: [usize; MAX_ORDER] = std::array::from_fn(|at| at);
    order[..n].sort_unstable_by_key(|&j| rank(a[j][j], j));
    for (column, &from) in order[..n].iter().enumerate() {
        values[column] = T::Part::rounded(a[from][from] * scale + 0.0);
        let sign = sign_correction(&rows[from][..n]);
        for (i, x) in rows[from][..n].iter().enumerate() {
            vectors.row(i)[column] = T::from_real(x * sign + 0.0);
        }
    }
}

/// Makes `a[p][q]` zero, and turns the vectors in `rows` alike. Does nothing and gives `false` if that
/// element is already lost in the rounding of its two on the diagonal.
#[inline(always)]
fn rotate(a: &mut Square, rows: &mut Square, n: usize, p: usize, q: usize) -> bool {
    let (first, second, off) = (a[p][p], a[q][q], a[p][q]);
    if 4.0 * off * off <= f64::EPSILON * f64::EPSILON * (first * second).abs() {
        return false;
    }
    // The smaller root of the quadratic in the tangent, in the form that does not cancel.
    let gap = second - first;
    let tangent = 2.0 * off / (gap + (gap * gap + 4.0 * off * off).sqrt().copysign(gap));
    let cosine = (1.0 + tangent * tangent).sqrt().recip();
    let sine = tangent * cosine;
    let turned = |x: f64, y: f64| (cosine * x - sine * y, sine * x + cosine * y);
    for k in 0..n {
        let (x, y) = turned(a[p][k], a[q][k]);
        (a[p][k], a[q][k]) = (x, y);
        (rows[p][k], rows[q][k]) = turned(rows[p][k], rows[q][k]);
    }
    for k in 0..n {
        (a[k][p], a[k][q]) = (a[p][k], a[q][k]);
    }
    (a[p][p], a[q][q]) = (first - tangent * off, second + tangent * off);
    (a[p][q], a[q][p]) = (0.0, 0.0);
    true
}
