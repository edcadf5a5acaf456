"""A quick test that tensors are still as they were, borrowed from torch.compile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch


def traits_guard(tensors: Sequence[Any]) -> Callable[..., bool] | None:
    """One call that compares type, dtype, device, shape, strides and `requires_grad` of them all.

    It may say no without cause, such as when a tensor comes twice. The class is private to torch,
    so where it is missing or has changed there is no guard, and the caller compares in Python.
    """
    plain = (torch.Tensor, torch.nn.Parameter)
    if not all(type(each) in plain and each.layout == torch.strided for each in tensors):
        return None
    try:
        guards = torch._C._dynamo.guards.TensorGuards
        return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (AttributeError, TypeError):
        return None
