"""Keep a torch optimizer's `state` and our optimizer's slots and counts the same.

Its dicts hold the slots themselves. Watching them costs time on every step, so they are filled only
once someone asks for them.
"""

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter, is_not, ne
from typing import Any

import numpy as np
import torch

from tlx_optim.adapters.torch.entry_keys import CODE_DTYPES, CODES, EntryKeys, entry_keys
from tlx_optim.adapters.torch.groups import as_real, same
from tlx_optim.adapters.torch.naming import Entries, Naming
from tlx_optim.adapters.torch.watched import EVERY_KEY, HeldObjects, WatchedEntry, WatchedState
from tlx_optim.backends.torch import shards
from tlx_optim.backends.torch.memory import watch_addresses
from tlx_optim.common import arguments
from tlx_optim.common.aliases import Tensor, Weight
from tlx_optim.ir.blocks import block_count
from tlx_optim.ir.rule import MatrixRule
from tlx_optim.ir.slots import StoredSlot
from tlx_optim.ir.update import EMA, EMA_UPDATE
from tlx_optim.state.record import Record
from tlx_optim.state.store import Edit, Store

#: A torch optimizer's `state`: the entries of each weight, and whatever else users put there.
State = dict[Any, Any]

_SLOTS = attrgetter("slots")
#: In place of a slot that was shown, and that the user has since replaced or removed.
_RELEASED: Any = object()
_BUFFER = "momentum_buffer"
_SAME_FORM = "Pass params in the form that the saved run did: as the model, or as its parameters."


class _Fingerprint:
    """Tells quickly whether anything in `state` has been added, replaced, moved or dropped."""

    def __init__(self, state: State, numbers: list[Tensor]) -> None:
        entries = [entry for entry in state.values() if isinstance(entry, dict)]
        views: list[Any] = [state.keys(), state.values(), *map(dict.values, entries)]
        self._state, self._held = state, HeldObjects(*views, HeldObjects.end())
        self._numbers_stay = watch_addresses(numbers)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Fingerprint, ({}, [])  # It holds for no state, so a copy reads its own.

    def holds(self, state: State) -> bool:
        return state is self._state and self._held.are_same() and self._numbers_stay()


