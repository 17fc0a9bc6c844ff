#!/usr/bin/env python3
"""Derives src/tables.rs. Needs mpmath. From the crate's folder:

    python3 tools/coefficients.py > src/tables.rs && cargo fmt -p rexla-math

Each polynomial is the shortest that meets its error target. It is a weighted minimax fit by
Lawson's iteration; the coefficients are then rounded from the lowest up, and the rest are fitted
again after each, so that they absorb the rounding.
"""

from mpmath import *

mp.dps = 80
NODES = 160
WIDTHS = (("single", 24), ("double", 53))


def rounded(x, bits):
    with workprec(bits):
        return +x


def least_squares(powers, values, weights, first, count):
    moments = [fdot(weights, powers[k]) for k in range(2 * count - 1)]
    weighted = [w * v for w, v in zip(weights, values)]
    span = range(first, count)
    normal = matrix([[moments[i + j] for j in span] for i in span])
    return list(lu_solve(normal, matrix([fdot(weighted, powers[i]) for i in span])))


def fit(f, weight, low, high, bits, target):
    """Coefficients of p with |p - f| * weight below `target` units of 2^-bits, and that error."""
    xs = [(low + high + (high - low) * cospi(mpf(2 * i + 1) / (2 * NODES))) / 2 for i in range(NODES)]
    values, scales = [f(x) for x in xs], [abs(weight(x)) * 2**bits for x in xs]
    powers = [[x**k for x in xs] for k in range(64)]

    def errors(p):
        return [abs(polyval(p[::-1], x) - v) * s for x, v, s in zip(xs, values, scales)]

    for count in range(2, 32):
        weights = [s * s for s in scales]
        for step in range(16):
            error = errors(least_squares(powers, values, weights, 0, count))
            worst = max(error)
            if worst > 8 * target:
                break
            weights = [w * (e / worst + 0.01) for w, e in zip(weights, error)]
        if worst > target:
            continue
        p, rest = [], values
        for k in range(count):
            p.append(rounded(least_squares(powers, rest, weights, k, count)[0], bits))
            rest = [v - p[k] * x for v, x in zip(rest, powers[k])]
        if max(errors(p)) <= target:
            return p, max(errors(p))
    raise ValueError("no polynomial meets the target")


def odd(f, high):
    """f(x) = x + x z p(z) with z = x^2, to a relative error."""
    return (lambda z: (f(sqrt(z)) / sqrt(z) - 1) / z, lambda z: z * sqrt(z) / f(sqrt(z)), 0, mpf(high) ** 2)


def log_odd(z):
    return (2 * atanh(sqrt(z)) / sqrt(z) - 2 - 2 * z / 3) / z**2


def erfc_scaled(u):
    x = 2 * (1 + u) / (1 - u)
    return (1 + 2 * x) * exp(x * x) * erfc(x) - 1


def erf_inv_ratio(w):
    return erfinv(sqrt(-expm1(-w))) / sqrt(w) - 1


