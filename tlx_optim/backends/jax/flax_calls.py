"""Seeing into the calls of Flax's modules, and of the copies that its transformations make."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any

from flax import nnx

from tlx_optim.backends.jax import traces
from tlx_optim.interface.models import After

#: An attribute, since a copy gets those.
_WATCH = "_tlx_optim_watch"


@dataclass(eq=False)
class _Watch:
    layer: Any
    before: Callable[[Any, Any], None]
    after: After

    def __repr__(self) -> str:
        return "watched"


@contextmanager
def watching(layer: Any, before: Callable[[Any, Any], None], after: After) -> Iterator[None]:
    """Python looks for `__call__` on the class, so that is replaced, by the first to watch one."""
    kind = type(layer)
    with ExitStack() as stack:
        if callable(layer) and getattr(kind.__call__, "watches", None) is not kind:
            if "__call__" in vars(kind):
                stack.callback(setattr, kind, "__call__", vars(kind)["__call__"])
            else:
                stack.callback(delattr, kind, "__call__")
            kind.__call__ = _watched(kind, kind.__call__)
        vars(layer)[_WATCH] = _Watch(layer, before, after)
        stack.callback(lambda: vars(layer).pop(_WATCH, None))
        yield


def _watched(kind: type, call: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(call)
    def watched(layer: Any, *args: Any, **kwargs: Any) -> Any:
        watch = vars(layer).get(_WATCH)
        if watch is None or type(layer) is not kind:
            return call(layer, *args, **kwargs)
        if not traces.is_outermost():
            raise ValueError(
                f"a probe cannot see the values that reach a {kind.__name__} inside vmap, remat "
                "or grad: give it a function that calls the model without those"
            )
        watch.before(args, kwargs)
        if layer is not watch.layer:  # `before` may have written the original's weights.
            nnx.update(layer, nnx.state(watch.layer, nnx.Any(nnx.Param, nnx.BatchStat)))
        watch.after(output := call(layer, *args, **kwargs))
        return output

    watched.watches = kind  # type: ignore[attr-defined]
    return watched
