"""Builds a schedule from JSON data."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from tlx_optim.common import arguments
from tlx_optim.common.config_reading import build, plain
from tlx_optim.lr import combine, cyclic, decay, plateau, warmup
from tlx_optim.lr.base import LRScheduler

_MOST_LEVELS = 64
_SCHEDULES: dict[str, type[LRScheduler]] = {
    name: item
    for module in (combine, cyclic, decay, plateau, warmup)
    for name, item in vars(module).items()
    if isinstance(item, type) and item.__module__ == module.__name__ and name[0] != "_"
}


def from_config(config: Mapping[str, Any]) -> LRScheduler:
    """Build a built-in schedule from JSON data.

    Args:
        config: `{"type": name, argument: value, ...}`, as `get_config()` gives it. A dict among the
            values is a schedule too.

    Example:
        >>> from tlx_optim import lr
        >>> schedule = lr.from_config({"type": "StepDecay", "learning_rate": 1.0, "step_size": 2})
        >>> schedule.at(2)
        0.1
    """
    return build(config, "schedule", _SCHEDULES, read_value)


def read_value(value: Any, where: str, depth: int = 0) -> Any:
    """Read a value in which every dict is a schedule."""
    if depth > _MOST_LEVELS:
        raise ValueError(f"a schedule's config is nested more than {_MOST_LEVELS} levels deep")
    read_inner = partial(read_value, depth=depth + 1)
    if isinstance(value, Mapping):
        return build(value, where, _SCHEDULES, read_inner)
    if arguments.is_list(value):
        return [read_inner(item, f"{where}[{i}]") for i, item in enumerate(value)]
    return plain(value)
