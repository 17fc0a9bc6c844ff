"""What peer.py needs of scikit-learn."""

import functools

import sklearn

from arrays import ArraySide
from programs import scholar_sklearn


class Side(ArraySide):
    def __init__(self, _device):
        self.description = f"{sklearn.__version__} on cpu"

    def calls(self, row, sets):
        workload = getattr(scholar_sklearn, row["workload"])
        return [functools.partial(workload, *inputs, **row["options"]) for inputs in sets], None
