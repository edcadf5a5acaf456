"""Find tensors that share memory, from their extents."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain

import numpy as np

#: The first and past-the-last address of a tensor that is not empty.
Extent = tuple[int, int]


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

    def touches(self, starts: np.ndarray | int, ends: np.ndarray | int) -> np.ndarray:
        return self._reach[self._starts.searchsorted(ends)] > starts
