"""learning.exs in JAX."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import sigmoid


def k_means(noise, labels, truth, steps):
    x, k = noise + truth[labels], len(truth)

    def step(_, centres):
        members = jax.nn.one_hot(((x[:, None] - centres) ** 2).sum(2).argmin(1), k)
        return members.T @ x / jnp.maximum(members.sum(0), 1)[:, None]

    return lax.fori_loop(0, steps, step, x[:k])


def lstm(inputs, w, u, bias):
    def step(state, x):
        h, c = state
        i, f, g, o = jnp.split(x @ w + h @ u + bias, 4, axis=1)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    zero = jnp.zeros((inputs.shape[1], len(u)))
    return lax.scan(step, (zero, zero), inputs)[1]


def rnn_gradient(inputs, w, u):
    def loss(w, u):
        def step(h, x):
            h = jnp.tanh(x @ w + h @ u)
            return h, (h * h).mean()

        return lax.scan(step, jnp.zeros((inputs.shape[1], len(u))), inputs)[1].sum()

    return jax.grad(loss, (0, 1))(w, u)


def logistic_regression(x, labels, steps):
    def loss(w):
        logits = x @ w
        return (jnp.log1p(jnp.exp(logits)) - labels * logits).mean()

    return lax.fori_loop(0, steps, lambda _, w: w - 0.1 * jax.grad(loss)(w), 0 * x[0])


def adam_epoch(batches, targets, w1, w2):
    def loss(w1, w2, t):
        return ((jnp.tanh(batches[t] @ w1) @ w2 - targets[t]) ** 2).mean()

    def adam(state, slope, t):
        w, m, v = state
        m, v = 0.9 * m + 0.1 * slope, 0.999 * v + 0.001 * slope * slope
        return w - 0.001 * m / (1 - 0.9**t) / (jnp.sqrt(v / (1 - 0.999**t)) + 1e-8), m, v

    def step(t, states):
        slopes = jax.grad(loss, (0, 1))(states[0][0], states[1][0], t)
        return [adam(state, slope, t + 1) for state, slope in zip(states, slopes)]

    states = lax.fori_loop(0, len(batches), step, [(w, 0 * w, 0 * w) for w in (w1, w2)])
    return [state[0] for state in states]
