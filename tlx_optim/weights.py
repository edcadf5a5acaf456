"""Read the forms in which users pass weights, and check them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tlx_optim.backends.base import Backend
from tlx_optim.backends.registry import find_backend
from tlx_optim.kernels.code import FLOAT_DTYPES


def named_weights(source: Any, argument: str) -> list[tuple[str | None, Any]]:
    """The weights of a model, a dict of name to weight, an iterable, or one weight."""
    if isinstance(source, list | tuple):
        items = source
    elif isinstance(source, Mapping):
        items = [(str(name), weight) for name, weight in source.items()]
    elif (backend := find_backend(source)) is not None:
        if not backend.is_model(source):
            return [(None, source)]
        items = [
            (each.name, each.tensor) for each in backend.describe(source) if not each.is_buffer
        ]
    elif isinstance(source, Iterable) and not isinstance(source, str | bytes | set | frozenset):
        items = list(source)
    else:
        raise TypeError(
            f"{argument} must be a list of weights, a dict of name to weight, or a model; "
            f"got {type(source).__name__}"
        )
    if not items:
        raise ValueError(
            f"{argument} holds no weights. If it is an iterator, it may be used up: make it a "
            "list. If it is a model, it may not be built yet."
        )
    return [item if _is_named(item) else (None, item) for item in items]


def _is_named(item: Any) -> bool:
    return type(item) is tuple and len(item) == 2 and isinstance(item[0], str)


def label(name: str | None, position: int) -> str:
    return f"weight {position}" if name is None else f"weight {name!r}"


def check_tensor(backend: Backend, tensor: Any, what: str) -> None:
    if backend.is_tensor(tensor):
        return
    other = find_backend(tensor)
    if other is None or other is backend:
        raise TypeError(f"{what} must be a {backend.name} tensor, got {type(tensor).__name__}")
    raise TypeError(
        f"{what} is a {other.name} tensor, but this optimizer works on {backend.name} "
        "(set by backend=, else by TL_BACKEND, else by its first weight)"
    )


def check_weights(backend: Backend, weights: Sequence[Any], labels: Sequence[str]) -> None:
    """Check that unwrapped weights are the backend's tensors, and that none comes twice."""
    seen: dict[int, str] = {}
    for weight, what in zip(weights, labels):
        check_tensor(backend, weight, what)
        if id(weight) in seen:
            raise ValueError(f"{what} is listed twice: it is the same tensor as {seen[id(weight)]}")
        seen[id(weight)] = what
        if fault := backend.weight_fault(weight):
            raise ValueError(f"{what} {fault}")


def check_float(backend: Backend, tensor: Any, what: str) -> None:
    if backend.dtype(tensor) not in FLOAT_DTYPES:
        raise TypeError(
            f"{what} has the dtype {backend.dtype(tensor)}; "
            f"it must be one of {', '.join(FLOAT_DTYPES)}"
        )


def is_trainable(backend: Backend, held: Any) -> bool:
    """A wrapper, such as a Keras variable, says for itself whether it is frozen."""
    return backend.is_trainable(held) if backend.unwrap(held) is held else bool(held.trainable)
