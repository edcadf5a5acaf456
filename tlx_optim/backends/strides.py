"""What a tensor's strides say about its memory."""

from collections.abc import Sequence

import numpy as np

GAPS = "the weight is a view with gaps in its memory"


def is_gapless(shape: Sequence[int], strides: Sequence[int], step: int = 1) -> bool:
    """Whether the elements fill one block, in any order of the axes. `step` is one element."""
    for stride, size in sorted((stride, size) for size, stride in zip(shape, strides) if size > 1):
        if stride != step:
            return 0 in shape
        step *= size
    return True


def same_order(shape: Sequence[int], a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether the strides `a` and `b` lay a tensor of `shape` out alike."""
    return all(size < 2 or x == y for size, x, y in zip(shape, a, b))


def self_overlap(shape: Sequence[int], strides: Sequence[int], step: int = 1) -> str | None:
    """A `weight_fault` if elements of this view share memory, else None. `step` is one element."""
    axes = sorted((abs(stride), size) for size, stride in zip(shape, strides) if size > 1)
    reach, is_nested = step, True
    for stride, size in axes:
        is_nested = is_nested and stride >= reach
        reach += stride * (size - 1)
    if is_nested or 0 in shape:
        return None
    # Axes can interleave and still not collide.
    if axes[0][0]:
        offsets = sum(np.ix_(*[stride * np.arange(size) for stride, size in axes]))
        if np.diff(np.sort(offsets, axis=None)).min() >= step:
            return None
    return "is a broadcast or overlapping view, whose elements share memory"


def extent(start: int, shape: Sequence[int], strides: Sequence[int], item: int) -> tuple[int, int]:
    """The addresses between which a tensor lies. `strides` are in bytes, as is `item`."""
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides)]
    return start + sum(min(0, r) for r in reaches), start + sum(max(0, r) for r in reaches) + item
