"""The subclasses of `Optimizer` by name, for `create`, for configs and for groups."""

from functools import cache
from typing import Any

from tlx_optim.common import arguments
from tlx_optim.ir.rule import Rule

#: By their names in lower case.
CLASSES: dict[str, Any] = {}


def register(cls: type) -> None:
    """A later class takes the name, so a user's class is never hidden by one of ours."""
    if not cls.__name__.startswith("_"):
        CLASSES[cls.__name__.lower()] = cls


def optimizer_class(name: str) -> Any:
    return CLASSES[arguments.choice("optimizer", name, CLASSES)]


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith("tlx_optim.")


@cache
def default_rule(cls: type, convention: str | None = None) -> Rule:
    """Returns the rule of an optimizer class that is built with no other arguments."""
    options = {"backend": "numpy", "convention": convention} if is_ours(cls) else {}
    try:
        return cls(**options)._store.settings.rule
    except TypeError as error:
        raise TypeError(
            f"to be a group's optimizer, {cls.__name__} needs a default for each argument: {error}"
        ) from error
