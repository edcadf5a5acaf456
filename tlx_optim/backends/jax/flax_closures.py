"""Let a loss that is being differentiated use a Flax model that it has closed over.

Flax allows a change, such as that of a batch norm or a dropout, only to a model that was passed to
its own transformations. A function with no arguments does not say which models it will use, and
Flax has no public way to find out. So for as long as the loss runs, two of its functions are
replaced: one takes the gradient's trace for the one outside it, and one notes each change.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from flax import nnx
from flax.nnx import tracers
from jax.extend.core import set_current_trace

from tlx_optim.backends.jax import traces

_lock = threading.RLock()


@contextmanager
def holding(
    pairs: list[tuple[Any, Any]], outside: Any, updates: list[tuple[Any, Any]]
) -> Iterator[None]:
    """`pairs` are variables and their values. `updates` gets those that the block assigns."""
    with _lock, ExitStack() as stack:
        trace_state, assign = tracers.current_jax_trace, nnx.Variable.__setattr__
        inside = traces.current()
        with set_current_trace(outside):
            state_outside = trace_state()
        before: dict[int, tuple[Any, Any]] = {}

        def lenient() -> Any:
            return state_outside if traces.current() is inside else trace_state()

        def noting(variable: Any, name: str, value: Any) -> None:
            if name == "_raw_value" and traces.current() is inside:
                before.setdefault(id(variable), (variable, variable.get_raw_value()))
            assign(variable, name, value)

        stack.callback(setattr, tracers, "current_jax_trace", trace_state)
        stack.callback(setattr, nnx.Variable, "__setattr__", assign)
        tracers.current_jax_trace, nnx.Variable.__setattr__ = lenient, noting
        try:
            for variable, value in pairs:
                variable.set_raw_value(value)
            yield
            # A transformation inside the loss hands back even the weights that it left alone.
            weights = {id(variable) for variable, _ in pairs}
            updates += [
                (x, x.get_raw_value()) for key, (x, _) in before.items() if key not in weights
            ]
        finally:
            for variable, value in before.values():
                object.__setattr__(variable, "_raw_value", value)
