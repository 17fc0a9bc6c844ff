"""algorithms.exs in JAX."""

import jax
import jax.numpy as jnp
from jax import lax


def edit_distance(a, b):
    def next_row(row, letter):
        def cell(left, above):
            up, diagonal, other = above
            best = jnp.minimum(jnp.minimum(left, up) + 1, diagonal + (letter != other))
            return best, best

        rest = lax.scan(cell, row[0] + 1, (row[1:], row[:-1], b))[1]
        return jnp.concatenate([row[:1] + 1, rest]), None

    return lax.scan(next_row, jnp.arange(len(b) + 1), a)[0]


def knapsack(weights, values, capacity):
    def step(i, best):
        room = jnp.arange(capacity + 1) - weights[i]
        return jnp.where(room >= 0, jnp.maximum(best, best[jnp.maximum(room, 0)] + values[i]), best)

    return lax.fori_loop(0, len(weights), step, jnp.zeros(capacity + 1, int))


def viterbi(transitions, emissions, seen):
    def forward(score, symbol):
        paths = score[:, None] + transitions
        return paths.max(0) + emissions[symbol], paths.argmax(0)

    score, back = lax.scan(forward, emissions[seen[0]], seen[1:])
    first, rest = lax.scan(lambda state, row: (row[state], state), score.argmax(), back, reverse=True)
    return jnp.concatenate([first[None], rest])


def time_warping(a, b):
    def row(i, table):
        def cell(j, table):
            best = jnp.minimum(jnp.minimum(table[i - 1, j], table[i, j - 1]), table[i - 1, j - 1])
            return table.at[i, j].set(jnp.abs(a[i - 1] - b[j - 1]) + best)

        return lax.fori_loop(1, len(b) + 1, cell, table)

    table = jnp.full((len(a) + 1, len(b) + 1), jnp.inf).at[0, 0].set(0)
    return lax.fori_loop(1, len(a) + 1, row, table)[-1, 1:]


def floyd_warshall(lengths):
    return lax.fori_loop(0, len(lengths), lambda k, d: jnp.minimum(d, d[:, k][:, None] + d[k]), lengths)


def dijkstra(lengths):
    n = len(lengths)

    def step(_, state):
        d, done = state
        nearest = jnp.where(done, jnp.inf, d).argmin()
        return jnp.minimum(d, d[nearest] + lengths[nearest]), done.at[nearest].set(True)

    return lax.fori_loop(0, n, step, (jnp.full(n, jnp.inf).at[0].set(0), jnp.zeros(n, bool)))[0]


def union_find(edges, nodes):
    def halve(state):
        parents, node = state
        above = parents[parents[node]]
        return parents.at[node].set(above), above

    def find(parents, node):
        return lax.while_loop(lambda state: state[0][state[1]] != state[1], halve, (parents, node))

    def join(parents, edge):
        parents, a = find(parents, edge[0])
        parents, b = find(parents, edge[1])
        return parents.at[jnp.maximum(a, b)].set(jnp.minimum(a, b)), None

    return lax.scan(join, jnp.arange(nodes), edges)[0]


def binary_search(gaps, queries):
    ordered = jnp.cumsum(gaps)

    def place(query):
        def halve(bounds):
            low, high = bounds
            middle = (low + high) // 2
            return lax.cond(ordered[middle] < query, lambda: (middle + 1, high), lambda: (low, middle))

        return lax.while_loop(lambda bounds: bounds[0] < bounds[1], halve, (0, len(ordered)))[0]

    return lax.map(place, queries)


def insertion_sort(unsorted):
    def insert(i, x):
        value = x[i]

        def larger(state):
            x, j = state
            return (j > 0) & (x[j - 1] > value)

        def shift(state):
            x, j = state
            return x.at[j].set(x[j - 1]), j - 1

        x, j = lax.while_loop(larger, shift, (x, i))
        return x.at[j].set(value)

    return lax.fori_loop(1, len(unsorted), insert, unsorted)


def first_above(x):
    return lax.while_loop(lambda place: (place < len(x)) & (x[place] <= 2), lambda place: place + 1, 0)


@jax.vmap
def collatz(start):
    def step(state):
        n, steps = state
        return jnp.where(n % 2 == 0, n // 2, 3 * n + 1), steps + 1

    return lax.while_loop(lambda state: state[0] != 1, step, (start, 0))[1]


def branching(start, steps):
    def step(_, level):
        return lax.cond(level > 1, lambda: level / 4, lambda: level + 0.7)

    return lax.fori_loop(0, steps, step, start)


def guarded_update(start, last):
    def step(i, rows):
        return jnp.where(i <= last, lax.dynamic_update_slice(rows, rows[i - 1][None], (i, 0)), rows)

    return lax.fori_loop(1, len(start), step, start)


def histogram(points, bins):
    places = ((points + 1) * (bins / 2)).astype(int)
    return jnp.zeros((bins,) * points.shape[1], int).at[tuple(places.T)].add(1)
