"""Prints the table that tests/complex.rs reads, with COUNT cases for each function and type.

    python3 native/cpu/tools/complex_reference.py 20 > native/cpu/tests/complex.txt

A line has the op, the type, the parts of each operand and those of the result, from mpmath.
"""

import math
import operator
import random
import struct
import sys

import mpmath as mp

# Enough for 1 + z^2 to keep the smallest z.
mp.mp.prec = 4400

NAMES = "sqrt exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
UNARY = {name: getattr(mp, name) for name in NAMES.split()} | {
    "abs": abs,
    "rsqrt": lambda z: 1 / mp.sqrt(z),
    "sigmoid": lambda z: 1 / (1 + mp.exp(-z)),
}
BINARY = {"multiply": operator.mul, "divide": operator.truediv, "pow": operator.pow}
# For each type: the bits of precision, and the least power of two that overflows.
FORMATS = {"c64": (24, 128), "c128": (53, 1024)}
GROWING = {"exp", "expm1", "sigmoid", "sin", "cos", "tan", "sinh", "cosh", "tanh"}


def part(bits, top):
    """A number that is ordinary, of any size, or close to where some function is hard."""
    uniform = random.uniform
    size = random.choice(
        [
            uniform(0, 2),
            2 ** uniform(-5, 5),
            2 ** uniform(-bits - 4, bits + 4),
            2 ** uniform(8 - top - bits, top - 0.01),
            2 ** uniform(-2 * bits, 0),
            random.choice([1, math.pi / 2, math.pi]) + uniform(-1, 1) * 2 ** uniform(-bits - 4, -1),
            random.choice([top * math.log(2) + uniform(-1, 1), 2 ** uniform(top - 2, top - 0.01)]),
        ]
    )
    value = random.choice([-size, size])
    return struct.unpack("f", struct.pack("f", value))[0] if bits == 24 else value


def number(bits, top, limit=math.inf):
    while True:
        z = complex(part(bits, top), part(bits, top))
        if max(abs(z.real), abs(z.imag)) < limit:
            return z


def case(name, bits, top):
    """Operands and their result, which the type can hold."""
    while True:
        args = [number(bits, top)]
        if name in BINARY:
            args.append(number(bits, top, 8 if name == "pow" else math.inf))
        growth = args[0].imag if name in ("sin", "cos", "tan") else args[0].real
        if name in GROWING and abs(growth) > 4 * top:
            continue
        result = mp.mpc((UNARY | BINARY)[name](*map(mp.mpc, args)))
        if mp.ldexp(1, 2 - top - bits) < abs(result) < mp.ldexp(0.999, top):
            return [*args, complex(result)]


random.seed(1)
for name in UNARY | BINARY:
    for dtype, (bits, top) in FORMATS.items():
        for _ in range(int(sys.argv[1])):
            print(name, dtype, *(f"{z.real!r} {z.imag!r}" for z in case(name, bits, top)))
