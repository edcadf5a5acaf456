"""The weights that a model has during a search: the file's on trial, and its own afterwards."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from tlx_optim.checkpoint.entry import Entry
from tlx_optim.common.signals import uninterrupted
from tlx_optim.ir.code import HALF_DTYPES
from tlx_optim.port import folds, steps
from tlx_optim.port.files.stored import WeightFile
from tlx_optim.port.mapping import MappingEntry, entries_of
from tlx_optim.port.matches import Match, Sides
from tlx_optim.port.members import StackMember, real_tensor, value_of
from tlx_optim.port.pieces import Piece
from tlx_optim.port.probe.recording import Probe

#: Another converter may have computed a weight, such as 1 + w, with other rounding.
_ROUNDING = 1e-6


class TrialWeights:
    """Writes a file's tensors into a model in float32. Its own wait in the file `backup`."""

    def __init__(self, probe: Probe, file: WeightFile, sides: Sides, backup: IO[bytes]) -> None:
        self.probe, self.file, self.sides, self._backup = probe, file, sides, backup
        #: Whether `write` gives the model its own values where they are not the file's.
        self.keeps_own = False
        self._written: dict[str, object] = {}
        self._offsets = {}
        #: The values of the stacks, in the file and in the model. Each member would read them anew.
        self._file_stacks: dict[str, np.ndarray] = {}
        self._own_stacks: dict[str, np.ndarray] = {}
        # Every tensor is kept, since a forward pass may change even a weight.
        for entry in probe.contents.entries:
            self._offsets[entry.name] = backup.tell()
            np.save(backup, probe.contents.read(entry))

    def write(self, matches: Sequence[Match], perturbed: Collection[str] = ()) -> None:
        """Gives the model the tensors of `matches`, with wrong values in the `perturbed` ones."""
        names = [match.wanted.entry.name for match in matches]
        state = [(x.saved.name, x.wanted.name, x.axes, x.outer, x.repair) for x in matches]
        state += [(x.first_row, [y.name for y in x.terms]) for x in matches]  # type: ignore[misc]
        state += [name for name in names if name in perturbed]  # type: ignore[misc]
        # A weight stays as it was written, but each pass puts the buffers back.
        is_current = all(self._written.get(name) == state for name in names)
        if is_current and not any(match.wanted.buffer for match in matches):
            return
        for entry in entries_of(matches, self.sides, by_layer=True):
            entry.check(self.file)
            value = self._value(entry)
            if value.dtype.kind == "f" and any(
                x.wanted.entry.name in perturbed for x in entry.matches
            ):
                value = 0.1 - 0.5 * value  # No norm hides a shift, a scale and a sign together.
            if isinstance(entry.target, StackMember):
                self.probe.scanned.write(entry.target, value)
            else:
                self.probe.contents.write(entry.target, value)
        self._written.update(dict.fromkeys(names, state))

    def is_constant(self, saved: Piece) -> bool:
        """Returns whether a vector of the file has one value throughout, as a fresh bias has."""
        if len(saved.sizes) != 1 or saved.left_out:
            return False
        values = steps.run(saved.step, self.file.tensor)
        return bool(values.min() == values.max())

    def differing(
        self, matches: Sequence[Match]
    ) -> Iterator[tuple[MappingEntry, np.ndarray, np.ndarray]]:
        """Yields each tensor whose own values are not the file's, with both."""
        for entry in entries_of(matches, self.sides, by_layer=True):
            if entry.step is not None:
                own, expected = self.own(entry.target), self._exact(entry)
                is_filled = _ones(entry.target)
                if not folds.within(entry.step):
                    is_filled = steps.run(entry.step, _ones, _zeros, is_state=True) != 0
                if not _is_the_same(own, expected, entry.target)[is_filled].all():
                    yield entry, own[is_filled], expected[is_filled]

    def own(self, entry: Entry) -> np.ndarray:
        """Returns the value that a tensor of the model had before the search."""
        tensor = real_tensor(entry)
        value = self._own_stacks.get(tensor.name)
        if value is None:
            self._backup.seek(self._offsets[tensor.name])
            value = np.load(self._backup)
        if tensor is not entry:
            self._own_stacks[tensor.name] = value
        return value_of(entry, value)

    def put_back(self) -> None:
        """Gives the model its own values again."""
        contents = self.probe.contents
        self.probe.scanned.forget_writes()
        self._written.clear()
        for entry in contents.entries:
            own = self.own(entry)
            if own.tobytes() != contents.read(entry).tobytes():
                contents.write(entry, own)

    def _value(self, entry: MappingEntry) -> np.ndarray:
        if entry.step is None:
            return self.own(entry.target)
        exact = self._exact(entry)
        if not self.keeps_own:
            return exact
        own = self.own(entry.target)
        return np.where(_is_the_same(own, exact, entry.target), exact, own)

    def _exact(self, entry: MappingEntry) -> np.ndarray:
        """Returns what the file gives a tensor, without rounding it to half precision."""
        stacks = {
            real_tensor(x.saved.entry).name
            for x in entry.matches
            if isinstance(x.saved.entry, StackMember)
        }
        if entry.target.dtype in HALF_DTYPES:
            entry = replace(entry, target=replace(entry.target, dtype="float32"))
        return entry.value(partial(self._read, stacks), self.own)

    def _read(self, stacks: set[str], entry: Entry) -> np.ndarray:
        if entry.name in stacks and entry.name not in self._file_stacks:
            self._file_stacks[entry.name] = np.ascontiguousarray(self.file.tensor(entry))
        cached = self._file_stacks.get(entry.name)
        return self.file.tensor(entry) if cached is None else cached


@contextmanager
def on_trial(probe: Probe, file: WeightFile, sides: Sides) -> Iterator[TrialWeights]:
    """Lets the block try the file's weights. A signal must wait until the model is as it was."""
    with uninterrupted(), probe.in_float32() as exact, TemporaryFile(buffering=0) as backup:
        weights = TrialWeights(exact, file, sides, backup)
        try:
            yield weights
        finally:
            weights.put_back()


def _is_the_same(own: np.ndarray, expected: np.ndarray, target: Entry) -> np.ndarray:
    """Returns where the model has the file's value, as nearly as its dtype can."""
    if own.dtype.kind != "f":
        return own == expected
    is_rounded = own == steps.retyped(expected, target, target)
    return is_rounded | np.isclose(own, expected, _ROUNDING, _ROUNDING, equal_nan=True)


def _ones(entry: Entry) -> np.ndarray:
    return np.ones(entry.model_shape, bool)


def _zeros(entry: Entry) -> np.ndarray:
    return np.zeros(entry.model_shape, bool)
