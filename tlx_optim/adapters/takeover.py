"""`from_native`: go on with a run that a framework's own optimizer has begun.

Each framework's `takeover.read` describes that optimizer, weight by weight. This module builds one
of ours from the description.
"""

import importlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from tlx_optim.adapters.origin import Origin, TakenWeight
from tlx_optim.common.aliases import WeightSource
from tlx_optim.interface.backend import Backend
from tlx_optim.interface.registry import TAKEOVERS, backend_of, packages_of
from tlx_optim.ir.slots import slots_of
from tlx_optim.layers.view import View
from tlx_optim.optimizer import Optimizer
from tlx_optim.state.rates import PerUpdate
from tlx_optim.state.store import Adapter
from tlx_optim.weights import NamedWeight, is_trainable, named_weights

T = TypeVar("T")

_OPTIONS = (
    "kernel",
    "on_nonfinite",
    "sparse",
    "loss_scale",
    "ema",
    "stats",
    "slot_dtype",
    "residual",
)


class Counterpart:
    """Our class for one of a framework's, with the framework's names for its settings and slots.

    Each name is written "ours=theirs", or as one word if both are the same.
    """

    def __init__(
        self, kind: Callable[..., Optimizer], hyperparameters: str = "", slots: str = ""
    ) -> None:
        self.kind = kind
        self.hyperparameters, self.slots = _by_our_names(hyperparameters), _by_our_names(slots)


def _by_our_names(names: str) -> dict[str, str]:
    return {name.partition("=")[0]: name.rpartition("=")[2] for name in names.split()}


def from_native(optimizer: object, model: WeightSource, **options: Any) -> Optimizer:
    """An optimizer that goes on where a torch, Keras, Paddle, MindSpore or MLX optimizer is now.

    It has that optimizer's weights as `params`, and its hyperparameters, groups, convention, clip,
    learning rate, slots and counts. What a scheduler or a callback later sets on the framework's
    optimizer is followed, until that takes a step of its own.

    Args:
        optimizer: The framework's optimizer, of one of its own classes and not of a subclass.
        model: Its model, or a dict of name to weight, or a list of weights.
        **options: `kernel`, `on_nonfinite`, `sparse`, `loss_scale`, `ema`, `stats`, `slot_dtype`
            and `residual`, as for `Optimizer`.

    Raises:
        ValueError: If one of its options cannot be carried over. The message names it.

    Example:
        >>> import torch, tlx_optim
        >>> model = torch.nn.Linear(2, 1)
        >>> theirs = torch.optim.AdamW(model.parameters(), lr=0.01)
        >>> model(torch.ones(2)).sum().backward()
        >>> theirs.step()
        >>> opt = tlx_optim.from_native(theirs, model)
        >>> opt.iterations, opt.weight_decay
        (1, 0.01)
    """
    for key in options.keys() - _OPTIONS:
        raise TypeError(f"from_native has no {key!r}. It takes {', '.join(_OPTIONS)}.")
    if isinstance(optimizer, Adapter):
        raise TypeError("this optimizer runs on tlx_optim already: use optimizer.wrapped")
    package = next((x for x in TAKEOVERS if x in packages_of(optimizer)), None)
    if package is None:
        raise TypeError(
            "from_native takes an optimizer of torch.optim, Keras, Paddle, MindSpore or MLX, and "
            f"then its model; got {type(optimizer).__name__} first"
        )
    named = named_weights(model, "model")
    reader = importlib.import_module(f"tlx_optim.adapters.{package}.takeover")
    origin = Origin(reader, optimizer, named)
    takeover = origin.read()
    backend = backend_of(takeover.weights[0].param)
    groups = _grouped(backend, takeover.weights, named)
    weights = [weight for members in groups for _, weight in members]
    first = next((weight for weight in weights if weight.optimizer is None), weights[0])
    ours = takeover.kind(
        lr=first.lr,
        grad_clip=takeover.grad_clip,
        params=[_as_group(members, first) for members in groups],
        backend=backend.name,
        **first.hyperparameters,
        **{"ema": takeover.ema} | options,
    )
    _load(ours, backend, weights, has_ema=takeover.ema is not None)
    origin.attach_to(ours, takeover)
    return ours


