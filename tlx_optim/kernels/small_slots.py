"""The operations of small slots that depend on where an element is, in a framework's own."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tlx_optim.aliases import Tensor
from tlx_optim.ir.blocks import BLOCK, LEAST_SCALE, MOST_SCALE, block_count
from tlx_optim.ir.rounding import NOISE_RANGE, PLACE_FACTOR


def places(backend: Any, like: Tensor, *, is_batch: bool = False) -> Tensor:
    """Each element's share of the noise. The weights of a batch all get the same."""
    shape = backend.shape(like)
    return _wrapped(backend, _summed(backend, (1, *shape[1:]) if is_batch else shape, like))


def places_of_rows(backend: Any, shape: Sequence[int], rows: Tensor, like: Tensor) -> Tensor:
    """Those of some rows of a table of `shape`. A graph need not know how many they are."""
    wide = backend.widest_dtype(like)
    stride = backend.scalar(math.prod(shape[1:]) * PLACE_FACTOR % NOISE_RANGE, wide, like)
    starts = _wrapped(backend, _wrapped(backend, backend.cast(rows, wide)) * stride)
    starts = backend.cast(
        backend.matrices.reshape(starts, (-1, *[1] * len(shape[1:]))), backend.dtype(like)
    )
    return _wrapped(backend, starts + _summed(backend, (1, *shape[1:]), like))


def _summed(backend: Any, shape: Sequence[int], like: Tensor) -> Tensor:
    """From a vector for each axis, so that a graph holds no constant of the weight's size."""
    if not all(isinstance(size, int) for size in shape):
        raise ValueError("stochastic rounding needs to know the shape of each weight")
    total, stride = backend.scalar(0.0, backend.dtype(like), like), PLACE_FACTOR
    for axis in reversed(range(len(shape))):
        steps = backend.multiples(shape[axis], stride, NOISE_RANGE, like)
        sizes = np.where(np.arange(len(shape)) == axis, shape, 1).tolist()
        total = total + backend.matrices.reshape(steps, sizes)
        stride = stride * shape[axis] % NOISE_RANGE
    return total


def _wrapped(backend: Any, x: Tensor) -> Tensor:
    whole, share = (backend.scalar(n, backend.dtype(x), x) for n in (NOISE_RANGE, 1 / NOISE_RANGE))
    return x - whole * backend.math.floor(share * x)


def on_blocks(backend: Any, op: str, args: Sequence[Tensor]) -> Tensor:
    matrices, shape = backend.matrices, backend.shape(args[0])
    size, count = math.prod(shape), block_count(math.prod(shape))

    def regrouped(x: Tensor, length: int, sizes: Sequence[int]) -> Tensor:
        if size % BLOCK:
            x = matrices.resize(matrices.reshape(x, (math.prod(backend.shape(x)),)), length)
        return matrices.reshape(x, sizes)

    rows = regrouped(args[0], count * BLOCK, (count, BLOCK))
    if op == "block_scales":
        return scales_of_rows(backend, rows)
    return regrouped(scaled_rows(backend, op, rows, args[1]), size, shape)


def scales_of_rows(backend: Any, rows: Tensor) -> Tensor:
    where, sizes = backend.math.where, backend.math.abs(rows)
    least, most = (backend.scalar(x, backend.dtype(rows), rows) for x in (LEAST_SCALE, MOST_SCALE))
    peaks = backend.matrices.row_maxima(where(sizes > least, sizes, least))
    return where(peaks < most, peaks, most)


def scaled_rows(backend: Any, op: str, rows: Tensor, scales: Tensor) -> Tensor:
    if op == "over_scales":
        scales = backend.scalar(1.0, backend.dtype(rows), rows) / scales
    return rows * backend.matrices.reshape(scales, (backend.shape(rows)[0], 1))
