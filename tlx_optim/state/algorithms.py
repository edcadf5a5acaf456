"""The subclasses of `Optimizer` by name, for `create`, for configs and for groups."""

from functools import cache
from typing import Any

from tlx_optim.common import arguments
from tlx_optim.rule import Rule

#: By their names in lower case.
CLASSES: dict[str, Any] = {}

#: These always mean our classes. Any later name of ours yields to a user's class, which may have
#: had it first.
_RESERVED = """adadelta adagrad adam adamax adamw adan adanbelief ftrl lamb lars momentum nadam
    rmsprop sgd"""


def register(cls: type) -> None:
    name = cls.__name__.lower()
    if not name.startswith("_") and not (name in CLASSES and name in _RESERVED.split()):
        CLASSES[name] = cls


def optimizer_class(name: str) -> Any:
    return CLASSES[arguments.choice("optimizer", name, CLASSES)]


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith("tlx_optim.")


@cache
def default_rule(cls: type) -> Rule:
    try:
        return (cls(backend="numpy") if is_ours(cls) else cls())._recipe.settings.rule
    except TypeError as error:
        raise TypeError(
            f"to be a group's optimizer, {cls.__name__} needs a default for each argument: {error}"
        ) from error
