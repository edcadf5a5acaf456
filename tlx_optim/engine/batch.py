"""Check the pairs of one apply, and find the state of each weight. Nothing is changed here."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tlx_optim.backends.base import Backend
from tlx_optim.engine.state import Store, WeightState
from tlx_optim.weights import check_float, check_tensor, check_weights, is_trainable, label


@dataclass(frozen=True)
class Batch:
    #: Every weight listed. Those that are new are not in the store yet.
    listed: list[WeightState]
    #: The places of the weights to update: those with a gradient that are not frozen.
    places: list[int]

    @property
    def active(self) -> list[WeightState]:
        return [self.listed[place] for place in self.places]

    def label(self, index: int) -> str:
        """How errors refer to the active weight number `index`."""
        place = self.places[index]
        return label(self.listed[place].name, place)


def unzip(grads_and_vars: Iterable[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    expected = "apply_gradients takes (gradient, weight) pairs, as from zip(grads, weights)"
    if not isinstance(grads_and_vars, Iterable):
        raise TypeError(f"{expected}; got {type(grads_and_vars).__name__}")
    pairs = list(grads_and_vars)
    if not pairs:
        raise ValueError(
            "apply_gradients got no (gradient, weight) pairs. An iterator such as zip() or "
            "model.parameters() is empty once it has been used: make it a list."
        )
    if not set(map(type, pairs)) <= {tuple, list} or set(map(len, pairs)) != {2}:
        raise TypeError(f"{expected}; got other items")
    grads, weights = zip(*pairs)
    return grads, weights


def select(backend: Backend, store: Store, grads: Sequence[Any], held: Sequence[Any]) -> Batch:
    weights = list(map(backend.unwrap, held))
    known = [store.states.get(id(weight)) for weight in weights]
    labels = [label(state.name if state else None, place) for place, state in enumerate(known)]
    for grad, weight, what in zip(grads, weights, labels):
        _check_order(backend, backend.unwrap(grad), weight, what)
    check_weights(backend, weights, labels)
    waiting = iter(store.waiting)
    listed, places = [], []
    for place, (grad, weight, what) in enumerate(zip(grads, weights, labels)):
        state = known[place] or _new_state(backend, store, held[place], next(waiting, None), what)
        listed.append(state)
        if grad is None:
            continue
        _check_gradient(backend, grad, weight, what)
        if is_trainable(backend, held[place]):
            check_float(backend, weight, what)
            _check_size(state, backend.shape(weight), what)
            places.append(place)
    return Batch(listed, places)


def _check_order(backend: Backend, grad: Any, weight: Any, what: str) -> None:
    def trainable(value: Any) -> bool:
        return backend.is_tensor(value) and backend.is_trainable(value)

    if trainable(grad) and (
        weight is None or (backend.is_tensor(weight) and not trainable(weight))
    ):
        raise ValueError(
            f"the pair of {what} looks swapped: its first item is a trainable weight and its "
            "second is not. Pass (gradient, weight), as from zip(grads, weights)."
        )


def _new_state(
    backend: Backend, store: Store, held: Any, loaded: WeightState | None, what: str
) -> WeightState:
    if store.closed:
        raise ValueError(f"{what} is not among this optimizer's params: use add_param_group()")
    weight = backend.unwrap(held)
    if loaded is None:
        return WeightState(held, weight, backend.shape(weight))
    if loaded.shape != backend.shape(weight):
        raise ValueError(
            f"{what} has the shape {backend.shape(weight)}, but the loaded state has "
            f"{loaded.shape} in its place. Pass the weights in the order of the saved run."
        )
    return dataclasses.replace(loaded, held=held, weight=weight)


def _check_gradient(backend: Backend, grad: Any, weight: Any, what: str) -> None:
    check_tensor(backend, grad, f"the gradient of {what}")
    check_float(backend, grad, f"the gradient of {what}")
    if fault := backend.gradient_fault(grad, weight):
        raise ValueError(f"the gradient of {what} {fault}")
    check_shape(backend, grad, backend.shape(weight), f"the gradient of {what}")


def check_shape(backend: Backend, grad: Any, wanted: Sequence[Any], what: str) -> None:
    shape = backend.shape(grad)
    unknown = (None, -1)
    if len(shape) != len(wanted) or any(
        a != b and a not in unknown and b not in unknown for a, b in zip(shape, wanted)
    ):
        raise ValueError(f"{what} has the shape {shape}, where {tuple(wanted)} is needed")


def _check_size(state: WeightState, shape: tuple[int, ...], what: str) -> None:
    if shape != state.shape and (state.slots or state.loaded):
        raise ValueError(
            f"{what} was resized from {state.shape} to {shape}, so its slots no longer fit. "
            "Build a new optimizer for it."
        )
