"""Optimizers by name."""

from typing import Any

from tlx_optim.optimizer import Optimizer
from tlx_optim.step.algorithms import CLASSES, optimizer_class


def list_optimizers() -> list[str]:
    """The names that `create` takes: ours, and users' subclasses of `Optimizer`."""
    return sorted(CLASSES)


def create(name: str, *args: Any, **kwargs: Any) -> Optimizer:
    """The optimizer called `name`, in any letter case."""
    return optimizer_class(name)(*args, **kwargs)
