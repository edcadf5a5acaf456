"""`Region`: some of a tensor's values in some order, which can be both read and written.

Whatever only moves values, such as a transpose, a split or a stack, copies regions of some tensors
to regions of others. Swapping the two regions of each copy undoes it.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from tlx_optim.layers.layout import Sizes


class Axis(NamedTuple):
    """One axis of a region. Its stride counts values, and is negative if it runs backwards."""

    size: int
    stride: int
    #: What a mapping's pattern is to call it, such as "heads". Empty if nothing is known of it.
    name: str = ""


class Region(NamedTuple):
    """The values at `start + sum(index * stride)` of a tensor that is flattened in C order."""

    start: int
    axes: tuple[Axis, ...]

    @staticmethod
    def whole(shape: Sizes) -> "Region":
        strides = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return Region(0, tuple(map(Axis, shape, strides)))

    @staticmethod
    def member(shape: Sizes, stack_axes: Sequence[int], index: Sequence[int]) -> "Region":
        """Returns the member at `index` of a stack that has the shape `shape`."""
        axes = Region.whole(shape).axes
        start = sum(axes[axis].stride * place for axis, place in zip(stack_axes, index))
        return Region(start, tuple(x for axis, x in enumerate(axes) if axis not in stack_axes))

    @property
    def shape(self) -> Sizes:
        return tuple(axis.size for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def of_rows(self, row_shape: Sizes) -> "Region":
        """Takes a region of a vector to the same rows of a tensor whose rows have `row_shape`."""
        width = math.prod(row_shape)
        axes = tuple(axis._replace(stride=axis.stride * width) for axis in self.axes)
        return Region(self.start * width, axes + Region.whole(row_shape).axes)

    def in_member(self, shape: Sizes, stack_axes: Sizes) -> "tuple[Sizes, Region] | None":
        """Returns which member of a stack of `shape` holds this region, and where in that it is.

        Returns None if the region is not within one member.
        """
        # A region may run across neighbouring axes of a member, so those count as one.
        runs = [list(x) for _, x in groupby(range(len(shape)), lambda x: x in stack_axes and ~x)]
        sizes = [math.prod(shape[axis] for axis in run) for run in runs]
        is_stack = np.array([run[0] in stack_axes for run in runs])
        steps = [axis.stride if axis.size > 1 else 0 for axis in self.axes]
        if not self.size or max(self.start, *map(abs, steps), 0) >= math.prod(shape):
            return None
        first = np.array(np.unravel_index(self.start, sizes))
        moves = [np.sign(step) * np.array(np.unravel_index(abs(step), sizes)) for step in steps]
        spans = [move * (axis.size - 1) for move, axis in zip(moves, self.axes)]
        least, most = (first + sum(edge(x, 0) for x in spans) for edge in (np.minimum, np.maximum))
        if (least < 0).any() or (most >= sizes).any() or (least != most)[is_stack].any():
            return None
        inner = np.where(is_stack, 1, sizes)
        strides = np.where(is_stack, 0, inner.prod() // inner.cumprod())
        axes = (axis._replace(stride=int(move @ strides)) for axis, move in zip(self.axes, moves))
        return tuple(first[is_stack].tolist()), Region(int(first @ strides), tuple(axes))

    def view(self, array: np.ndarray) -> np.ndarray:
        """Returns the region of an array in C order, with no copy. NumPy checks the bounds."""
        strides = [axis.stride * array.itemsize for axis in self.axes]
        return np.ndarray(self.shape, array.dtype, array, self.start * array.itemsize, strides)
