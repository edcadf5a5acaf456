"""Build an optimizer by name, or with its schedules, clips and groups from a dict or a file."""

import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tlx_optim.clip import CLIPS_BY_NAME
from tlx_optim.common import arguments
from tlx_optim.common.aliases import WeightSource
from tlx_optim.common.config_reading import (
    build,
    construct,
    located,
    plain,
    split_off,
    with_known_keys,
)
from tlx_optim.config.files import read_file
from tlx_optim.loss_scale import LossScale
from tlx_optim.lr.config import read_value as read_lr
from tlx_optim.optimizer import OPTIONS, Optimizer
from tlx_optim.patterns import Names, Selection, merged, partition
from tlx_optim.state.algorithms import CLASSES, optimizer_class
from tlx_optim.state.settings import GROUP_KEYS
from tlx_optim.weights import named_weights

_NOT_FOR_GROUPS = {"grad_clip", *OPTIONS} - {"convention"}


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


def from_config(config: Mapping[str, Any] | str | os.PathLike[str], **overrides: Any) -> Optimizer:
    """Build an optimizer, with its schedules, clips and groups, from a config.

    Args:
        config: A dict such as `get_config()` gives, or the path of a JSON, YAML or TOML file of it.
        **overrides: Arguments of the constructor, in place of the config's values. A config with
            "groups" needs `params=`: the model, dict or list whose weights the groups name.

    Example:
        >>> import tlx_optim
        >>> opt = tlx_optim.from_config({
        ...     "optimizer": "AdamW",
        ...     "lr": {"type": "CosineAnnealingDecay", "learning_rate": "3e-4", "T_max": 1000},
        ...     "grad_clip": {"type": "ClipByGlobalNorm", "clip_norm": 1.0},
        ... })
        >>> opt.current_lr, opt.grad_clip
        (0.0003, ClipByGlobalNorm(clip_norm=1.0, norm_type=2))
    """
    if isinstance(config, Mapping):
        return _optimizer(config, overrides)
    if not isinstance(config, str | os.PathLike):
        raise TypeError(f"config must be a dict or the path of a file, got {config!r}")
    with located(os.fspath(config)):
        return _optimizer(read_file(Path(config)), overrides)


def _optimizer(config: object, overrides: dict[str, Any]) -> Optimizer:
    name, others = split_off(config, "optimizer", list_optimizers())
    cls = optimizer_class(name)
    keys = _setting_names(cls)
    entries = with_known_keys(others, [*keys, "groups", "merge_groups"])
    groups = entries.pop("groups", None)
    merge = arguments.flag("merge_groups", plain(entries.pop("merge_groups", False)))
    settings = {key: _setting(key, value) for key, value in entries.items() if key not in overrides}
    settings |= overrides
    if groups is not None:
        settings["params"] = _groups(groups, keys, overrides.get("params"), merge)
    return cls(**settings)


def _setting_names(cls: type[Optimizer]) -> list[str]:
    """The constructor's arguments, with those that it passes on to its bases."""
    names = []
    for base in cls.__mro__:
        if "__init__" in vars(base) and base is not object:
            parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
            names += [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
            if all(p.kind != p.VAR_KEYWORD for p in parameters):
                break
    return [name for name in dict.fromkeys(names) if name not in ("self", "rule", "params")]


def _setting(key: str, value: Any) -> Any:
    if key == "lr" and isinstance(value, Mapping):
        return read_lr(value, key)
    if key == "lr" and arguments.is_list(value):
        raise TypeError(f"lr must be a number or a schedule, got {value!r}")
    if key == "grad_clip" and arguments.is_list(value):
        return [_clip(clip, f"{key}[{i}]") for i, clip in enumerate(value)]
    if key == "grad_clip" and value is not None:
        return _clip(value, key)
    if key == "loss_scale" and isinstance(value, Mapping):
        return construct(LossScale, value, key)
    is_list = arguments.is_list(value) and not isinstance(value, tuple)
    return list(map(plain, value)) if is_list else plain(value)


def _clip(clip: object, where: str) -> Callable[..., object]:
    return clip if callable(clip) else build(clip, where, CLIPS_BY_NAME)


def _groups(
    configs: Any, keys: list[str], params: WeightSource, merge: bool = False
) -> list[dict[str, Any]]:
    if not arguments.is_list(configs):
        raise TypeError(f'groups must be a list of dicts with the key "params", got {configs!r}')
    if params is None:
        raise ValueError("this config has groups: pass their weights, as in params=model")
    weights = named_weights(params, "params")
    names = Names([each.name for each in weights])
    selections: list[Selection] = []
    for index, config in enumerate(configs):
        with located(f"groups[{index}]"):
            entries = _group_entries(config, keys) if isinstance(config, Mapping) else {}
            selectors = entries.pop("params", None)
            if selectors is None:
                raise ValueError(
                    f'a group is a dict whose "params" selects weights, got {config!r}'
                )
            if not arguments.is_list(selectors):
                selectors = [selectors]
            places = [place for each in selectors for place in _select(each, names)]
            selections.append((places, {key: _setting(key, v) for key, v in entries.items()}))
    selections = merged(selections) if merge else selections
    return partition(weights, selections)


def _group_entries(config: Mapping[str, Any], keys: list[str]) -> dict[str, Any]:
    """A group's entries, which may be among the optimizer's `keys`, or its own optimizer's."""
    if any(str(key).strip().lower() == "optimizer" for key in config):
        name, _ = split_off(config, "optimizer", list_optimizers())
        keys = _setting_names(optimizer_class(name))
    own = [key for key in keys if key not in _NOT_FOR_GROUPS]
    return with_known_keys(config, [*GROUP_KEYS, *own])


def _select(selector: object, names: Names) -> list[int]:
    """The places of the weights that a name, a pattern or a position stands for."""
    if isinstance(selector, str) and len(names.places.get(selector, ())) == 1:
        return names.places[selector]
    if isinstance(selector, str) and names.places:
        return names.matching(selector)
    if isinstance(plain(selector), str):
        raise ValueError(f"{selector!r} needs names: pass params= as a model or a dict")
    place = arguments.integer("a weight's position", plain(selector), at_least=0)
    # get_config() counts group by group. A model has another order, and would mix the groups up.
    if names.are_complete:
        raise ValueError(
            "this config gives positions, not names: pass params= as a list, in the order in "
            "which the groups listed their weights"
        )
    if place >= names.count:
        raise ValueError(f"there is no position {place}: params has {names.count} weights")
    return [place]
