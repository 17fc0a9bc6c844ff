//! A real row of even length `n`, read as `n / 2` complex numbers, needs a transform of only that
//! length. It holds those of the even and the odd elements, which are parted and joined here. The
//! upper half of the spectrum is the conjugate of the lower, backwards.
//!
//! Two rows never share a transform, which would give each the other's errors and NaNs.

use rexla_host::lanes::*;

use crate::points::Points;

/// The bins `k` and `n / 2 - k`, from those of the half-length transform and the `k`th root of `n`.
#[inline(always)]
pub(crate) fn untangle<R: Real, S: Simd>(
    low: Points<R, S>,
    high: Points<R, S>,
    root: Points<R, S>,
) -> (Points<R, S>, Points<R, S>) {
    let half = R::rounded(0.5);
    let low = low.scaled(half);
    let even = Points { re: high.re.mul_add(half, low.re), im: high.im.mul_add(-half, low.im) };
    let odd = Points { re: high.im.mul_add(half, low.im), im: high.re.mul_sub(half, low.re) };
    let odd = odd.times(root);
    (even + odd, Points { re: even.re - odd.re, im: odd.im - even.im })
}
