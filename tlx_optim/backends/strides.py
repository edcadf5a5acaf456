"""What a tensor's strides say about its memory."""

from __future__ import annotations

from collections.abc import Sequence

GAPS = "the weight is a view with gaps in its memory"
SELF_OVERLAP = "is a broadcast view, whose elements share memory"


def is_gapless(shape: Sequence[int], strides: Sequence[int], step: int = 1) -> bool:
    """Whether the elements fill one block, in any order of the axes. `step` is one element."""
    for stride, size in sorted((b, a) for a, b in zip(shape, strides) if a > 1):
        if stride != step:
            return 0 in shape
        step *= size
    return True


def same_order(shape: Sequence[int], a: Sequence[int], b: Sequence[int]) -> bool:
    return all(size < 2 or x == y for size, x, y in zip(shape, a, b))


def is_broadcast(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return 0 not in shape and any(size > 1 and stride == 0 for size, stride in zip(shape, strides))


def extent(start: int, shape: Sequence[int], strides: Sequence[int], item: int) -> tuple[int, int]:
    """The addresses between which a tensor lies. `strides` are in bytes, as is `item`."""
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides)]
    return start + sum(min(0, r) for r in reaches), start + sum(max(0, r) for r in reaches) + item
