"""The ONNX file of a row of models_torch.py, in f32 and with fixed shapes, kept in the user's cache.

The export runs this file in a process of its own, so that no runtime is timed with PyTorch loaded.
"""

import hashlib
import importlib.metadata
import json
import os
import pathlib
import subprocess
import sys

WORKLOADS = pathlib.Path(__file__).parent.parent / "workloads"


def exported(row):
    """The file's path. Its name is a hash of what the export depends on."""
    model = row["options"]["model"]
    job = json.dumps([row["workload"], model, [[each["shape"], each["type"]] for each in row["inputs"]]])
    weights = pathlib.Path(os.environ["REXLA_MODELS"], model, "model.safetensors").stat()
    versions = [importlib.metadata.version(name) for name in ("torch", "transformers", "onnxscript")]
    source = (WORKLOADS / "models_torch.py").read_text()
    key = hashlib.sha256(repr([job, weights.st_size, weights.st_mtime, versions, source]).encode())
    cache = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache")
    path = cache / "rexla" / "onnx" / model / f"{key.hexdigest()[:16]}.onnx"
    if not path.exists():
        print(f"exporting {path}", flush=True)
        done = subprocess.run([sys.executable, "-B", __file__, job, path], input="", capture_output=True, text=True)
        if done.returncode != 0:
            raise RuntimeError(f"the export failed: {done.stderr[-400:]}")
    return str(path)


def export(workload, model, inputs, path):
    sys.path.append(str(WORKLOADS))
    import models_torch
    import torch

    module, _ = getattr(models_torch, workload)(model, "f32")
    types = {"f32": torch.float32, "s32": torch.int32}
    examples = tuple(torch.ones(shape, dtype=types[type]) for shape, type in inputs)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.part")
    torch.onnx.export(module.eval(), examples, partial, external_data=False)
    partial.replace(path)


if __name__ == "__main__":
    export(*json.loads(sys.argv[1]), pathlib.Path(sys.argv[2]))
