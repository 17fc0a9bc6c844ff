"""solvers.exs in JAX."""

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular


def conjugate_gradients(a, sides):
    def iterate(state):
        x, r, p, norm = state
        ap = a @ p
        step = norm / (p @ ap)
        r = r - step * ap
        after = r @ r
        return x + step * p, r, r + after / norm * p, after

    def solve(b):
        return lax.while_loop(lambda state: state[3] > 1e-10, iterate, (0 * b, b, b, b @ b))[0]

    return lax.map(solve, sides)


def kepler(anomalies):
    def solve(mean):
        def iterate(state):
            e, _ = state
            step = (e - 0.6 * jnp.sin(e) - mean) / (1 - 0.6 * jnp.cos(e))
            return e - step, step

        return lax.while_loop(lambda state: jnp.abs(state[1]) > 1e-4, iterate, (mean, 1.0))[0]

    return lax.map(solve, anomalies)


def newton_system(a, sides):
    def follow(x, b):
        def iterate(state):
            x, _ = state
            step = jnp.linalg.solve(a + jnp.diag(3 * x * x), a @ x + x * x * x - b)
            return x - step, jnp.abs(step).max()

        return lax.while_loop(lambda state: state[1] > 1e-4, iterate, (x, 1.0))[0], None

    return lax.scan(follow, 0 * sides[0], sides)[0]


def thomas(lower, diagonal, upper, side):
    def forward(before, row):
        (c, d), (lower, diagonal, upper, side) = before, row
        pivot = diagonal - lower * c
        return ((upper / pivot, (side - lower * d) / pivot),) * 2

    def backward(x, row):
        c, d = row
        return (d - c * x,) * 2

    rows = lax.scan(forward, (0.0, 0.0), (lower, diagonal, upper, side))[1]
    return lax.scan(backward, 0.0, rows, reverse=True)[1]


def gauss_seidel(start, sweeps):
    n = len(start)

    def row(i, u):
        def cell(j, u):
            return u.at[i, j].set((u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]) / 4)

        return lax.fori_loop(1, n - 1, cell, u)

    return lax.fori_loop(0, sweeps, lambda _, u: lax.fori_loop(1, n - 1, row, u), start)


def page_rank(sources, targets, nodes, steps):
    degrees = jnp.zeros(nodes).at[sources].add(1)

    def step(_, rank):
        return 0.15 / nodes + 0.85 * jnp.zeros(nodes).at[targets].add((rank / degrees)[sources])

    return lax.fori_loop(0, steps, step, jnp.full(nodes, 1 / nodes))


def kalman(readings):
    f = jnp.array([[1, 0, 0.1, 0], [0, 1, 0, 0.1], [0, 0, 1, 0], [0, 0, 0, 1]])
    h = jnp.array([[1.0, 0, 0, 0], [0, 1, 0, 0]])

    def step(state, reading):
        x, p = state
        x, p = f @ x, f @ p @ f.T + 0.01 * jnp.eye(4)
        gain = p @ h.T @ jnp.linalg.inv(h @ p @ h.T + 0.25 * jnp.eye(2))
        x = x + gain @ (reading - h @ x)
        return (x, (jnp.eye(4) - gain @ h) @ p), x

    return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), readings)[1]


def biquad(signal):
    def step(state, x):
        y = 0.0675 * x + state[0]
        return (0.135 * x + 1.143 * y + state[1], 0.0675 * x - 0.413 * y), y

    return lax.scan(step, (0.0, 0.0), signal)[1]


def moving_average(signal):
    return lax.scan(lambda mean, x: (0.95 * mean + 0.05 * x,) * 2, 0.0, signal)[1]


def tiny_cholesky(factors, points):
    lower = jnp.linalg.cholesky(gram(factors))
    z = solve_triangular(lower, points[..., None], lower=True)[..., 0]
    return -(z * z / 2 + jnp.log(jnp.diagonal(lower, axis1=1, axis2=2))).sum(1)


def tiny_solve(factors, sides):
    return jnp.linalg.solve(gram(factors), sides[..., None])[..., 0]


def tiny_eigh(factors):
    return jnp.linalg.eigh(gram(factors))[0][:, ::-1]


def gram(x):
    return x @ x.mT + jnp.eye(x.shape[1])
