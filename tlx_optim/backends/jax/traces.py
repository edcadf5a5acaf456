"""Which of JAX's traces is running, and the Flax variables that it has been given."""

import importlib
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType
from typing import Any

from tlx_optim.backends.jax import private
from tlx_optim.common.aliases import Weight

PASS_THE_OPTIMIZER = (
    "a compiled function changes only what it is given, and this one was not given the optimizer "
    "and its weights. Build the optimizer with params=model, and pass both to a function of "
    "nnx.jit, as in step(model, opt, batch). For jax.jit, use tlx_optim.to_native(opt)."
)
current, staging = private.current_trace, private.graph_trace


def is_outermost() -> bool:
    return private.parent_of(current()) is None


def keras_scope() -> Any:
    """The `keras.StatelessScope` that is open, or None."""
    uses_keras_3 = hasattr(sys.modules.get("keras"), "StatelessScope")
    return keras_private().open_stateless_scope() if uses_keras_3 else None


@cache
def keras_private() -> ModuleType:
    """Only for a process that has imported Keras."""
    return importlib.import_module("tlx_optim.backends.keras.private")


@dataclass
class Frame:
    """One of Flax's transformations, which works on copies of the variables passed to it."""

    #: Each copy by the id of its original, and each original by the id of its copy.
    inner: dict[int, Weight] = field(default_factory=dict)
    outer: dict[int, Weight] = field(default_factory=dict)
    #: What to call when the transformation's function has ended.
    checks: list[Callable[[], None]] = field(default_factory=list)


class _Frames(threading.local):
    def __init__(self) -> None:
        self.by_trace: dict[Any, Frame] = {}

    def now(self) -> Frame | None:
        return self.by_trace.get(current()) if self.by_trace else None


frames = _Frames()
