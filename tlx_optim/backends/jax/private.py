"""The parts of JAX and Flax that tlx_optim needs and that they do not make public.

Keras runs on JAX without Flax, so Flax is imported only by the functions that need it.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import jax
import numpy as np
from jax._src import ad_checkpoint
from jax._src.interpreters.batching import BatchTrace, BatchTracer
from jax._src.interpreters.partial_eval import DynamicJaxprTrace
from jax.extend.core import find_top_trace, set_current_trace

from tlx_optim.common.aliases import Tensor, Weight

if not hasattr(DynamicJaxprTrace, "parent_trace"):
    raise RuntimeError(f"tlx_optim cannot follow the traces of JAX {jax.__version__}")

_patching_flax, _patching_remat = threading.RLock(), threading.RLock()


def current_trace() -> Any:
    return find_top_trace(())


def parent_of(trace: Any) -> Any:
    """The trace that `trace` runs inside of. The outermost has none, and then this is None."""
    return getattr(trace, "parent_trace", None)


def graph_trace() -> Any:
    """The innermost trace that builds a graph, or None. Those of `grad` and `vmap` build none."""
    trace = current_trace()
    while trace is not None and not isinstance(trace, DynamicJaxprTrace):
        trace = parent_of(trace)
    return trace


def is_eager_but_for_vmap() -> bool:
    """Whether no transformation but `vmap` is running, so that every tracer has its values."""
    trace = current_trace()
    while isinstance(trace, BatchTrace):
        trace = parent_of(trace)
    return parent_of(trace) is None


def whole_batch(value: Any) -> Any:
    """Returns the array that a tracer of `vmap` stands for. The outermost batch axis is first."""
    if not isinstance(value, BatchTracer):
        return value
    whole = whole_batch(value.val)
    if value.batch_dim is None:
        return whole
    outer = whole.ndim - value.val.ndim
    return jax.numpy.moveaxis(whole, outer + value.batch_dim, outer)


def alias(array: Tensor) -> Tensor:
    """Returns a new object on the same memory. `jax.device_put` may return the old one."""
    new = jax.device_put(np.zeros((), bool), next(iter(array.sharding.addressable_devices)))
    overwrite(new, array)
    return new


def overwrite(array: Tensor, new: Tensor) -> None:
    """Makes the object `array` hold `new`. Its old memory, which others may share, is untouched."""
    array._replace_with(new)


@contextmanager
def remat_without_tracing() -> Iterator[None]:
    """A block in which, under `disable_jit`, `jax.checkpoint` calls its function with real values.

    A function may have been decorated long before, so this replaces a helper that the wrapper calls
    first. The function runs there, and what JAX goes on to trace only returns the result.
    """
    with _patching_remat:
        earlier = ad_checkpoint._remat_static_argnums
        without_static = inspect.unwrap(earlier)

        @wraps(without_static)
        def run_first(function: Callable[..., Any], static: Any, args: tuple[Any, ...]) -> Any:
            traced, dynamic_args = without_static(function, static, args)
            if not jax.config.jax_disable_jit:  # This is another thread.
                return traced, dynamic_args
            result = function(*args, **sys._getframe(1).f_locals["kwargs"])
            return (lambda *_, **__: result), dynamic_args

        ad_checkpoint._remat_static_argnums = run_first
        try:
            yield
        finally:
            ad_checkpoint._remat_static_argnums = earlier


# Flax


def attributes_as_made(module: object) -> dict[str, Any]:
    """A module's attributes in the order of their making. A transformation sorts `vars(module)`."""
    from flax import nnx

    own = vars(module)
    made = module._pytree__nodes if isinstance(module, nnx.Pytree) else ()
    return {x: own[x] for x in [*made, *own] if x in own and not x.startswith("_pytree__")}


def register_graph_node(kind: type, *functions: Callable[..., Any]) -> None:
    """`functions` flatten a node, set a key, pop one, make an empty node, clear it and fill it."""
    from flax.nnx import graphlib

    graphlib.register_graph_node_type(kind, *functions)


def is_in_flax_transformation() -> bool:
    """Whether this runs under one such as `nnx.jit`, which writes the variables back."""
    from flax.nnx import graphlib

    return bool(graphlib.GRAPH_CONTEXT.update_context_stacks)


@contextmanager
def flax_allowing_changes(outside: Any) -> Iterator[dict[int, tuple[Any, Tensor]]]:
    """A block in which the current trace may assign to variables made in the trace `outside`.

    Flax allows that only for a model that was passed to one of its own transformations, and a loss
    with no arguments does not say which models it uses. So two of Flax's functions are replaced:
    one takes this trace for the one outside it, and one notes each assignment.

    Yields:
        Each variable that has been assigned, with the value that it gets back after the block, by
        the variable's id.
    """
    from flax import nnx
    from flax.nnx import tracers

    if not hasattr(nnx.Variable, "_raw_value"):
        raise RuntimeError("tlx_optim cannot follow the variables of this release of Flax")
    with _patching_flax, ExitStack() as stack:
        trace_state, assign = tracers.current_jax_trace, nnx.Variable.__setattr__
        inside = current_trace()
        with set_current_trace(outside):
            state_outside = trace_state()
        before: dict[int, tuple[Any, Tensor]] = {}

        def lenient_trace_state() -> Any:
            return state_outside if current_trace() is inside else trace_state()

        def note_and_assign(variable: Weight, name: str, value: Any) -> None:
            if name == "_raw_value" and current_trace() is inside:
                before.setdefault(id(variable), (variable, variable.get_raw_value()))
            assign(variable, name, value)

        stack.callback(setattr, tracers, "current_jax_trace", trace_state)
        stack.callback(setattr, nnx.Variable, "__setattr__", assign)
        tracers.current_jax_trace, nnx.Variable.__setattr__ = lenient_trace_state, note_and_assign
        try:
            yield before
        finally:
            for variable, value in before.values():
                object.__setattr__(variable, "_raw_value", value)