class StateLink:
    """Passes the edits of `state` to the store (`take_edits`), and the store's back (`show`)."""

    #: Whether `eval()` has put the averaged weights into the model, and the trained ones here.
    is_in_eval_mode = False

    def __init__(self, store: Store, naming: Naming) -> None:
        self._store, self._naming = store, naming
        #: For each key such as "step": a vector with every weight's value.
        self._table: dict[str, np.ndarray] = {}
        self._table_shown = b""
        self.is_exposed = False
        #: The tensors that each weight's entry was given, the slots behind them, and the
        #: number of weights that had had a step.
        self._shown: dict[Record, dict[str, Tensor]] = {}
        self._slots: list[dict[str, Tensor]] = []
        self._stepped = 0
        #: The recipe's `form` when edits were last taken, and the names of each group's slots.
        self._form: object = None
        self._slot_names: list[set[str]] = []
        self._fingerprint: _Fingerprint | None = None
        #: The adapter's `state`. For each weight in it: its record, and the slot behind each key.
        self._state: State = {}
        self._watched: dict[Tensor, tuple[Record, dict[str, str]]] = {}
        self._has_released = False

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """Takes the last edits, since the optimizer may outlive its adapter."""
        if vars(self).get("_has_released") and not is_finalizing():
            with suppress(TypeError, ValueError), self._store.edit(sync=False) as edit:
                self.take_edits(edit, self._state)

    def watch(self, state: State) -> None:
        """Take `state` as the adapter's, in place of the one before."""
        self._state = state
        if isinstance(state, WatchedState):
            state.on_edit = partial(_on_edit, weakref.ref(self))
        for param in self._watched:
            self._watch_entry(state.get(param), param)
        self.release(EVERY_KEY)

    def _watch_entry(self, entry: object, param: Tensor) -> None:
        if isinstance(entry, WatchedEntry):
            entry.on_edit = partial(_on_edit, weakref.ref(self), param)

    def release(self, param: Weight) -> None:
        """Let go of the slots that a weight's entry has lost, so that their memory is freed now.

        Their replacements are neither read nor checked, as a copy may still be filling them.
        `take_edits` does that later.
        """
        if not self._watched:
            return
        for each in self._watched if param is EVERY_KEY else self._watched.keys() & [param]:
            (record, names), entry = self._watched[each], self._state.get(each) or {}
            shown, slots = self._shown[record], dict(record.slots)
            lost = [(key, name) for key, name in names.items() if entry.get(key) is not shown[key]]
            for key, name in lost:
                shown[key] = _RELEASED
                given = entry.get(key)
                if isinstance(given, torch.Tensor):
                    slots[name] = as_real(given) if given.is_complex() else given
                else:
                    slots.pop(name, None)
            if lost:
                self._has_released, self._slots, self._fingerprint = True, [], None
                with self._store.edit(sync=False) as edit:
                    edit.set_slots(record, slots, fit=False)

    def keys(self, record: Record) -> EntryKeys:
        """The keys of an entry that are ours, and not the user's."""
        return entry_keys(self.naming_of(record), self._store.recipe.update_of(record))

    def slots_in(self, record: Record, entry: Entries) -> dict[str, Tensor]:
        """The slots in a weight's entry, as values or as codes, under our names."""
        plain = {key.removesuffix(CODES): x for key, x in entry.items() if isinstance(key, str)}
        return self.naming_of(record).slots_in(plain)

    def naming_of(self, record: Record) -> Naming:
        return self._naming.of(self._store.settings.groups[record.group].overrides)

    def expose(self, state: State) -> None:
        """Fills `state`, and keeps it up to date from now on."""
        if not self.is_exposed:
            self.is_exposed = True
            self.show(state, everything=True)

    def look_again(self) -> None:
        """Makes the next `take_edits` read every entry."""
        self._fingerprint = None

    def take_edits(self, edit: Edit, state: State, *, loaded: bool = False) -> None:
        """Passes changed slots and counts on to the store.

        With `loaded` they come from a state dict, so each entry must be complete, and is copied.
        """
        if self._store.recipe.form is not self._form:
            self._follow(state)
        if not self.is_exposed or self._is_unchanged(state):
            return
        store = self._store
        old = store.progress()
        counts, edited = old.counts.copy(), []
        numbers: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(counts)))
        for record in store.records.values():
            keys, entry = self.keys(record), state.get(record.param) or {}
            if isinstance(entry.get(_BUFFER), dict):  # See `mark_coded_buffers`.
                del entry[_BUFFER]
            for name in keys.update.number_names:
                numbers[name][record.index] = float(entry.get(name, 0))
            counts[record.index] = self._count(
                record, keys, entry, int(counts[record.index]), loaded
            )
            shown = self._shown.get(record, {})
            if any(map(is_not, map(entry.get, keys.slots), map(shown.get, keys.slots))):
                edited.append((record, keys, entry))
        backend: Any = store.backend
        with backend.updating(), torch.inference_mode(False):
            taken = [(each[0], self._edited_slots(*each, loaded)) for each in edited]
        for record, slots in taken:
            edit.set_slots(record, slots)
        new = old._replace(counts=counts, numbers=numbers)
        is_recounted = (counts != old.counts).any()
        # `ema=` needs the number of updates, which the counts may not tell. The average's own
        # number does tell it, and is negative in eval mode.
        last_average = int(np.max(np.abs(numbers.get(EMA_UPDATE, 0))))
        if last_average and (loaded or is_recounted):
            new = new.at_iteration(last_average)
        elif is_recounted:
            new = new.at_iteration(int(counts.max()))
        edit.set_progress(new)
        self.show(state, everything=True)

    def show(self, state: State, everything: bool) -> None:
        if not self.is_exposed:
            return
        records = self._store.records.values()
        counts = self._store.counts.get(len(records))
        stepped = int(np.count_nonzero(counts))
        if everything or stepped != self._stepped or not same(map(_SLOTS, records), self._slots):
            self._show_entries(state, counts)
        for key, row in self._table.items():
            row[:] = counts if key == "step" else self._store.numbers[key].get(len(records))
        self._stepped, self._table_shown = stepped, self._table_bytes()

    def _table_bytes(self) -> bytes:
        return b"".join(map(np.ndarray.tobytes, self._table.values()))

    def _is_unchanged(self, state: State) -> bool:
        return (
            self._fingerprint is not None
            and self._fingerprint.holds(state)
            and self._table_bytes() == self._table_shown
        )

    def _follow(self, state: State) -> None:
        """Notes new rules. As in torch, a slot that they switch off stays in `state` for later."""
        groups, old = self._store.recipe.settings.groups, self._slot_names
        names = [set(rule.slots()) for _, rule in groups]
        other_slots = names != old and any(map(ne, names, old))
        if other_slots and self._naming.like_torch:
            self.expose(state)
        if other_slots:
            self.look_again()
        self._form, self._slot_names = self._store.recipe.form, names

    def _count(
        self, record: Record, keys: EntryKeys, entry: Entries, old: int, loaded: bool
    ) -> int:
        """Returns the number of updates that a weight's entry implies. `old` is the store's."""
        what, needed = f"the state of {record.label}", keys.needed
        found = [key for key in needed if entry.get(key, entry.get(key + CODES)) is not None]
        if loaded and needed and not found and self._has_other_slots(record, entry):
            raise ValueError(f"{what} has {list(entry)}, but needs {needed}. {_SAME_FORM}")
        is_counted = "step" in keys.numbers and "step" in entry and (found or not needed)
        if not keys.rule_has_step and not is_counted:
            if not needed and entry.get(EMA) is not None:
                return max(old, 1)
            # All that SGD needs to know is whether its buffer has had a gradient.
            return max(old, 1) if found else 0 if needed else old
        if "step" not in entry:
            if found:
                raise ValueError(f'{what} has no "step"')
            return 0
        step = float(entry["step"])
        is_shown = step == float(_step_dtype()(old))
        count = old if is_shown else arguments.integer(f"the step in {what}", step, at_least=0)
        if loaded and count and len(found) < len(needed):
            raise ValueError(f"{what} has {list(entry)}, but needs {needed}")
        return count

    def _has_other_slots(self, record: Record, entry: Entries) -> bool:
        """Whether the entry has the slots of a matrix rule that saw the weight in another way."""
        shared = self._store.settings.groups[record.group].rule
        return isinstance(shared, MatrixRule) and bool(self.naming_of(record).slots_in(entry))

    def _edited_slots(
        self, record: Record, keys: EntryKeys, entry: Entries, loaded: bool
    ) -> dict[str, Tensor]:
        """The slots that `entry` stands for."""
        backend: Any = self._store.backend
        shown, what = self._shown.get(record, {}), record.label
        slots: dict[str, Tensor] = {}
        for key, name in keys.slots.items():
            given = entry.get(key)
            if given is None:
                continue
            copy = loaded and given is not shown.get(key)
            where = f"{key!r} in the state of {what}"
            if name in slots:
                raise ValueError(
                    f"the state of {what} has a slot both as values and as codes: remove "
                    f"{key!r} and its scales to set the values"
                )
            if not isinstance(given, torch.Tensor):
                raise TypeError(f"{where} must be a tensor, got {type(given).__name__}")
            if name in keys.declared:
                slots[name] = _as_slot(given, record, keys.declared[name], copy, where)
            else:
                slots[name] = _as_scales(given, record, copy, where)
            if (given.dtype in CODE_DTYPES) != key.endswith(CODES):
                raise TypeError(f"{where} cannot have the dtype {given.dtype}")
        # A state that was moved off the weight's device waits there for the weight's next step.
        is_idle = not loaded and any(x.device != record.weight.device for x in slots.values())
        if not slots or is_idle:
            return slots
        return record.fitted_slots(backend, keys.update, what, slots)

    def _show_entries(self, state: State, counts: np.ndarray) -> None:
        with self._store.edit(sync=False) as edit:
            records = edit.expose_slots()
        # A weight that was taken out keeps its numbers, in the former table.
        if not same(self._shown, records):
            self._table = {}
        before, self._shown = self._shown, {}
        self._watched, self._has_released = {}, False  # The edits below are not the user's.
        watched = {}
        numbers: list[Tensor] = []
        for record, count in zip(records, counts):
            shown = self._shown[record] = {}
            keys = self.keys(record)
            if count or (record.slots and "step" in keys.numbers):
                for key in keys.numbers:
                    shown[key] = self._number(key, record, before.get(record, {}).get(key))
                numbers += shown.values()
                view = torch.view_as_complex if record.param.is_complex() else lambda slot: slot
                names = {keys.of_slot(name, x): name for name, x in record.slots.items()}
                shown |= {key: view(record.slots[name]) for key, name in names.items()}
                watched[record.param] = record, names
            entry = state.get(record.param)
            if entry:
                for key in (entry.keys() & keys.every) - shown.keys():
                    del entry[key]
            if shown:
                entry = entry or state.setdefault(record.param, WatchedEntry())
                entry.update(shown)
                self._watch_entry(entry, record.param)
        self._watched = watched
        self._slots, self._fingerprint = list(map(_SLOTS, records)), _Fingerprint(state, numbers)

    def _number(self, key: str, record: Record, before: Tensor | None) -> Tensor:
        """A tensor of one value in the table, so that one assignment updates them all."""
        if key not in self._table:
            dtype = _step_dtype() if key in ("step", "mu_product") else np.float64
            self._table[key] = np.zeros(len(self._store.records), dtype)
        cell = self._table[key][record.index, ...]
        if before is not None and before.data_ptr() == cell.ctypes.data:
            return before
        with torch.inference_mode(False):
            return torch.from_numpy(cell)


