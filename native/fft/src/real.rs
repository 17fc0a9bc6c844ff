//! The real FFT, which halves the work for a real row of even length `n`.
//!
//! Read as `n / 2` complex numbers, the row needs a transform of only that length. The result holds
//! the spectra of the even and the odd elements, which one more butterfly separates and combines.
//! The upper half of the spectrum is the conjugate of the lower, reversed.
//!
//! The other known trick, two real rows in one transform, would give each the other's errors and
//! NaNs.

use rexla_host::vector::*;

use crate::complex::ComplexVector;

/// The bins `k` and `n / 2 - k`, from those of the half-length transform and the twiddle factor for
/// `k` of `n`.
#[inline(always)]
pub(crate) fn split_spectrum<R: Real, S: Simd>(
    low: ComplexVector<R, S>,
    high: ComplexVector<R, S>,
    twiddle: ComplexVector<R, S>,
) -> (ComplexVector<R, S>, ComplexVector<R, S>) {
    let half = R::rounded(0.5);
    let low = low.scaled(half);
    let even =
        ComplexVector { re: high.re.mul_add(half, low.re), im: high.im.mul_add(-half, low.im) };
    let odd =
        ComplexVector { re: high.im.mul_add(half, low.im), im: high.re.mul_sub(half, low.re) };
    let odd = odd.times(twiddle);
    (even + odd, ComplexVector { re: even.re - odd.re, im: odd.im - even.im })
}
