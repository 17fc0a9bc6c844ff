"""What peer.py needs of PyTorch."""

import functools
import importlib
import itertools
import math

import torch

import kernels_torch
import networks_torch
import training_torch

TYPES = {"bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}


class Side:
    def __init__(self, device):
        self.cuda = device == "cuda" or (device == "any" and torch.cuda.is_available())
        self.device = "cuda" if self.cuda else "cpu"
        name = torch.cuda.get_device_name() if self.cuda else torch.backends.cpu.get_cpu_capability()
        self.description = f"{torch.__version__} on {name}"
        self.trains = False
        torch.backends.cudnn.benchmark = True
        torch.manual_seed(1)

    def context(self):
        return torch.inference_mode(not self.trains)

    def wait(self, _result):
        if self.cuda:
            torch.cuda.synchronize()

    def configure(self, row):
        if self.cuda:
            torch.cuda.empty_cache()
            tf32 = row["precision"] == "default"
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32

    def bits(self, start, shape):
        # PyTorch has little arithmetic on uint32. That of int32 wraps alike, and masks undo its signs.
        x = torch.arange(math.prod(shape), dtype=torch.int32, device=self.device).add_(start)
        for shift, factor in (16, 0x21F0AAAD), (15, 0x735A2D97), (15, 1):
            x.bitwise_xor_((x >> shift).bitwise_and_(2 ** (32 - shift) - 1)).mul_(factor)
        return x.bitwise_right_shift_(8).bitwise_and_(2**24 - 1).reshape(shape)

    def make(self, shape, type, start, diagonal=None, kernel=False, **range):
        x = self.bits(start, shape)
        if type in ("s32", "s8"):
            x = range["first"] + x.long() % range["count"]
            return x.to(torch.int8) if type == "s8" else x
        x = x.sub_(2**23).float().mul_(range["spread"] / 2**23).add_(range["centre"]).to(TYPES[type])
        if kernel:
            # The axes keep their order, and in memory the filter is channels_last.
            return x.permute(3, 0, 1, 2).contiguous().permute(1, 2, 3, 0)
        return x + x.T + diagonal * torch.eye(len(x), device=self.device) if diagonal else x

    def calls(self, row, sets):
        checked, self.trains = None, False
        if row["mode"] == "model":
            models = importlib.import_module("models_torch")
            function, checked = getattr(models, row["workload"])(**row["options"])
        else:
            workload = (vars(training_torch) | vars(kernels_torch) | vars(networks_torch))[row["workload"]]
            self.trains = getattr(workload, "trains", False)
            function = functools.partial(workload, **row["options"])
        calls = [functools.partial(function, *inputs) for inputs in sets]
        return calls, checked and functools.partial(checked, *sets[0])

    def peak(self, call):
        """The profiler has an event for each allocation on the CPU, and a negative one for each release."""
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
            call()
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return max(itertools.accumulate(event.nbytes() for event in events))

    def sample(self, x, places):
        x = x.detach().reshape(-1)
        values = x[torch.tensor(places, device=x.device)]
        return values.double().tolist(), x.float().abs().mean().item()
