"""`backend.matrices`: what matrix rules and 8-bit slots need, beyond elementwise arithmetic."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tlx_optim.common.aliases import Tensor


class Matrices:
    """Operations along axes. The defaults suit tensors with NumPy's methods."""

    #: Whether `mean` needs no wider dtype: it adds in a tree, so that errors stay small.
    has_accurate_mean = False
    #: Whether a batch of one weight comes without its batch axis. That axis would keep a compiler
    #: from using plain matrix products, and from updating the weight in place.
    drops_batch_of_one = False

    def __init__(self, backend: Any) -> None:
        self.backend = backend

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """`a @ b` in their own dtype, even under automatic mixed precision."""
        return a @ b

    def product_sum(self, a: Tensor, b: Tensor, c: Tensor, beta: float, alpha: float = 1) -> Tensor:
        """`beta * c + alpha * (a @ b)`."""
        product = self.matmul(a, b)
        return beta * c + (product if alpha == 1 else alpha * product)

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
