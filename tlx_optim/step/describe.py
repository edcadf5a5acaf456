"""An optimizer as a config: JSON data that says how to build it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from tlx_optim.clip import BUILT_IN_CLIPS, TracedClip, without_infinities
from tlx_optim.lr import LRScheduler
from tlx_optim.rule import hyperparameters
from tlx_optim.step.recipe import Policy, Recipe
from tlx_optim.step.settings import LearningRate
from tlx_optim.step.state import Store


def config_of(name: str, recipe: Recipe, store: Store) -> dict[str, Any]:
    settings = recipe.settings
    config = {"optimizer": name, "lr": _lr("lr", settings.lr)}
    config |= without_infinities(hyperparameters(settings.rule))
    if clips := list(map(_clip, recipe.clipping.hooks)):
        config["grad_clip"] = clips if len(clips) > 1 else clips[0]
    defaults, policy = dataclasses.asdict(Policy()), dataclasses.asdict(recipe.policy)
    config |= {key: value for key, value in policy.items() if value != defaults[key]}
    if settings.overrides != [{}]:
        config["groups"] = groups = [{"params": [], **each} for each in settings.overrides]
        names = [record.name for record in store.records.values()]
        by_name = None not in names and len(set(names)) == len(names)
        for record in store.records.values():
            groups[record.group]["params"].append(record.name if by_name else record.index)
        for index, group in enumerate(groups):
            if "lr" in group:
                group["lr"] = _lr(f"the lr of group {index}", group["lr"])
    return config


def _lr(what: str, source: LearningRate) -> Any:
    if isinstance(source, LRScheduler):
        return source.get_config()
    if callable(source):
        raise ValueError(f"a config cannot hold {what}, which is the function {source!r}")
    return source


def _clip(hook: Callable[..., Any]) -> dict[str, Any]:
    if isinstance(hook, TracedClip) and type(hook) in BUILT_IN_CLIPS:
        return hook._config()
    raise ValueError(f"a config cannot hold grad_clip={hook!r}, which is your own code")