def counterpart_of(optimizer: object, counterparts: Mapping[type, T]) -> T:
    """Looks the optimizer up by its exact class, since a subclass may have other arithmetic."""
    kind = type(optimizer)
    if kind not in counterparts:
        raise TypeError(
            f"from_native does not know the arithmetic of {kind.__module__}.{kind.__name__}. It "
            f"takes exactly these classes: {', '.join(known.__name__ for known in counterparts)}."
        )
    return counterparts[kind]


def refuse(optimizer: object, options: Mapping[str, object]) -> None:
    """Raise if any of `options`, which have no counterpart here, is in use."""
    used = [name for name, in_use in options.items() if in_use]
    if used:
        raise ValueError(
            f"from_native cannot carry over {' or '.join(used)} of this "
            f"{type(optimizer).__name__}: tlx_optim has nothing that does the same"
        )


def as_written(array: ArrayLike) -> float:
    """Returns a float32 hyperparameter as the user wrote it: 0.999, and not 0.99900001."""
    return float(str(np.asarray(array).reshape(-1)[0]))


_Members = list[tuple[NamedWeight, TakenWeight]]


def _grouped(
    backend: Backend, weights: Sequence[TakenWeight], named: Sequence[NamedWeight]
) -> list[_Members]:
    names = {id(backend.unwrap(each.param)): each.name for each in named}
    groups: dict[Hashable, _Members] = {}
    for place, weight in enumerate(weights):
        key = id(backend.unwrap(weight.param))
        if key in names:
            rate = weight.lr, weight.lr_scale
            settings = weight.group, weight.optimizer, *rate, *weight.hyperparameters.items()
            # The framework's optimizer does not know the layers, and the run goes on as it began.
            view = View.bare(backend.shape(backend.unwrap(weight.param))) if names[key] else None
            member = NamedWeight(names[key], weight.param, view), weight
            groups.setdefault(settings, []).append(member)
        # Paddle and MindSpore list a batch norm's statistics among the parameters, as frozen ones.
        elif is_trainable(backend, weight.param):
            raise ValueError(
                f"weight {place} of the optimizer, of the shape {tuple(weight.param.shape)}, is "
                "not in the model. Pass a dict or a list that holds every weight that it updates."
            )
    if not groups:
        raise ValueError("none of the optimizer's weights is in the model")
    return list(groups.values())


def _as_group(members: _Members, first: TakenWeight) -> dict[str, Any]:
    own = members[0][1]
    if own.optimizer is None:
        group = {k: v for k, v in own.hyperparameters.items() if v != first.hyperparameters[k]}
    else:
        group = {"optimizer": own.optimizer, **own.hyperparameters}
    if own.lr != first.lr:
        group["lr"] = own.lr
    if own.lr_scale != 1:
        group["lr_scale"] = own.lr_scale
    return {"params": [named for named, _ in members], **group}


def _load(
    ours: Optimizer, backend: Backend, weights: Sequence[TakenWeight], *, has_ema: bool
) -> None:
    state, settings = ours.state_dict(), ours._store.settings
    if not has_ema:
        state.pop("ema", None)  # An average that the run lacked starts now.
    for entry, weight, record in zip(state["weights"], weights, ours._store.records.values()):
        update = record.update_in(settings.groups[record.group], ours.ema)
        kept = slots_of(update, backend.dtype(backend.unwrap(weight.param)))
        slots = {
            name: slot if isinstance(slot, np.ndarray) else backend.to_numpy(backend.unwrap(slot))
            for name, slot in weight.slots.items()
            if name in kept
        }
        for name in slots:
            # Some frameworks drop the axis that a mean was taken along.
            if kept[name].own_shape is not None:
                slots[name] = slots[name].reshape(kept[name].shape)
        numbers = {name: weight.numbers.get(name, 0.0) for name in entry.get("tallies", ())}
        entry.update(count=weight.count, slots=slots, tallies=numbers)
    state["iterations"] = max(weight.count for weight in weights)
    ours.load_state_dict(state)
    for source in settings.lr_sources():
        if isinstance(source, PerUpdate):
            source.follows = ours._store.cells.iterations
