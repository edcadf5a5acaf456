"""Keep a torch optimizer's `state` and our optimizer's slots and counts the same.

Its dicts hold the slots themselves. Watching them costs time on every step, so they are filled only
once someone asks for them.
"""

import dataclasses
from collections.abc import Mapping
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from tlx_optim import arguments
from tlx_optim.aliases import Tensor
from tlx_optim.backends.torch import shards
from tlx_optim.backends.torch.groups import as_real, same
from tlx_optim.backends.torch.naming import Naming
from tlx_optim.ir.programs import RESIDUAL
from tlx_optim.model.weights import label
from tlx_optim.rule import Rule
from tlx_optim.rules.nadam import NadamRule
from tlx_optim.step.state import Record
from tlx_optim.step.stepper import Stepper

State = dict[Any, Any]

_SLOTS, _DATA_PTR = attrgetter("slots"), torch.Tensor.data_ptr
_mu_product = lru_cache(maxsize=256)(NadamRule.mu_product)
#: A difference in Nadam's product that changes a step by no more than rounding does.
_SAME_PRODUCT = 1e-5


class _Snapshot:
    """Tells quickly whether anything in `state` has been added, replaced, moved or dropped."""

    def __init__(self, state: State, numbers: list[Tensor]) -> None:
        self._keys, self._entries, self._numbers = list(state), list(state.values()), numbers
        self._dicts = [entry for entry in self._entries if isinstance(entry, dict)]
        self._values, self._addresses = self._values_now(), list(map(_DATA_PTR, numbers))

    def holds(self, state: State) -> bool:
        return (
            same(state, self._keys)
            and same(state.values(), self._entries)
            and same(self._values_now(), self._values)
            and list(map(_DATA_PTR, self._numbers)) == self._addresses
        )

    def _values_now(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._dicts)))


