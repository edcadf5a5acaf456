"""An optimizer's rule and learning rate, and what each group overrides of them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tlx_optim.common import arguments
from tlx_optim.common.arguments import unknown_argument
from tlx_optim.common.traced_settings import ONLY_FOR_OPTAX, TracedSetting
from tlx_optim.ir.rule import MatrixRule, Rule, field_names, hyperparameters, rule_name, with_values
from tlx_optim.lr.base import LRScheduler
from tlx_optim.lr.checks import scalar
from tlx_optim.state.algorithms import default_rule, optimizer_class

#: A number, an `LRScheduler`, or any function with no arguments.
LearningRate = float | Callable[[], float]

#: What a group may hold besides its rule's hyperparameters.
GROUP_KEYS = ("params", "lr", "lr_scale", "optimizer", "stacked")
_SPANS_ALL_GROUPS = (
    "grad_clip",
    "max_grad_norm",
    "ema",
    "stats",
    "slot_dtype",
    "residual",
    "in_backward",
)
#: What a group with another algorithm takes from its optimizer, besides the learning rate.
_COMMON = ("weight_decay", "maximize", "convention")
LR_OR_SCALE = "a group takes lr, which is absolute, or lr_scale, but not both"
FIXED_ALGORITHM = "a group's optimizer is fixed when the group is added, since its slots go with it"


def refuse_weights_as_lr(lr: object) -> None:
    if hasattr(lr, "parameters") or isinstance(lr, Iterator | list | tuple | dict):
        raise TypeError(
            "the first argument is lr. Pass weights as params=, or not at all. For a loop that "
            "calls loss.backward() and step(), use the classes of tlx_optim.torch, which take "
            "torch.optim's arguments, or on other frameworks tlx_optim.to_native."
        )


def checked_lr(lr: Any) -> LearningRate:
    if (type(lr) is float and 0 <= lr < math.inf) or type(lr) is TracedSetting:
        return lr  # type: ignore[return-value]
    refuse_weights_as_lr(lr)
    if hasattr(lr, "optimizer") and hasattr(lr, "step"):
        raise TypeError("a torch scheduler needs a torch optimizer: use those of tlx_optim.torch")
    return lr if callable(lr) else arguments.real("lr", lr, at_least=0)


def lr_value(lr: LearningRate) -> float:
    if type(lr).__call__ is LRScheduler.__call__:
        # Read `last_lr` directly: calling the schedule runs a slow check for compilers.
        return arguments.real("lr", vars(lr)["last_lr"], at_least=0)
    return arguments.real("lr", scalar("lr", lr()), at_least=0) if callable(lr) else lr


#: All that decides a group's update, apart from its learning rate: its rule and its `stacked`.
Arithmetic = tuple[Rule, int | None]


class Group(NamedTuple):
    """The settings of one parameter group."""

    overrides: Mapping[str, Any]
    #: The optimizer's rule, with the overrides.
    rule: Rule

    @property
    def stacked(self) -> int | None:
        return self.overrides.get("stacked")

    @property
    def arithmetic(self) -> Arithmetic:
        return self.rule, self.stacked

    @classmethod
    def of(cls, shared: Rule, overrides: Mapping[str, Any]) -> Group:
        edits = dict(overrides)
        if "optimizer" not in edits:
            return cls({}, shared).edited(edits)
        kind = optimizer_class(edits.pop("optimizer"))
        rule = default_rule(kind)
        for own in (shared, shared.rule_for_others() if isinstance(shared, MatrixRule) else None):
            if own is not None and type(own) is type(rule):
                return cls({"optimizer": kind.__name__}, own).edited(edits)
        both = hyperparameters(shared).keys() & hyperparameters(rule).keys()
        common = {key: edits.get(key, getattr(shared, key)) for key in _COMMON if key in both}
        if getattr(shared, "maximize", False) and "maximize" not in both:
            raise ValueError(
                f"{kind.__name__} has no maximize, so its group would go the other way"
            )
        if isinstance(convention := common.get("convention"), str):
            rule = default_rule(kind, convention)
        return cls({"optimizer": kind.__name__}, dataclasses.replace(rule, **common)).edited(edits)

    def edited(self, edits: Mapping[str, Any]) -> Group:
        rule, overrides, changed = self.rule, dict(self.overrides), {}
        for key, value in edits.items():
            if key == "lr":
                overrides[key] = checked_lr(value)
            elif key == "lr_scale" and type(value) is TracedSetting:
                overrides[key] = value
            elif key == "lr_scale":
                overrides[key] = arguments.real(key, value, at_least=0)
            elif key in field_names(type(rule)) and key != "max_grad_norm":  # type: ignore[arg-type]
                changed[key] = value
            elif key == "stacked" and value is None:
                overrides.pop(key, None)
            elif key == "stacked":
                overrides[key] = arguments.integer(key, value, at_least=0)
            elif key in _SPANS_ALL_GROUPS:
                raise ValueError(
                    f"{key} cannot be set for one parameter group. Pass it to the optimizer: "
                    f"{rule_name(rule)}(..., {key}=...)."
                )
            elif key == "optimizer":
                raise ValueError(FIXED_ALGORITHM)
            else:
                known = [*GROUP_KEYS, *hyperparameters(rule)]
                raise ValueError(unknown_argument(f"a group of {rule_name(rule)}", key, known))
        if "lr" in overrides and "lr_scale" in overrides:
            raise ValueError(LR_OR_SCALE)
        if changed:
            rule = with_values(rule, changed)
            for key in changed:
                overrides[key] = getattr(rule, key)
        return Group(overrides, rule)


class Settings(NamedTuple):
    """The rule and the learning rate that the groups share, and the groups."""

    rule: Rule
    lr: LearningRate
    groups: list[Group]

    @classmethod
    def checked(cls, rule: Rule, lr: Any, overrides: Sequence[Mapping[str, Any]]) -> Settings:
        return cls(rule, checked_lr(lr), [Group.of(rule, each) for each in overrides])

    @property
    def overrides(self) -> list[Mapping[str, Any]]:
        return [group.overrides for group in self.groups]

    @property
    def shares_lr(self) -> bool:
        return any("lr" not in group.overrides for group in self.groups)

    def with_shared_lr(self, lr: object) -> Settings:
        if not self.shares_lr:
            raise ValueError(
                'every group has its own lr, so opt.lr would have no effect: set group["lr"], or '
                "delete that key to follow opt.lr again"
            )
        return self._replace(lr=checked_lr(lr))

    def with_each_lr(self, change: Callable[[LearningRate], LearningRate]) -> Settings:
        groups = [
            Group({key: change(x) if key == "lr" else x for key, x in overrides.items()}, rule)
            for overrides, rule in self.groups
        ]
        return self._replace(lr=change(self.lr), groups=groups)

    def with_shared(self, **values: Any) -> Settings:
        return Settings.checked(dataclasses.replace(self.rule, **values), self.lr, self.overrides)

    def traced(self) -> list[TracedSetting]:
        """Returns each setting whose value only a JAX transformation has, once."""
        dicts = [*self.overrides, *(vars(group.rule) for group in self.groups), vars(self.rule)]
        values = [self.lr, *(x for each in dicts for x in each.values())]
        return list(dict.fromkeys(x for x in values if type(x) is TracedSetting))

    def require_numbers(self) -> None:
        for setting in self.traced():
            raise TypeError(f"{setting.name} {ONLY_FOR_OPTAX}")

    def current_lr(self) -> float:
        return lr_value(self.lr if self.shares_lr else self.lr_sources()[0])

    def lr_sources(self) -> list[LearningRate]:
        return [group.overrides.get("lr", self.lr) for group in self.groups]

    def scaled_sources(self) -> list[tuple[LearningRate, float]]:
        return [(x.get("lr", self.lr), x.get("lr_scale", 1.0)) for x in self.overrides]

    def rate_functions(self) -> list[Callable[[], float]]:
        """Returns each schedule or function that gives some group its rate, once."""
        return list({id(lr): lr for lr in self.lr_sources() if callable(lr)}.values())
