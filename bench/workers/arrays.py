"""What peer.py needs of any side whose tensors are NumPy's arrays, and whose calls are synchronous."""

import contextlib
import math

import numpy as np


class ArraySide:
    context = contextlib.nullcontext

    def wait(self, _result):
        """Its calls are synchronous."""

    def configure(self, _row):
        """It has no setting that outlasts a row."""

    def make(self, shape, type, start, **range):
        x = np.arange(math.prod(shape), dtype=np.uint32) + np.uint32(start)
        x = (x ^ (x >> 16)) * np.uint32(0x21F0AAAD)
        x = (x ^ (x >> 15)) * np.uint32(0x735A2D97)
        x = ((x ^ (x >> 15)) >> 8).astype(np.int32).reshape(shape)
        if type == "s32":
            return range["first"] + x % range["count"]
        return (x - 2**23).astype(np.float32) * (range["spread"] / 2**23) + range["centre"]

    def sample(self, x, places):
        return x.reshape(-1)[places].tolist(), float(np.abs(x).mean())
