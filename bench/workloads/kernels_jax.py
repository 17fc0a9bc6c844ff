"""kernels.exs in JAX."""

import jax
import jax.numpy as jnp
from jax import lax

copy = jnp.copy
add = jnp.add


def add_each(*xs):
    return [x + x for x in xs]


def gelu(x):
    return jax.nn.gelu(x, approximate=False)


softmax = jax.nn.softmax


def layer_norm(x, scale, shift):
    return jax.nn.standardize(x, epsilon=1e-5) * scale + shift


def sum(x, axes):
    return x.sum(axes)


transpose = jnp.transpose


def transpose_add(a, b):
    return a.T + b


product = batched_product = jnp.matmul


def integer_product(a, b):
    return jnp.matmul(a, b, preferred_element_type=jnp.int32)


def codebook_product(x, codes, book):
    return x @ book[codes].T


def stacked_product(x, codes):
    fields = jnp.stack([codes >> shift & 3 for shift in (0, 2, 4, 6)], -1)
    return x @ fields.reshape(len(codes), -1).T


def attention(q, k, v, causal=False):
    fused = jax.default_backend() == "gpu" and q.dtype == jnp.bfloat16 and q.shape[3] % 8 == 0
    return jax.nn.dot_product_attention(q, k, v, is_causal=causal, implementation="cudnn" if fused else None)


def conv(x, w, stride):
    pad = w.shape[0] // 2
    return lax.conv_general_dilated(
        x,
        w,
        (stride, stride),
        [(pad, pad)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[3] // w.shape[2],
    )


def conv_channels_first(x, w):
    return lax.conv(x, w, (1, 1), "SAME")


def conv_gradients(x, w, dy, stride):
    return jax.vjp(lambda x, w: conv(x, w, stride), x, w)[1](dy)


def sort(x):
    return jnp.sort(x, stable=False)


argsort = jnp.argsort
top_k = lax.top_k
cumulative_sum = jnp.cumsum


def gather(table, indices):
    return table[indices]


def uniform(seed, size):
    return jax.random.uniform(jax.random.key(seed), (size,))


def normal(seed, size):
    return jax.random.normal(jax.random.key(seed), (size,))


fft = jnp.fft.fft


def cholesky(x):
    return lax.linalg.cholesky(x, symmetrize_input=False)


def lu(x):
    return jnp.triu(lax.linalg.lu(x)[0])


def triangular_solve(a, b):
    return lax.linalg.triangular_solve(a, b, left_side=True, lower=True)


def svd(x):
    return jnp.linalg.svd(x, full_matrices=False)


def qr(x):
    q, r = jnp.linalg.qr(x)
    return jnp.abs(q), jnp.abs(r)


def loop(x, a, b, steps):
    return lax.fori_loop(0, steps, lambda _, x: x * a + b, x)
