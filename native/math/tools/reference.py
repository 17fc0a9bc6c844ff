#!/usr/bin/env python3
"""Prints f64 test cases, worked out to 256 bits. Needs mpmath. From the crate's folder:

    python3 tools/reference.py 100 > tests/functions/reference.txt

The argument is the number of cases for each function. A line holds the function, its operands, the
nearest f64 to the result, and the ULPs by which the result exceeds that.
"""

import math
import random
import sys

from mpmath import mp

mp.prec = 256
random.seed(1)
uniform = random.uniform


def sign():
    return random.choice((-1, 1))


def between(low, high):
    return lambda: uniform(low, high)


def binades(low, high, signed=True):
    return lambda: math.ldexp(uniform(1, 2), random.randint(low, high)) * (sign() if signed else 1)


def near(centre, side=None):
    return lambda: centre + (side or sign()) * binades(-52, -2, False)()


def near_quarter_turn():
    """The float that is closest to a multiple of pi/2 in a binade, by continued fractions."""
    exponent = random.choice((random.randint(-50, -8), random.randint(-8, 971)))
    with mp.workprec(1400):
        rest, previous, best = mp.frac(mp.ldexp(2 / mp.pi, exponent)), 0, 1
        while True:
            digit = int(1 / rest)
            if digit * best + previous >= 2**53:
                return math.ldexp(best, exponent)
            rest, previous, best = 1 / rest - digit, best, digit * best + previous


def power_operands():
    x = random.choice((POSITIVE, between(0.5, 2), near(1)))()
    return x, random.choice((between(-745, 709), between(-2, 2)))() / math.log(x)


SMALL, ANY, POSITIVE = binades(-60, -1), binades(-1074, 1023), binades(-1074, 1023, False)
ANGLES = [SMALL, between(-7, 7), binades(3, 60), binades(60, 1023), near_quarter_turn]
UNIT = [SMALL, between(-1, 1), between(-1, 1), near(1, -1), near(-1, 1)]
GROWING = [SMALL, between(-2, 2), between(-40, 40), between(-710.4, 710.4)]
LINE = [SMALL, between(-1.2, 1.2), between(-7, 7), binades(0, 40), ANY]
FUNCTIONS = {
    "exp": (mp.exp, [SMALL, between(-2, 2), between(-745, 709.7), between(-746, -707)]),
    "expm1": (mp.expm1, [SMALL, between(-2, 2), between(-40, 40), between(0, 709.7)]),
    "sigmoid": (lambda x: 1 / (1 + mp.exp(-x)), GROWING + [between(-746, -707)]),
    "log": (mp.log, [POSITIVE, between(0.5, 2), near(1), binades(-1074, -1020, False)]),
    "log1p": (mp.log1p, [SMALL, POSITIVE, between(-1, 2), near(-1, 1)]),
    "sin": (mp.sin, ANGLES),
    "cos": (mp.cos, ANGLES),
    "tan": (mp.tan, ANGLES),
    "asin": (mp.asin, UNIT),
    "acos": (mp.acos, UNIT),
    "atan": (mp.atan, LINE),
    "sinh": (mp.sinh, GROWING),
    "cosh": (mp.cosh, GROWING),
    "tanh": (mp.tanh, [SMALL, between(-1, 1), between(-20, 20)]),
    "asinh": (mp.asinh, LINE),
    "acosh": (mp.acosh, [near(1, 1), between(1, 4), binades(0, 40, False), binades(0, 1023, False)]),
    "atanh": (mp.atanh, UNIT),
    "erf": (mp.erf, [SMALL, between(-1.5, 1.5), between(-6.5, 6.5)]),
    "erfc": (mp.erfc, [SMALL, between(-1.5, 1.5), between(-6.5, 6.5), between(0, 27.5)]),
    "erf_inv": (mp.erfinv, UNIT),
    "cbrt": (lambda x: mp.sign(x) * mp.cbrt(abs(x)), LINE),
    "rsqrt": (lambda x: 1 / mp.sqrt(x), [POSITIVE, between(0, 4)]),
    "pow": (mp.power, [power_operands]),
    "atan2": (mp.atan2, [lambda draw=draw: (draw(), draw()) for draw in LINE]),
}

for name, (function, samplers) in FUNCTIONS.items():
    for case in range(int(sys.argv[1])):
        operands = samplers[case % len(samplers)]()
        operands = operands if isinstance(operands, tuple) else (operands,)
        exact = function(*map(mp.mpf, operands))
        nearest = float(exact)
        print(name, *operands, nearest, f"{float((exact - nearest) / math.ulp(nearest)):.2f}")
