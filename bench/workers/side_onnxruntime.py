"""What peer.py needs of ONNX Runtime. Its CPU provider has no bf16 products, so every row runs in f32."""

import functools
import os

import onnxruntime

from arrays import ArraySide
from onnx_export import exported


class Side(ArraySide):
    def __init__(self, _device):
        self.description = f"{onnxruntime.__version__} on cpu, in f32 for every row"

    def calls(self, row, sets):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
        model = onnxruntime.InferenceSession(exported(row), options, ["CPUExecutionProvider"])
        names = [each.name for each in model.get_inputs()]
        return [functools.partial(model.run, None, dict(zip(names, inputs))) for inputs in sets], None
