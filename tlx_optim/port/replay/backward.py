"""Undoes moves: makes the tensors of an original file from those of a model."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tlx_optim.checkpoint.entry import Entry, plain_entry
from tlx_optim.common.copying import copy_values
from tlx_optim.common.text import listed
from tlx_optim.port import steps
from tlx_optim.port.files.stored import WeightFile
from tlx_optim.port.replay import folding, moves
from tlx_optim.port.replay.moves import Move, Source, Subscript

#: Returns one member of a tensor of the model, or all of it for the subscript ().
MemberReader = Callable[[Entry, Subscript], np.ndarray]


class Reversal:
    """Makes each tensor of `original` again. What no move takes from it stays as it is there.

    Args:
        filled: The moves that would fill each of the model's tensors from `original`.
        duplicates: For each second key of a tied weight, the key that the moves take from.
        original: The file, whose entries have its own keys as their names.
        model: The model's tensors.
        read: Reads them.
    """

    def __init__(
        self,
        filled: Mapping[str, Sequence[Move]],
        duplicates: Mapping[str, str],
        original: WeightFile,
        model: Sequence[Entry],
        read: MemberReader,
    ) -> None:
        self._original, self._read = original, read
        self._model = {entry.name: entry for entry in model}
        self._saved = {entry.name: entry for entry in original.metadata.entries}
        #: The moves from the model's tensors back to each source: a tensor, or a fold of several.
        self._moves: dict[Source, list[Move]] = defaultdict(list)
        for name, each in filled.items():
            for move in each:
                saved = self._saved[move.source.names[0]]
                parts = moves.along_axes(move, saved.model_shape, self._model[name].model_shape)
                self._moves[move.source] += [part.undone(Source((name,))) for part in parts]
        self._check_folds()
        #: The source that each key is part of, and its place among the names of that.
        self._places = {key: (x, place) for x in self._moves for place, key in enumerate(x.names)}
        self._places |= {x: self._places[y] for x, y in duplicates.items() if y in self._places}

    def _check_folds(self) -> None:
        uses = Counter(key for source in self._moves for key in source.names)
        for source, each in self._moves.items():
            is_shared = any(uses[key] > 1 for key in source.names)
            if source.fold and (is_shared or source.fold not in folding.REVERSIBLE):
                raise ValueError(
                    f"the model's {listed(_names(each))} came from {listed(source.names)} by the "
                    f"fold {source.fold!r}, which cannot be undone here. To keep the original's "
                    "values, name the model's in skip="
                )

    def keys(self) -> list[str]:
        """Returns the original's keys. Those made from one tensor of the model are adjacent."""
        first = {key: self._moves[source][0].source for key, (source, _) in self._places.items()}
        return sorted(self._saved, key=lambda key: first.get(key, moves.INNER))

    def value(self, key: str) -> np.ndarray:
        entry = self._saved[key]
        if key not in self._places:
            return self._original.tensor(entry)
        source, place = self._places[key]
        each = self._moves[source]
        if source.fold:
            step = folding.source_step(source, self._saved)
            before = np.asarray(steps.run(step, self._original.tensor), "float64")
            exact = plain_entry(key, before.shape, "float64")
            after = self._overwritten(before, exact, each)
            new = folding.unfolded(source, place, self._original.tensor(entry), before, after)
            return steps.retyped(new, exact, entry)
        move = each[0]
        is_exact = not move.add and self._source(move).dtype == entry.dtype
        if len(each) > 1 or not is_exact or move.size < math.prod(entry.model_shape):
            return self._overwritten(self._original.tensor(entry), entry, each)
        values = self._taken(move)
        result = np.empty(entry.model_shape, values.dtype)
        copy_values(move.regions[1].view(result), values)
        return result

    def _overwritten(self, before: np.ndarray, entry: Entry, each: Sequence[Move]) -> np.ndarray:
        """Returns a copy of the original's value `before`, with what the moves bring back."""
        before = np.asarray(before, order="C")
        result, is_written = before.copy(), np.zeros(before.shape, bool)
        for move in each:
            old, new, written = map(move.regions[1].view, (before, result, is_written))
            values = self._as_saved(self._taken(move), old, move, entry)
            if written.any() and not _same(new, values)[written].all():
                raise ValueError(
                    f"the model's {listed(_names(each))} were all loaded from {entry.name!r}, but "
                    "now they differ. Tie them in the model, or export like a file that has each "
                    "of them"
                )
            new[...], written[...] = values, True
        return result

    def _source(self, move: Move) -> Entry:
        return self._model[move.source.names[0]]

    def _taken(self, move: Move) -> np.ndarray:
        """Returns the region that a move takes. Of a stack, only its member is read."""
        source = self._source(move)
        shape, back = source.model_shape, move.undone(move.source)
        first, used = (
            np.unravel_index(back.placed, shape),
            {moves.axis_of(x, shape) for x in back.runs},
        )
        axes = [axis for axis, size in enumerate(shape) if axis not in used and size > 1]
        subscript = tuple(
            int(first[x]) if x in axes else None for x in range(max(axes, default=-1) + 1)
        )
        region = moves.in_member(back, shape, subscript).undone(move.source).regions[0]
        return region.view(np.asarray(self._read(source, subscript), order="C"))

    def _as_saved(
        self, values: np.ndarray, old: np.ndarray, move: Move, entry: Entry
    ) -> np.ndarray:
        """Returns the values in the original's dtype. Those still as loaded keep their bits."""
        source = self._source(move)
        if not move.add and source.dtype == entry.dtype:
            return values
        loaded = steps.retyped(steps.shifted(old, -move.add) if move.add else old, entry, source)
        new = steps.retyped(steps.shifted(values, move.add) if move.add else values, source, entry)
        return np.where(_same(loaded, values), old, new)


def _names(each: Sequence[Move]) -> list[str]:
    """Returns the names of the model's tensors that the moves take from."""
    return list(dict.fromkeys(move.source.names[0] for move in each))


def _same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray((a == b) | ((a != a) & (b != b)))
