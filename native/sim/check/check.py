"""Runs NVRTC's PTX for kernels.cu on the driver that is on the library path, and compares every
result with one computed here. Usage: check.py NVRTC_FOLDER [--speed]
"""

import math
import operator
import random
import struct
import sys
import time
from array import array
from collections import Counter
from fractions import Fraction
from functools import reduce
from pathlib import Path

from cuda import Device, compile_to_ptx

rng = random.Random(1)


def zeros(code, count):
    return array(code, [0]) * count


def draw(code, count, low, high):
    return array(code, [rng.randint(low, high) for _ in range(count)])


def single(number):
    return array("f", [number])[0]


def signed(number, bits):
    half = 1 << bits - 1
    return (number + half) % (2 * half) - half


def expect(got, wanted, tolerance=0):
    for index, (a, b) in enumerate(zip(got, wanted, strict=True)):
        if a != b and not abs(a - b) <= tolerance * abs(b):
            sys.exit(f"element {index} is {a!r}, not {b!r}")


def product(device):
    m, n, k = 70, 67, 37
    a, b, c = draw("f", m * k, -9, 9), draw("f", k * n, -9, 9), zeros("f", m * n)
    device.run("product", (2, 2), 256, a, b, c, m, n, k)
    rows = [a[i * k : i * k + k] for i in range(m)]
    expect(c, [sum(map(operator.mul, row, b[j::n])) for row in rows for j in range(n)])


def row_sums(device):
    rows, sums = draw("f", 5 * 777, -99, 99), zeros("f", 5)
    device.run("row_sums", 5, 192, rows, sums, 777, shared=24)
    expect(sums, [sum(rows[i * 777 : i * 777 + 777]) for i in range(5)])


