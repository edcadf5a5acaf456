"""An optimizer as a node of Flax's graphs, so that `nnx.jit` takes it as an argument.

Its children are its weights and its state. Inside the function it is the same object, and reads
and assigns the copies that Flax has made of those.
"""

import weakref
from collections.abc import Iterable
from functools import cache
from typing import Any

from flax import nnx

from tlx_optim.backends.jax import private, traces
from tlx_optim.backends.jax.carried import Carried
from tlx_optim.backends.jax.variables import is_of_flax
from tlx_optim.common.aliases import Weights
from tlx_optim.optimizer import Optimizer

_carried: "weakref.WeakKeyDictionary[Optimizer, Carried]" = weakref.WeakKeyDictionary()
#: Those into which `nnx.update` may have written an old learning rate.
_exposed: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


@cache
def register(kind: type) -> None:
    private.register_graph_node(
        kind, _flatten, _refuse, _refuse, lambda reference: reference(), lambda _: None, _init
    )


def _children(optimizer: Optimizer) -> dict[str, Weights]:
    store = optimizer._store
    if not (store.closed and all(map(is_of_flax, store.weights))) or store.handed_over:
        raise ValueError(traces.PASS_THE_OPTIMIZER)
    if optimizer not in _carried:
        _carried[optimizer] = Carried(store, nnx.OptState)
    if traces.is_outermost():
        _carried[optimizer].make(store.params)
    return {"state": _carried[optimizer].homes(), "weights": store.weights}


def _here(optimizer: Optimizer) -> dict[str, Weights]:
    frame = traces.frames.now()
    inner = frame.inner if frame else {}
    return {key: [inner.get(id(x), x) for x in each] for key, each in _children(optimizer).items()}


def _flatten(optimizer: Optimizer) -> tuple[list[tuple[str, Weights]], Any]:
    if traces.is_outermost():
        traces.frames.by_trace.clear()
        _before_leaving(optimizer)
    elif frame := traces.frames.now():
        while frame.checks:
            frame.checks.pop()()
    return list(_here(optimizer).items()), weakref.ref(optimizer)


def _before_leaving(optimizer: Optimizer) -> None:
    if not private.is_in_flax_transformation():
        _exposed.add(optimizer)
        return
    optimizer._gradients.require_no_sums("a compiled function")
    if optimizer in _exposed:
        _exposed.remove(optimizer)
        for rate in optimizer._store.recipe.graph_rates.values():
            rate.refresh()


def _init(optimizer: Optimizer, children: Iterable[tuple[str, Weights]]) -> None:
    given = [variable for _, each in children for variable in each]
    if traces.is_outermost():
        traces.frames.by_trace.clear()
    if list(map(id, given)) == [id(x) for each in _here(optimizer).values() for x in each]:
        return  # Flax has written the results of a call into these.
    if traces.is_outermost():
        raise RuntimeError(
            "Flax can copy an optimizer only into a compiled function, and not with nnx.clone or "
            "nnx.merge outside one, or under jax.disable_jit. Use nnx.update, or save and load."
        )
    if not private.is_in_flax_transformation():
        raise RuntimeError(
            "an optimizer that nnx.merge makes inside jax.jit would never see a new learning "
            "rate. Use nnx.jit, or tlx_optim.to_native(opt) with nnx.Optimizer."
        )
    frame = traces.frames.by_trace.setdefault(traces.current(), traces.Frame())
    own = [variable for each in _children(optimizer).values() for variable in each]
    for outer, inner in zip(own, given, strict=True):
        frame.inner[id(outer)], frame.outer[id(inner)] = inner, outer


def _refuse(optimizer: Optimizer, key: str, *value: object) -> None:
    raise TypeError(f"{key!r} of a tlx_optim optimizer cannot be replaced or removed")