def mark_coded_buffers(state: State) -> None:
    """Replaces each entry of a state dict whose momentum is stored as codes.

    torch's SGD and Muon cannot read 8-bit codes, and would start a missing momentum from zero. With
    an empty dict in its place their step fails. `torch.distributed.checkpoint` passes over that.
    """
    codes = _BUFFER + CODES
    for key, entry in state.items():
        if isinstance(entry, dict) and codes in entry:
            state[key] = entry | {_BUFFER: {}}


def _on_edit(link: weakref.ref[StateLink], param: Weight, *_: object) -> None:
    """Holds the link weakly, or else `del optimizer` would wait for the garbage collector."""
    alive = link()
    if alive is not None:
        alive.release(param)


def _step_dtype() -> type[np.floating]:
    return np.float64 if torch.get_default_dtype() == torch.float64 else np.float32


def _as_scales(given: Tensor, record: Record, copy: bool, what: str) -> Tensor:
    """Returns scales as a vector, or for a sharded weight as a matrix that is cut like it."""
    needed = block_count(record.weight.numel())
    if given.numel() != needed:
        raise ValueError(
            f"{what} has the shape {tuple(given.shape)}, but {needed} values are needed"
        )
    if shards.is_sharded(given) and shards.is_sharded(record.weight):
        given = shards.placed_like(given, record.weight)
    elif shards.is_sharded(given) or given.ndim != 1:
        given = (shards.gathered(given) if shards.is_sharded(given) else given).reshape(-1)
    return given.detach().clone() if copy or given.is_inference() else given


