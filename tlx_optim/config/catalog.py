"""Optimizers by name."""

from typing import Any

from tlx_optim.optimizer import Optimizer
from tlx_optim.state.algorithms import CLASSES, optimizer_class


def list_optimizers() -> list[str]:
    """The names that `create` takes: ours, and users' subclasses of `Optimizer`.

    Example:
        >>> import tlx_optim
        >>> "adamw" in tlx_optim.list_optimizers()
        True
    """
    return sorted(CLASSES)


def create(name: str, *args: Any, **kwargs: Any) -> Optimizer:
    """Build an optimizer by name.

    Args:
        name: One of `list_optimizers()`, in any letter case.
        *args: Passed to its class, starting with `lr` for a built-in one.
        **kwargs: Passed to its class.

    Example:
        >>> import tlx_optim
        >>> opt = tlx_optim.create("adamw", 3e-4, weight_decay=0.1)
        >>> type(opt).__name__, opt.lr, opt.weight_decay
        ('AdamW', 0.0003, 0.1)
    """
    return optimizer_class(name)(*args, **kwargs)
