"""The ways in which two models may hold one layer's weights, although no shape shows it.

Each leaves the function of the model exactly as it is, so none can make up for a mistake.
"""

from typing import NamedTuple

import numpy as np

from tlx_optim.layers.layout import Sizes
from tlx_optim.port.regions import Axis, Region
from tlx_optim.port.steps import Assemble, Copy, Step, shape_of


class Rope(NamedTuple):
    """RoPE turns value j of a head together with j + half in some models, and 2j with 2j + 1 in
    others. The rows of the query and of the key are in the order to suit that.
    """

    head_size: int
    #: How many of a head's first values are turned.
    rotary_size: int
    #: Whether the file has halves and the model pairs. Otherwise it is the other way round.
    to_pairs: bool

    def __str__(self) -> str:
        return "RoPE's halves to pairs" if self.to_pairs else "RoPE's pairs to halves"

    def regions(self, rows: int) -> list[tuple[Region, Region]]:
        """Returns which rows of the file go to which of the model."""
        heads, half = Axis(rows // self.head_size, self.head_size, "heads"), self.rotary_size // 2
        halves = Region(0, (heads, Axis(2, half, "two"), Axis(half, 1, "half")))
        pairs = Region(0, (heads, Axis(2, 1, "two"), Axis(half, 2, "half")))
        rest = Region(2 * half, (heads, Axis(self.head_size - 2 * half, 1, "rest")))
        turned = (halves, pairs) if self.to_pairs else (pairs, halves)
        return [turned, (rest, rest)] if rest.size else [turned]

    def step(self, source: Step, row_shape: Sizes) -> Step:
        """Returns the step that reorders the rows of `source`, each of which has `row_shape`."""
        shape = shape_of(source)
        rows = Region.whole(shape).size // Region.whole(row_shape).size
        copies = (Copy(source, *(x.of_rows(row_shape) for x in two)) for two in self.regions(rows))
        return Assemble(tuple(copies), shape)

    def reordered(self, activation: np.ndarray) -> np.ndarray:
        """Returns what the model has in place of an activation whose last axes are the heads."""
        if activation.size % self.head_size:
            return activation
        source, result = np.ascontiguousarray(activation), np.empty(activation.shape, "float64")
        for taken, placed in self.regions(activation.size):
            placed.view(result)[...] = taken.view(source)
        return result


class Repair(NamedTuple):
    """What is done to a layer's weights beyond their layouts. The default is nothing."""

    #: What is added to a norm's weight: 1 if the file's norm scales by `1 + weight`.
    shift: int = 0
    rope: Rope | None = None
    #: For a share of a fused layer, in the file and in the model: into how many heads the rows are
    #: divided, each of which has some of every share. With 1 the shares lie end to end.
    heads: tuple[int, int] = (1, 1)


NO_REPAIR = Repair()


def share_of_rows(start: int, stop: int, rows: int, heads: int) -> Region:
    """Returns the rows of a fused layer that a share has, which end to end would be start:stop."""
    axes = Axis(heads, rows // heads, "heads"), Axis((stop - start) // heads, 1)
    return Region(start // heads, axes)


def resized(source: Step, rows: int, first: int) -> Step:
    """Cuts or pads a table to `rows`. The shorter one starts at the row `first` of the longer."""
    held, *row_shape = shape_of(source)
    kept = (Axis(min(held, rows), 1),)
    starts = (first, 0) if held > rows else (0, first)
    taken, placed = (Region(start, kept).of_rows(tuple(row_shape)) for start in starts)
    return Assemble((Copy(source, taken, placed),), (rows, *row_shape))
