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
from tlx_optim.backends.jax.variables import Variable, traits_of
from tlx_optim.common.aliases import Params, Weights
from tlx_optim.optimizer import Optimizer
from tlx_optim.state.store import Store
from tlx_optim.step.variables import Carried, variables_of

#: Flax takes longer over a variable than XLA over a small array, so this many share one.
_ARRAYS_IN_A_HOME = 32


class _InFlax(Carried):
    def __init__(self, store: Store) -> None:
        super().__init__(store, traits_of)
        self._housed: tuple[bool, list[Variable]] = False, []
        self.homes: list[nnx.OptState] = []

    def house(self, params: Params) -> None:
        """Arrays share variables only in a transformation. `nnx.state` has one for each array."""
        self.make(params)
        shares, variables = private.is_in_flax_transformation(), variables_of(self._store)
        if (shares, variables) == self._housed:
            return
        self._housed, self.homes = (shares, variables), []
        count = _ARRAYS_IN_A_HOME if shares else 1
        for start in range(0, len(variables), count):
            together = variables[start : start + count]
            arrays = tuple(each.stored() for each in together)
            self.homes.append(nnx.OptState(arrays if shares else arrays[0]))
            for index, variable in enumerate(together):
                variable.move_to(self.homes[-1], index if shares else None)


_carried: "weakref.WeakKeyDictionary[Optimizer, _InFlax]" = weakref.WeakKeyDictionary()
#: Those into which `nnx.update` may have written an old learning rate.
_exposed: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


@cache
def register(kind: type) -> None:
    private.register_graph_node(
        kind, _flatten, _refuse, _refuse, lambda reference: reference(), lambda _: None, _init
    )


def _children(optimizer: Optimizer) -> dict[str, Weights]:
    return {"state": _carried[optimizer].homes, "weights": optimizer._store.weights}


def _here(optimizer: Optimizer) -> dict[str, Weights]:
    children, frame = _children(optimizer), traces.frames.now()
    if frame is None:
        return children
    return {key: [frame.inner.get(id(x), x) for x in each] for key, each in children.items()}


def _flatten(optimizer: Optimizer) -> tuple[list[tuple[str, Weights]], Any]:
    store = optimizer._store
    kinds = set(map(type, store.weights))
    if not store.closed or store.handed_over or not all(issubclass(x, nnx.Variable) for x in kinds):
        raise ValueError(traces.PASS_THE_OPTIMIZER)
    if optimizer not in _carried:
        _carried[optimizer] = _InFlax(store)
    if traces.is_outermost():
        traces.frames.by_trace.clear()
        _before_leaving(optimizer)
        _carried[optimizer].house(store.params)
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
