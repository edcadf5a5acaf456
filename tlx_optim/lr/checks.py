"""Argument checks that only schedules need."""

from collections.abc import Callable, Iterable, Mapping, Sized
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from tlx_optim.common.aliases import Number
from tlx_optim.common.arguments import integer, real

T = TypeVar("T")


def scalar(name: str, value: Number) -> float:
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


def listed(name: str, values: object, each: Callable[..., T], **options: Any) -> list[T]:
    if isinstance(values, str | bytes | Mapping | set) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list, got {values!r}")
    return [each(f"{name}[{i}]", value, **options) for i, value in enumerate(values)]


def rising_steps(name: str, values: object, *, repeats: bool = False) -> list[int]:
    steps = listed(name, values, integer, at_least=0)
    if any(a > b or (a == b and not repeats) for a, b in pairwise(steps)):
        raise ValueError(f"{name} must be in rising order, got {steps}")
    return steps


def decay_factor(name: str, value: object) -> float:
    return real(name, value, above=0, at_most=1)


def function_of_step(name: str, value: object) -> Callable[[int], float]:
    if not callable(value):
        raise TypeError(f"{name} must be a function of the step, got {value!r}")
    return value


def optional(check: Callable[..., T], name: str, value: object, **options: Any) -> T | None:
    """Check an argument that may also be None."""
    return None if value is None else check(name, value, **options)


def require_floor(name: str, floor: float, learning_rate: float) -> None:
    if floor > learning_rate:
        raise ValueError(f"{name} must be at most learning_rate ({learning_rate}), got {floor}")


def require_one_more(name: str, items: Sized, boundaries: Sized) -> None:
    if len(items) != len(boundaries) + 1:
        raise ValueError(
            f"there must be one more of {name} than of boundaries, "
            f"got {len(items)} and {len(boundaries)}"
        )
