"""`backend.matrices`: what matrix rules and 8-bit slots need, beyond elementwise arithmetic."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tlx_optim.common.aliases import Tensor
from tlx_optim.ir.code import compute_dtype

#: The blocks of a symmetric product, but for the last, have a multiple of this many rows.
ROW_MULTIPLE = 16


class Matrices:
    """Operations along axes. The defaults suit tensors with NumPy's methods."""

    #: Whether `mean` needs no wider dtype: it adds in a tree, so that errors stay small.
    has_accurate_mean = False
    #: Whether a batch of one weight comes without its batch axis. That axis would keep a compiler
    #: from using plain matrix products, and from updating the weight in place.
    drops_batch_of_one = False
    #: Whether tensors in half precision can be multiplied. If not, their values are rounded to it
    #: and held in float32, which gives its numbers without its speed.
    has_half_products = False

    def __init__(self, backend: Any) -> None:
        self.backend = backend

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """`a @ b` in no less than their own precision, even under automatic mixed precision."""
        return a @ b

    def product_sum(
        self, a: Tensor, b: Tensor, c: Tensor | None, beta: float, alpha: float
    ) -> Tensor:
        """`alpha * (a @ b)`, plus any `beta * c`. The caller rounds the result to their dtype."""
        product = self._scaled(alpha, self.matmul(a, b))
        return product if c is None else self._scaled(beta, c) + product

    def add_identity(self, x: Tensor, factor: float) -> Tensor:
        """`x + factor * I`. The caller rounds the result to the dtype of `x`."""
        backend, x = self.backend, self._scaled(1, x)
        size = backend.shape(x)[-1]
        # From two vectors, so that a graph holds no constant of the matrix's size.
        places, ones = backend.multiples(size, 1, size, x), (1,) * (len(backend.shape(x)) - 2)
        rows, columns = (self.reshape(places, (*ones, *each)) for each in [(size, 1), (1, size)])
        raised = x + backend.scalar(factor, backend.dtype(x), x)
        return backend.math.where(rows == columns, raised, x)

    def has_fast_bfloat16(self, like: Tensor) -> bool:
        """Whether the device of `like` is known to have instructions for products in bfloat16."""
        return False

    def symmetric_blocks(self, like: Tensor, size: int) -> int:
        """Into how many blocks of rows a symmetric product of this size is best cut.

        More blocks save more arithmetic, but each must be large enough to keep the device busy.
        """
        least_rows = 192 if self.backend.device(like) == "cpu" else 1024
        return min(size // least_rows, 4)

    def mirrored(self, blocks: Sequence[Tensor]) -> Tensor:
        """A symmetric matrix, from blocks of its rows that each start at the diagonal."""
        rank, rows = len(self.backend.shape(blocks[0])), []
        for place, block in enumerate(blocks):
            height, width = self.backend.shape(block)[-2:]
            left = []
            for above in blocks[:place]:
                start = self.backend.shape(above)[-1] - width
                left.append(self.swapped(self.slice(above, rank - 1, start, start + height)))
            rows.append(self.concat([*left, block], rank - 1) if left else block)
        return self.concat(rows, rank - 2)

    def swapped(self, x: Tensor) -> Tensor:
        """`x` with its last two axes swapped."""
        rank = len(self.backend.shape(x))
        return self.transpose(x, (*range(rank - 2), rank - 1, rank - 2))

    def norm(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        """The 2-norm along `axes`, which stay with the length 1, in the widest dtype."""
        backend, wide = self.backend, self.backend.widest_dtype(x)
        x = backend.cast(x, wide)  # A square may overflow.
        count = backend.scalar(math.prod(backend.shape(x)[axis] for axis in axes), wide, x)
        return backend.math.sqrt(self.mean(x * x, axes) * count)

    def transpose(self, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        return tensor.transpose(tuple(axes))

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        return tensor.reshape(tuple(shape))

    def mean(self, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        """The mean along `axes`, which stay with the length 1."""
        return tensor.mean(tuple(axes), keepdims=True)

    def unstack(self, tensor: Tensor) -> Sequence[Tensor]:
        return list(tensor)

    def slice(self, tensor: Tensor, axis: int, start: int, stop: int) -> Tensor:
        return tensor[(*[slice(None)] * axis, slice(start, stop))]

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return np.concatenate(tensors, axis)

    def reinterpret(self, tensor: Tensor, dtype: str) -> Tensor:
        """The bits of a float32 tensor as int32, or the reverse. No value is negative."""
        return tensor.view(dtype)

    def row_maxima(self, matrix: Tensor) -> Tensor:
        return matrix.max(1)

    def resize(self, vector: Tensor, length: int) -> Tensor:
        """`vector`, cut to `length` or padded to it with zeros."""
        missing = length - self.backend.shape(vector)[0]
        return self.with_zeros(vector, missing) if missing > 0 else vector[:length]

    def with_zeros(self, vector: Tensor, count: int) -> Tensor:
        """`vector`, followed by `count` zeros."""
        return np.pad(vector, (0, count))

    def _scaled(self, factor: float, x: Tensor) -> Tensor:
        """`factor * x`, in float32 at least."""
        dtype = compute_dtype(self.backend.dtype(x))
        x = self.backend.cast(x, dtype)
        return x if factor == 1 else self.backend.scalar(factor, dtype, x) * x
