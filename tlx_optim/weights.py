"""Read the forms in which users pass weights, and check them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tlx_optim.common.aliases import Param, Tensor, Weight, Weights
from tlx_optim.interface.backend import Backend
from tlx_optim.interface.registry import find_backend, is_model, models_of, tree_leaves
from tlx_optim.ir.code import FLOAT_DTYPES
from tlx_optim.layers.view import WeightName


def named_weights(
    source: Any, argument: str, *, may_be_empty: bool = False
) -> list[tuple[str | None, Param]]:
    """The weights of a model, a dict of name to weight, a tree, an iterable, or one weight."""
    items: Any = tree_leaves(source, with_values=False)
    if items is not None:
        pass
    elif isinstance(source, list | tuple):
        items = source
    elif isinstance(source, Mapping) and not is_model(source):
        items = [(name if isinstance(name, str) else str(name), x) for name, x in source.items()]
    elif (backend := find_backend(source)) is not None:
        models = models_of(backend, source)
        if not models.is_model(source):
            return [(None, source)]
        described = [each for each in models.describe(source) if not each.is_buffer]
        views = models.views(source, described)
        items = [(WeightName.of(each.name, views[each.name]), each.tensor) for each in described]
    elif isinstance(source, Iterable) and not isinstance(source, str | bytes | set | frozenset):
        items = list(source)
    else:
        raise TypeError(
            f"{argument} must be a list of weights, a dict of name to weight, or a model; "
            f"got {type(source).__name__}"
        )
    if not items and not may_be_empty:
        raise ValueError(
            f"{argument} holds no weights. If it is an iterator, it may be used up: make it a "
            "list. If it is a model, it may not be built yet."
        )
    return [item if _is_named(item) else (None, item) for item in items]


def _is_named(item: Any) -> bool:
    return type(item) is tuple and len(item) == 2 and isinstance(item[0], str)


def label(name: str | None, position: int) -> str:
    return f"weight {position}" if name is None else f"weight {name!r}"


def check_tensor(backend: Backend, tensor: Tensor, what: str) -> None:
    if backend.is_tensor(tensor):
        return
    other = find_backend(tensor)
    if other is None or other is backend:
        raise TypeError(f"{what} must be a {backend.name} tensor, got {type(tensor).__name__}")
    raise TypeError(
        f"{what} is a {other.name} tensor, but this optimizer works on {backend.name} "
        "(set by backend=, else by TL_BACKEND, else by its first weight)"
    )


def check_weights(backend: Backend, weights: Weights, labels: Sequence[str]) -> None:
    """Check that unwrapped weights are the backend's tensors, and that none comes twice."""
    seen: dict[int, str] = {}
    for weight, what in zip(weights, labels):
        check_tensor(backend, weight, what)
        if id(weight) in seen:
            raise ValueError(f"{what} is listed twice: it is the same tensor as {seen[id(weight)]}")
        seen[id(weight)] = what
        if fault := backend.weight_fault(weight):
            raise ValueError(f"{what} {fault}")


def check_float(backend: Backend, tensor: Tensor, what: str) -> None:
    if backend.dtype(tensor) not in FLOAT_DTYPES:
        raise TypeError(
            f"{what} has the dtype {backend.dtype(tensor)}; "
            f"it must be one of {', '.join(FLOAT_DTYPES)}"
        )


def check_shape(backend: Backend, tensor: Tensor, wanted: Sequence[Any], what: str) -> None:
    shape, unknown = backend.shape(tensor), (None, -1)
    if len(shape) != len(wanted) or any(
        a != b and a not in unknown and b not in unknown for a, b in zip(shape, wanted)
    ):
        raise ValueError(f"{what} has the shape {shape}, where {tuple(wanted)} is needed")


class AlwaysTrained:
    """Stands for a weight that is updated whenever it has a gradient, as torch.optim has it."""

    trainable = True

    def __init__(self, value: Weight) -> None:
        self.value = value


def is_trainable(backend: Backend, param: Param) -> bool:
    """A wrapper, such as a Keras variable, says for itself whether it is frozen."""
    return backend.is_trainable(param) if backend.unwrap(param) is param else bool(param.trainable)
