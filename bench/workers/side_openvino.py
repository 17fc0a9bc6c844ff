"""What peer.py needs of OpenVINO."""

import functools
import os

import openvino

from arrays import ArraySide
from onnx_export import exported

TYPES = {"bf16": openvino.Type.bf16, "f32": openvino.Type.f32}


class Side(ArraySide):
    def __init__(self, _device):
        self.core = openvino.Core()
        self.description = f"{openvino.__version__.split('-')[0]} on cpu"

    def calls(self, row, sets):
        # Left to itself, it computes an f32 model in bf16 wherever the processor has that.
        precision = TYPES[row["type"]]
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": int(os.environ["OMP_NUM_THREADS"]),
            "INFERENCE_PRECISION_HINT": precision,
        }
        model = self.core.compile_model(exported(row), "CPU", settings)
        if model.get_property("INFERENCE_PRECISION_HINT") != precision:
            raise RuntimeError(f"it has no {row['type']} on this processor")
        request = model.create_infer_request()

        def infer(inputs):
            return request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()

        return [functools.partial(infer, inputs) for inputs in sets], None