def polynomials(double):
    """Name, meaning, (function, weight, low, high) and target error of each polynomial."""
    by = lambda f32, f64: mpf(f64 if double else f32)
    one, h = lambda _: 1, mpf(0.3467)
    erfc_top = by(10.5, 27.5)
    return [
        ("EXP", "e^r = 1 + r p(r), for |r| <= ln(2) / 2", (lambda r: expm1(r) / r, lambda r: r / exp(r), -h, h), 0.3),
        ("EXP_TAIL", "e^r = 1 + r + r^2 p(r), for |r| <= ln(2) / 2", (lambda r: (expm1(r) - r) / r**2, lambda r: r, -h, h), 0.1),
        ("TANH_EXP", "e^(2r) = 1 + r p(r), for |r| <= ln(2) / 4", (lambda r: expm1(2 * r) / r, lambda r: r / exp(2 * r), -h / 2, h / 2), 1.8),
        ("TANH", "tanh(x) = x + x z p(z), for z = x^2 and |x| <= 0.55", odd(tanh, 0.55), 0.8),
        ("LOG", "log(1 + f) = f + f^2 p(f), for 1 + f within a factor of sqrt(2) of 1", (lambda f: (log1p(f) - f) / f**2, lambda f: f * f / log1p(f), mpf(-0.293), mpf(0.4143)), 0.6),
        ("LOG_ODD", "2 atanh(s) = 2 s + s z (2/3 + z p(z)), for z = s^2 and |s| <= 0.1716", (log_odd, lambda z: z * z / 2, 0, mpf(0.1716) ** 2), by(0.001, 0.0002)),
        ("SIN", "sin(r) = r + r z p(z), for z = r^2 and |r| <= 0.8", odd(sin, 0.8), 0.2),
        ("COS", "cos(r) = 1 + z p(z), for z = r^2 and |r| <= 0.8", (lambda z: (cos(sqrt(z)) - 1) / z, lambda z: z / cos(sqrt(z)), 0, mpf(0.64)), 0.2),
        ("TAN", "tan(r) = r + r z p(z), for z = r^2 and |r| <= 0.8", odd(tan, 0.8), 0.2),
        ("ASIN", "asin(x) = x + x z p(z), for z = x^2 and |x| <= 0.5", odd(asin, 0.5), 0.2),
        ("ATAN", "atan(t) = t + t z p(z), for z = t^2 and |t| <= 1", odd(atan, 1), 0.3),
        ("ERF", "erf(x) = x + x p(x^2), for |x| <= 1", (lambda z: erf(sqrt(z)) / sqrt(z) - 1, lambda z: sqrt(z) / erf(sqrt(z)), 0, mpf(1)), 0.7),
        ("ERF_TAIL", "erf(x) = 1 - p(x - 1)^4, from 1 to where erf rounds to 1", (lambda t: root(erfc(t + 1), 4), lambda t: 4 * erfc(t + 1) ** 0.75, 0, by(3, 5)), 0.25),
        ("ERFC", "(1 + 2x) e^(x^2) erfc(x) = 1 + p((x - 2) / (x + 2)), from 0.46 to underflow", (erfc_scaled, one, mpf(-1.54) / 2.46, (erfc_top - 2) / (erfc_top + 2)), 0.25),
        ("ERF_INV", "erf_inv(x) = sqrt(w) (1 + p(w - 2.5)), for w = -log(1 - x^2) <= 5", (lambda t: erf_inv_ratio(t + 2.5), one, mpf(-2.5), mpf(2.5)), 0.25),
        ("ERF_INV_TAIL", "erf_inv(x) = sqrt(w) (1 + p(1 / sqrt(w) - 0.3125)), for w >= 5", (lambda t: erf_inv_ratio((t + 0.3125) ** -2), one, by(0.25, 0.166) - 0.3125, mpf(0.4473) - 0.3125), 0.25),
        ("CBRT", "cbrt(m) = p(m - 1) to half precision, for m within a factor of sqrt(2) of 1", (lambda f: cbrt(1 + f), lambda f: 1 / cbrt(1 + f), mpf(-0.293), mpf(0.4143)), by(2**10, 2**24)),
    ]


def pieces(value, bits, count):
    parts = []
    for _ in range(count):
        parts.append(rounded(value - fsum(parts), bits))
    return parts


def two_over_pi(bits, count):
    with workprec(bits * count + 64):
        return [int(floor(ldexp(2 / pi, bits * (i + 1)))) % 2**bits for i in range(count)]


def emit(name, doc, rows):
    print(f"\n/// {doc}\npub(crate) const {name}: Table = Table {{")
    for (width, _), row in zip(WIDTHS, rows):
        print(f"    {width}: &[{', '.join(repr(float(c)) for c in row)}],")
    print("};")


print("//! Coefficients and split constants, written by `tools/coefficients.py`: edit that, not this.")
print("//!\n//! Polynomials start at their constant term. Each `single` entry is exactly an f32. An error is")
print("//! that of the formula in exact arithmetic, in units of 2^-24 and 2^-53 of the result.")
print("\n#![allow(clippy::approx_constant)]\n\nuse crate::number::Table;")
for name, doc, value, count in (("LN_2", "ln(2)", ln2, 2), ("HALF_PI", "pi / 2", pi / 2, 3), ("TWO_THIRDS", "2 / 3", mpf(2) / 3, 2)):
    emit(name, f"{doc}, as a sum of floats.", [pieces(value, bits, count) for _, bits in WIDTHS])
emit("TWO_OVER_PI", "The digits of 2 / pi after the point, in base 2^24 and 2^53.", [two_over_pi(24, 9), two_over_pi(53, 23)])
for specs in zip(polynomials(False), polynomials(True)):
    fits = [fit(*problem, bits, target) for (_, _, problem, target), (_, bits) in zip(specs, WIDTHS)]
    error = " and ".join(f"{float(e):.2g}" for _, e in fits)
    emit(specs[0][0], f"`{specs[0][1]}`.\n/// Error {error}.", [p for p, _ in fits])
