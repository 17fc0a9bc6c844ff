"""A peer's side of the comparison: python peer.py jax|torch|sklearn|onnxruntime|openvino|llama_cpp host|cuda|any

It answers the requests of harness/side.exs until its input ends:

  describe  its version and device
  prepare   makes a row's inputs, and gives the seconds and the digest of the first call
  time      the seconds for a call, in each of `count` runs of `calls` calls with one wait at the end
  peak      the most bytes that a call holds at once, with its results and without its arguments

Element i of an input comes from the top 24 bits of a 32-bit hash of start + i, so that every side
makes the same data on its own device.
"""

import importlib
import itertools
import json
import math
import pathlib
import sys
import time

sys.path.append(str(pathlib.Path(__file__).parent.parent / "workloads"))

SAMPLED = 4096


class Worker:
    def __init__(self, name, device):
        self.side = importlib.import_module(f"side_{name}").Side(device)
        self.calls = []

    def describe(self):
        return {"text": self.side.description}

    def prepare(self, **row):
        self.calls = []
        self.side.configure(row)
        sets = [self.make(row["inputs"]) for _ in range(row["copies"])]
        self.calls, checked = self.side.calls(row, sets)
        self.side.wait(sets)
        first, result = self.timed(self.calls[:1])
        with self.side.context():
            return {"first": first, "digest": self.digest(checked() if checked else result)}

    def time(self, calls, count):
        run = list(itertools.islice(itertools.cycle(self.calls), calls))
        return [self.timed(run)[0] / calls for _ in range(count)]

    def peak(self):
        with self.side.context():
            return self.side.peak(self.calls[0])

    def timed(self, calls):
        with self.side.context():
            start = time.perf_counter()
            for call in calls:
                # Dropped first, so that the call can reuse its memory.
                result = None
                result = call()
            self.side.wait(result)
            return time.perf_counter() - start, result

    def make(self, inputs):
        if isinstance(inputs, list):
            return [self.make(each) for each in inputs]
        if "shape" in inputs:
            return self.side.make(**inputs)
        return {key: self.make(each) for key, each in inputs.items()}

    def digest(self, x):
        if isinstance(x, (list, tuple)):
            return [digest for each in x for digest in self.digest(each)]
        if "complex" in str(x.dtype):
            return self.digest([x.real, x.imag])
        size = math.prod(x.shape)
        places = [size - 1 - k * 2654435761 % size for k in range(min(size, SAMPLED))]
        values, mean = self.side.sample(x, places)
        return [{"shape": list(x.shape), "values": list(map(number, values)), "mean": number(mean)}]


def number(x):
    return x if math.isfinite(x) else None


def settle():
    """Threads spin for a while after their work, which would slow the next side."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


def respond(reply):
    settle()
    print("\n@ok", json.dumps(reply), flush=True)


def main():
    try:
        worker = Worker(*sys.argv[1:])
        respond(None)
        for line in sys.stdin:
            verb, arguments = json.loads(line)
            respond(getattr(worker, verb)(**arguments))
    except Exception as error:
        print("\n@error", json.dumps(f"{type(error).__name__}: {error}"[:500]), flush=True)


main()
