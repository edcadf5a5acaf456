"""Which of JAX's traces is running, and the Flax variables that it has been given."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jax.extend.core import find_top_trace

PASS_THE_OPTIMIZER = (
    "a compiled function changes only what it is given, and this one was not given the optimizer "
    "and its weights. Build the optimizer with params=model, and pass both to a function of "
    "nnx.jit, as in step(model, opt, batch). For jax.jit, use tlx_optim.to_native(opt)."
)


def current() -> Any:
    return find_top_trace(())


def is_outermost() -> bool:
    return getattr(current(), "parent_trace", None) is None


def staging() -> Any:
    """The innermost trace that builds a graph. Those of `grad` and `vmap` only pass values on."""
    trace = current()
    while trace is not None and type(trace).__name__ != "DynamicJaxprTrace":
        trace = getattr(trace, "parent_trace", None)
    return trace


def keras_scope() -> Any:
    """The `keras.StatelessScope` that is open."""
    module = sys.modules.get("keras.src.backend.common.stateless_scope")
    return module and module.get_stateless_scope()


@dataclass
class Frame:
    """Flax copies each variable that goes into a transformation. These go by each other's id."""

    inner: dict[int, Any] = field(default_factory=dict)
    outer: dict[int, Any] = field(default_factory=dict)
    checks: list[Callable[[], None]] = field(default_factory=list)


class _Frames(threading.local):
    def __init__(self) -> None:
        self.by_trace: dict[Any, Frame] = {}

    def now(self) -> Frame | None:
        return self.by_trace.get(current()) if self.by_trace else None


frames = _Frames()
