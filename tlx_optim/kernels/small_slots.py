"""Stochastic rounding and 8-bit slots, in a framework's ordinary operations."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tlx_optim.common.aliases import Tensor
from tlx_optim.ir.blocks import BLOCK, BlockOps, block_count, decode_either, encode
from tlx_optim.ir.rounding import NOISE_RANGE, PLACE_FACTOR


def places(backend: Any, like: Tensor, *, is_batch: bool = False) -> Tensor:
    """The part of each element's noise that its place decides. It is the same across a batch."""
    shape = backend.shape(like)
    return _wrapped(backend, _summed(backend, (1, *shape[1:]) if is_batch else shape, like))


def places_of_rows(backend: Any, shape: Sequence[int], rows: Tensor, like: Tensor) -> Tensor:
    """`places`, for some rows of a table of `shape`. A graph need not know their number."""
    wide = backend.widest_dtype(like)
    stride = backend.scalar(math.prod(shape[1:]) * PLACE_FACTOR % NOISE_RANGE, wide, like)
    starts = _wrapped(backend, _wrapped(backend, backend.cast(rows, wide)) * stride)
    starts = backend.cast(
        backend.matrices.reshape(starts, (-1, *[1] * len(shape[1:]))), backend.dtype(like)
    )
    return _wrapped(backend, starts + _summed(backend, (1, *shape[1:]), like))


def _summed(backend: Any, shape: Sequence[int], like: Tensor, every: int = 1) -> Tensor:
    """`places` before it is wrapped into the range of the noise, for elements `every` apart.

    It is a sum of a vector for each axis, so that a graph holds no constant of the weight's size.
    """
    if not all(isinstance(size, int) for size in shape):
        raise ValueError("stochastic rounding needs to know the shape of each weight")
    total = backend.scalar(0.0, backend.dtype(like), like)
    stride = every * PLACE_FACTOR % NOISE_RANGE
    for axis in reversed(range(len(shape))):
        steps = backend.multiples(shape[axis], stride, NOISE_RANGE, like)
        sizes = np.where(np.arange(len(shape)) == axis, shape, 1).tolist()
        total = total + backend.matrices.reshape(steps, sizes)
        stride = stride * shape[axis] % NOISE_RANGE
    return total


def _wrapped(backend: Any, x: Tensor) -> Tensor:
    whole, share = (backend.scalar(n, backend.dtype(x), x) for n in (NOISE_RANGE, 1 / NOISE_RANGE))
    return x - whole * backend.math.floor(share * x)


def decoded(backend: Any, codes: Tensor, scales: Tensor, dtype: str) -> Tensor:
    """The values of an 8-bit slot, in the dtype of its scales."""
    ops, shape = FrameworkOps(backend), backend.shape(codes)
    rows = as_rows(backend, backend.cast(codes, "int32"))
    column = backend.matrices.reshape(backend.cast(scales, "float32"), (backend.shape(rows)[0], 1))
    values = from_rows(backend, decode_either(ops, rows, column, dtype), shape)
    return backend.cast(values, backend.dtype(scales))


def encoded(backend: Any, values: Tensor, offset: Tensor, dtype: str) -> tuple[Tensor, Tensor]:
    """The codes, as int32, and the scales. A block has the noise of its first value."""
    matrices, shape = backend.matrices, backend.shape(values)
    count, period = block_count(math.prod(shape)), NOISE_RANGE // BLOCK
    periods = -(-count // period)
    starts = _summed(backend, (periods, period), values, BLOCK)
    starts = matrices.resize(matrices.reshape(starts, (periods * period,)), count)
    noise = matrices.reshape(backend.cast(starts + offset, "int32") % NOISE_RANGE, (count, 1))
    rows = as_rows(backend, backend.cast(values, "float32"))
    codes, scales = encode(FrameworkOps(backend), rows, noise, dtype)
    scales = backend.cast(matrices.reshape(scales, (count,)), backend.dtype(values))
    return from_rows(backend, codes, shape), scales


def as_rows(backend: Any, x: Tensor) -> Tensor:
    """A matrix with a row for each block of `x`. Zeros fill the last one."""
    matrices, size = backend.matrices, math.prod(backend.shape(x))
    if size % BLOCK:
        x = matrices.resize(matrices.reshape(x, (size,)), block_count(size) * BLOCK)
    return matrices.reshape(x, (block_count(size), BLOCK))


def from_rows(backend: Any, rows: Tensor, shape: Sequence[int]) -> Tensor:
    matrices, size = backend.matrices, math.prod(shape)
    if size % BLOCK:
        rows = matrices.resize(matrices.reshape(rows, (block_count(size) * BLOCK,)), size)
    return matrices.reshape(rows, shape)


class FrameworkOps(BlockOps):
    def __init__(self, backend: Any) -> None:
        self.backend = backend

    def apply(self, name: str, *operands: Tensor) -> Tensor:
        tensors = [self._number(x, operands[0]) if type(x) is int else x for x in operands]
        return getattr(self.backend.math, name)(*tensors)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return self.backend.cast(x, dtype)

    def reinterpret(self, x: Tensor, dtype: str) -> Tensor:
        return self.backend.matrices.reinterpret(x, dtype)

    def row_maxima(self, rows: Tensor) -> Tensor:
        matrices = self.backend.matrices
        return matrices.reshape(matrices.row_maxima(rows), (self.backend.shape(rows)[0], 1))

    def masked(self, condition: Tensor, x: Tensor) -> Tensor:
        return self.backend.math.where(condition, x, self._number(0, x))

    def _number(self, value: int, like: Tensor) -> Tensor:
        return self.backend.scalar(value, self.backend.dtype(like), like)
