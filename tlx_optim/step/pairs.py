"""Check the pairs of one step, and find the record of each weight. Nothing is changed here."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice
from typing import Any

from tlx_optim.common.aliases import Gradient, Grads, Param, Params, Weight
from tlx_optim.interface.backend import Backend
from tlx_optim.state.record import Record
from tlx_optim.state.store import Store
from tlx_optim.weights import (
    check_float,
    check_shape,
    check_tensor,
    check_weights,
    is_trainable,
    kept_param,
    label,
)


@dataclasses.dataclass
class Pairs:
    """The weights that a step lists. The active ones are those that it updates."""

    #: Every weight listed. Those that are new are not in the store yet.
    listed: list[Record]
    #: The places of the weights to update: those with a gradient that are not frozen.
    places: list[int]
    #: The places of those with a gradient that are frozen.
    frozen: set[int]

    def __post_init__(self) -> None:
        self.active = self.pick(self.listed)
        self.weights = [record.weight for record in self.active]

    def pick(self, values: Sequence[Any]) -> list[Any]:
        """The values of the active weights, from those of all that are listed."""
        return list(values) if len(values) == len(self.places) else [values[i] for i in self.places]

    def label(self, index: int) -> str:
        """How errors refer to the active weight number `index`."""
        return label(self.active[index].name, self.places[index])


def unzip(grads_and_vars: Iterable[Any]) -> tuple[Grads, Params]:
    expected = "apply_gradients takes (gradient, weight) pairs, as from zip(grads, weights)"
    if not isinstance(grads_and_vars, Iterable):
        raise TypeError(f"{expected}; got {type(grads_and_vars).__name__}")
    pairs = iter(grads_and_vars)
    # All the items of a zip have one length, so only its first is checked.
    checked = list(islice(pairs, 1) if type(pairs) is zip else pairs)
    if not checked:
        raise ValueError(
            "apply_gradients got no (gradient, weight) pairs. An iterator such as zip() or "
            "model.parameters() is empty once it has been used: make it a list."
        )
    if not set(map(type, checked)) <= {tuple, list} or set(map(len, checked)) != {2}:
        raise TypeError(f"{expected}; got other items")
    items = list(chain.from_iterable(checked))
    if type(pairs) is zip:
        items += chain.from_iterable(pairs)
    return items[::2], items[1::2]


def checked_pairs(
    backend: Backend,
    store: Store,
    grads: Grads,
    params: Params,
    passed_before: Callable[[Record, Param, Gradient], bool] = lambda *_: False,
) -> Pairs:
    """Checks each pair, unless `passed_before` says that it is like an earlier one."""
    weights = backend.unwrap_each(params)
    listed: list[Any] = list(map(store.records.get, map(id, weights)))
    repeats = len(set(map(id, weights))) < len(weights)
    labels = {
        place: label(record and record.name, place)
        for place, (record, param, grad) in enumerate(zip(listed, params, grads))
        if repeats or not record or not (grad is None or passed_before(record, param, grad))
    }
    for place, what in labels.items():
        _check_order(backend, backend.unwrap(grads[place]), weights[place], what)
    check_weights(backend, [weights[place] for place in labels], list(labels.values()))
    frozen, new = set(), 0
    for place, what in labels.items():
        if listed[place] is None:
            listed[place], new = _new_record(backend, store, params[place], new, what), new + 1
        if grads[place] is not None:
            _check_gradient(backend, grads[place], weights[place], f"the gradient of {what}")
            if is_trainable(backend, params[place]):
                _check_active(backend, listed[place], what)
            else:
                frozen.add(place)
    return Pairs(
        listed, [i for i, g in enumerate(grads) if g is not None and i not in frozen], frozen
    )


def _check_order(backend: Backend, grad: Gradient, weight: Weight, what: str) -> None:
    if backend.looks_swapped(grad, weight):
        raise ValueError(
            f"the pair of {what} looks swapped: its first item is a trainable weight and its "
            "second is not. Pass (gradient, weight), as from zip(grads, weights)."
        )


def _new_record(backend: Backend, store: Store, param: Param, number: int, what: str) -> Record:
    if store.closed:
        advice = "use add_param_group()"
        if store.copied:
            advice = f"copy the model in the same call, or {advice}"
        raise ValueError(f"{what} is not among this optimizer's params: {advice}")
    weight = backend.unwrap(param)
    param = kept_param(param, weight)
    if number >= len(store.waiting):
        return Record(param, weight, backend.shape(weight), len(store.records) + number)
    loaded = store.waiting[number]
    if loaded.shape != backend.shape(weight):
        raise ValueError(
            f"{what} has the shape {backend.shape(weight)}, but the loaded state has "
            f"{loaded.shape} in its place. Pass the weights in the order of the saved run."
        )
    return dataclasses.replace(loaded, param=param, weight=weight)


def _check_gradient(backend: Backend, grad: Gradient, weight: Weight, what: str) -> None:
    check_tensor(backend, grad, what)
    check_float(backend, grad, what)
    fault = backend.gradient_fault(grad, weight)
    if fault:
        raise ValueError(f"{what} {fault}")
    check_shape(backend, grad, backend.shape(weight), what)


def _check_active(backend: Backend, record: Record, what: str) -> None:
    check_float(backend, record.weight, what)
    shape = backend.shape(record.weight)
    if shape != record.shape and (record.slots or record.loaded):
        raise ValueError(
            f"{what} was resized from {record.shape} to {shape}, so its slots no longer fit. "
            "Build a new optimizer for it."
        )
