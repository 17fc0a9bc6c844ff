"""What peer.py needs of scikit-learn."""

import contextlib
import functools
import math

import numpy as np
import sklearn

from programs import scholar_sklearn


class Side:
    context = contextlib.nullcontext

    def __init__(self, _device):
        self.description = f"{sklearn.__version__} on cpu"

    def wait(self, _result):
        """Its calls are synchronous."""

    def configure(self, _row):
        """It has no setting that a row changes."""

    def make(self, shape, type, start, **range):
        x = np.arange(math.prod(shape), dtype=np.uint32) + np.uint32(start)
        x = (x ^ (x >> 16)) * np.uint32(0x21F0AAAD)
        x = (x ^ (x >> 15)) * np.uint32(0x735A2D97)
        x = ((x ^ (x >> 15)) >> 8).astype(np.int32).reshape(shape)
        if type == "s32":
            return range["first"] + x % range["count"]
        return (x - 2**23).astype(np.float32) * (range["spread"] / 2**23) + range["centre"]

    def calls(self, row, sets):
        workload = getattr(scholar_sklearn, row["workload"])
        return [functools.partial(workload, *inputs, **row["options"]) for inputs in sets], None

    def sample(self, x, places):
        return x.reshape(-1)[places].tolist(), float(np.abs(x).mean())
