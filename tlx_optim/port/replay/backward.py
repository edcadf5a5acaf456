"""Undoes moves: makes the tensors of an original file from those of a model."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tlx_optim.checkpoint.entry import Entry
from tlx_optim.common.text import listed
from tlx_optim.port import steps
from tlx_optim.port.files.stored import WeightFile
from tlx_optim.port.replay import moves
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
        if folded := [name for name, each in filled.items() if any(x.source.fold for x in each)]:
            raise ValueError(
                f"the model's {listed(folded)} were folded from several tensors or added to "
                "them, and nothing tells how to take them apart. To keep the original's values "
                "there, name those in skip="
            )
        self._original, self._read = original, read
        self._model = {entry.name: entry for entry in model}
        self._saved = {entry.name: entry for entry in original.metadata.entries}
        self._moves: dict[str, list[Move]] = defaultdict(list)
        for name, each in filled.items():
            for move in each:
                saved = self._saved[move.source.names[0]]
                parts = moves.along_axes(move, saved.model_shape, self._model[name].model_shape)
                self._moves[saved.name] += [part.undone(Source((name,))) for part in parts]
        self._moves |= {key: self._moves[first] for key, first in duplicates.items()}

    def keys(self) -> list[str]:
        """Returns the original's keys. Those made from one tensor of the model are adjacent."""
        return sorted(self._saved, key=lambda key: [x.source for x in self._moves[key][:1]])

    def value(self, key: str) -> np.ndarray:
        entry, each = self._saved[key], self._moves[key]
        is_exact = all(not x.add and self._source(x).dtype == entry.dtype for x in each)
        if len(each) == 1 and is_exact and each[0].size == np.prod(entry.model_shape):
            values = self._taken(each[0])
            result = np.empty(entry.model_shape, values.dtype)
            each[0].regions[1].view(result)[...] = values
            return result
        before = np.asarray(self._original.tensor(entry), order="C")
        result, is_written = before.copy(), np.zeros(before.shape, bool)
        for move in each:
            old, new, written = map(move.regions[1].view, (before, result, is_written))
            values = self._as_saved(self._taken(move), old, move, entry)
            if written.any() and not _same(new, values)[written].all():
                names = list(dict.fromkeys(x.source.names[0] for x in each))
                raise ValueError(
                    f"the model's {listed(names)} were all loaded from {key!r}, but now they "
                    "differ. Tie them in the model, or export like a file that has each of them"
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


def _same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray((a == b) | ((a != a) & (b != b)))