def _as_slot(given: Tensor, record: Record, slot: StoredSlot, copy: bool, what: str) -> Tensor:
    """`given` in the weight's form. Its dtype, device and strides may still differ."""
    if slot.own_shape is not None:
        if given.shape != slot.shape:
            raise ValueError(
                f"{what} has the shape {tuple(given.shape)}, where {slot.shape} is needed. "
                f"{_SAME_FORM}"
            )
        if shards.is_sharded(given):
            return shards.gathered(given)
        return given.detach().clone() if copy or given.is_inference() else given
    if given.shape != record.param.shape:
        shapes = f"{tuple(given.shape)}, and the weight {tuple(record.param.shape)}"
        raise ValueError(f"{what} has the shape {shapes}")
    weight = record.weight
    if shards.is_sharded(given) and not shards.is_sharded(weight):
        raise ValueError(f"{what} is a DTensor, but the weight is not")
    if shards.is_sharded(weight):
        if not shards.is_sharded(given):
            sharded = torch.empty_like(weight, dtype=given.dtype)
            shards.write(sharded, given)
            return sharded
        given = shards.placed_like(given, weight)
    if given.requires_grad or given.layout != torch.strided:
        given = given.detach().to_dense()
    given = given.clone() if copy or given.is_inference() else given
    return as_real(given) if given.is_complex() else given
