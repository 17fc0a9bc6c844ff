"""What peer.py needs of JAX."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np

import kernels_jax
import networks_jax
import training_jax
from programs import algorithms_jax, learning_jax, simulations_jax, solvers_jax

MODULES = training_jax, kernels_jax, networks_jax, algorithms_jax, learning_jax, simulations_jax, solvers_jax
WORKLOADS = {name: value for module in MODULES for name, value in vars(module).items()}
TYPES = {"bf16": jnp.bfloat16, "f32": jnp.float32, "f64": jnp.float64}


def bits(start, shape):
    x = jax.lax.iota(jnp.uint32, int(np.prod(shape))).reshape(shape) + start
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return ((x ^ (x >> 15)) >> 8).astype(jnp.int32)


@functools.partial(jax.jit, static_argnums=(1,))
def integers(start, shape, first, count):
    return first + bits(start, shape) % count


@functools.partial(jax.jit, static_argnums=(1, 2))
def floats(start, shape, type, step, centre):
    return ((bits(start, shape) - 2**23).astype(jnp.float32) * step + centre).astype(TYPES[type])


@jax.jit
def sample(x, places):
    return x.reshape(-1)[places], jnp.abs(x.astype(jnp.float32)).mean()


def donating(function, inputs):
    """A call that updates its last argument in place, and takes the last result for the next."""
    *fixed, state = inputs

    def call():
        nonlocal state
        result = function(*fixed, state)
        state = result[-1]
        return result

    return call


class Side:
    context = contextlib.nullcontext
    wait = staticmethod(jax.block_until_ready)

    def __init__(self, device):
        if device != "any":
            jax.config.update("jax_platforms", "cpu" if device == "host" else "cuda")
        # A call on the CPU then runs in the calling thread, and does not overlap the next.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        self.description = f"{jax.__version__} on {jax.devices()[0].device_kind}"

    def configure(self, row):
        jax.config.update("jax_enable_x64", row["type"] == "f64")
        # Nx.Random has the older layout of counters, in which a program draws the same numbers.
        jax.config.update("jax_threefry_partitionable", row["mode"] != "program")
        # The default is TF32 on a GPU, and full precision on the CPU.
        full = row["precision"] == "highest" and row["type"] == "f32"
        full = full and jax.default_backend() != "cpu"
        jax.config.update("jax_default_matmul_precision", "highest" if full else None)

    def make(self, shape, type, start, diagonal=None, **range):
        start, shape = np.uint32(start), tuple(shape)
        if type in ("s32", "s8"):
            x = integers(start, shape, np.int32(range["first"]), np.int32(range["count"]))
            return x.astype(jnp.int8) if type == "s8" else x
        step, centre = np.float32(range["spread"] / 2**23), np.float32(range["centre"])
        x = floats(start, shape, type, step, centre)
        return x + x.T + diagonal * jnp.eye(len(x), dtype=x.dtype) if diagonal else x

    def calls(self, row, sets):
        workload = WORKLOADS[row["workload"]]
        function = functools.partial(workload, **row["options"])
        if getattr(workload, "donates", False):
            function = jax.jit(function, donate_argnums=len(sets[0]) - 1)
            return [donating(function, inputs) for inputs in sets], None
        if row["mode"] != "eager":
            function = jax.jit(function)
        return [functools.partial(function, *inputs) for inputs in sets], None

    def sample(self, x, places):
        values, mean = sample(x, np.array(places, np.int32))
        return np.asarray(values).astype(np.float64).tolist(), float(mean)