def lanes(device):
    values, out, wanted = array("i", rng.sample(range(-20, 44), 64)), zeros("i", 8 * 64), []
    device.run("lanes", 1, 64, values, out)
    for i in range(64):
        warp = values[i & 32 :][:32]
        wanted += [
            values[i - 3 if i % 8 >= 3 else i],
            values[i + 5 if i % 16 < 11 else i],
            values[i // 4 * 4 + 2],
            signed(sum((v & 1) << lane for lane, v in enumerate(warp)), 32),
            1 if 5 in warp else 2,
            43,
            values[i ^ 9],
            values[i ^ 2] if i & 1 else -1,
        ]
    expect(out, wanted)


def library_math(device):
    for name, code, unit in [("math32", "f", 2**-23), ("math64", "d", 2**-52)]:
        # The largest arguments take the slow range reduction, with its tables and carry chains.
        scales = [1e-6, 1, 1, 10, 1e3, 1e7, 1e18, 1e30] * 64
        xs = array(code, [rng.uniform(-scale, scale) for scale in scales])
        out, wanted = zeros(code, 19 * len(xs)), []
        device.run(name, len(xs) // 64, 64, xs, out)
        narrow = single if code == "f" else float
        for x in xs:
            a = abs(x)
            s = narrow(x / narrow(1 + a))
            root = a ** (1 / 3)
            wanted += [math.exp(8 * s), math.sin(x), math.cos(x), math.tan(x), math.log(a), a**s]
            wanted += [math.erf(x), math.tanh(x), math.atan(x), math.asin(s / 2), math.sqrt(a)]
            wanted += [math.log1p(a), math.fmod(x, 3), math.copysign(2 * root + a / root**2, x) / 3]
            wanted += [math.floor(x), round(x), 1 / x, math.atan2(x, -2), s]
        expect(out, wanted, 5 * unit)


def directed_rounding(device):
    scales = [rng.choice([-75, -60, -20, 0, 0, 3, 30]) for _ in range(1024)]
    values = array("f", [math.ldexp(rng.uniform(-1, 1), scale) for scale in scales])
    out, wanted = zeros("f", 15 * 512), []
    device.run("directed", 4, 128, values, out)
    for a, b in zip(map(Fraction, values[::2]), map(Fraction, values[1::2])):
        for exact in [a + b, a * b, a / b, a * b + a, a * b]:
            exponent = math.frexp(exact)[1]
            exponent -= abs(exact) < Fraction(2) ** (exponent - 1)
            unit = Fraction(2) ** max(exponent - 24, -149)
            wanted += [way(exact / unit) * unit for way in (math.floor, math.ceil, math.trunc)]
    expect(out, wanted)


def integers(device):
    def quotient(a, b):
        return math.trunc(Fraction(a, b))

    numbers = [signed(rng.getrandbits(rng.choice([9, 32, 45, 64, 64])), 64) for _ in range(1024)]
    values = array("q", [number | 1 if i % 2 else number for i, number in enumerate(numbers)])
    out, wanted = zeros("q", 24 * 512), []
    device.run("integers", 4, 128, values, out)
    for a, b in zip(values[::2], values[1::2]):
        x, y, ua, ub = signed(a, 32), signed(b, 32), a % 2**64, b % 2**64
        ux, uy = a % 2**32, b % 2**32
        octets = (uy << 32 | ux).to_bytes(8, "little")
        unit = 1 << max(abs(a).bit_length() - 24, 0)
        wanted += [quotient(a, b), a - b * quotient(a, b), ua // ub, quotient(x, y)]
        wanted += [x - y * quotient(x, y), ux // uy, quotient(x, 7), a - 1000 * quotient(a, 1000)]
        wanted += [quotient(signed(a, 16), signed(b, 8)), a * b >> 64, ua * ub >> 64, x * y >> 32]
        wanted += [ua.bit_count(), 64 - ua.bit_length(), (ux & -ux).bit_length()]
        wanted += [int(f"{ux:032b}"[::-1], 2), a >> (b & 63)]
        wanted += [((uy << 32 | ux) << (b >> 8 & 31) >> 32) % 2**32]
        wanted += [int.from_bytes(bytes(octets[i] for i in (3, 0, 4, 6)), "little"), min(a, b)]
        wanted += [ux >> 5 & 0x7FF, (ua << 64 | ub) + ua >> 64]
        wanted += [signed(signed(x, 24) * signed(y, 24), 32), round(Fraction(a, unit)) * unit]
    expect(out, [signed(number, 64) for number in wanted])


def halves(device):
    ties = [math.ldexp(2 * i + 1, scale) for i in range(1024, 1088) for scale in (-11, -36)]
    others = [math.ldexp(rng.uniform(-1, 1), rng.randint(-27, 15)) for _ in range(896)]
    values, narrow, wide = array("f", ties + others), zeros("H", 1024), zeros("f", 1024)
    device.run("halves", 4, 256, values, narrow, wide)
    packed = struct.pack("1024e", *values)
    expect(narrow, array("H", packed))
    expect(wide, struct.unpack("1024e", packed))


def divergent_loops(device):
    out, wanted = zeros("i", 500), []
    device.run("divergent", 6, 96, out, 500)
    for i in range(500):
        n, steps, peak, visits = i + 1, 0, i + 1, 0
        while n != 1:
            visits += n % 7 == i % 7
            n = 3 * n + 1 if n % 2 else n // 2
            if n > 5000:
                break
            steps, peak = steps + 1, max(peak, n)
        wanted.append(steps * (3, -1, 4, -1, 5)[i % 5] + peak + visits * (100, -200, 300)[i % 3])
    expect(out, wanted)


def atomics(device):
    values = draw("i", 64 * 128, -999, 999)
    bins, extremes, total, largest = zeros("i", 16), zeros("i", 4), zeros("f", 1), zeros("Q", 1)
    device.run("atomics", 64, 128, values, bins, extremes, total, largest)
    counts = Counter(v & 15 for v in values)
    expect(bins, [counts[i] for i in range(16)])
    expect(extremes, [min(values), max(values), reduce(operator.xor, values), len(values) % 100])
    expect([total[0], largest[0]], [sum(values), max(v * v for v in values)])


def vector_accesses(device):
    b, s, d = draw("b", 256, -128, 127), draw("h", 128, -32768, 32767), draw("d", 128, -999, 999)
    out, back = zeros("i", 256), zeros("B", 256)
    device.run("vectors", 2, 32, b, s, d, out, back)
    for i in range(64):
        (x, y, z, w), (p, q) = b[4 * i : 4 * i + 4], s[2 * i : 2 * i + 2]
        expect(out[4 * i : 4 * i + 4], [x + w, y * z, p - q, d[2 * i] * d[2 * i + 1]])
        expect(back[4 * i : 4 * i + 4], [v % 256 for v in (w, z, p, x)])


def speed(device):
    m, n, k = 64, 4096, 4096
    a, b, c = array("f", [1]) * (m * k), array("f", [2]) * (k * n), zeros("f", m * n)
    start, busy = time.perf_counter(), time.process_time()
    device.run("product", (n // 64, m // 64), 256, a, b, c, m, n, k)
    wall, busy = time.perf_counter() - start, time.process_time() - busy
    expect(c, [2 * k] * (m * n))
    print(f"({m * n * k / 1e9:.2f} G FMAs in {wall:.2f} s, {busy:.2f} s of processor time)", end=" ")


CHECKS = [product, row_sums, lanes, library_math, directed_rounding, integers, halves]
CHECKS += [divergent_loops, atomics, vector_accesses]


def main(tools, *flags):
    device = Device()
    source = Path(__file__).with_name("kernels.cu").read_bytes()
    device.load(compile_to_ptx(tools, source, min(device.capability(), 90)))
    for check in [speed] if "--speed" in flags else CHECKS:
        print(check.__name__, end=" ", flush=True)
        check(device)
    print("ok")


if __name__ == "__main__":
    main(*sys.argv[1:])
