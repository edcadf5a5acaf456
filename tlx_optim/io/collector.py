"""Keeps Python's cycle collector from running while a model is described."""

import gc
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def pauses_the_collector(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates `save`, `load` and `export`, which make dozens of small objects for each tensor.

    Those are freed without the collector. But their number would make it walk every object of the
    process, which takes longer than the call itself once a framework is imported.
    """

    @wraps(function)
    def paused(*args: P.args, **kwargs: P.kwargs) -> T:
        # A probe runs the user's model, whose cycles may hold large tensors.
        if kwargs.get("probe") is not None or not gc.isenabled():
            return function(*args, **kwargs)
        try:
            gc.disable()
            return function(*args, **kwargs)
        finally:
            gc.enable()

    return paused
