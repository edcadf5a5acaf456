"""Copies arrays. A transpose that stays in the processor's cache is several times as fast."""

from itertools import product

import numpy as np

#: A strip of a transpose has at least this many rows of its source, and this many values.
_STRIP_ROWS, _STRIP_VALUES = 16, 2**16
#: The side of a tile of a matrix.
_TILE = 256


def in_c_order(array: np.ndarray) -> np.ndarray:
    """Returns `array` if it is in C order, and else a copy that is."""
    array = np.asarray(array)
    return array if array.flags.c_contiguous else copied(array)


def copied(array: np.ndarray) -> np.ndarray:
    """Returns a copy of `array` in C order."""
    if array.size <= _STRIP_VALUES:
        return np.array(array, order="C")
    result = np.empty(array.shape, array.dtype)
    copy_values(result, array)
    return result


def copy_values(target: np.ndarray, source: np.ndarray) -> None:
    """Does `target[...] = source`. A transpose goes in strips that fit the processor's cache."""
    axes = [axis for axis, size in enumerate(source.shape) if size > 1]
    axes.sort(key=lambda axis: abs(source.strides[axis]))
    is_transposed = len(axes) > 1 and abs(target.strides[axes[0]]) > target.itemsize
    strip = max(_STRIP_VALUES, _STRIP_ROWS * source.shape[axes[0]]) if axes else 0
    if source.size <= strip or not is_transposed:
        target[...] = source
        return
    if len(axes) == 2 and min(source.shape[axis] for axis in axes) >= _STRIP_ROWS:
        _transpose(*(np.moveaxis(x, axes, (1, 0)).squeeze() for x in (target, source)))
        return
    target, source = (np.moveaxis(x, axes[-1], 0) for x in (target, source))
    rows = max(1, strip // source[0].size)
    for start in range(0, len(source), rows):
        copy_values(target[start : start + rows], source[start : start + rows])


def _transpose(target: np.ndarray, source: np.ndarray) -> None:
    """Copies a matrix whose rows are dense to one whose columns are, a tile at a time."""
    # Without the padding, rows a power of two apart would compete for the same lines of the cache.
    padded = np.empty((_TILE, _TILE + 16), source.dtype)
    for row, column in product(*(range(0, size, _TILE) for size in source.shape)):
        place = np.s_[row : row + _TILE, column : column + _TILE]
        tile = source[place]
        staged = padded[: tile.shape[0], : tile.shape[1]]
        staged[...] = tile
        target[place] = staged
