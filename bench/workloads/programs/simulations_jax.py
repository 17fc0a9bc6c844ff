"""simulations.exs in JAX."""

import jax.numpy as jnp
from jax import lax, random


def n_body(x, v, mass, steps):
    def step(_, state):
        x, v = state
        offset = x[None] - x[:, None]
        inverse = lax.rsqrt((offset * offset).sum(2) + 0.0625)
        v = v + (offset * (mass * inverse**3)[..., None]).sum(1) / 8192
        return x + v / 8192, v

    return lax.fori_loop(0, steps, step, (x, v))


def ising(bits, seed, steps):
    n = len(bits)

    def step(_, state):
        spins, key = state
        key, sub = random.split(key)
        u = random.uniform(sub, (3,))
        i, j = (u[0] * n).astype(int), (u[1] * n).astype(int)
        around = spins[(i + 1) % n, j] + spins[i - 1, j] + spins[i, (j + 1) % n] + spins[i, j - 1]
        spin = spins[i, j]
        return spins.at[i, j].set(jnp.where(u[2] < jnp.exp(-0.8 * spin * around), -spin, spin)), key

    return lax.fori_loop(0, steps, step, (2 * bits - 1, random.key(seed)))[0]


def metropolis(start, seed, steps):
    def energy(x):
        return ((x * x - 1) ** 2).sum()

    def step(state, _):
        x, key = state
        key, sub = random.split(key)
        proposal = x + 0.5 * random.normal(sub, (2,))
        key, sub = random.split(key)
        x = jnp.where(jnp.log(random.uniform(sub)) < energy(x) - energy(proposal), proposal, x)
        return (x, key), x

    return lax.scan(step, (start, random.key(seed)), length=steps)[1]


def lorenz(start, steps):
    h = 1 / 8192

    def rate(y):
        return jnp.stack([10 * (y[1] - y[0]), y[0] * (28 - y[2]) - y[1], y[0] * y[1] - 8 * y[2] / 3])

    def step(_, y):
        k1 = rate(y)
        k2 = rate(y + h / 2 * k1)
        k3 = rate(y + h / 2 * k2)
        k4 = rate(y + h * k3)
        return y + h * (k1 + 2 * k2 + 2 * k3 + k4) / 6

    return lax.fori_loop(0, steps, step, start)


def van_der_pol(start, until):
    def rate(y):
        return jnp.stack([y[1], 2 * (1 - y[0] * y[0]) * y[1] - y[0]])

    def step(state):
        y, t, h, steps = state
        h = jnp.minimum(h, until - t)
        k1 = rate(y)
        k2 = rate(y + h * k1 / 2)
        k3 = rate(y + 3 * h * k2 / 4)
        after = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
        k4 = rate(after)
        error = jnp.linalg.norm(h * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * k4) / 72) * 2**24
        y, t = lax.cond(error <= 1, lambda: (after, t + h), lambda: (y, t))
        return y, t, h * jnp.clip(0.875 / jnp.cbrt(error), 0.25, 4), steps + 1

    y, _, _, steps = lax.while_loop(lambda state: state[1] < until, step, (start, 0.0, 0.125, 0))
    return y, steps


def heat(start, steps):
    def step(_, u):
        middle = u[1:-1, 1:-1]
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        return u.at[1:-1, 1:-1].set(middle + 0.2 * (around - 4 * middle))

    return lax.fori_loop(0, steps, step, start)


def life(start, steps):
    def step(_, board):
        around = lax.reduce_window(board, 0, lax.add, (3, 3), (1, 1), "SAME") - board
        return ((around == 3) | ((board == 1) & (around == 2))).astype(jnp.int32)

    return lax.fori_loop(0, steps, step, start)


def mandelbrot(corner, side, steps):
    line = 3 / side * jnp.arange(side)
    c = lax.complex(*jnp.meshgrid(corner[0] - 2 + line, corner[1] - 1.5 + line))

    def step(_, state):
        counts, z = state
        inside = jnp.abs(z) <= 2
        return counts + inside, jnp.where(inside, z * z + c, z)

    return lax.fori_loop(0, steps, step, (jnp.zeros(c.shape, int), c))[0].mean(1)


def asian_option(strikes, seed, paths, steps):
    dt = 1 / steps

    def step(_, state):
        total, price, key = state
        key, sub = random.split(key)
        price = price * jnp.exp(0.03 * dt + 0.2 * dt**0.5 * random.normal(sub, (paths,)))
        return total + price, price, key

    start = jnp.zeros(paths), jnp.full(paths, 100.0), random.key(seed)
    total = lax.fori_loop(0, steps, step, start)[0]
    return jnp.maximum(total * dt - strikes[:, None], 0).mean(1) * jnp.exp(-0.05)
