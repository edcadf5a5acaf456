"""Read the forms in which users pass weights, and check them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tlx_optim.common.aliases import Param, Tensor, Weight, Weights, WeightSource
from tlx_optim.interface.backend import Backend
from tlx_optim.interface.models import Models
from tlx_optim.interface.registry import (
    find_backend,
    is_model,
    models_of,
    tree_leaves,
    working_copy,
)
from tlx_optim.ir.code import FLOAT_DTYPES
from tlx_optim.layers.layer_settings import Layer
from tlx_optim.layers.view import View


class NamedWeight(NamedTuple):
    name: str | None
    param: Param
    #: What the weight is to its layer, if it came with its model.
    view: View | None = None


class ModelWeights(dict[str, Param]):
    """Some weights of a model by name, as `tlx_optim.groups` gives them, with their views."""

    def __init__(self, weights: Iterable[NamedWeight] = ()) -> None:
        named = {str(each.name): each for each in weights}
        super().__init__({name: each.param for name, each in named.items()})
        self.views = {name: each.view for name, each in named.items()}


def named_weights(
    source: WeightSource, argument: str, *, may_be_empty: bool = False
) -> list[NamedWeight]:
    """Returns the weights of a model, a dict of name to weight, a tree, an iterable, or one weight.

    Errors call `source` by the name `argument`.
    """
    items = _items_of(source, argument)
    if not items and not may_be_empty:
        raise ValueError(
            f"{argument} holds no weights. If it is an iterator, it may be used up: make it a "
            "list. If it is a model, it may not be built yet."
        )
    return list(map(_as_named, items))


def _items_of(source: WeightSource, argument: str) -> Sequence[object]:
    if isinstance(source, ModelWeights):
        return [NamedWeight(name, param, source.views.get(name)) for name, param in source.items()]
    if isinstance(source, list) and source and isinstance(source[0], NamedWeight):
        return source
    if copy := working_copy(source, with_values=False):
        return _of_model(copy.models, copy.model, has_layers=not copy.why_no_layers)
    leaves = tree_leaves(source, with_values=False)
    if leaves is not None:
        return leaves
    if isinstance(source, list | tuple):
        return source
    if isinstance(source, Mapping) and not is_model(source):
        return [NamedWeight(str(name), param) for name, param in source.items()]
    backend = find_backend(source)
    if backend is not None:
        models = models_of(backend, source)
        return _of_model(models, source) if models.is_model(source) else [NamedWeight(None, source)]
    if isinstance(source, Iterable) and not isinstance(source, str | bytes | set | frozenset):
        return list(source)
    raise TypeError(
        f"{argument} must be a list of weights, a dict of name to weight, or a model; "
        f"got {type(source).__name__}"
    )


def _of_model(models: Models, model: Layer, *, has_layers: bool = True) -> list[NamedWeight]:
    described = [each for each in models.describe(model) if not each.is_buffer]
    views = models.views(model, described) if has_layers else {}
    return [NamedWeight(x.name, models.as_param(x.tensor), views.get(x.name)) for x in described]


def _as_named(item: object) -> NamedWeight:
    if isinstance(item, NamedWeight):
        return item
    is_pair = type(item) is tuple and len(item) == 2 and isinstance(item[0], str)
    return NamedWeight(*item) if is_pair else NamedWeight(None, item)  # type: ignore[misc]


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
        fault = backend.weight_fault(weight)
        if fault:
            raise ValueError(f"{what} {fault}")


def check_float(backend: Backend, tensor: Tensor, what: str) -> None:
    if backend.dtype(tensor) not in FLOAT_DTYPES:
        raise TypeError(
            f"{what} has the dtype {backend.dtype(tensor)}; "
            f"it must be one of {', '.join(FLOAT_DTYPES)}"
        )


def check_shape(backend: Backend, tensor: Tensor, wanted: Sequence[int | None], what: str) -> None:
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


def kept_param(param: Param, weight: Weight) -> Param:
    """Returns what an optimizer keeps of a wrapper: itself if it has a say, else its weight."""
    return param if hasattr(param, "trainable") else weight


def is_trainable(backend: Backend, param: Param) -> bool:
    """A wrapper, such as a Keras variable, says for itself whether it is frozen."""
    weight = backend.unwrap(param)
    says = weight is not param and hasattr(param, "trainable")
    return bool(param.trainable) if says else backend.is_trainable(weight)
