"""Notice a wrapper that shows the optimizer only a part of the model, and refuse what needs more.

torch's `ZeroRedundancyOptimizer` gives each rank some of the weights. DeepSpeed replaces each
group's weights with a flat shard, or with float32 copies. Neither tells the optimizer.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import Parameter, is_lazy

from tlx_optim.adapters.torch.naming import Naming
from tlx_optim.adapters.trainer import Driver
from tlx_optim.backends.torch.shards import in_group
from tlx_optim.clip import ClipGradByNorm, ClipGradByValue
from tlx_optim.ir.programs import takes_norms
from tlx_optim.ir.rule import MatrixRule, Rule, rule_name, spans_weights
from tlx_optim.ir.update import Update

_WHOLE_TENSORS, _ALL_GRADIENTS = "whole tensors", "all the gradients at once"
_MODEL, _ONE_STEP = "the model's own weights, for its average", "one step() for each update"
_takes_norms = lru_cache(maxsize=64)(takes_norms)


class Limits(NamedTuple):
    """What a wrapper does, and what the optimizer then lacks."""

    does: str
    lacks: tuple[str, ...]
    #: How to clip, and how to skip a step, under this wrapper.
    clip: str = ""
    skip: str = ""


_PARTITIONED = Limits(
    "ZeroRedundancyOptimizer gives each rank only some of the weights",
    (_ALL_GRADIENTS, _MODEL),
    clip="Call torch.nn.utils.clip_grad_norm_(model.parameters(), ...) before step()",
    skip="Use a GradScaler",
)
_FLATTENED = Limits(
    "the weights in param_groups have been replaced by flat vectors, as DeepSpeed's ZeRO does",
    (_WHOLE_TENSORS, _ALL_GRADIENTS, _MODEL, _ONE_STEP),
    clip='Set "gradient_clipping" in DeepSpeed\'s config',
    skip="Leave overflows to DeepSpeed",
)
_COPIED = Limits(
    "the weights in param_groups have been replaced by copies, as DeepSpeed's fp16 mode does",
    (_MODEL,),
)


class WrapperCheck:
    """Detects a wrapper by who builds the optimizer, or by how `param_groups` changes."""

    def __init__(self, naming: Naming) -> None:
        self._naming = naming
        self._builder = _PARTITIONED if _is_built_for_one_rank() else None
        self.limits = self._builder
        #: The groups when they last held the model's own weights, and facts about those weights.
        self._groups: list[Mapping[str, Any]] = []
        self._shapes: list[list[tuple[int, ...]]] = []
        self._ids: set[int] = set()
        self._had_parameters = False

    def note(self, groups: Sequence[Mapping[str, Any]]) -> None:
        """Call this whenever the groups may list other weights."""
        weights = [weight for group in groups for weight in group["params"]]
        if not weights or any(map(is_lazy, weights)):
            return
        shapes = [[tuple(weight.shape) for weight in group["params"]] for group in groups]
        has_parameters = any(isinstance(weight, Parameter) for weight in weights)
        are_new = self._ids.isdisjoint(map(id, weights))
        are_copies = are_new and self._had_parameters and not has_parameters
        were_joined = are_new and _are_single_vectors(shapes) > _are_single_vectors(self._shapes)
        are_other_vectors = shapes != self._shapes and all(x.ndim == 1 for x in weights)
        if are_other_vectors and (are_copies or were_joined or self.limits == _FLATTENED):
            self.limits = _FLATTENED
        elif are_copies:
            self.limits = _COPIED
        else:
            self.limits, self._groups, self._shapes = self._builder, list(groups), shapes
            self._ids, self._had_parameters = set(map(id, weights)), has_parameters

    def check(self, driver: Driver) -> None:
        """Raise if the optimizer needs something that the wrapper takes from it."""
        limits = self.limits
        if limits is None:
            return
        rules = [rule for _, rule in driver.store.settings.groups]
        # DeepSpeed shows one group at a time. The others count before the first one is written.
        rules += map(self._rule_of, self._groups)
        for feature, need, remedy in _needs(driver, rules, limits):
            if need in limits.lacks:
                raise RuntimeError(f"{feature} needs {need}, but {limits.does}. {remedy}.")
        self._groups = []

    def _rule_of(self, group: Mapping[str, Any]) -> Rule:
        naming = self._naming.of(group)
        values = naming.read(group)
        del values["lr"]
        return replace(naming.rule, **values)


def _needs(driver: Driver, rules: list[Rule], limits: Limits) -> Iterator[tuple[str, str, str]]:
    """Each feature in use that a wrapper could break: its name, what it needs, and the remedy."""
    recipe, other_engine = driver.store.recipe, "Use DDP or FSDP2"
    other_rule = f"{other_engine}, or an elementwise optimizer such as AdamW"
    for rule in rules:
        if _WHOLE_TENSORS in limits.lacks and (
            isinstance(rule, MatrixRule) or _takes_norms(Update(rule))
        ):
            yield rule_name(rule), _WHOLE_TENSORS, other_rule
        if type(rule).averaged_weight is not Rule.averaged_weight:
            yield rule_name(rule), _MODEL, other_engine
        if spans_weights(rule):
            yield rule_name(rule), _ALL_GRADIENTS, other_engine
        if rule._max_grad_norm():
            yield "max_grad_norm", _ALL_GRADIENTS, limits.clip
    for hook in recipe.clipping.hooks:
        if type(hook) is not ClipGradByValue:
            need = _WHOLE_TENSORS if type(hook) is ClipGradByNorm else _ALL_GRADIENTS
            yield f"grad_clip={hook!r}", need, limits.clip
    if recipe.options.checks_finite:
        yield f"on_nonfinite={recipe.options.on_nonfinite!r}", _ALL_GRADIENTS, limits.skip
    if recipe.options.ema is not None:
        yield "ema=", _MODEL, f"{other_engine}, or leave ema= out"
    if recipe.options.stats:
        yield "stats=True", _WHOLE_TENSORS, "Leave it out"
    if driver.schedules():
        yield "a schedule of tlx_optim.lr", _ONE_STEP, "Make lr a number, and use a torch scheduler"


def _are_single_vectors(shapes: list[list[tuple[int, ...]]]) -> bool:
    """Whether no group holds more than one vector."""
    return all(len(group) <= 1 and all(len(shape) == 1 for shape in group) for group in shapes)


def _is_built_for_one_rank() -> bool:
    """Whether a caller is an optimizer that spans several ranks. Only the call stack shows that."""
    frame: Any = sys._getframe() if in_group() else None
    while frame is not None:
        if frame.f_code.co_name == "__init__":
            caller = frame.f_locals.get("self")
            if isinstance(caller, torch.optim.Optimizer) and vars(caller).get("world_size", 1) > 1:
                return True
        frame = frame.f_back
    return False
