"""Argument checks that only schedules need."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from tlx_optim.arguments import integer, real


def scalar(name: str, value: Any) -> float:
    """A Python float from a number, or from any framework's tensor of one element."""
    if type(value) is float:
        return value
    try:
        number = (value if hasattr(value, "item") else np.asarray(value)).item()
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be a single number, got {value!r}") from error
    if isinstance(number, bool | str) or not hasattr(number, "__float__"):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return float(number)


def listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes | Mapping | set) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list, got {values!r}")
    return list(values)


def rising_steps(name: str, values: Any, *, repeats: bool = False) -> list[int]:
    steps = [integer(f"{name}[{i}]", v, at_least=0) for i, v in enumerate(listed(name, values))]
    if any(a > b or (a == b and not repeats) for a, b in pairwise(steps)):
        raise ValueError(f"{name} must be in rising order, got {steps}")
    return steps


def decay_factor(name: str, value: Any) -> float:
    return real(name, value, above=0, at_most=1)


def floor_lr(name: str, value: Any, learning_rate: Any) -> float:
    """A lowest learning rate, which must not lie over the highest."""
    floor = real(name, value, at_least=0)
    if floor > real("learning_rate", learning_rate, at_least=0):
        raise ValueError(f"{name} must be at most learning_rate ({learning_rate}), got {value}")
    return floor
