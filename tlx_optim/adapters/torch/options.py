"""Our keywords, such as `ema` and `grad_clip`, in torch's groups and state dicts.

Each has one value for the whole optimizer. But wrappers copy every keyword into each group, and
skorch changes a keyword by editing every group.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tlx_optim.adapters.torch.naming import Entries, plain_rate
from tlx_optim.common.aliases import Number
from tlx_optim.ir.update import EMA, EMA_UPDATE
from tlx_optim.state.recipe import checked_hooks
from tlx_optim.state.store import Edit, Store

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
OPTION_KEYS = frozenset([*OPTIONS, "in_backward"])
#: A group with one of these keys is looked at in `GroupOptions`.
GROUP_OPTIONS = OPTION_KEYS | {"lr_scale"}
#: The key under which a state dict holds the options that change results, such as the clip.
SAVED_OPTIONS = "tlx_optim_options"
_EDITABLE = ("grad_clip", "ema")


class GroupOptions:
    """Keeps the options that stand in the groups equal to the optimizer's."""

    def __init__(self, store: Store) -> None:
        self._store = store
        #: What the groups held when they were last read. Any other value is an edit.
        self._seen: Entries = {}
        self._checked_scales = {1.0}

    def check_new_group(self, group: Mapping[str, Any]) -> None:
        for name in OPTION_KEYS.intersection(group):
            if not _is_same(name, group[name], self._value(name)):
                raise _not_for_a_group(name, self._store)

    def take_edits(self, edit: Edit, groups: Sequence[Entries], state: Mapping[Any, Any]) -> None:
        for name in OPTION_KEYS.intersection(key for group in groups for key in group):
            now = self._value(name)
            seen = self._seen.get(name, now)
            wanted, *others = [
                now if _is_same(name, group.get(name, seen), seen) else group[name]
                for group in groups
            ]
            if not all(_is_same(name, other, wanted) for other in others):
                raise _not_for_a_group(name, self._store)
            if not _is_same(name, wanted, now):
                self._set(edit, name, wanted, state)
            now = self._seen[name] = self._value(name)
            for group in groups:
                if name in group:
                    group[name] = now

    def check_lr_scales(self, groups: Sequence[Entries], default_lr: Number, key: str) -> None:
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

    def _value(self, name: str) -> object:
        if name == "grad_clip":
            return self._store.recipe.clipping.as_argument()
        return getattr(self._store.options, name)

    def _set(self, edit: Edit, name: str, value: Any, state: Mapping[Any, Any]) -> None:
        store = self._store
        if name not in _EDITABLE:
            raise _not_for_a_group(name, store)
        if name == "grad_clip":
            edit.set_hooks(checked_hooks(value))
            return
        store.require_own_weights("changing ema")
        edit.set_options(replace(store.options, ema=value))
        if value is None:  # An average that is switched on again must start afresh.
            for entry in filter(lambda entry: isinstance(entry, dict), state.values()):
                entry.pop(EMA, None)
                entry.pop(EMA_UPDATE, None)
            for record in store.records.values():
                others = {key: slot for key, slot in record.slots.items() if key != EMA}
                edit.set_slots(record, others, fit=False)
            never = {EMA_UPDATE: np.zeros(len(store.records))}
            edit.set_progress(store.progress()._replace(numbers=never))


def _is_same(name: str, a: Any, b: Any) -> bool:
    if a is b:
        return True
    return checked_hooks(a) == checked_hooks(b) if name == "grad_clip" else bool(a == b)


def _not_for_a_group(name: str, store: Store) -> ValueError:
    where = "for one parameter group" if name in _EDITABLE else "in a parameter group"
    return ValueError(
        f"{name} cannot be set {where}. Pass it to the optimizer: "
        f"{store.name}(..., {name}=...). If the key is your own, rename it."
    )
