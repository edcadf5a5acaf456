"""One of our checkpoints that holds a framework's `state_dict()`, read by that one's names."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tlx_optim.checkpoint.contents import Contents
from tlx_optim.checkpoint.entry import Entry
from tlx_optim.checkpoint.file import Source
from tlx_optim.checkpoint.metadata import gradient_key, slot_key, tensor_key
from tlx_optim.port.files.foreign import Foreign
from tlx_optim.port.files.stored import Array, Stored


class StateDict:
    """A `Source` that keeps the slots and the optimizer of `ours`."""

    def __init__(self, ours: Source, source: str, contents: Contents | None) -> None:
        self._ours, old = ours, ours.metadata
        arrays = arrays_of(ours)
        foreign = Foreign(Stored("checkpoint", arrays), source, contents)
        before = {arrays[x.name].read: x for x in old.entries}
        self.doubts, self.warnings, self.notes = foreign.doubts, foreign.warnings, foreign.notes
        self._keys: dict[str, tuple[str, Entry, Entry]] = {}
        self._shaped: dict[str, str] = {}
        entries, names = [], {}
        for new in foreign.metadata.entries:
            entry = before[foreign.arrays[new.name].read]
            if entry.declared:
                layout = {"axes": entry.axes, "shape": entry.shape, "declared": True}
                new = replace(new, **layout)  # type: ignore[arg-type]
            entries.append(new := replace(new, left_out=entry.left_out))
            names[entry.name] = new.name
            self._shaped |= {
                slot_key(new.name, x): slot_key(entry.name, x) for x in old.slot_shapes(entry)
            }
            keys: list[Callable[[str], str]] = [partial(slot_key, slot=x) for x in old.slots(entry)]
            for key in (tensor_key, gradient_key, *keys):
                self._keys[key(new.name)] = key(entry.name), entry, new
        optimizer, probe = old.optimizer, old.probe
        if optimizer is not None:
            weights = [_renamed(x, names) for x in optimizer["weights"]]
            optimizer = optimizer | {"weights": weights}
        if probe is not None:
            probe = replace(probe, gradients=[names[x] for x in probe.gradients if x in names])
        self.metadata = replace(
            foreign.metadata, entries=entries, optimizer=optimizer, probe=probe, version=old.version
        )

    def array(self, key: str) -> np.ndarray:
        if key in self._shaped or key not in self._keys:
            return self._ours.array(self._shaped.get(key, key))
        old_key, old, new = self._keys[key]
        return new.to_stored(_native(self._ours, old, old_key))

    def verify(self) -> None:
        self._ours.verify()


def arrays_of(file: Source) -> dict[str, Array]:
    """Each tensor as the saving side held it."""
    return {
        x.name: Array(x.native_shape, x.dtype, partial(_native, file, x, tensor_key(x.name)))
        for x in file.metadata.entries
    }


def _native(file: Source, entry: Entry, key: str) -> np.ndarray:
    return entry.to_native(file.array(key))


def _renamed(record: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    old = record["tensor"]
    new = names.get(old, old)
    return record | {"tensor": new} | ({"name": new} if record.get("name") == old else {})
