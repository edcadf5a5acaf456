"""Optimizers by name."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tlx_optim import arguments

if TYPE_CHECKING:
    from tlx_optim.optimizer import Optimizer

_classes: dict[str, type[Optimizer]] = {}


def add(optimizer_class: type[Optimizer]) -> None:
    """List a subclass of `Optimizer`. It never takes the name of one of ours."""
    name = optimizer_class.__name__
    taken = _classes.get(name.lower())
    if not name.startswith("_") and not (taken and taken.__module__.startswith("tlx_optim.")):
        _classes[name.lower()] = optimizer_class


def optimizer_class(name: str) -> type[Optimizer]:
    return _classes[arguments.choice("optimizer", name, _classes)]


def list_optimizers() -> list[str]:
    """The names that `create` takes: ours, and users' subclasses of `Optimizer`."""
    return sorted(_classes)


def create(name: str, *args: Any, **kwargs: Any) -> Optimizer:
    """The optimizer called `name`, in any letter case."""
    return optimizer_class(name)(*args, **kwargs)