class StateLink:
    def __init__(self, stepper: Stepper, naming: Naming) -> None:
        self._stepper, self._store, self._naming = stepper, stepper.store, naming
        is_nadam = isinstance(stepper.recipe.settings.rule, NadamRule)
        #: The keys of each weight's numbers, which lie in the rows of `_table`.
        self._numbers = ["step"] * naming.has_step + ["mu_product"] * is_nadam
        self._table = self._table_shown = np.zeros((0, 0))
        self.is_lent = is_nadam
        #: The tensors that each weight's entry was given, and the slots and counts behind them.
        self._shown: dict[Record, dict[str, Tensor]] = {}
        self._slots: list[dict[str, Tensor]] = []
        self._counts = np.zeros(0, np.int64)
        self._rules: list[Rule] = []
        self._snapshot: _Snapshot | None = None

    def keys(self, record: Record) -> list[str]:
        """The keys of an entry that are ours, and not the user's."""
        rule = self._stepper.recipe.settings.groups[record.group].rule
        return [*self._numbers, *map(self._naming.slot, [*rule.slots(), RESIDUAL])]

    def lend(self, state: State) -> None:
        if not self.is_lent:
            self.is_lent = True
            self.show(state, everything=True)

    def look_again(self) -> None:
        self._snapshot = None

    def take_edits(self, state: State, *, loaded: bool = False) -> None:
        """`loaded`: every entry must be whole, and its tensors are not ours to overwrite."""
        rules = [rule for _, rule in self._stepper.recipe.settings.groups]
        if not same(rules, self._rules):
            self._follow(rules, state)
        if not self.is_lent or self._is_unchanged(state):
            return
        store = self._store
        backend: Any = store.backend
        counts = store.counts.get(len(store.records))
        old_counts, taken = counts.copy(), []
        for record in store.records.values():
            rule, entry = rules[record.group], state.get(record.param) or {}
            counts[record.index] = self._count(record, rule, entry, counts[record.index], loaded)
            if (slots := self._edited_slots(record, rule, entry, loaded)) is not None:
                taken.append((record, slots))
        for record, slots in taken:
            record.set_slots(backend, slots)
        if (counts != old_counts).any():
            store.counts.set(counts)
            store.cells.iterations.set(int(counts.max()))
        if taken:
            self._stepper.plans.clear()
        self.show(state, everything=True)

    def show(self, state: State, everything: bool) -> None:
        if not self.is_lent:
            return
        records = self._store.records.values()
        counts = self._store.counts.get(len(records))
        if (
            everything
            or not same(map(_SLOTS, records), self._slots)
            or np.count_nonzero(counts) != np.count_nonzero(self._counts)
        ):
            self._show_entries(state, counts)
        if self._naming.has_step:
            self._table[0] = counts
        if "mu_product" in self._numbers:
            groups = self._stepper.recipe.settings.groups
            pairs = [(record.group, count) for record, count in zip(records, counts.tolist())]
            products = {pair: _mu_product(groups[pair[0]].rule, pair[1]) for pair in set(pairs)}
            self._table[-1] = list(map(products.get, pairs))
        self._counts, self._table_shown = counts, self._table.copy()

    def _is_unchanged(self, state: State) -> bool:
        return (
            self._snapshot is not None
            and self._snapshot.holds(state)
            and self._table.tobytes() == self._table_shown.tobytes()
        )

    def _follow(self, rules: list[Rule], state: State) -> None:
        """torch keeps a slot that is switched off, and goes on with it if that is switched on."""
        other_slots = any(
            new is not old and new.slots().keys() != old.slots().keys()
            for new, old in zip(rules, self._rules)
        )
        if other_slots and self._naming.like_torch:
            self.lend(state)
        if other_slots or "mu_product" in self._numbers:
            self.look_again()
        self._rules = rules

    def _count(
        self, record: Record, rule: Any, entry: Mapping[str, Any], old: int, loaded: bool
    ) -> int:
        what, needed = f"the state of {label(record.name, record.index)}", rule.slots()
        found = [name for name in needed if entry.get(self._naming.slot(name)) is not None]
        if not self._naming.has_step:
            # All that SGD needs to know is whether its buffer has had a gradient.
            return max(old, 1) if found else 0 if needed else old
        if "step" not in entry:
            if found:
                raise ValueError(f'{what} has no "step"')
            return 0
        step = float(entry["step"])
        is_shown = step == self._table.dtype.type(old)
        count = old if is_shown else arguments.integer(f"the step in {what}", step, at_least=0)
        if loaded and count and len(found) < len(needed):
            keys = list(map(self._naming.slot, needed))
            raise ValueError(f"{what} has {list(entry)}, but needs {keys}")
        product = entry.get("mu_product") if "mu_product" in self._numbers else None
        if product is not None and abs(float(product) - _mu_product(rule, count)) > _SAME_PRODUCT:
            self._stepper.doubts.warn_once(
                "mu_product",
                "NAdam's mu_product is computed from the step and the present betas, and is not "
                "the product so far, as torch's is. The next few steps will differ from torch's.",
            )
        return count

    def _edited_slots(
        self, record: Record, rule: Rule, entry: Mapping[str, Any], loaded: bool
    ) -> dict[str, Tensor] | None:
        """The slots that `entry` stands for, if they are not those that were shown."""
        backend: Any = self._store.backend
        shown, what = self._shown.get(record, {}), label(record.name, record.index)
        keys = {name: self._naming.slot(name) for name in [*rule.slots(), RESIDUAL]}
        if all(entry.get(key) is shown.get(key) for key in keys.values()):
            return None
        slots = {}
        with backend.updating(), torch.inference_mode(False):
            for name, key in keys.items():
                if (given := entry.get(key)) is not None:
                    copy = loaded and given is not shown.get(key)
                    slots[name] = _as_slot(given, record, copy, f"{key!r} in the state of {what}")
            if not slots:
                return {}
            return dataclasses.replace(record, slots=slots).fitted_slots(backend, rule, what)

    def _show_entries(self, state: State, counts: np.ndarray) -> None:
        records = self._stepper.lend_slots()
        shape = len(self._numbers), len(records)
        # A weight that was taken out keeps its numbers, in the former table.
        if self._table.shape != shape or not same(self._shown, records):
            wide = torch.get_default_dtype() == torch.float64
            self._table = np.zeros(shape, np.float64 if wide else np.float32)
        before, self._shown = self._shown, {}
        numbers: list[Tensor] = []
        for record, count in zip(records, counts):
            shown = self._shown[record] = {}
            if count or (record.slots and self._naming.has_step):
                for row, key in enumerate(self._numbers):
                    shown[key] = self._number(row, record, before.get(record, {}).get(key))
                numbers += shown.values()
                view = torch.view_as_complex if record.param.is_complex() else lambda slot: slot
                shown |= {self._naming.slot(name): view(x) for name, x in record.slots.items()}
            if entry := state.get(record.param):
                for key in set(self.keys(record)) - shown.keys():
                    entry.pop(key, None)
            if shown:
                state.setdefault(record.param, {}).update(shown)
        self._slots, self._snapshot = list(map(_SLOTS, records)), _Snapshot(state, numbers)

    def _number(self, row: int, record: Record, before: Tensor | None) -> Tensor:
        """A tensor of one value in the table, so that one assignment updates them all."""
        cell = self._table[row, record.index, ...]
        if before is not None and before.data_ptr() == cell.ctypes.data:
            return before
        with torch.inference_mode(False):
            return torch.from_numpy(cell)


def _as_slot(given: Any, record: Record, copy: bool, what: str) -> Tensor:
    """`given` in the weight's form. Its dtype, device and strides may still differ."""
    if not isinstance(given, torch.Tensor):
        raise TypeError(f"{what} must be a tensor, got {type(given).__name__}")
    if given.shape != record.param.shape:
        shapes = f"{tuple(given.shape)}, and the weight {tuple(record.param.shape)}"
        raise ValueError(f"{what} has the shape {shapes}")
    weight = record.weight
    if shards.is_sharded(given) and not shards.is_sharded(weight):
        raise ValueError(f"{what} is a DTensor, but the weight is not")
    if shards.is_sharded(weight):
        if not shards.is_sharded(given):
            slot = torch.empty_like(weight, dtype=given.dtype)
            shards.write(slot, given)
            return slot
        given = shards.placed_like(given, weight)
    if given.requires_grad or given.layout != torch.strided:
        given = given.detach().to_dense()
    given = given.clone() if copy or given.is_inference() else given
    return as_real(given) if given.is_complex() else given
