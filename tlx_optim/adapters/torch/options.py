"""Our keywords, such as `ema` and `grad_clip`, in torch's groups and state dicts.

Each has one value for the whole optimizer. But wrappers copy every keyword into each group, and
skorch changes a keyword by editing every group.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tlx_optim.adapters.torch.naming import plain_rate
from tlx_optim.ir.update import EMA, EMA_UPDATE
from tlx_optim.optimizer import Optimizer
from tlx_optim.state.recipe import Policy
from tlx_optim.state.snapshot import options_of
from tlx_optim.step.clipping import checked_hooks

#: The keywords that every class of `tlx_optim.torch` takes beyond torch's, besides `convention`.
OPTIONS = (
    "grad_clip",
    "kernel",
    "on_nonfinite",
    "sparse",
    "ema",
    "stats",
    "slot_dtype",
    "residual",
)
#: A group with one of these keys is looked at in `GroupOptions`.
OPTION_KEYS = frozenset([*OPTIONS, "in_backward"])
#: The key under which a state dict holds the options that change results, such as the clip.
SAVED_OPTIONS = "tlx_optim_options"
_EDITABLE = ("grad_clip", "ema")


class GroupOptions:
    """Keeps the options that stand in the groups equal to the optimizer's."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        #: What the groups held when they were last read. Any other value is an edit.
        self._seen: dict[str, Any] = {}
        self._checked_scales = {1.0}

    def check_new_group(self, group: Mapping[str, Any]) -> None:
        for name in OPTION_KEYS.intersection(group):
            if not _is_same(name, group[name], self._value(name)):
                raise _not_for_a_group(name, self._optimizer)

    def take_edits(self, groups: Sequence[dict[str, Any]], state: Mapping[Any, Any]) -> None:
        for name in OPTION_KEYS.intersection(key for group in groups for key in group):
            now = self._value(name)
            seen = self._seen.get(name, now)
            wanted, *others = [
                now if _is_same(name, group.get(name, seen), seen) else group[name]
                for group in groups
            ]
            if not all(_is_same(name, other, wanted) for other in others):
                raise _not_for_a_group(name, self._optimizer)
            if not _is_same(name, wanted, now):
                self._set(name, wanted, state)
            now = self._seen[name] = self._value(name)
            for group in groups:
                if name in group:
                    group[name] = now

    def check_lr_scales(self, groups: Sequence[dict[str, Any]], default_lr: Any, key: str) -> None:
        """Raise if nobody applies a group's "lr_scale" to its "lr".

        timm's schedulers and many loops do, so applying it here too would count it twice.
        `key` is that of the rate which would show it.
        """
        scales = [float(group.get("lr_scale", 1.0)) for group in groups]
        if self._checked_scales.issuperset(scales):
            return
        rates = [plain_rate(group.get(key, group["lr"])) for group in groups]
        scale_at = {} if len(set(scales)) > 1 else {plain_rate(default_lr): 1.0}
        for rate, scale in zip(rates, scales):
            if rate and scale_at.setdefault(rate, scale) != scale:
                raise ValueError(
                    f"a group has lr_scale={scale_at[rate] if scale == 1 else scale}, but nothing "
                    'has applied that to its "lr". A torch optimizer steps by "lr" alone: give '
                    "the group the scaled lr, or build the groups with tlx_optim.groups."
                )
        if any(rates):  # At the start of a warm-up there is nothing to tell by.
            self._checked_scales.update(scales)

    def _value(self, name: str) -> Any:
        optimizer = self._optimizer
        return optimizer.grad_clip if name == "grad_clip" else vars(optimizer._recipe.policy)[name]

    def _set(self, name: str, value: Any, state: Mapping[Any, Any]) -> None:
        optimizer, store = self._optimizer, self._optimizer._store
        if name not in _EDITABLE:
            raise _not_for_a_group(name, optimizer)
        if name == "grad_clip":
            optimizer.grad_clip = value
            return
        store.require_own_weights("changing ema")
        set_policy(optimizer, replace(optimizer._recipe.policy, ema=value))
        if value is None:  # An average that is switched on again must start afresh.
            for entry in filter(lambda entry: isinstance(entry, dict), state.values()):
                entry.pop(EMA, None)
                entry.pop(EMA_UPDATE, None)
            for record in store.records.values():
                record.slots = {key: slot for key, slot in record.slots.items() if key != EMA}
            store.tallies[EMA_UPDATE].set(np.zeros(len(store.records)))


def set_policy(optimizer: Optimizer, policy: Policy) -> None:
    optimizer._recipe.policy = policy
    optimizer._stepper.plans.clear()


def saved_options(optimizer: Optimizer) -> dict[str, Any]:
    """The options that a resumed run must have, as our own state has them."""
    return options_of(optimizer._recipe) | ({} if optimizer.ema is None else {"ema": optimizer.ema})


def _is_same(name: str, a: Any, b: Any) -> bool:
    if a is b:
        return True
    return checked_hooks(a) == checked_hooks(b) if name == "grad_clip" else bool(a == b)


def _not_for_a_group(name: str, optimizer: Optimizer) -> ValueError:
    where = "for one parameter group" if name in _EDITABLE else "in a parameter group"
    return ValueError(
        f"{name} cannot be set {where}. Pass it to the optimizer: "
        f"{type(optimizer).__name__}(..., {name}=...). If the key is your own, rename it."
    )
