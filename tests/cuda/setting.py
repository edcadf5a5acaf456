"""Where a check runs, and its data."""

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


def host(tensor):
    return tensor.detach().to("cpu", torch.float64, copy=True).numpy()


def normal(shapes, seed, scale=1.0):
    rng = np.random.default_rng(seed)
    return [scale * rng.standard_normal(shape) for shape in shapes]
