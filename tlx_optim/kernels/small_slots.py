"""The operations of small slots that depend on where an element is, in a framework's own."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tlx_optim.aliases import Tensor
from tlx_optim.ir.blocks import BLOCK, LEAST_SCALE, MOST_SCALE, block_count
from tlx_optim.ir.rounding import NOISE_RANGE, PLACE_FACTOR


def places(backend: Any, like: Tensor, *, is_batch: bool = False) -> Tensor:
    """Each element's share of the noise. It is summed from a vector for each axis, so that a graph
    holds no constant of the weight's size. The weights of a batch all get the same.
    """
    shape, dtype = backend.shape(like), backend.dtype(like)
    if not all(isinstance(size, int) for size in shape):
        raise ValueError("stochastic rounding needs to know the shape of each weight")
    total, stride = backend.scalar(0.0, dtype, like), PLACE_FACTOR
    for axis in reversed(range(is_batch, len(shape))):
        steps = backend.multiples(shape[axis], stride, NOISE_RANGE, like)
        sizes = np.where(np.arange(len(shape)) == axis, shape, 1).tolist()
        total = total + backend.matrices.reshape(steps, sizes)
        stride = stride * shape[axis] % NOISE_RANGE
    whole, share = (backend.scalar(x, dtype, like) for x in (NOISE_RANGE, 1 / NOISE_RANGE))
    return total - whole * backend.math.floor(share * total)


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
