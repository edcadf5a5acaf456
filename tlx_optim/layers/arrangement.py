"""The axes and the shape of `tensor.transpose(axes).reshape(shape)`, with nothing left out."""

import math
from collections.abc import Sequence

Sizes = tuple[int, ...]


def filled_in(shape: Sequence[int], size: int) -> Sizes:
    """`shape` with a -1 replaced by what is left of `size` values. It may not hold them all."""
    rest = size // max(math.prod(each for each in shape if each != -1), 1)
    return tuple(rest if each == -1 else int(each) for each in shape)


def arrangement(
    name: str, native: Sizes, axes: Sequence[int] | None, shape: Sequence[int] | None
) -> tuple[Sizes, Sizes]:
    """None leaves a step out."""
    axes = tuple(range(len(native)) if axes is None else axes)
    if len(axes) != len(native):
        raise ValueError(f"axes {axes} do not fit {name!r}, of shape {native}")
    if shape is None:
        shape = [native[axis] for axis in axes]
    filled = filled_in(shape, math.prod(native))
    if math.prod(filled) != math.prod(native):
        raise ValueError(f"shape {tuple(shape)} does not fit {name!r}, of shape {native}")
    return axes, filled
