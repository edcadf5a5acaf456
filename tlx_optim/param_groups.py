"""Parameter groups: weights that override some of their optimizer's settings."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from tlx_optim import arguments
from tlx_optim.lr.checks import scalar
from tlx_optim.rule import Rule, hyperparameters, rule_name, unknown_argument

#: A number, an `LRScheduler`, or any function with no arguments.
LearningRate = float | Callable[[], float]

_SPANS_ALL_GROUPS = ("grad_clip", "max_grad_norm")


def checked_lr(lr: Any) -> LearningRate:
    if hasattr(lr, "parameters") or isinstance(lr, Iterator | list | dict):
        raise TypeError("the first argument is lr. Pass weights as params=, or not at all.")
    if hasattr(lr, "optimizer") and hasattr(lr, "step"):
        raise TypeError("a torch scheduler needs a torch optimizer: see tlx_optim.to_native")
    return lr if callable(lr) else arguments.real("lr", lr, at_least=0)


def lr_value(lr: LearningRate) -> float:
    return arguments.real("lr", scalar("lr", lr()), at_least=0) if callable(lr) else lr


@dataclasses.dataclass(frozen=True)
class GroupSettings:
    """What a group overrides, and what follows from that."""

    overrides: Mapping[str, Any]
    rule: Rule


@dataclasses.dataclass(frozen=True)
class Settings:
    """An optimizer's rule and learning rate, and each group's. A change makes a new one."""

    rule: Rule
    lr: LearningRate
    groups: tuple[GroupSettings, ...]

    @classmethod
    def checked(cls, rule: Rule, lr: Any, overrides: Sequence[Mapping[str, Any]]) -> Settings:
        return cls(rule, checked_lr(lr), tuple(_group_settings(rule, each) for each in overrides))

    @property
    def overrides(self) -> list[Mapping[str, Any]]:
        return [group.overrides for group in self.groups]

    @property
    def shares_lr(self) -> bool:
        return any("lr" not in group.overrides for group in self.groups)

    def lr_sources(self) -> list[LearningRate]:
        return [group.overrides.get("lr", self.lr) for group in self.groups]

    def rates(self) -> list[float]:
        """Each group's learning rate now. A function that groups share is called once."""
        sources = self.lr_sources()
        values = {key: lr_value(lr) for key, lr in {id(lr): lr for lr in sources}.items()}
        return [
            values[id(lr)] * group.overrides.get("lr_scale", 1.0)
            for lr, group in zip(sources, self.groups)
        ]


def _group_settings(rule: Rule, overrides: Mapping[str, Any]) -> GroupSettings:
    fields = hyperparameters(rule)
    for key in overrides:
        if key in _SPANS_ALL_GROUPS:
            raise ValueError(f"{key} spans all groups: set it on the optimizer")
        if key not in (*fields, "lr", "lr_scale"):
            known = ["params", "lr", "lr_scale", *fields]
            raise ValueError(unknown_argument(f"a group of {rule_name(rule)}", key, known))
    if "lr" in overrides and "lr_scale" in overrides:
        raise ValueError("a group takes lr, which is absolute, or lr_scale, but not both")
    changed = {key: value for key, value in overrides.items() if key in fields}
    own_rule = dataclasses.replace(rule, **changed) if changed else rule
    checked = {key: getattr(own_rule, key) for key in changed}
    if "lr" in overrides:
        checked["lr"] = checked_lr(overrides["lr"])
    if "lr_scale" in overrides:
        checked["lr_scale"] = arguments.real("lr_scale", overrides["lr_scale"], at_least=0)
    return GroupSettings(checked, own_rule)


class ParamGroup(MutableMapping[str, Any]):
    """A live view of one group. Setting a key overrides it, and deleting it undoes that."""

    def __init__(self, engine: Any, index: int) -> None:
        self._engine, self._index = engine, index

    def _entries(self) -> dict[str, Any]:
        settings = self._engine.settings
        group = settings.groups[self._index]
        states = self._engine.store.states.values()
        return {
            "params": [state.held for state in states if state.group == self._index],
            "lr": group.overrides.get("lr", settings.lr),
            "lr_scale": group.overrides.get("lr_scale", 1.0),
            **hyperparameters(group.rule),
        }

    def _override(self, overrides: Mapping[str, Any]) -> None:
        settings = self._engine.settings
        every = settings.overrides
        every[self._index] = overrides
        self._engine.change_settings(Settings.checked(settings.rule, settings.lr, every))

    def __getitem__(self, key: str) -> Any:
        return self._entries()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params":
            raise ValueError("a group's weights are fixed: use add_param_group() to add more")
        self._override({**self._engine.settings.overrides[self._index], key: value})

    def __delitem__(self, key: str) -> None:
        overrides = dict(self._engine.settings.overrides[self._index])
        del overrides[key]
        self._override(overrides)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries())

    def __len__(self) -> int:
        return len(self._entries())

    def __repr__(self) -> str:
        entries = self._entries()
        return repr(entries | {"params": f"<{len(entries['params'])} weights>"})
