"""An optimizer as a config: JSON data that says how to build it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from tlx_optim.clip import BUILT_IN_CLIPS, TracedClip
from tlx_optim.engine.engine import Engine
from tlx_optim.engine.policy import Policy
from tlx_optim.lr import LRScheduler
from tlx_optim.param_groups import LearningRate
from tlx_optim.rule import hyperparameters


def config_of(name: str, engine: Engine) -> dict[str, Any]:
    settings = engine.settings
    config = {"optimizer": name, "lr": _lr("lr", settings.lr), **hyperparameters(settings.rule)}
    if clips := list(map(_clip, engine.hooks)):
        config["grad_clip"] = clips if len(clips) > 1 else clips[0]
    defaults = dataclasses.asdict(Policy())
    config |= {
        key: value
        for key, value in dataclasses.asdict(engine.policy).items()
        if value != defaults[key]
    }
    if settings.overrides != [{}]:
        config["groups"] = [_group(engine, index) for index in range(len(settings.groups))]
    return config


def _group(engine: Engine, index: int) -> dict[str, Any]:
    states = list(engine.store.states.values())
    names = [state.name for state in states]
    by_name = None not in names and len(set(names)) == len(names)
    members = [names[i] if by_name else i for i, state in enumerate(states) if state.group == index]
    group = {"params": members, **engine.settings.overrides[index]}
    if "lr" in group:
        group["lr"] = _lr(f"the lr of group {index}", engine.settings.lr_sources()[index])
    return group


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
