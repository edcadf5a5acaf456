"""Where a check runs, and its data."""

import importlib
import warnings
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class Setting:
    device: str
    kernel: str
    steps: int

    def tensor(self, array, dtype="float32"):
        return torch.tensor(np.asarray(array), dtype=getattr(torch, dtype), device=self.device)

    def weight(self, array, dtype="float32"):
        return torch.nn.Parameter(self.tensor(array, dtype))


class PassedOver(Exception):
    """A check cannot run on this machine. The message says what it needs."""


def needs(module):
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise PassedOver(f"it needs {module}") from error


class _NoReads(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in ("item", "tolist", "__float__", "__bool__")
        return function(*args, **(kwargs or {}))


@contextmanager
def never_waiting(setting):
    """A wait for the card is an error inside. On a CPU, so is reading a tensor's value."""
    if setting.device == "cpu":
        with _NoReads():
            yield
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def host(tensor):
    return tensor.detach().to("cpu", torch.float64, copy=True).numpy()


def normal(shapes, seed, scale=1.0):
    rng = np.random.default_rng(seed)
    return [scale * rng.standard_normal(shape) for shape in shapes]
