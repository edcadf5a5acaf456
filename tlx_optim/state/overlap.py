"""Find tensors that share memory, from their extents."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, compress, count
from operator import gt

import numpy as np

#: The first and past-the-last address of a tensor that is not empty.
Extent = tuple[int, int]
#: Up to this many extents are looked up sooner without NumPy.
_FEW = 24


class Footprint:
    """The memory that a step writes."""

    def __init__(self, extents: Sequence[Extent]) -> None:
        table = np.fromiter(chain.from_iterable(extents), np.int64, 2 * len(extents)).reshape(-1, 2)
        self._order = np.argsort(table[:, 0])
        self._starts, self._ends = table[self._order].T
        #: How far the extents before each one reach.
        self._reach = np.concatenate([[0], np.maximum.accumulate(self._ends)])

    @cached_property
    def shared(self) -> set[int]:
        """The places of the extents that overlap another."""
        overlaps = self._starts < self._reach[:-1]
        overlaps[:-1] |= self._ends[:-1] > self._starts[1:]
        return set(self._order[overlaps].tolist())

    def touches(self, start: int, end: int) -> bool:
        return bool(self.touched_by([start], [end]))

    def touched_by(self, starts: list[int], ends: list[int]) -> list[int]:
        """Returns the places of those of some other extents that overlap this memory."""
        if len(starts) > _FEW:
            reached = self._reach[self._starts.searchsorted(np.array(ends, np.int64))].tolist()
            return list(compress(count(), map(gt, reached, starts)))
        own_starts, reach = self._as_lists
        return [i for i, end in enumerate(ends) if reach[bisect_left(own_starts, end)] > starts[i]]

    @cached_property
    def _as_lists(self) -> tuple[list[int], list[int]]:
        return self._starts.tolist(), self._reach.tolist()
