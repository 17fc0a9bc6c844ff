"""training.exs in JAX."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import sigmoid, silu

from kernels_jax import attention, conv, gelu, layer_norm
from networks_jax import dense, step

LAYOUT = "NHWC", "HWIO", "NHWC"


def gpt_step(params, velocity, ids, labels, heads):
    def predict(tokens, positions, blocks):
        x = transformer(tokens[ids] + positions, blocks, heads, is_causal=True)
        return x.reshape(ids.size, -1) @ tokens.T

    return step(params, velocity, labels, predict)


def encoder_step(params, velocity, text, labels, heads):
    def predict(tokens, positions, blocks, head):
        x = transformer(tokens[text[0]] + positions, blocks, heads, mask=text[1][:, None, None] != 0)
        return dense(x.mean(1), *head)

    return step(params, velocity, labels, predict)


def vit_step(params, velocity, images, labels, heads):
    def predict(patch, positions, blocks, head):
        x = patches(images, patch).reshape(len(images), *positions.shape)
        return dense(transformer(x + positions, blocks, heads).mean(1), *head)

    return step(params, velocity, labels, predict)


def resnet_step(params, velocity, images, labels):
    def predict(stem, stages, head):
        x = max_pool(silu(normed_conv(images, *stem, 2)))
        for first, second, *third in stages:
            y = normed_conv(silu(normed_conv(x, *first, 1 + len(third))), *second)
            x = silu(y + (normed_conv(x, *third[0], 2) if third else x))
        return dense(x.mean((1, 2)), *head)

    return step(params, velocity, labels, predict)


def unet_step(params, velocity, images, labels):
    def unet(x, down, inner=None, up=None, joined=None):
        x = silu(normed_conv(x, *down))
        if inner is None:
            return x
        y = lax.conv_transpose(unet(average_pool(x, 2), *inner), up, (2, 2), "VALID")
        return silu(normed_conv(jnp.concatenate([x, y], 3), *joined))

    def predict(levels, head):
        return dense(unet(images, *levels), *head).reshape(len(labels), -1)

    return step(params, velocity, labels, predict)


def lstm_step(params, velocity, inputs, labels):
    def predict(w, u, head):
        def advance(state, x):
            i, f, g, o = jnp.split(dense(x, *w) + state[0] @ u, 4, 1)
            c = sigmoid(f) * state[1] + sigmoid(i) * jnp.tanh(g)
            return (sigmoid(o) * jnp.tanh(c), c), None

        zero = jnp.zeros((inputs.shape[1], len(u)))
        return dense(lax.scan(advance, (zero, zero), inputs)[0][0], *head)

    return step(params, velocity, labels, predict)


def causal_attention(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def attention_gradients(q, k, v, dy, causal):
    return jax.vjp(lambda *operands: attention(*operands, causal), q, k, v)[1](dy)


def patch_gradient(x, w, dy):
    return jax.grad(lambda x: (patches(x, w) * dy).sum())(x)


def average_pool_gradient(x, dy, side):
    return jax.grad(lambda x: (average_pool(x, side) * dy).sum())(x)


def max_pool_gradient(x, dy):
    return jax.grad(lambda x: (max_pool(x) * dy).sum())(x)


def cholesky_gradient(a):
    return jax.grad(lambda a: jnp.linalg.cholesky(a @ a.T + jnp.eye(len(a))).sum())(a)


def transformer(x, blocks, heads, **masks):
    for first, q, k, v, out, second, up, down in blocks:
        y = layer_norm(x, *first)
        parts = [part.reshape(*x.shape[:2], heads, -1) for part in (dense(y, *q), y @ k, dense(y, *v))]
        x = x + dense(jax.nn.dot_product_attention(*parts, **masks).reshape(x.shape), *out)
        x = x + dense(gelu(dense(layer_norm(x, *second), *up)), *down)
    return x


def patches(x, w):
    return lax.conv_general_dilated(x, w, w.shape[:2], "VALID", dimension_numbers=LAYOUT)


def normed_conv(x, w, scale, shift, stride=1):
    return jax.nn.standardize(conv(x, w, stride), (0, 1, 2), epsilon=1e-5) * scale + shift


def max_pool(x):
    padding = (0, 0), (1, 1), (1, 1), (0, 0)
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)


def average_pool(x, side):
    window = 1, side, side, 1
    return lax.reduce_window(x, 0.0, lax.add, window, window, "VALID") / side**2
